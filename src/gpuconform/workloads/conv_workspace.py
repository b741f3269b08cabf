"""Checks the GPU memory of our own convolutions against the workspace that each declares."""

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.measure.allocations import track_allocations
from gpuconform.measure.usage import usage_of
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.conv2d.case import ConvCase, random_inputs
from gpuconform.operators.conv2d.layers import SMOKE_LAYERS, checked_cases
from gpuconform.operators.subjects import Subject

METERED_BATCHES = (1, 8)


def metered_cases(device: Device, level: Level) -> list[ConvCase]:
    cases = checked_cases(device, level) if level > Level.SMOKE else []
    return [case for case in cases if case.name in SMOKE_LAYERS and case.batch in METERED_BATCHES]


def within_workspace(subject: Subject, case: ConvCase, device: Device) -> list[Finding]:
    subject.require_support(case)
    algorithm = subject.function
    assert isinstance(algorithm, ConvAlgorithm)
    with track_allocations(device) as tracker:
        inputs = random_inputs(case, subject.dtype, RandomSource(0, case, device.torch))
        # cuBLAS takes its own workspace in the first call, and keeps it.
        algorithm(*inputs)
        y, usage = usage_of(lambda: algorithm(*inputs), tracker)
    declared_bytes = algorithm.workspace_bytes(case, subject.dtype)
    return [usage.keeps("output", y.nbytes), usage.peaks_within("workspace and output", declared_bytes + y.nbytes)]
