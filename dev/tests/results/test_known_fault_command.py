"""`gpuconform known-fault add`, and what a failure points to."""

from dataclasses import replace

from commands import run_command

from gpuconform.core.files import write_json
from gpuconform.core.finding import CRASH, Finding
from gpuconform.results.known_faults.matching import FILE_NAME, SubjectFaults, key_of_test, read_known_faults
from gpuconform.results.record import read_run

KERNEL = """
import gpuconform, torch

@gpuconform.conv2d("mine", dtypes=[torch.float32], devices=["cpu"])
def mine(x, weight, bias, *options):
    y = torch.nn.functional.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), *options)
    return y.float() * (FACTOR if weight.shape[2:] == (1, 1) else 1)
"""
RUN = ("run", "--device=cpu", "--kernels=mine.py", "--level=smoke", "-n0", "-k", "typical and mine", "--baselines=kept")


def add(tmp_path, *options):
    return run_command("known-fault", "add", tmp_path / "out", f"--baselines={tmp_path / 'kept'}", *options)


def test_a_recorded_failure_is_excused_and_no_other_is(cli, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "mine.py").write_text(KERNEL.replace("FACTOR", "1.01"))
    failed = cli(*RUN, "--out=out")
    assert (failed.returncode, "Points to      your kernel" in failed.stdout) == (1, True)

    assert add(tmp_path, "--reason=x", "--dry-run").exit_code == 0
    assert not (tmp_path / "kept" / FILE_NAME).exists()
    reason = 'Pointwise "filters" are 1% off \\ [see #3]\n\tünïcode\x1b'
    assert add(tmp_path, f"--reason={reason}", "--name=pointwise").exit_code == 0
    faults = read_known_faults([tmp_path / "kept"])
    assert faults["pointwise"].reason == reason
    again = cli(*RUN, "--out=again")
    assert (again.returncode, "Known faults   pointwise" in again.stdout) == (0, True)

    run = read_run(tmp_path / "out")
    (test,) = run.tests
    known = SubjectFaults(faults, "conv/mine-fp32", key_of_test(test.id, test.parameters))
    same = next(finding for finding in test.findings if finding.failure)
    larger, elsewhere = replace(same, error=0.1), replace(same, failure=same.failure.replace("batch=3", "batch=4"))
    assert [known.excuse(finding).known_fault for finding in (same, larger, elsewhere)] == ["pointwise", None, None]

    before = (tmp_path / "kept" / FILE_NAME).read_bytes()
    for change, options, message in [
        ({}, ["--name=pointwise"], "already"),
        ({}, ["--reason= "], "--reason is empty"),
        ({}, ["-k", "nothing_like_it"], "no failed test"),
        ({}, ["--library=blas"], "no version of 'blas'"),
        ({"suspect": "card"}, [], "points to the card"),
        ({"suspect": None}, [], "run the test again"),
        ({"findings": (Finding(CRASH, failure="worker died"),)}, [], "crashed or hung"),
    ]:
        write_json(tmp_path / "out" / "results.json", replace(run, tests=(replace(test, **change),)))
        refused = add(tmp_path, "--reason=x", *options)
        assert (refused.exit_code != 0, message in refused.output) == (True, True), refused.output
    assert (tmp_path / "kept" / FILE_NAME).read_bytes() == before


def test_a_failure_of_a_test_with_a_subject_and_a_case_is_excused(cli, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "mine.py").write_text(KERNEL.replace("FACTOR", "1.01").replace("(1, 1)", "(5, 5)"))
    run = (*RUN, "-k", "derived_bound and mine")
    assert cli(*run, "--out=out").returncode == 1
    assert add(tmp_path, "--reason=x", "--name=five").exit_code == 0
    again = cli(*run)
    assert (again.returncode, "Known faults   five" in again.stdout) == (0, True)


def test_the_verdict_says_what_each_failure_points_to(small_suite, tmp_path):
    printed = small_suite("""
        def test_ours(check): check(Finding("bound", failure="wrong"))
        @pytest.mark.workload("toy", suspect="library")
        def test_theirs(check): check(Finding("bound", failure="wrong"))
        def test_judge(check): raise JudgeError("broken")
        def test_remark(check): check(Finding("rate", amount=3, remark=True))
    """).stdout
    found = {test.id.split("::")[1].split("[")[0]: test.suspect for test in read_run(tmp_path / "out").tests}
    expected = {"test_ours": "card", "test_theirs": "library", "test_judge": "suite", "test_remark": "suite"}
    assert found == {"test_sound": None} | expected
    assert "a vendor's library (1 failed" in printed
    assert "ended without checking anything" in printed
