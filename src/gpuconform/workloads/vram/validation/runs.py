"""Predicts jobs, and measures those that fit the GPU's free memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from gpuconform.core.outcomes import CheckSkipped
from gpuconform.device.discovery import Device
from gpuconform.device.processes import pool_without_gpus
from gpuconform.workloads.vram.free_memory import CONTEXT_HEADROOM_BYTES, memory_shortage
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.measurement import JobMeasurement, measure, measure_all
from gpuconform.workloads.vram.prediction.predict import Prediction, predict
from gpuconform.workloads.vram.prediction.target_gpu import target_gpu_of
from gpuconform.workloads.vram.validation.jobs import MANY_STEPS
from gpuconform.workloads.vram.validation.judgement import MemoryPair

PREDICTING_PROCESSES = 2
"""Each spends seconds on imports, and the other tests need the cores."""

_predicted: dict[tuple[Job, Device], Future[Prediction]] = {}


@contextmanager
def predicting(jobs: Sequence[Job], device: Device) -> Iterator[None]:
    """Predict a GPU's jobs in the background, so that the GPU need not wait for that. Measure them inside."""
    gpu, pool = target_gpu_of(device.torch), pool_without_gpus(PREDICTING_PROCESSES)
    try:
        _predicted.update({(job, device): pool.submit(predict, job, gpu) for job in jobs})
        yield
    finally:
        pool.abandon()


def predict_and_measure(jobs: Sequence[Job], device: Device) -> dict[Job, MemoryPair | BaseException]:
    """What goes wrong with one job is its result, and spares the others."""
    if not device.is_gpu:
        return {job: MemoryPair(measure(job, device), predict(job, None), exact=True) for job in jobs}
    pending = {job: _predicted[job, device] for job in jobs}
    problems = {job: one.exception() or shortage_for(job, one.result(), device) for job, one in pending.items()}
    results: dict[Job, MemoryPair | BaseException] = {job: problem for job, problem in problems.items() if problem}
    fitting = [job for job in jobs if job not in results]
    for job, one in zip(fitting, measure_all(fitting, device), strict=True):
        results[job] = one if isinstance(one, Exception) else MemoryPair(one, pending[job].result(), exact=False)
    return results


def measure_long(job: Job, device: Device, loading: str) -> JobMeasurement:
    """Measures MANY_STEPS in a process of its own, so that what NVML shows depends on no other job."""
    if device.is_gpu and (problem := shortage_for(job, _predicted[job, device].result(), device)):
        raise problem
    return measure(job, device, MANY_STEPS, loading)


def shortage_for(job: Job, predicted: Prediction, device: Device) -> CheckSkipped | None:
    return memory_shortage(job.id, predicted.reserved_bytes + CONTEXT_HEADROOM_BYTES, device)
