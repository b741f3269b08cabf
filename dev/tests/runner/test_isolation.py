"""Workers that crash, hang or are cut off, in real pytest processes. CPU devices stand in for GPUs."""

import json
import re
import signal
from xml.etree import ElementTree

import pytest

from gpuconform.core.outcomes import FatalError
from gpuconform.device import discovery, driver
from gpuconform.report.export.prometheus import metrics_text
from gpuconform.results.record import read_run

MISHAPS = """
import signal, time
from gpuconform.device import discovery, errors
from gpuconform.device.processes import in_fresh_process

def test_segfault(): os.kill(os.getpid(), signal.SIGSEGV)
def test_quiet_exit(): os._exit(0)
def test_hang_with_the_gil():
    import ctypes
    ctypes.PyDLL(None).sleep(600)
def test_out_of_memory():
    import torch
    torch.empty(2**50)
def test_poisons(pytestconfig):
    pytestconfig.pluginmanager.get_plugin("gpuconform-worker").device = discovery.DeviceRef(0, "GPU-0")
    errors.context_is_lost = lambda: True
    os.environ["POISONED"] = "1"
    raise RuntimeError("device-side assert <&\\x01>")
def test_after(check):
    assert "POISONED" not in os.environ
    assert in_fresh_process(os.getpid) != os.getpid()
    check(Finding("sound"))
"""
BUSY = """
import json, time
from types import SimpleNamespace

def busy(device, kind, check):
    began = time.time()
    time.sleep(0.05)
    with open(f"{device.id}.log", "a") as log:
        print(json.dumps([kind, os.getpid(), began, time.time()]), file=log)
    check(Finding("sound"))

def numbers(count): return lambda device, level: [str(number) for number in range(count)]

@pytest.mark.alone
@pytest.mark.over(number=numbers(5))
def test_measures(number, device, check): busy(device, "alone", check)

@pytest.mark.over(number=numbers(30))
def test_shares(number, device, check):
    if (device.id, number) == ("cpu1", "3"):
        os._exit(1)
    busy(device, "shared", check)
"""


def verdicts(tmp_path):
    return {test.id.partition("::test_")[2]: test for test in read_run(tmp_path / "out" / "results.json").tests}


@pytest.mark.fresh_python
def test_each_mishap_costs_one_test_and_is_named(small_suite, tmp_path):
    result = small_suite(MISHAPS, "-o", "faulthandler_timeout=6", "--junitxml=junit.xml")
    tests = verdicts(tmp_path)
    assert result.returncode == 1
    assert [test.verdict for test in tests.values()] == ["conforms", *["failed"] * 5, "conforms"]
    assert {test.workload for test in tests.values()} == {"toy"}
    for name, words in (
        ("segfault", "crash: the worker was ended by SIGSEGV"),
        ("quiet_exit", "crash: the worker exited with status 0"),
        ("hang_with_the_gil", "hang: no answer in 6 s"),
        ("out_of_memory", "out of memory: no answer was given"),
        ("poisons", "device-side assert"),
    ):
        assert words in tests[f"{name}[cpu]"].reason
    assert "5 failed, 2 passed" in result.stdout
    assert "run 'tests/test_toy.py::test_segfault[cpu]' --device=cpu" in result.stdout
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("7", "5")
    assert suite.find("testcase/failure").get("message") == "crash: the worker was ended by SIGSEGV"


def test_each_device_keeps_its_tests_through_a_crash_and_measures_alone(small_suite, tmp_path):
    result = small_suite(BUSY, "--cpu-devices=2", "-n", "4")
    assert result.returncode == 1
    assert max(map(int, re.findall(r"\[ *(\d+)%\]", result.stdout))) == 100
    tests = verdicts(tmp_path)
    assert len(tests) == 2 * 36
    assert [name for name, test in tests.items() if test.verdict != "conforms"] == ["shares[cpu1-3]"]
    logs = [[json.loads(line) for line in (tmp_path / f"cpu{i}.log").read_text().splitlines()] for i in (0, 1)]
    assert not {entry[1] for entry in logs[0]} & {entry[1] for entry in logs[1]}
    for log in logs:
        alone = [entry for entry in log if entry[0] == "alone"]
        assert len(alone) == 5
        assert [a for a in alone for b in log if a is not b and a[2] < b[3] and b[2] < a[3]] == []


def test_a_test_that_the_other_workers_crowd_out_is_run_again_alone(small_suite, tmp_path):
    crowded = """
from gpuconform.core.outcomes import BusyOrThrottled

@pytest.mark.over(times=lambda device, level: ["99", *("1".zfill(width) for width in range(1, 21))])
def test_crowded(times, device, check):
    time.sleep(0.1)
    check(Finding("begun"))
    with open(times, "a") as log:
        log.write("x")
    if os.path.getsize(times) <= int(times):
        raise BusyOrThrottled("out of memory")
    busy(device, "alone", check)
"""
    assert small_suite(BUSY.replace("@pytest.mark.alone", crowded + "@pytest.mark.alone"), "-n", "2").returncode == 7
    assert {name: t.verdict for name, t in verdicts(tmp_path).items() if t.verdict != "conforms"} == {
        "crowded[cpu-99]": "unfit"
    }
    assert [(tmp_path / times).read_text() for times in ("1", "99")] == ["xx", "xx"]
    assert {len(test.findings) for name, test in verdicts(tmp_path).items() if name.startswith("crowded[cpu-0")} == {2}
    kinds = [json.loads(line)[0] for line in (tmp_path / "cpu.log").read_text().splitlines()]
    assert kinds[-25:] == ["alone"] * 25


@pytest.mark.fresh_python
def test_a_worker_that_dies_while_importing_fails_the_run(small_suite):
    result = small_suite("os._exit(0)")
    assert (result.returncode, "exited with status 0 before any test" in result.stdout) == (1, True)


@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 2), ("SIGTERM", 2), ("SIGKILL", -signal.SIGKILL)])
@pytest.mark.fresh_python
def test_a_run_that_is_cut_off_leaves_its_own_results_so_far(small_suite, tmp_path, sent, status):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text("an earlier run's")
    (tmp_path / "out" / "gpuconform.prom").write_text("gpuconform_exit_code 0\n")
    tests = f"""
    import signal, time
    def test_cuts():
        time.sleep(1)
        os.kill(os.getppid(), signal.{sent})
        time.sleep(1)
        os._exit(0)
    def test_never(): pass
    """
    assert small_suite(tests).returncode == status
    assert read_run(tmp_path / "out" / "results.json").exit_code == 2
    assert (tmp_path / "out" / "gpuconform.prom").read_text() == metrics_text(read_run(tmp_path / "out"))
    assert [test.verdict for test in verdicts(tmp_path).values()] == ["conforms", "not-run", "not-run"]


def test_gpus_are_pinned_by_uuid_within_those_that_cuda_sees(monkeypatch):
    monkeypatch.setattr(driver, "visible_uuids", lambda: ["GPU-c", "GPU-a", "GPU-b"])
    assert [ref.uuid for ref in discovery.find_device_refs("auto", "all")] == ["GPU-c", "GPU-a", "GPU-b"]
    assert discovery.find_device_refs("cuda", "2") == [discovery.DeviceRef(2, "GPU-b")]
    with pytest.raises(FatalError, match="there is no GPU 3"):
        discovery.find_device_refs("auto", "0,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    assert discovery.Device("cuda", discovery.Hardware("any"), 2, "GPU-b").torch.index == 0
