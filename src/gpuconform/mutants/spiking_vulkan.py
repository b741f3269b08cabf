"""Imitates a Vulkan driver whose arithmetic differs, by giving one function of the WGSL another body."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.workloads.spiking.translate import wgsl
from gpuconform.workloads.spiking.translate.program import Program

VARIANTS = {
    "fused-and-reordered": (Kind.SOUND, "relax", "return fma(p_rate, p_toward, p_x * (1.0f - p_rate));"),
    # It rounds with integer operations, since NVIDIA's compiler removes a conversion to half precision and back.
    "half-precision-intermediate": (
        Kind.PRECISION,
        "relax",
        "return p_x + bitcast<f32>((bitcast<u32>(p_rate * (p_toward - p_x)) + 0x1000u) & 0xffffe000u);",
    ),
}


@contextmanager
def with_body(function: str, body: str, device: Device | None = None) -> Iterator[None]:
    """Inserts `body` before the function's own statements. A parameter `x` is `p_x` there."""
    sound = wgsl.emit_wgsl

    def emit(program: Program, launch: str) -> wgsl.Shader:
        shader = sound(program, launch)
        return replace(shader, text=re.sub(rf"fn f_{function}\(.*\{{", rf"\g<0> if (true) {{ {body} }}", shader.text))

    with patch.object(wgsl, "emit_wgsl", emit):
        yield


MUTANTS = [
    Mutant(
        "spiking",
        f"{name}-on-vulkan",
        kind,
        functools.partial(with_body, function, body),
        backend="vulkan",
        keyword="lock_step",
        test_files=("spiking_vulkan",),
    )
    for name, (kind, function, body) in VARIANTS.items()
]
