"""Registers our CUDA kernels as emulated CPU subjects, for `--kernels`. See docs/contributing/tests.md."""

from dataclasses import replace

from emulator import as_subject, packed_for_the_host
from gpuconform.built_in import our_convolutions, our_quantized_gemms
from gpuconform.core.levels import Level
from gpuconform.device.discovery import cpu_device
from gpuconform.kernels.qgemm.hopper import NarrowOrWgmma
from gpuconform.operators.subjects import register

for subject in our_convolutions(cpu_device(), Level.DEEP):
    register(as_subject(subject))

for subject in our_quantized_gemms(cpu_device(), Level.DEEP):
    kernel = NarrowOrWgmma if subject.name == "auto" else subject.function
    levels = {"level": Level.SMOKE, "cpu_level": Level.SMOKE}
    emulated = {"name": f"emulated.{subject.name}", "function": packed_for_the_host(kernel), "devices": ("cpu",)}
    register(replace(subject, timed=False, **emulated, **levels))
