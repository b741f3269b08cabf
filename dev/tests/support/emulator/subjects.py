"""Registers our CUDA kernels as emulated CPU subjects, for `--kernels`. See docs/contributing/tests.md."""

from dataclasses import replace

from emulator import as_subject, packed_for_the_host
from gpuconform.built_in import our_convolutions, our_quantized_gemms
from gpuconform.core.levels import Level
from gpuconform.device.discovery import cpu_device
from gpuconform.kernels.qgemm.hopper import NarrowOrWgmma
from gpuconform.kernels.qgemm.plans import NARROW_ROWS
from gpuconform.operators.subjects import register


def why_not_narrow(case):
    return None if case.m <= NARROW_ROWS else "wgmma.cu is not emulated"


for subject in our_convolutions(cpu_device(), Level.DEEP):
    register(as_subject(subject))

for subject in our_quantized_gemms(cpu_device(), Level.DEEP):
    if subject.name in ("gemv", "gemm", "dequant", "auto"):
        narrow, others = subject.name == "auto", subject.supports
        register(
            replace(
                subject,
                name=f"emulated.{'narrow' if narrow else subject.name}",
                function=packed_for_the_host(NarrowOrWgmma if narrow else subject.function),
                supports=(lambda case, others=others: why_not_narrow(case) or others(case)) if narrow else others,
                devices=("cpu",),
                timed=False,
                level=Level.SMOKE,
                cpu_level=Level.SMOKE,
            )
        )
