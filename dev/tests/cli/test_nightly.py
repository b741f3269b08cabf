"""`tox -e nightly`, with the real runner and report. The CPU stands in for the GPUs."""

import shutil

from gpuconform.results.record import read_run

TESTS = """
def test_environment(check):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    check(Finding("tonight", failure="wrong" if os.path.exists("broken") else None))
def test_memory(gate, check):
    from gpuconform.results.baselines.gate import ALLOCATOR
    check(gate.memory("case", 2**20, ALLOCATOR))
"""
ON_THE_CPU = """
@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.option.gpus, config.option.markexpr = None, ""
"""


def test_each_night_needs_a_baseline_keeps_the_last_and_ends_with_its_own_code(small_suite, python, root, tmp_path):
    small_suite(TESTS, "--version")
    for name in ("tox.ini", "toxfile.py"):
        shutil.copy(root / name, tmp_path)
    night = tmp_path / "out" / "nightly"
    assert python("-m", "tox", "-e", "nightly").returncode == 5

    with (tmp_path / "conftest.py").open("a") as conftest:
        conftest.write(f"import pytest\n{ON_THE_CPU}")
    assert python("-m", "tox", "-e", "nightly", "--", "-n0", "-k", "not memory").returncode == 0
    without_a_baseline = python("-m", "tox", "-e", "nightly", "--", "-n0")
    assert (without_a_baseline.returncode, "no baseline for" in without_a_baseline.stdout) == (6, True)
    (tmp_path / "broken").touch()
    assert python("-m", "tox", "-e", "nightly").returncode == 1
    assert [read_run(path).exit_code for path in (*sorted(night.glob("earlier/*")), night)] == [0, 6, 1]
    assert "tonight: wrong" in (night / "report.html").read_text()
    assert 'failures="1"' in (night / "junit.xml").read_text()
