"""Faults in the memory of a job that show with no baseline. Only the measured run has them, not the predicted one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal
from unittest.mock import patch

import torch

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.mutants.vram import HIDDEN_BYTES
from gpuconform.workloads.vram import measurement
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.program import BACKWARD, LOAD, STEPS, UPDATE, JobProgram

Fault = Callable[["Faulty", str], None]
"""Called at the end of each phase, before the memory is read."""

MUTANTS: list[Mutant] = []
_measure_here = measurement.measure_here


class Faulty(JobProgram):
    def __init__(self, fault: Fault, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        self.kept: list[object] = []
        self._fault = fault

    def phases(self, steps: int = STEPS) -> Iterator[str]:
        for phase in super().phases(steps):
            self._fault(self, phase)
            yield phase


def mutant(kind: Kind, keyword: str, on: Literal["cpu", "cuda"] = "cpu") -> Callable[[Fault], Fault]:
    def add(fault: Fault) -> Fault:
        name, planted = fault.__name__.replace("_", "-"), functools.partial(_planted, fault)
        where: dict[str, Any] = {"alone": on == "cuda", "files": ("vram_prediction",)}
        MUTANTS.append(Mutant("vram", name, kind, planted, on, Level.STANDARD, keyword, **where))
        return fault

    return add


def _planted(fault: Fault, device: Device) -> AbstractContextManager[object]:
    if device.is_gpu:
        # The fresh process must mutant the fault itself.
        return patch.object(measurement, "measure_here", functools.partial(_measure_with, fault))
    return patch.object(measurement, "JobProgram", functools.partial(Faulty, fault))


def _measure_with(fault: Fault, jobs: Sequence[Job], device: Device, steps: int) -> object:
    with patch.object(measurement, "JobProgram", functools.partial(Faulty, fault)):
        return _measure_here(jobs, device, steps)


@mutant(Kind.SOUND, "llama-small and predicted")
def gradients_clamped_in_place(program: Faulty, phase: str) -> None:
    if phase.startswith(BACKWARD):
        torch.nn.utils.clip_grad_value_(program.model.parameters(), 1)


@mutant(Kind.GROWTH, "llama-small and predicted")
def fp32_copy_kept(program: Faulty, phase: str) -> None:
    if phase == LOAD:
        program.kept += [parameter.detach().float() for parameter in program.model.parameters()]


@mutant(Kind.GROWTH, "mistral-small and predicted")
def fp32_copy_for_a_moment(program: Faulty, phase: str) -> None:
    if phase == LOAD:
        [parameter.detach().float() for parameter in program.model.parameters()]


@mutant(Kind.LEAK, "grows")
def one_tensor_leaked_a_step(program: Faulty, phase: str) -> None:
    if phase.startswith(UPDATE):
        program.kept.append(program.tokens[0, 0].clone())


@mutant(Kind.HIDDEN, "grows", on="cuda")
def memory_taken_outside_the_allocator(program: Faulty, phase: str) -> None:
    import cupy

    if phase.startswith(UPDATE):
        program.kept.append(cupy.cuda.runtime.malloc(HIDDEN_BYTES))
