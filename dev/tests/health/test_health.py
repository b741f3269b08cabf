"""The health rules, through the real pynvml on a library that replays readings: saved ones, or made-up ones."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from replayed_nvml import COUNTERS, FIRST_COUNTER, HEALTHY, READINGS, Library, card

from gpuconform.core.files import write_json
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.device import driver
from gpuconform.device.discovery import Device, DeviceRef, Hardware, find_device_refs
from gpuconform.health import judgement, processes, sampler, sensors
from gpuconform.health.judgement import findings_of
from gpuconform.health.recording import Recording
from gpuconform.report.export.junit import junit_xml
from gpuconform.report.html.page import write_page
from gpuconform.report.terminal.comparison import as_markdown
from gpuconform.report.terminal.verdict import verdict_lines
from gpuconform.results.comparison.changes import compare_runs
from gpuconform.results.record import CheckRecord, read_run
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.health_monitor import HealthMonitor
from gpuconform.runner.recorder import RunRecorder
from gpuconform.runner.settings import Settings

BUSY = {"busy_percent": 100, "clock_events": 0}
NO_ROWS = dict.fromkeys(("rows_corrected", "rows_uncorrected", "rows_pending", "rows_failed"), "NotSupported")
PAGES = NO_ROWS | {"pages_corrected": 0, "pages_uncorrected": 0, "pages_pending": 0}
HOST_SENSORS = ("slot_width", "other_pids")
CRITICAL_XIDS = (46, 48, 54, 62, 64, 79, 94, 95, 110, 119, 120, 136, 140, 143, 151, 154, 155, 156, 158, 171)


def all_sensors(answer):
    return {name: answer for name in HEALTHY["samples"][0] if name not in ("xids", *HOST_SENSORS)}


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    """Install the replaying library, outside any container and with an empty sysfs."""
    libraries = []

    def replaying(*cards):
        libraries.append(Library(cards).install(monkeypatch.setattr))
        return libraries[-1]

    monkeypatch.setattr(processes, "_on_the_host", lambda: True)
    monkeypatch.setattr(sensors, "PCI_DEVICES", tmp_path / "devices")
    yield replaying
    for library in libraries:
        library.released.set()


@pytest.fixture
def recorded(nvml):
    def record(gpu):
        nvml(gpu)
        recording, count = Recording(before_ours=gpu["before_ours"]), len(gpu["samples"])
        recorder = sensors.Recorder(gpu["uuid"], recording)
        for number in range(count):
            recorder.sample(everything=number in (0, count - 1))
        return recording

    return record


def finding_lines(recording):
    findings = findings_of("cuda0", recording)
    assert all(finding.next_step and finding.next_step != judgement.REPORT_BUG for finding in findings)
    return [f"{finding.severity} {finding.topic}: {finding.message}" for finding in findings]


@pytest.mark.parametrize("path", sorted(READINGS.glob("*.json")), ids=lambda path: path.stem)
def test_saved_readings_replay_to_the_same_readings_and_findings(path, recorded):
    saved = json.loads(path.read_text())
    assert saved["gpus"]
    for device, gpu in saved["gpus"].items():
        recording = recorded(gpu)
        # A file lacks the sensors that came after it.
        recording.samples = [
            {name: first[name] if name in HOST_SENSORS else again[name] for name in first}
            for again, first in zip(recording.samples, gpu["samples"], strict=True)
        ]
        assert asdict(recording) == gpu
        found = [(one.topic, one.severity) for one in findings_of(device, recording)]
        assert sorted(found) == sorted((f["topic"], f["severity"]) for f in saved["findings"] if f["device"] == device)


@pytest.mark.parametrize(
    "changes",
    [
        [{}, BUSY | {"clock_events": 0x04, "temperature_c": 86}, {}, {}, {}],
        [
            {"pcie_generation": 1},
            BUSY,
            {"pcie_generation": 5},
            {},
            {},
            {"busy_percent": 0, "pcie_generation": 1},
            {},
            {},
        ],
        [{"ecc_corrected": 9, "rows_corrected": 1, "power_brake": 5, "thermal_violation": 5}, {}],
        [{"ecc_corrected": 9}, {"ecc_corrected": 0}],
        [PAGES | {"mig_enabled": "NotSupported"}, {}],
        [{"power_limit_mw": 750_000}, {}],
    ],
    ids=["power cap", "idle link", "old counts", "cleared count", "older card", "raised limit"],
)
def test_what_a_healthy_card_does_is_no_finding(changes, recorded):
    assert finding_lines(recorded(card(*changes))) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {"ecc_uncorrected": 2}], "critical ECC: uncorrectable errors rose by 2"),
        ([{"ecc_uncorrected": 2}, {}], "warning ECC: uncorrectable errors stand at 2"),
        ([{}, {"ecc_corrected": 7}], "warning ECC: corrected errors rose by 7"),
        ([{"ecc_enabled": 0, "ecc_corrected": "NotSupported"}, {}], "unknown ECC: ECC is off"),
        ([{}, {"ecc_uncorrected": 2**64 - 1}], "unknown ECC: the error counts could not be read in full: NoValue"),
        ([{"rows_failed": 1}, {}], "critical spare memory"),
        ([{"rows_pending": 1}, {}], "warning spare memory: remapped rows are pending"),
        ([{}, {"rows_uncorrected": 1, "rows_corrected": 2}], "warning spare memory: remapped rows rose by 3"),
        ([{"rows_uncorrected": 1}, {}], "note spare memory"),
        ([PAGES, {"pages_uncorrected": 1}], "warning spare memory: retired pages rose by 1"),
        ([PAGES, {"pages_pending": 1}], "warning spare memory: retired pages are pending"),
        *(([{}, {"xids": [xid]}, {}], f"critical Xid: 1 × Xid {xid}") for xid in CRITICAL_XIDS),
        ([{"recovery_action": 0}, {"xids": [154]}], "warning Xid: 1 × Xid 154"),
        ([{"recovery_action": 0}, {"xids": [154], "recovery_action": "Unknown"}], "critical Xid: 1 × Xid 154"),
        *(([{"recovery_action": action}, {}], "critical Xid: the driver asks for") for action in (1, 2, 4, 6, 7, 99)),
        ([{"recovery_action": 0}, {"recovery_action": 3}], "warning Xid: the driver asks for an end to peer-to-peer"),
        *(([{}, {"xids": [xid] * 1500}, {}], f"note Xid: 1500 × Xid {xid}") for xid in (13, 31, 43, 45)),
        *(([{}, {"xids": [xid]}], f"warning Xid: 1 × Xid {xid}") for xid in (63, 74, 109, 145, 999)),
        ([{"events": "NoPermission"}, {}], "unknown Xid: Xid events could not be read: NoPermission"),
        ([{"clock_events": 0x88}, {}, {}], "critical clocks: the power brake held the clocks down in 3 of 3"),
        ([{}, {"clock_events": 0x48}, {}, {}], "critical clocks: hardware thermal slowdown"),
        ([{"clock_events": mask} for mask in (0x88, 0x88, 0, 0x88)], "warning clocks: the power brake"),
        ([{"clock_events": 0x20}, {}, {}], "warning clocks: software thermal slowdown"),
        ([{"clock_events": 0x08}, {}, {}], "warning clocks: hardware slowdown in 3 of 3"),
        ([{}, {"power_brake": 1}], "warning clocks: the power brake held the clocks down between samples"),
        ([{}, {"hardware_thermal": 1}], "warning clocks: hardware thermal slowdown held the clocks down between"),
        ([{}, {"software_thermal": 1}], "warning clocks: software thermal slowdown held the clocks down between"),
        ([{}, {"thermal_violation": 1}], "warning clocks: software thermal slowdown held the clocks down between"),
        ([{"power_brake": "InvalidArgument"}, {}], "unknown clocks: the counters"),
        (
            [{}, {"temperature_c": 87}, {"temperature_c": 40}],
            "warning temperature: reached 87 °C; the card's operating",
        ),
        ([{}, {"temperature_c": 90}], "warning temperature: reached 90 °C; the card's slowdown"),
        ([{"operating_limit_c": 0, "slowdown_limit_c": 2**32 - 2}, {}], "unknown temperature"),
        ([{}, {"power_limit_mw": 500_000}, {"power_limit_mw": 700_000}], "warning power: the limit is 500 W"),
        ([BUSY | {"pcie_generation": 3}, {}, {}], "warning PCIe: Gen3 x16 under load, where Gen5 x16"),
        ([BUSY, {"pcie_width": 8}, {}, {}], "warning PCIe: Gen5 x8 under load"),
        ([{"pcie_generation": 1}, {}, {}], "unknown PCIe: Gen1 x16 of Gen5 x16, but not seen under load"),
        ([{"used_bytes": 2**30}, {}], "warning processes: others held 1024 MiB"),
        ([{"used_bytes": 2**30, "display_active": 1}, {}], "note processes: it drives a display"),
        ([{"mig_enabled": 1}, {}], "note MIG"),
        ([{}, all_sensors("GpuIsLost"), {}], "critical GPU: the GPU is lost"),
        ([{}, {"temperature_c": "ResetRequired"}], "critical GPU: the driver says"),
    ],
    ids=lambda value: value.partition(":")[0] if isinstance(value, str) else "",
)
def test_each_fault_is_one_finding(changes, expected, recorded):
    (line,) = finding_lines(recorded(card(*changes)))
    assert line.startswith(expected)


def test_an_xid_that_may_need_a_reset_is_critical_when_the_driver_asks_for_one(recorded):
    lines = finding_lines(recorded(card({"recovery_action": 0}, {"xids": [109, 154], "recovery_action": 1})))
    assert [line.partition(":")[0] for line in lines] == ["warning Xid", "warning Xid", "critical Xid"]


@pytest.mark.parametrize("driver", FIRST_COUNTER)
def test_the_slowdown_counters_are_those_of_the_driver_whatever_the_binding(driver, recorded, monkeypatch):
    for name in ("SW_THERM", "HW_THERM", "HW_POWER_BRAKE"):
        monkeypatch.delattr(f"pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_{name}_SLOWDOWN", raising=False)
    last = recorded(card(dict(zip(COUNTERS, (5, 6, 7), strict=True)), {}, driver=driver)).samples[-1]
    assert [last[name] for name in COUNTERS] == ([5, 6, 7] if FIRST_COUNTER[driver] else ["NotSupported"] * 3)


def test_every_mig_instance_gets_a_worker_though_cuda_lists_one(nvml, monkeypatch):
    one, two, whole = (f"{kind}-{uuid.UUID(int=number)}" for number, kind in enumerate(("MIG", "MIG", "GPU")))
    board = card({"mig_enabled": 1}, instances={0: 2, 3: 3})
    nvml(board, card(uuid=whole), *(card(uuid=name, of_board=0) for name in (one, two)))
    monkeypatch.setattr(driver, "visible_uuids", lambda: [two])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert find_device_refs("auto", "all") == [DeviceRef(0, two), DeviceRef(1, one), DeviceRef(2, whole)]
    for allowed, expected in ((f"{two},{one}", [two, one]), (two[:12], [two])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        assert [pin.uuid for pin in find_device_refs("auto", "all")] == expected
    monkeypatch.setattr(driver, "visible_uuids", lambda: [whole])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"1,{one},{two}")
    assert [pin.uuid for pin in find_device_refs("auto", "all")] == [whole, one, two]


def test_a_count_whose_start_is_unknown_has_not_risen(recorded):
    lines = finding_lines(recorded(card({"ecc_uncorrected": "NoPermission"}, {"ecc_uncorrected": 2})))
    assert [line.partition(":")[0] for line in lines] == ["warning ECC", "unknown ECC"]


def test_a_card_that_supports_nothing_is_unknown_on_every_topic(recorded):
    recording = recorded(card(all_sensors("NotSupported") | {"events": "NotSupported"}, {}))
    assert {line.partition(":")[0] for line in finding_lines(recording)} == {
        f"unknown {t}" for t in judgement.RULES if t not in ("MIG", "NVLink")
    }


def links(states, counters=("replays", "recoveries", "flit_crc")):
    """Makes the readings of links with no errors, from a digit for each state, or a dash for an absent link."""
    numbers = [-1 if state == "-" else int(state) for state in states]
    return {"nvlink_states": numbers} | {f"nvlink_{name}": [0] * len(states) for name in counters}


HGX, BLACKWELL = links("1" * 18), links("12" * 9, ("receive_errors", "recovery_events", "symbol_errors"))
ON_LINK_5 = [0] * 5 + [3] + [0] * 12


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {}], None),
        ([HGX, {}], None),
        ([BLACKWELL, {"nvlink_states": [2] * 18}], None),
        ([links("1"), {}], None),
        ([HGX | {"nvlink_replays": ON_LINK_5}, {}], None),
        ([HGX | {"nvlink_replays": ON_LINK_5}, HGX], None),
        ([links("0" * 18), HGX | {"nvlink_recoveries": ON_LINK_5}], None),
        ([links("0" * 12), {}], "note NVLink: none of its 12 links is active"),
        ([links("111100" * 3), {}], "note NVLink: 12 of its 18 links are active"),
        ([links("1111" + "0" * 8), {}], "note NVLink: 4 of its 12 links are active"),
        ([links("1110" + "1" * 14), {}], "critical NVLink: only 17 of its 18 links are active; down: link 3"),
        ([links("111-" + "1" * 14), {}], "critical NVLink: only 17 of its 18 links are active; down: link 3"),
        ([links("1" * 17 + "-"), {}], "critical NVLink: only 17 of its 18 links are active; down: link 17"),
        ([links("00" + "1" * 10), {}], "critical NVLink: only 10 of its 12 links are active; down: links 0, 1"),
        ([links("011100" + "111100" * 2), {}], "critical NVLink: only 11 of its 18"),
        ([links("1101"), {}], "warning NVLink: only 3 of its 4"),
        ([HGX, links("1" * 12 + "0" * 6)], "critical NVLink: links 12, 13, 14, 15, 16, 17 went down during the run"),
        ([HGX, links("-" * 18)], "critical NVLink: links 0, 1, 2"),
        ([HGX, {"nvlink_recoveries": ON_LINK_5}], "critical NVLink: recoveries rose by 3 on link 5"),
        ([HGX, {"nvlink_replays": ON_LINK_5}], "warning NVLink: replays rose by 3 on link 5"),
        ([HGX, {"nvlink_flit_crc": ON_LINK_5}], "warning NVLink: CRC errors in flow control rose by 3 on link 5"),
        ([BLACKWELL, {"nvlink_recovery_events": ON_LINK_5}], "critical NVLink: recoveries rose by 3 on link 5"),
        ([BLACKWELL, {"nvlink_symbol_errors": ON_LINK_5}], "warning NVLink: symbol errors rose by 3 on link 5"),
        ([links("1" * 18, counters=()), {}], "unknown NVLink: the links' error counts could not be read"),
        ([HGX, {"nvlink_replays": "Unknown"}], "unknown NVLink: the links' error counts could not be read in full"),
        ([{"nvlink_states": "NoPermission"}, {}], "unknown NVLink: the links' state could not be read: NoPermission"),
        ([links("1110" + "1" * 14) | {"mig_enabled": 1}, {}], "note MIG"),
    ],
)
def test_nvlinks_that_are_down_or_count_errors_show_and_unwired_ones_are_no_alarm(changes, expected, recorded):
    lines = finding_lines(recorded(card(*changes)))
    assert [line[: len(expected or "")] for line in lines] == ([expected] if expected else []), lines


def test_a_narrow_slot_is_not_a_bad_link(recorded, tmp_path):
    (place := tmp_path / "0000:1a:00.0" / "0000:1b:00.0").mkdir(parents=True)
    place.with_name("max_link_width").write_text("8\n")
    (tmp_path / "devices").mkdir()
    (tmp_path / "devices" / place.name).symlink_to(place)
    note = "note PCIe: the slot has 8 lanes, and the card 16"
    assert finding_lines(recorded(card(BUSY | {"pcie_width": 8}, {}, {}))) == [note]
    assert finding_lines(recorded(card(BUSY | {"pcie_width": 4}, {}, {})))[1].endswith("where Gen5 x8 is possible")


def test_a_mig_instance_is_not_condemned_for_what_may_be_its_neighbours(recorded):
    lines = finding_lines(recorded(card({}, {"ecc_uncorrected": 1, "xids": [94, 95]}, uuid="MIG-0")))
    assert [line.partition(":")[0] for line in lines] == ["warning Xid", "critical Xid", "warning ECC", "note MIG"]


def test_our_own_processes_are_never_others(recorded, monkeypatch):
    children = [subprocess.Popen(["sleep", "30"], start_new_session=apart) for apart in (False, True, False)]
    try:
        children[2].kill()
        children[2].wait()
        pids = [os.getpid(), *(child.pid for child in children)]
        assert finding_lines(recorded(card({}, {"pids": pids}))) == []
        assert finding_lines(recorded(card({"pids": pids[:3], "used_bytes": 2**32}, {}))) == []
        assert finding_lines(recorded(card({"pids": pids[3:]}, {})))[0].startswith(
            "warning processes: other processes were"
        )
        monkeypatch.setattr(os, "getpgrp", lambda: -1)
        (line,) = finding_lines(recorded(card({}, {"pids": pids[1:2]})))
        assert line == f"warning processes: other processes used the GPU: 1, such as PID {pids[1]}"
    finally:
        for child in children:
            child.kill()
            child.wait()


def test_in_a_container_only_what_was_there_first_is_another(recorded, monkeypatch):
    monkeypatch.setattr(processes, "_on_the_host", lambda: False)
    occupied = {"pids": [1, 4_000_000], "used_bytes": 2**32}
    assert finding_lines(recorded(card({}, occupied)))[0].startswith("unknown processes: the GPU was free at the start")
    assert finding_lines(recorded(card(occupied, {}, before_ours=False)))[0].startswith(
        "unknown processes: in a container"
    )
    assert finding_lines(recorded(card(occupied, {}))) == [
        "warning processes: other processes were on the GPU at the start: 2"
    ]


def test_an_error_in_a_rule_or_an_older_pynvml_costs_only_its_own_topic(recorded, monkeypatch):
    monkeypatch.setitem(judgement.RULES, "Xid", lambda recording: 1 / 0)
    monkeypatch.delattr("pynvml.nvmlDeviceGetPowerManagementDefaultLimit")
    found = findings_of("cuda0", recorded(card({}, {"ecc_uncorrected": 1})))
    assert [(f.topic, f.severity) for f in found] == [("Xid", "unknown"), ("ECC", "critical"), ("power", "unknown")]


def test_the_sampler_samples_until_it_is_ended_and_frees_its_events(nvml, monkeypatch):
    library, sampling = nvml(card({}, {"temperature_c": 95}, {"temperature_c": 40})), sampler.Sampler(0.001)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    sampling.add(["GPU-0"])
    deadline = time.monotonic() + 20
    while library.gpus[0].at < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
    sampling.end()
    (recording,) = sampling.recordings().values()
    assert (recording.before_ours, library.sets) == (True, {})
    assert finding_lines(recording)[0].startswith("warning temperature: reached 95")


@pytest.mark.parametrize("function", ["nvmlInitWithFlags", "nvmlDeviceGetTemperature", "nvmlEventSetFree"])
def test_a_call_that_blocks_does_not_hold_the_run_up(function, nvml, monkeypatch, h100):
    library, monitor, began = nvml(card()), HealthMonitor(), time.monotonic()
    library.blocked.add(function)
    monkeypatch.setattr(sampler, "TIMEOUT_S", 0.05)
    monitor.follow([h100])
    monitor.end()
    (finding,) = monitor.findings([h100])
    assert time.monotonic() - began < 10
    assert (finding.severity, finding.message.partition(": ")[2]) == ("unknown", "no answer in 0.05 s")


def test_a_lost_gpu_that_may_be_another_is_not_critical(nvml):
    library, sampling = nvml(card()), sampler.Sampler()
    library.refusals = dict.fromkeys(("nvmlDeviceGetHandleByUUID", "nvmlDeviceGetHandleByIndex_v2"), "GpuIsLost")
    sampling.add(["GPU-0", 0])
    sampling.end()
    by_uuid, by_index = sampling.recordings().values()
    assert [finding.severity for finding in findings_of("cuda0", by_uuid)] == ["warning", "unknown"]
    assert [finding.severity for finding in findings_of("cuda0", by_index, by_index=True)] == ["critical"]


@pytest.mark.parametrize(("cards", "severity"), [(1, "critical"), (2, "unknown")])
def test_a_vulkan_adapter_is_watched_if_its_name_tells_the_card(cards, severity, nvml):
    nvml(*[card({}, {"xids": [79]})] * cards)
    devices, monitor = [Device("vulkan", Hardware(f"{HEALTHY['name']}, Vulkan"), 0)], HealthMonitor()
    monitor.follow(devices)
    monitor.end()
    assert [(finding.device, finding.severity) for finding in monitor.findings(devices)] == [("vulkan0", severity)]


@pytest.fixture
def audited(nvml, monkeypatch, tmp_path, h100):
    """Make the record of a run of one test, during which the card's readings get this change."""

    def run(change, verdict=Verdict.CONFORMS, status=0):
        nvml(card({}, change))
        monkeypatch.setattr(driver, "visible_uuids", lambda: ["GPU-0"])
        recorder = RunRecorder(Settings(Level.STANDARD, 0, None, tmp_path / "results.json", None, ()))
        option, plugins = SimpleNamespace(device="auto", gpus=None), SimpleNamespace(get_plugin={}.get)
        session = SimpleNamespace(config=SimpleNamespace(option=option, pluginmanager=plugins, add_cleanup=id))
        recorder.pytest_sessionstart(session)
        recorder.add_tests(CollectedTests((h100,), {}, (CheckRecord("tests/test_a.py::test_a", verdict, "cuda0"),)))
        list(recorder.pytest_sessionfinish(session, status))
        record = read_run(tmp_path)
        assert session.exitstatus == record.exit_code
        return record

    return run


@pytest.mark.parametrize(
    ("change", "verdict", "status", "code"),
    [
        ({}, Verdict.CONFORMS, 0, ExitCode.CONFORMS),
        ({"ecc_corrected": 1, "xids": [31], "temperature_c": "Unknown"}, Verdict.CONFORMS, 0, ExitCode.CONFORMS),
        ({"xids": [48]}, Verdict.CONFORMS, 0, ExitCode.UNFIT),
        ({"xids": [48]}, Verdict.NO_BASELINE, 0, ExitCode.UNFIT),
        ({"xids": [48]}, Verdict.NOT_APPLICABLE, 0, ExitCode.UNFIT),
        ({"xids": [48]}, Verdict.FAILED, 0, ExitCode.FAILED),
        ({"xids": [48]}, Verdict.NOT_RUN, 2, ExitCode.INTERRUPTED),
    ],
)
def test_only_a_critical_finding_changes_the_exit_code(change, verdict, status, code, audited):
    run = audited(change, verdict, status)
    assert (run.exit_code, len(run.health)) == (code, len(change))


def test_a_critical_finding_is_in_every_report_as_text(audited, tmp_path):
    healthy, run = audited({}), audited({"xids": [48]})
    assert verdict_lines(healthy)[-1].split() == ["Health", "nothing", "found"]
    run = replace(run, health=(replace(run.health[0], next_step="<b>\x1b"),))
    assert verdict_lines(run)[-2:] == [
        "Health         critical: cuda0, Xid: 1 × Xid 48: a double-bit ECC error",
        "                 next: <b>\\x1b",
    ]
    assert b"Xid 48" in junit_xml(run)
    assert "Xid 48" in as_markdown(compare_runs(healthy, run), everything=False)
    write_json(tmp_path / "results.json", run)
    write_page([tmp_path], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("critical fault of cuda0", "Xid 48", "Next: &lt;b&gt;"))
