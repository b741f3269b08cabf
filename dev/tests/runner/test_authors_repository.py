"""`gpuconform run` on a repository's own operators and cases."""

import json
import re
import shlex

import pytest

from gpuconform.results.record import read_run

KERNELS = "def scaled(x, weight): return x * weight"
# Only the kernel moves this clock, since a refresh refuses real times from a busy host as noise.
CLOCKED = """
import time
now = [0.0]
time.perf_counter = lambda: now[0]

def scaled(x, weight):
    now[0] += {seconds}
    return x * weight
"""
OPERATORS = """
import gpuconform

@gpuconform.operator(x="rows width", weight="width")
def scale(x, weight):
    return x * weight
"""
SUBJECTS = """
import torch, gpuconform
from torch.nn import functional as F
from project.kernels import scaled
from .operators import scale

ON = dict(dtypes=[torch.float32], devices=["cpu"])

@scale.subject("mine", **ON, cases={"model": dict(rows=64, width=1234)})
def mine(x, weight):
    return scaled(x, weight)

@scale.subject("tail", **ON)
def tail(x, weight):
    return scaled(x, weight) + (x.shape[1] > 20)

@scale.subject("raises", **ON)
def raises(x, weight):
    return scaled(x, torch.cat([weight, weight, weight])[None, None]).view(-1, 0, 3)

@gpuconform.conv2d("odd", **ON, cases=[dict(batch=1, in_channels=3, out_channels=77, size=9, filter_size=3)])
def conv(x, weight, *others):
    return F.conv2d(x, weight, *others) + (len(weight) == 77)

@gpuconform.attention("odd", **ON, cases=[dict(batch=1, heads=2, queries=77, keys=77, head_size=16, value_size=16)])
def attend(query, *others, **keywords):
    return F.scaled_dot_product_attention(query, *others, **keywords) + (query.shape[2] == 77)

@gpuconform.quantized_gemm(
    "odd", bits=[4], dtypes=[torch.float16], devices=["cpu"], cases=[dict(m=77, k=64, n=8, group_size=32)]
)
def product(w):
    return lambda x: (x.float() @ w.dequantized(torch.float32).T).half() + (len(x) == 77)

test_mine = gpuconform.battery(mine)
"""


@pytest.fixture
def run(tmp_path, python, monkeypatch):
    """Runs the console script's entry point, which unlike `python -m` keeps the working folder off sys.path."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # One file has the name of one of the suite's own.
    files = {"project/kernels.py": KERNELS, "tests/operators.py": OPERATORS, "tests/test_own_cases.py": SUBJECTS}
    for name, text in (files | {"project/__init__.py": "", "../elsewhere/empty": ""}).items():
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return lambda *arguments, cwd="repository": python("-P", "-m", "gpuconform", *arguments, cwd=tmp_path / cwd)


OURS = "--kernels=tests/test_own_cases.py"


def verdicts(folder):
    return {test.id.partition("::")[2]: str(test.verdict) for test in read_run(folder / "results.json").tests}


def test_failures_are_explained_written_out_replayed_and_remembered(run, python, tmp_path):
    chosen = "(own_case_conforms and not default) or (typical and raises) or (drawn and scale-tail)"
    first = run("run", OURS, "-k", chosen, "--out=../first", "--reproducers", "../scripts")
    found = verdicts(tmp_path / "first")
    assert found.pop("test_own_case_conforms[cpu-scale-mine-fp32-model]") == "conforms"
    assert (first.returncode, list(found.values())) == (1, ["failed"] * 5)
    assert re.search(
        r'traceback of the subject -+\nTraceback.*\n  File ".*cases.py", line \d+, in raises', first.stdout
    )
    assert "Traceback" not in (tmp_path / "first/results.json").read_text()
    assert re.search(r"^  scale +1 conform.*, 2 failed", first.stdout, re.M), first.stdout
    scripts = re.findall(r"^Reproducer: python (.*)", first.stdout, re.M)
    assert len(scripts) == 5, first.stdout

    replay = shlex.split(re.search(r"^.* run .*--example.*$", first.stdout, re.M)[0])
    assert json.loads(replay[-1].removeprefix("--example="))["case"] == {"rows": 1, "width": 21}
    again = run(*replay[replay.index("run") :], cwd="elsewhere")
    assert (again.returncode, "rows=1 width=21" in again.stdout) == (1, True)

    subjects = tmp_path / "repository/tests/test_own_cases.py"
    subjects.write_text(SUBJECTS.replace("> 20", "< 0"))
    run("run", OURS, "--lf", "--out=../second")
    assert verdicts(tmp_path / "second") == found | {"test_drawn_cases_conform[cpu-scale-tail-fp32]": "conforms"}
    assert "scale" in run("compare", "../first", "../second").stdout
    assert run("report", "../second", "--out=../page.html").returncode == 0
    assert "raises-fp32" in (tmp_path / "page.html").read_text()


def test_an_own_case_is_timed_and_gated(run, tmp_path):
    options = [OURS, "--baselines=../baselines", "--device=cpu", "-k", "mine and model"]
    (kernels := tmp_path / "repository/project/kernels.py").write_text(CLOCKED.format(seconds=0.001))
    refreshed = run("baseline", "refresh", "--processes=2", *options)
    assert refreshed.returncode == 0, refreshed.stdout
    kernels.write_text(CLOCKED.format(seconds=0.01))
    run("run", *options, "--out=../slowed")
    assert verdicts(tmp_path / "slowed") == {
        "test_own_case_conforms[cpu-scale-mine-fp32-model]": "conforms",
        "test_latency_is_within_the_baseline[cpu-scale-mine-fp32-model]": "failed",
    }


def test_a_wrong_subject_without_cases_gets_no_baseline(run, tmp_path):
    refused = run("baseline", "refresh", OURS, "--baselines=../baselines", "--device=cpu", "-k", "scale-tail")
    assert (refused.returncode, list(tmp_path.glob("baselines/**/*.json"))) == (1, []), refused.stdout


@pytest.mark.parametrize(
    ("text", "exit_code", "message"),
    [
        ("import pytest\npytest.importorskip('absent')", 5, "go no further: could not import 'absent'"),
        (
            f"{OPERATORS}import torch\nscale.subject('mine', dtypes=[torch.float32], devices=['cpu'])(torch.mul)",
            4,
            "two operators are named scale, in tests.operators and in tests.other, and both have a subject mine-fp32",
        ),
    ],
    ids=["importorskip", "collision"],
)
def test_a_file_that_cannot_be_judged_stops_the_run(run, tmp_path, text, exit_code, message):
    (tmp_path / "repository/tests/other.py").write_text(text)
    result = run("run", OURS, "--kernels=tests/other.py")
    assert (result.returncode, message in result.stdout, "Traceback" in result.stdout) == (exit_code, True, False)
