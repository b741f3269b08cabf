"""A slow time is taken again in real pytest processes before it fails."""

from gpuconform.results.baselines.pooling import pool
from gpuconform.results.baselines.storage import merge_into
from gpuconform.results.record import read_run

TIMED = """
from pathlib import Path
from gpuconform.measure.readings import Timing

KINDS = ["steady", "only-here", "dies", "slow1", "slow2", "slow3", "slow4"]

@pytest.mark.over(kind=lambda device, level: KINDS)
def test_latency(kind, gate, check, pytestconfig):
    def measure():
        if not Path("baselines").exists():
            return Timing((100.0,) * 7)
        fresh = bool(pytestconfig.option.recording)
        with open("calls", "a") as log:
            print(kind, os.getpid(), fresh, file=log)
        if kind == "dies" and fresh:
            os._exit(9)
        return Timing((100.0 if kind == "steady" or (kind == "only-here" and fresh) else 150.0,) * 7)

    check(gate.latency(kind, measure))
"""


def test_only_what_fresh_processes_confirm_fails(small_suite, tmp_path):
    small_suite(TIMED, "-n0", "--recording=measurements")
    merge_into(tmp_path / "baselines", *pool([read_run(tmp_path / "out")]))
    result = small_suite(TIMED, "--baselines=baselines", "--cpu-devices=1", "-k", "latency")
    tests = read_run(tmp_path / "out").tests
    assert [test.verdict for test in tests] == ["conforms", "conforms", "inconclusive", *["failed"] * 4]
    assert [test.measurement.fresh for test in tests] == [(), (100,), (), *[(150, 150)] * 4]
    assert "it ended with status 9" in tests[2].reason
    assert "smallest slowdown that would show: 12.0% for a typical time" in result.stdout

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    processes = {kind: {pid for other, pid, _ in calls if other == kind} for kind, _, _ in calls}
    assert (len(processes["steady"]), len(processes["slow1"])) == (1, 3)
    # The first fresh process timed nothing else.
    assert not processes["only-here"] & processes["dies"] - processes["steady"]
    # Slow tests share their fresh processes.
    assert processes["slow1"] == processes["slow2"] == processes["slow3"] == processes["slow4"]
