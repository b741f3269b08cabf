"""Registers the built-in subjects on import, and decides their order and how much of the suite each one meets."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import gpuconform.kernels.conv.subjects
import gpuconform.kernels.qgemm.subjects
import gpuconform.operators.attention.subjects
import gpuconform.operators.language.attention_subjects
import gpuconform.operators.language.subjects
import gpuconform.operators.quantized_gemm.subjects  # noqa: F401
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.kernels.qgemm.linear import ENTRY_POINT, KERNELS
from gpuconform.operators.conv2d import subjects as conv2d
from gpuconform.operators.subjects import Subject, register, registered, unregister

SMOKE, STANDARD, DEEP = Level.SMOKE, Level.STANDARD, Level.DEEP


@dataclass(frozen=True)
class Coverage:
    """The fields of `Subject` that the suite sets for a built-in one, to keep a run short."""

    level: Level
    cpu_level: Level = SMOKE
    timed: bool = True
    case_stride: int = 1
    strength: int = 2


TUNED = Coverage(STANDARD, cpu_level=DEEP)
UNTIMED = Coverage(STANDARD, timed=False)
UNTIMED_DEEP_ON_CPU = Coverage(STANDARD, cpu_level=DEEP, timed=False)
UNTIMED_DEEP = Coverage(DEEP, cpu_level=DEEP, timed=False)

COVERAGE = {
    "conv": {
        "direct-fp32": Coverage(SMOKE),
        "im2col-fp32": Coverage(SMOKE),
        "fft-fp32": Coverage(SMOKE),
        "winograd-fp32": Coverage(SMOKE),
        # torch takes some tens of milliseconds to pick cuDNN's plans for a new shape.
        "cudnn-*": Coverage(SMOKE, case_stride=2),
        "torchfft-fp32": UNTIMED,
        "cudnn.*": UNTIMED,
        "direct.tiled-fp32": TUNED,
        "fft.fused-fp32": TUNED,
        "winograd4-fp32": TUNED,
        "direct.tiled.portable-fp32": UNTIMED_DEEP,
        "*.rotating-fp32": UNTIMED_DEEP,
        "implicit-fp16": TUNED,
        "implicit.rotating-fp16": UNTIMED_DEEP,
        "implicit.portable-fp16": UNTIMED_DEEP,
        "implicit-bf16": UNTIMED_DEEP_ON_CPU,
        "implicit.portable-bf16": UNTIMED_DEEP,
    },
    # The standard level meets every kernel and every format, and the deep level every pair of them. On the CPU the
    # standard level meets every packed layout, since the CPU implementations differ in little else.
    "qgemm": {
        "auto-fp16": Coverage(STANDARD, cpu_level=STANDARD, timed=False),
        "gemv-fp16": Coverage(SMOKE),
        "gemm-fp16": Coverage(SMOKE),
        "wgmma-fp16": UNTIMED_DEEP_ON_CPU,
        "dequant-fp16": UNTIMED_DEEP_ON_CPU,
        "auto-bf16": UNTIMED_DEEP_ON_CPU,
        "torch-bf16": UNTIMED,
        "gemv-bf16": UNTIMED_DEEP,
        "gemm-bf16": UNTIMED_DEEP,
        "wgmma-bf16": UNTIMED_DEEP,
        "dequant-bf16": UNTIMED_DEEP,
        "auto-int8-fp16": UNTIMED_DEEP,
        "gemv-int8-fp16": UNTIMED_DEEP,
        "gemm-int8-fp16": UNTIMED_DEEP_ON_CPU,
        "wgmma-int8-fp16": UNTIMED_DEEP,
        "dequant-int8-fp16": UNTIMED_DEEP,
        "torch-int8-fp16": UNTIMED,
        "auto-int8-bf16": UNTIMED_DEEP,
        "gemv-int8-bf16": UNTIMED_DEEP_ON_CPU,
        "gemm-int8-bf16": UNTIMED_DEEP,
        "wgmma-int8-bf16": Coverage(STANDARD, cpu_level=STANDARD, timed=False),
        "dequant-int8-bf16": UNTIMED_DEEP,
    },
    "attention": {
        "sdpa.math-*": Coverage(STANDARD),
        "sdpa.flash-fp16": Coverage(DEEP),
        "sdpa.flash-bf16": Coverage(STANDARD),
        "sdpa.efficient-fp32": Coverage(STANDARD, strength=3),
        "sdpa.efficient-fp16": Coverage(DEEP, strength=3),
        "sdpa.efficient-bf16": Coverage(STANDARD, strength=3),
        # cuDNN compiles for up to a second on meeting a new shape, and torch prefers it on Hopper.
        "sdpa.cudnn-fp16": Coverage(DEEP, case_stride=8),
        "sdpa.cudnn-bf16": Coverage(STANDARD, case_stride=8),
        "sdpa.default-bf16": Coverage(STANDARD, case_stride=8),
    },
}
"""Each operator's subjects, by a pattern of their ids, in the order in which they meet a case.

Subjects that share a reference (one dtype, one width of codes) are neighbours, so that it is computed once.
A subject that is not listed meets everything, as a user's does.
"""


@dataclass(frozen=True)
class LibraryCoverage(Coverage):
    """The standard level takes a sample of the probes' cases for the operators of language models."""

    case_stride: int = 4
    vendor: bool = True
    compiles_each_shape: bool = False


SAMPLED = LibraryCoverage(STANDARD)
SAMPLED_UNTIMED = LibraryCoverage(STANDARD, timed=False)
LIBRARY_DEEP = LibraryCoverage(DEEP, timed=False)

LANGUAGE_COVERAGE = {
    "*/inductor-*": LibraryCoverage(DEEP, timed=False, compiles_each_shape=True),
    "*/flex-*": LibraryCoverage(DEEP, timed=False, compiles_each_shape=True),
    "*/torch.cpu-*": SAMPLED_UNTIMED,
    "matmul/cublas.strict-bf16": SAMPLED_UNTIMED,
    "matmul/cublas-tf32": SAMPLED_UNTIMED,
    "matmul/cublas.strict-*": LIBRARY_DEEP,
    "scaled_gemm/dequantized-*": SAMPLED_UNTIMED,
    "*-bf16": SAMPLED,
    "*": LIBRARY_DEEP,
}
"""The first pattern that matches `operator/subject` holds."""


def our_convolutions(device: Device, level: Level) -> list[Subject]:
    """The project's own convolutions, which also declare their workspace."""
    return [
        subject for subject in registered("conv", device.kind, level) if isinstance(subject.function, ConvAlgorithm)
    ]


def our_quantized_gemms(device: Device, level: Level) -> list[Subject]:
    """The project's own weight-only GEMMs, which also add a bias and a residual."""
    return [subject for subject in registered("qgemm", device.kind, level) if subject.function in KERNELS.values()]


def qgemm_entry_point(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in our_quantized_gemms(device, level) if subject.id == ENTRY_POINT]


@functools.cache
def register_inductor() -> None:
    """Adds Inductor's tiles. Listing them imports Inductor, so only a run that meets them calls this."""
    conv2d.register_inductor()
    _apply("conv", {"inductor.*": Coverage(DEEP, timed=False)})


def _apply(operator: str, table: Mapping[str, Coverage]) -> None:
    subjects = [subject for subject in registered(operator, "cuda") if subject.built_in]
    for pattern, coverage in table.items():
        for subject in (subject for subject in subjects if fnmatchcase(subject.id, pattern)):
            unregister(subject)
            register(replace(subject, **vars(coverage)))


for _operator, _table in COVERAGE.items():
    _apply(_operator, _table)
for _subject in dict.fromkeys([*registered(None, "cpu"), *registered(None, "cuda")]):
    if _subject.built_in and _subject.variant:
        _name = f"{_subject.operator}/{_subject.id}"
        unregister(_subject)
        register(replace(_subject, **vars(next(c for key, c in LANGUAGE_COVERAGE.items() if fnmatchcase(_name, key)))))
