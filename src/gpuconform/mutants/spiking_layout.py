"""Imitates a device whose layout of a structure differs from the host's, by changing each backend's code."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal
from unittest.mock import patch

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.workloads.spiking.translate import cuda, host, wgsl
from gpuconform.workloads.spiking.translate.program import Program

EMITTERS: dict[Literal["cpu", "cuda", "vulkan"], tuple[object, str]] = {
    "cpu": (host, "emit_host"),
    "cuda": (cuda, "emit_cuda"),
    "vulkan": (wgsl, "emit_wgsl"),
}


def with_a_shifted_field(program: Program) -> Program:
    """Puts the neuron's last padding a field too early, which moves `rl` by four bytes and keeps the size."""
    neuron = program.buffers.structs["neurons"]
    at = [name for name, _ in neuron.fields].index("rl")
    shifted = replace(neuron, fields=(*neuron.fields[:at], neuron.fields[-1], *neuron.fields[at:-1]))
    elements = dict(program.buffers.elements) | {"neurons": shifted}
    return replace(program, buffers=replace(program.buffers, elements=tuple(elements.items())))


@contextmanager
def shifted_field(module: object, emitter: str, device: Device) -> Iterator[None]:
    sound = getattr(module, emitter)

    def emit(program: Program, *rest: Any) -> Any:
        return sound(with_a_shifted_field(program), *rest)

    with patch.object(module, emitter, emit):
        yield


MUTANTS = [
    Mutant(
        "spiking",
        f"shifted-field-on-{backend}",
        Kind.LAYOUT,
        functools.partial(shifted_field, *emitter),
        backend=backend,
        test_files=("spiking_layout",),
    )
    for backend, emitter in EMITTERS.items()
]
