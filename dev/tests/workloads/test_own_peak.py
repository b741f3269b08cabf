"""With no baseline, a healthy card's products and transfers pass, and those at half speed fail."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import emulator
import pynvml
import pytest
import torch

from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.device import attributes, errors, nvml
from gpuconform.device.architectures import architecture_named
from gpuconform.device.discovery import Device, Hardware
from gpuconform.mutants.ceilings import at_half_speed
from gpuconform.workloads.ceilings import judgement
from gpuconform.workloads.ceilings.cases import ON_A_GPU
from gpuconform.workloads.ceilings.load import SustainedTiming
from gpuconform.workloads.ceilings.peaks import check_against_peak
from gpuconform.workloads.ceilings.work import Read

CEILINGS = {ceiling.id.removeprefix("matrix-"): ceiling for ceiling in ON_A_GPU}
MEASURED_ON_AN_H200 = {"host-to-device": 43.0, "device-to-host": 38.5, "fp64": 62.8, "fp32": 51.4}
MEASURED_ON_AN_H200 |= {"tf32": 451.5, "fp16": 834.4, "bf16": 813.5}
POWER_CAP, THERMAL = 0x04, 0x20


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An H200 in a virtual machine, whose attributes a test may change. `judge` takes the rates of its attempts."""
    card = SimpleNamespace(model="NVIDIA H200", mig=None, capability=(9, 0), multiprocessors=132, c2c=(0, 0, 0))
    card.cuda = {"CLOCK_RATE": 1_980_000, "INTEGRATED": 0, "PCI_DOMAIN_ID": 0, "PCI_BUS_ID": 27, "PCI_DEVICE_ID": 0}
    card.nvml = {"ClockInfo": 1980, "CurrentClocksEventReasons": 0, "CurrPcieLinkWidth": 16, "MaxPcieLinkWidth": 16}
    card.nvml |= {"MaxPcieLinkGeneration": 5, "EnforcedPowerLimit": 700_000, "PowerManagementDefaultLimit": 700_000}

    def read(name):
        if card.nvml[name] is None:
            raise pynvml.NVMLError_NotSupported
        return card.nvml[name]

    def fields(board, ids):
        values = dict(zip((170, 171, 172), card.c2c, strict=True))
        return [SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=values[one])) for one in ids]

    def judge(name, *rates):
        device, ceiling = Device("cuda", Hardware(card.model, card.mig), 0, "GPU-0"), CEILINGS[name]
        loads = (SustainedTiming(ceiling.rate(1) / rate, (attributes.clock_state_of(device),)) for rate in rates * 3)
        with emulator.emulated(card.capability, card.multiprocessors):
            return check_against_peak(ceiling, device, lambda _: next(loads), lambda note: None)

    for name in card.nvml:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, name=name: read(name))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetFieldValues", fields)
    monkeypatch.setattr(nvml, "_start", lambda: None)
    monkeypatch.setattr(nvml, "_board", lambda uuid: None)
    monkeypatch.setattr(errors, "bytes_held_by_others", lambda: 0)
    monkeypatch.setattr(attributes, "_attribute", lambda name, device: card.cuda[name])
    monkeypatch.setattr(attributes, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(attributes, "CPU_INFO", tmp_path / "cpuinfo")
    attributes.CPU_INFO.write_text("flags : fpu hypervisor")
    card.judge = judge
    return card


@pytest.mark.parametrize(("name", "rate"), MEASURED_ON_AN_H200.items())
def test_an_h200_passes_and_fails_at_half_of_its_rate(card, name, rate):
    assert card.judge(name, rate).failure is None
    assert card.judge(name, rate / 2, rate / 2, rate).failure is None
    assert "of the peak" in card.judge(name, rate / 2).failure
    assert card.judge(name, float("nan")).failure


@pytest.mark.parametrize(
    ("model", "name", "multiprocessors", "boost_mhz", "precision", "tflop_per_s"),
    [
        ("Tesla T4", "sm_75", 40, 1590, "fp16", 65),
        ("NVIDIA GeForce RTX 2080 Ti", "sm_75", 68, 1545, "fp16", 53.8),
        ("NVIDIA A100-SXM4-80GB", "sm_80", 108, 1410, "bf16", 312),
        ("NVIDIA A100-SXM4-80GB", "sm_80", 108, 1410, "fp64", 19.5),
        ("NVIDIA A10", "sm_86", 72, 1695, "fp16", 125),
        ("NVIDIA A10G", "sm_86", 80, 1710, "fp16", 70),
        ("NVIDIA GeForce RTX 3090", "sm_86", 82, 1695, "tf32", 35.6),
        ("NVIDIA GeForce RTX 4090", "sm_89", 128, 2520, "bf16", 165.2),
        ("NVIDIA L4", "sm_89", 58, 2040, "fp16", 121),
        ("NVIDIA L40", "sm_89", 142, 2490, "fp16", 181),
        ("NVIDIA L40S", "sm_89", 142, 2520, "fp16", 362),
        ("NVIDIA H200", "sm_90", 132, 1830, "fp16", 989),
        ("NVIDIA H200", "sm_90", 132, 1980, "fp64", 67),
        ("NVIDIA H20", "sm_90", 78, 1830, "fp16", 148),
        ("NVIDIA B200", "sm_100", 148, 1965, "fp64", 37),
        ("NVIDIA GeForce RTX 5090", "sm_120", 170, 2407, "bf16", 209.5),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "sm_120", 188, 2617, "bf16", 503.8),
    ],
)
def test_the_table_gives_the_datasheets_peak(model, name, multiprocessors, boost_mhz, precision, tflop_per_s):
    operations = architecture_named(name).operations_per_clock(precision, model)
    assert multiprocessors * operations * boost_mhz / 1e6 == pytest.approx(tflop_per_s, rel=0.02)


def test_only_the_power_cap_excuses_a_low_clock_and_only_as_far_as_the_limit_explains(card):
    card.nvml |= {"ClockInfo": 990}
    assert "the clock was 990 MHz of the rated 1,980" in card.judge("fp16", 390).failure
    card.nvml |= {"CurrentClocksEventReasons": POWER_CAP}
    assert card.judge("fp16", 390).failure
    card.nvml |= {"EnforcedPowerLimit": 300_000}
    assert card.judge("fp16", 390).failure is None
    assert card.judge("fp16", 535 / 2).failure


def test_a_small_card_may_run_at_its_base_clock(card):
    card.model, card.capability, card.multiprocessors, card.cuda["CLOCK_RATE"] = "Tesla T4", (7, 5), 40, 1_590_000
    card.nvml |= {"EnforcedPowerLimit": 70_000, "PowerManagementDefaultLimit": 70_000}
    card.nvml |= {"ClockInfo": 585, "CurrentClocksEventReasons": POWER_CAP}
    assert (card.judge("fp16", 20).failure, bool(card.judge("fp16", 10).failure)) == (None, True)
    for lacking in ("tf32", "bf16"):
        with pytest.raises(NotApplicable, match=f"sm_75 has no {lacking}"):
            card.judge(lacking)
    card.model = "NVIDIA GeForce GTX 1660"
    with pytest.raises(NotApplicable, match="no tensor cores"):
        card.judge("fp16")


def test_a_mig_instance_is_held_to_its_own_multiprocessors(card):
    card.mig, card.multiprocessors = "1g.18gb", 16
    assert (card.judge("fp16", 100).failure, bool(card.judge("fp16", 50).failure)) == (None, True)
    with pytest.raises(NotApplicable, match="MIG"):
        card.judge("host-to-device")


def test_what_cannot_be_judged_is_neither_a_pass_nor_a_failure(card, monkeypatch):
    with pytest.raises(Inconclusive, match="not this card's peak"):
        card.judge("fp16", 2000)
    card.nvml |= {"CurrentClocksEventReasons": THERMAL | POWER_CAP, "ClockInfo": 900}
    with pytest.raises(BusyOrThrottled, match="thermal"):
        card.judge("fp16", 400)
    card.nvml = dict.fromkeys(card.nvml)
    assert card.judge("fp16", 834).failure is None
    with pytest.raises(Inconclusive, match="power cap"):
        card.judge("fp16", 400)
    with pytest.raises(Inconclusive, match="generation"):
        card.judge("host-to-device", 43)
    monkeypatch.setattr(errors, "bytes_held_by_others", lambda: 2**36)
    with pytest.raises(BusyOrThrottled, match="other processes"):
        card.judge("fp16", 400)
    card.capability = (13, 0)
    with pytest.raises(Inconclusive, match="sm_130 is unknown"):
        card.judge("fp16")


def test_a_link_is_as_fast_as_its_slowest_real_port(card, tmp_path):
    folder = tmp_path / "pci0000:00"
    for name, speed, lanes in (("0000:00:01.0", "8.0 GT/s PCIe", 16), ("0000:1b:00.0", "32.0 GT/s PCIe", 16)):
        (folder := folder / name).mkdir(parents=True)
        (folder / "max_link_speed").write_text(f"{speed}\n")
        (folder / "max_link_width").write_text(f"{lanes}\n")
    (tmp_path / folder.name).symlink_to(folder)
    assert card.judge("host-to-device", 12).failure is None
    assert "PCIe x16 at 8 GT/s (15.8 GB/s)" in card.judge("host-to-device", 6).failure
    # These rates show that the slow port is made up.
    assert card.judge("host-to-device", 43).failure is None
    assert "PCIe x16 at 32 GT/s (63.0 GB/s)" in card.judge("host-to-device", 21.5).failure

    (folder.parent / "max_link_speed").write_text("32.0 GT/s PCIe\n")
    card.nvml |= {"CurrPcieLinkWidth": 8}
    assert card.judge("host-to-device", 21.5).failure is None
    attributes.CPU_INFO.write_text("flags : fpu")
    assert "PCIe x16 at 32 GT/s (63.0 GB/s)" in card.judge("host-to-device", 21.5).failure


def test_the_transfers_of_a_host_are_timed_one_at_a_time(cpu, monkeypatch, tmp_path):
    spans, checked = [], []

    def timed(*_):
        started = time.monotonic()
        time.sleep(0.1)
        spans.append((started, time.monotonic()))
        return SimpleNamespace(median_us=1.0)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    monkeypatch.setattr(judgement, "time_calls", timed)
    monkeypatch.setattr(judgement, "steady_load", timed)
    meter, small = (
        judgement.CeilingMeter(cpu, checked.extend, print),
        replace(CEILINGS["host-to-device"], size_bytes=64),
    )
    with ThreadPoolExecutor() as workers:
        list(workers.map(lambda measure: measure(small), (meter.time, meter.load)))
    (_, first_end), (second_start, _) = sorted(spans)
    assert first_end <= second_start
    assert [finding.check for finding in checked if finding.remark] == ["GB/s"]


def test_an_active_c2c_link_takes_the_place_of_pcie(card):
    card.c2c = (10, 0, 44_712)
    assert card.judge("host-to-device", 43).failure is None
    card.c2c = (10, 1, 44_712)
    assert "10 NVLink-C2C links (447.1 GB/s)" in card.judge("host-to-device", 43).failure


def test_the_mutant_does_the_work_twice(cpu, monkeypatch):
    read, calls = replace(CEILINGS["memory-read"], size_bytes=2**16), []
    monkeypatch.setattr(torch, "sum", lambda *arguments, **options: calls.append(1))
    with at_half_speed(read, cpu):
        Read.work(read, cpu.torch, 0).call()
    assert len(calls) == 2
