"""Timing one back end after another.

Each but the CPU has a process of its own, so that a driver that crashes takes no finished figure with it.
"""

import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from gpuconform.core.files import write_atomically
from gpuconform.device.discovery import Device
from gpuconform.device.processes import end_spares, in_fresh_process, start_spares
from gpuconform.profile.spiking import plan as profile
from gpuconform.profile.spiking.figures import BackEnd
from gpuconform.profile.spiking.plan import KERNEL_TIMES, Built, Plan, failure_of, time_back_end
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.network import bench
from gpuconform.workloads.spiking.simulation import Simulation

CORES_TO_SPARE_FROM = 8


def time_back_ends(
    devices: Sequence[Device], networks: Sequence[str], trials: int, announce: Callable[[str], None]
) -> Iterator[BackEnd]:
    """The last device is the CPU. Numba's compiler takes longer than a GPU's timing, so it runs meanwhile if it can."""
    *others, cpu = devices
    with ThreadPoolExecutor(1) as background:
        prepared = background.submit(_prepare_cpu, networks)
        if not (all(device.is_gpu for device in others) and len(os.sched_getaffinity(0)) >= CORES_TO_SPARE_FROM):
            wait([prepared])
        start_spares(len(others), [profile.__name__])
        try:
            for device in others:
                yield _in_a_fresh_process(device, Plan(networks, trials), announce)
        finally:
            end_spares()
    yield time_back_end(cpu, Plan(networks, trials, peer=bool(others)), announce, built=prepared.result())


def _prepare_cpu(networks: Sequence[str]) -> Built:
    built = profile.build(networks)
    # Whatever fails here will do so again, and be reported, when it is timed.
    with suppress(Exception):
        Simulation(tiny := bench(1), HostEngine).trial(tiny.pattern())
    return built


def _in_a_fresh_process(device: Device, plan: Plan, announce: Callable[[str], None]) -> BackEnd:
    with tempfile.TemporaryDirectory(prefix="gpuconform-") as folder:
        path = Path(folder) / "back-end.pickle"
        _keep(path, BackEnd(device, str(device.hardware)))
        try:
            return in_fresh_process(time_back_end, device, plan, announce, functools.partial(_keep, path))
        except Exception as error:
            kept: BackEnd = pickle.loads(path.read_bytes())
            lost = [name for name in plan.networks if name not in (*kept.runs, *kept.failures)]
            kept.failures |= dict.fromkeys(lost or [KERNEL_TIMES], failure_of(error))
            return kept


def _keep(path: Path, back_end: BackEnd) -> None:
    write_atomically(path, pickle.dumps(back_end))
