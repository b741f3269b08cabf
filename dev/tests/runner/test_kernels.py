"""Users' kernels, through the command line."""

import re
import shlex

import pytest

from gpuconform.results.record import read_run

KERNELS = """
import torch, gpuconform

@gpuconform.conv2d("mine", dtypes=[torch.float32], devices=[{device!r}], differentiable=True)
def conv(*arguments):
    return torch.nn.functional.conv2d(*arguments)

@gpuconform.quantized_gemm("mine", bits=[4, 8], dtypes=[torch.float16], devices=[{device!r}])
def product(w):
    dense = (w.codes.float() - w.zeros[:, w.group_index]) * w.scales[:, w.group_index]
    return lambda x: (x.float() @ dense.T).half()

gpuconform.attention("mine", dtypes=[torch.float32], devices=[{device!r}])(
    torch.nn.functional.scaled_dot_product_attention
)
"""


@pytest.mark.parametrize("source", ["my kernels.py", "module", "entry point"])
def test_subjects_come_from_a_file_a_module_or_an_entry_point(cli, tmp_path, source):
    (tmp_path / (source if source.endswith(".py") else "module.py")).write_text(KERNELS.format(device="cpu"))
    if source == "entry point":
        (installed := tmp_path / "theirs-1.0.dist-info").mkdir()
        (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
        (installed / "entry_points.txt").write_text("[gpuconform.kernels]\ntheirs = module\n")
    option = [] if source == "entry point" else [f"--kernels={source}"]
    assert cli("run", *option, "tests/test_probes.py", "-k", "mine and typical", "--out=out").returncode == 0
    judged = [(test.workload, test.parameters["subject"]) for test in read_run(tmp_path / "out/results.json").tests]
    assert judged == [
        ("conv", "mine-fp32"),
        ("qgemm", "mine-fp16"),
        ("qgemm", "mine-int8-fp16"),
        ("attention", "mine-fp32"),
    ]


@pytest.mark.parametrize(
    ("text", "exit_code", "message"),
    [
        (None, 4, "mine.py failed to import: FileNotFoundError"),
        ("\nimport absent", 4, "mine.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("raise SystemExit(0)", 4, "mine.py:1: SystemExit"),
        ("", 4, "mine.py registers no subject"),
        (KERNELS.format(device="gpu"), 4, "subject 'mine': devices=['gpu'] must be a list drawn from cpu, cuda"),
        (KERNELS.format(device="cuda"), 5, "lists 'cpu' among its devices"),
    ],
    ids=["absent", "import", "exit", "empty", "device", "elsewhere"],
)
def test_a_file_that_gives_nothing_to_judge_stops_the_run(cli, tmp_path, text, exit_code, message):
    if text is not None:
        (tmp_path / "mine.py").write_text(text)
    result = cli("run", "--kernels=mine.py")
    assert (result.returncode, message in result.stdout, "Traceback" in result.stdout) == (exit_code, True, False)


def test_the_bug_of_the_example_is_found_shrunk_replayed_and_fixed(cli, root, tmp_path):
    (kernels := tmp_path / "unfolded.py").write_text(text := (root / "examples" / "unfolded.py").read_text())
    probes = ["run", "tests/test_probes.py", f"--kernels={kernels}", "--seed=1", "-k", "unfolded and (views or drawn)"]
    found = cli(*probes)
    assert "2 failed" in found.stdout
    assert "batch=1 in_channels=1 out_channels=1" in found.stdout

    replay = shlex.split(re.search(r"^.* run .*--example.*$", found.stdout, re.MULTILINE)[0])
    again = cli(*replay[replay.index("run") :])
    assert (again.returncode, "batch=1 in_channels=1 out_channels=1" in again.stdout) == (1, True)

    kernels.write_text(text.replace("x.as_strided", "x.contiguous().as_strided"))
    assert cli(*probes, "-n0").returncode == 0


@pytest.mark.parametrize(
    "example",
    [
        "{",
        '{"case": {"batch": 1}, "seed": 0, "whole": true, "layouts": {}}',
        '{"case": {"m": 1, "k": 32, "n": 8, "group_size": 32}, "seed": 0, "whole": true, "layouts": {"x": "folded"}}',
    ],
)
def test_a_bad_example_is_bad_input(cli, example):
    result = cli("run", "tests/test_probes.py", "-k", "drawn and gemv", f"--example={example}")
    assert (result.returncode, "--example is no example of qgemm" in result.stdout) == (4, True)
