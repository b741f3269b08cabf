"""The command line, from a folder outside the checkout."""

import json
import re
import shlex

import pytest

from gpuconform.results.baselines.storage import read_baseline
from gpuconform.results.record import read_run

# Its time is set by the clock, since a refresh refuses that of real work on a busy host as noise.
PACED = """
import time, torch, gpuconform

@gpuconform.conv2d("paced", dtypes=[torch.float32], devices=["cpu"])
def paced(*arguments):
    end = time.perf_counter() + 0.001
    output = torch.nn.functional.conv2d(*arguments)
    while time.perf_counter() < end:
        pass
    return output
"""


@pytest.mark.fresh_python
def test_importing_and_help_need_no_torch(python):
    for arguments in (["--help"], ["run", "--help"], ["baseline", "refresh", "--help"], ["profile", "qgemm", "--help"]):
        result = python("-X", "importtime", "-m", "gpuconform", *arguments)
        assert result.returncode == 0
        assert not re.search(r"\| +torch$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["profile", "qgemm", "--rows=1,0"], 4, "--rows: 0 is not in the range"),
        (["frobnicate"], 4, "No such command"),
        (["run", "--seed=-1"], 4, "not a whole number"),
        (["run", "--gpus=first"], 4, "expected 'all' or indexes"),
        (["profile", "qgemm", "--device=vulkan"], 4, "no Vulkan form"),
        (["run", "--device=cuda"], 5, "nothing was checked"),
        (["run", "--baselines=typo"], 4, "no such folder"),
        (["baseline", "show", "absent.json"], 4, "absent.json: cannot be read"),
        (["baseline", "refresh", "--dry-run", "--level=smoke", "-k", "nothing"], 5, "no test that measures"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(cli, arguments, exit_code, message):
    result = cli(*arguments)
    assert (result.returncode, message in result.stdout, "Traceback" in result.stdout) == (exit_code, True, False)


def test_run_ignores_the_pytest_files_of_the_current_folder(cli, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('foreign')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --foreign")
    test = "tests/test_conv.py::test_error_is_within_the_derived_bound[cpu-fft-fp32-alexnet.conv2-batch=2]"
    assert cli("run", test, "--out", "out").returncode == 0
    assert [record.id for record in read_run(tmp_path / "out" / "results.json").tests] == [test]


def remedy_in(result):
    assert result.returncode == 6, result.stdout
    return shlex.split(re.search(r"record it with: (.*)", result.stdout)[1])


def test_a_baseline_from_refresh_to_red(cli, tmp_path):
    (tmp_path / "paced.py").write_text(PACED)
    one_layer = "latency and paced and vgg19.conv1_1-batch=1"
    options = ["--level=smoke", "--baselines=mine", "--kernels=paced.py", "-k", one_layer]
    (tmp_path / "mine").mkdir()
    remedy = remedy_in(cli("run", "-n0", *options))
    (tmp_path / "mine").rmdir()
    first = cli(*remedy[remedy.index("baseline") :], "--processes=2", "--level=smoke")
    assert first.returncode == 0, first.stdout
    # The subject's ten tests of numerics run though -k leaves them out, and only once.
    assert re.findall(r"(\d+) passed", first.stdout) == ["11", "1"]
    assert re.findall(r"s: 0 of (\d+) tests are done; now in tests/test_conv.py", first.stdout) == ["11", "1"]
    (path,) = (tmp_path / "mine").glob("*.json")
    (key,) = read_baseline(path).entries
    assert key in cli("baseline", "show", "--baselines=mine").stdout

    document = json.loads(path.read_text())
    document["entries"][key] |= {"value": 0.01, "spread": 0.0, "tolerance": 0.001}
    path.write_text(json.dumps(document))
    assert cli("run", "tests/test_conv.py", *options[:-1], "paced", "--out=out").returncode == 1
    failed = [test for test in read_run(tmp_path / "out" / "results.json").tests if test.verdict == "failed"]
    assert [test.measurement.key for test in failed] == [key]

    document["entries"][key]["case_hash"] = "outdated"
    path.write_text(json.dumps(document))
    assert remedy_in(cli("run", "-n0", *options)) == remedy

    path.write_text(truncated := path.read_text()[:200])
    for command in (["run"], ["baseline", "refresh"]):
        result = cli(*command, *options)
        assert (result.returncode, f"{path}: corrupt or truncated" in result.stdout) == (4, True)
    assert path.read_text() == truncated
