"""Reading a process's memory from NVML, on a GPU that only computes and on one that has a desktop."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from gpuconform.core.outcomes import BusyOrThrottled, Inconclusive, NotApplicable
from gpuconform.device import nvml
from gpuconform.measure import driver_memory
from gpuconform.measure.driver_memory import DriverMemory, OtherProcesses

MIB = 2**20
WORKER, DESKTOP, ON_THE_HOST = -1, -2, -3


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for NVML. `compute` and `graphics` have each process's MiB, which it tells only if `sized`."""
    state = SimpleNamespace(compute={WORKER: 500}, graphics={}, display=0, sized=True)

    def listed(processes):
        sizes = {pid: size * MIB if state.sized else None for pid, size in processes.items()}
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in sizes.items()]

    functions = {
        "GetHandleByUUID": lambda uuid: uuid,
        "GetMemoryInfo": lambda *_: SimpleNamespace(used=sum((state.graphics | state.compute).values()) * MIB),
        "GetComputeRunningProcesses": lambda _: listed(state.compute),
        "GetGraphicsRunningProcesses": lambda _: listed(state.graphics),
        "GetDisplayActive": lambda _: state.display,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", function)
    monkeypatch.setattr(nvml, "_start", lambda: None)
    monkeypatch.setattr(nvml, "_board", lambda uuid: uuid)
    monkeypatch.setattr(driver_memory, "RELEASE_WAIT_S", 0)
    return state


@pytest.mark.parametrize("pid", [os.getpid(), ON_THE_HOST], ids=["own PID", "in a container"])
@pytest.mark.parametrize("display", [1, 0], ids=["drives the screen", "draws for another GPU's"])
@pytest.mark.parametrize("drift_mib", [4, -8, 300])
def test_a_desktop_neither_makes_the_gpu_unfit_nor_hides_a_leak(gpu, h100, pid, display, drift_mib):
    gpu.display, gpu.graphics = display, {DESKTOP: 400}
    others, memory = OtherProcesses(h100), DriverMemory(h100)
    gpu.compute[pid] = 600
    assert memory.taken_bytes() == 600 * MIB
    gpu.graphics[DESKTOP] += drift_mib
    assert memory.taken_bytes() == 600 * MIB
    gpu.compute[pid] += 8
    assert memory.taken_bytes() == 608 * MIB
    del gpu.compute[pid]
    assert others.disturbance(was_read=True) is None


@pytest.mark.parametrize("graphics", [{}, {WORKER: 500}], ids=["no graphics", "the suite's Vulkan"])
def test_without_a_desktop_the_whole_gpu_is_read_and_a_drift_is_unfit(gpu, h100, graphics):
    gpu.sized, gpu.graphics = False, graphics
    others, memory = OtherProcesses(h100), DriverMemory(h100)
    gpu.compute[ON_THE_HOST] = 600
    assert memory.taken_bytes() == 600 * MIB
    del gpu.compute[ON_THE_HOST]
    assert others.disturbance(was_read=True) is None
    gpu.compute[WORKER] += 4
    assert isinstance(others.disturbance(was_read=True), BusyOrThrottled)


@pytest.mark.parametrize("display", [0, 1])
def test_the_next_measurement_waits_until_the_driver_has_freed_the_last(gpu, h100, display, monkeypatch):
    gpu.display = display
    others = OtherProcesses(h100)
    gpu.compute[ON_THE_HOST] = 600
    monkeypatch.setattr(driver_memory, "RELEASE_WAIT_S", 60)
    monkeypatch.setattr(driver_memory.time, "sleep", lambda _: gpu.compute.pop(ON_THE_HOST))
    assert others.disturbance(was_read=True) is None
    assert ON_THE_HOST not in gpu.compute


def test_a_desktop_whose_driver_gives_no_sizes_leaves_the_meter_not_applicable(gpu, h100):
    gpu.display, gpu.sized = 1, False
    others, memory = OtherProcesses(h100), DriverMemory(h100)
    gpu.compute[os.getpid()] = 600
    assert memory.taken_bytes() is None
    assert isinstance(others.disturbance(was_read=False), NotApplicable)


def test_of_two_new_processes_in_a_container_neither_is_taken_for_ours(gpu, h100):
    gpu.display = 1
    memory = DriverMemory(h100)
    gpu.compute |= {ON_THE_HOST: 600, ON_THE_HOST - 1: 50}
    assert memory.taken_bytes() is None


def test_a_gpu_that_nvml_cannot_read_is_inconclusive(gpu, h100, monkeypatch):
    others = OtherProcesses(h100)
    monkeypatch.setattr(nvml, "used_bytes", lambda uuid: None)
    assert isinstance(others.disturbance(was_read=True), Inconclusive)
    assert isinstance(OtherProcesses(h100).disturbance(was_read=False), Inconclusive)
