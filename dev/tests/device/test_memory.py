"""The meters, the VRAM footprint, and the fresh process that it runs in on a GPU."""

import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive
from gpuconform.device import processes
from gpuconform.measure import driver_memory
from gpuconform.measure.memory import metered
from gpuconform.measure.readings import ALLOCATOR, NVML
from gpuconform.workloads.vram import SLOW_IMPORTS
from gpuconform.workloads.vram.model import build_model
from gpuconform.workloads.vram.phi import footprint
from gpuconform.workloads.vram.phi.case import PARTS, models


def test_live_tensors_counts_each_storage_once_until_it_is_freed(cpu):
    with metered(cpu) as meter:
        kept = torch.zeros(1000)
        view = kept[10:]
        torch.ones(500)
        del kept
        assert (meter.peak(), meter.settled()) == ({ALLOCATOR: 6000}, {ALLOCATOR: 4000})
        del view
        assert meter.settled() == {ALLOCATOR: 0}


def test_phi_has_the_published_number_of_parameters(h100):
    (case,) = models(h100, Level.STANDARD)
    built = sum(parameter.numel() for parameter in build_model(case.settings, torch.device("meta")).parameters())
    assert built == case.closed_forms(0)["gradients"] // 4 == 1_418_270_720


def test_a_fresh_process_measures_the_same_as_this_one(cpu):
    (case,) = models(cpu, Level.STANDARD)
    processes.start_spares([{}], SLOW_IMPORTS)
    there = processes.in_fresh_process(footprint.footprint_here, case, cpu)
    assert there == footprint.measure_footprint(case, cpu)
    assert set(there.parts) == {*PARTS, "leftover"}
    peaks = [there.bytes_of(part, ALLOCATOR) for part in ("peak_step1", "peak_step2")]
    assert 0 < peaks[1] - peaks[0] <= there.bytes_of("optimizer_state", ALLOCATOR)


def test_nvml_is_not_trusted_when_another_process_moved_memory(h100, monkeypatch):
    readings = iter([0])
    monkeypatch.setattr(driver_memory.nvml, "used_bytes", lambda uuid: next(readings, 2**26))
    monkeypatch.setattr(driver_memory, "RELEASE_WAIT_S", 0.1)
    monkeypatch.setattr(footprint, "require_free_memory", lambda *_: None)
    parts = {"context": {ALLOCATOR: 0, NVML: 5}, "weights": {ALLOCATOR: 4, NVML: 9}}
    monkeypatch.setattr(footprint, "in_fresh_process_with", lambda *_: footprint.Footprint(parts, 0))
    measured = footprint.measure_footprint(*models(h100, Level.STANDARD), h100)
    assert measured.bytes_of("weights", ALLOCATOR) == 4
    with pytest.raises(BusyOrThrottled, match=r"\+64 MiB"):
        measured.bytes_of("weights", NVML)


def test_an_unreadable_meter_is_not_a_pass():
    with pytest.raises(Inconclusive):
        footprint.Footprint({"weights": {ALLOCATOR: 4}}, 0).bytes_of("weights", NVML)
