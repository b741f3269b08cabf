"""The plugin, in real pytest processes: what a test did decides its verdict, and the verdicts the exit code."""

from xml.etree import ElementTree

import pytest

from gpuconform.core.outcomes import Verdict
from gpuconform.results.record import read_run

ENDINGS = {
    "raise NotApplicable('why')": Verdict.NOT_APPLICABLE,
    "raise NoBaseline('why')": Verdict.NO_BASELINE,
    "raise Inconclusive('why')": Verdict.INCONCLUSIVE,
    "raise BusyOrThrottled('why')": Verdict.UNFIT,
    "pytest.skip('untyped')": Verdict.NOT_RUN,
    "pytest.xfail('untyped')": Verdict.NOT_RUN,
    "raise ImportError('an exception is never a skip')": Verdict.FAILED,
    "check(Finding('bound', float('inf'), 'too large'))": Verdict.FAILED,
    "pass": Verdict.FAILED,
}
TESTS = "".join(f"def test_{number}(check): {ending}\n" for number, ending in enumerate(ENDINGS))


@pytest.mark.parametrize("arguments", [(), ("-n0",)])
def test_each_ending_gets_its_verdict(small_suite, tmp_path, arguments):
    result = small_suite(TESTS, "--seed=7", "--junitxml=junit.xml", *arguments)
    run = read_run(tmp_path / "out" / "results.json")
    assert [test.verdict for test in run.tests] == [Verdict.CONFORMS, *ENDINGS.values()]
    assert result.returncode == run.exit_code == 1
    assert "run 'tests/test_toy.py::test_7[cpu]' --device=cpu --level=standard --seed=7" in result.stdout
    assert "gpuconform: FAILED on cpu (exit 1)" in result.stdout
    tags = [[child.tag for child in case] for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
    assert tags == [[], ["skipped"], *[["error"]] * 5, *[["failure"]] * 3]


@pytest.mark.parametrize(
    ("selected", "exit_code"),
    [
        ("sound or test_0", 0),
        ("test_0", 5),
        ("nothing", 5),
        ("sound or test_1", 6),
        ("sound or test_4", 6),
        ("test_1 or test_3", 7),
    ],
)
def test_the_exit_code_follows_from_the_verdicts(small_suite, selected, exit_code):
    result = small_suite(TESTS, "-k", selected, "-n0")
    assert result.returncode == exit_code
    assert f"(exit {exit_code})" in result.stdout


@pytest.mark.parametrize("arguments", [(), ("-n0",)])
def test_a_run_that_ends_early_is_not_green(small_suite, arguments):
    result = small_suite("def test_stop(): pytest.exit('enough', returncode=0)", *arguments)
    assert result.returncode == 6
    assert "1 × stopped while it ran" in result.stdout


def test_a_folder_after_a_space_reaches_the_workers_and_a_numpy_number_the_controller(small_suite, tmp_path_factory):
    out = tmp_path_factory.mktemp("elsewhere") / "new"
    tests = "def test_numpy(check): check(Finding('bound', __import__('numpy').float64(0.5)))"
    assert small_suite(tests, "--out", out).returncode == 0
    assert [test.findings[0].share for test in read_run(out).tests] == [0.25, 0.5]


@pytest.mark.parametrize("mode", ["loadgroup", "loadscope", "each"])
def test_xdists_other_schedulers_are_refused(small_suite, mode):
    result = small_suite("", "-n2", f"--dist={mode}")
    assert (result.returncode, "the suite places tests itself" in result.stdout) == (4, True)


def test_the_main_job_without_a_gpu_says_so_in_one_line(python, root):
    result = python("-m", "pytest", "-m", "gpu", cwd=root)
    assert result.returncode == 5
    (line,) = result.stdout.splitlines()
    assert "nothing was checked" in line
