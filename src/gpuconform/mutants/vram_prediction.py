"""Faults in the memory of a job that show with no baseline. Only the measured run has them, not the predicted one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal
from unittest.mock import patch

import torch

from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant, name_of
from gpuconform.mutants.vram import HIDDEN_BYTES
from gpuconform.workloads.vram import measurement
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.program import BACKWARD, LOAD, STEPS, UPDATE, JobProgram

Fault = Callable[["FaultyProgram", str], None]
"""A fault is called at the end of each phase, before the memory is read."""

MUTANTS: list[Mutant] = []
_measure_here = measurement.measure_here


class FaultyProgram(JobProgram):
    def __init__(self, fault: Fault, job: Job, device: torch.device) -> None:
        super().__init__(job, device)
        self.kept: list[object] = []
        self._fault = fault

    def phases(self, steps: int = STEPS) -> Iterator[str]:
        for phase in super().phases(steps):
            self._fault(self, phase)
            yield phase


def mutant(kind: Kind, keyword: str, backend: Literal["cpu", "cuda"] = "cpu") -> Callable[[Fault], Fault]:
    def add(fault: Fault) -> Fault:
        applied, alone, files = functools.partial(_measuring_with, fault), backend == "cuda", ("vram_prediction",)
        MUTANTS.append(
            Mutant("vram", name_of(fault), kind, applied, backend, keyword=keyword, alone=alone, test_files=files)
        )
        return fault

    return add


def _measuring_with(fault: Fault, device: Device) -> AbstractContextManager[object]:
    if device.is_gpu:
        # The fresh process must apply the fault itself.
        return patch.object(measurement, "measure_here", functools.partial(_measure_with, fault))
    return patch.object(measurement, "JobProgram", functools.partial(FaultyProgram, fault))


def _measure_with(fault: Fault, jobs: Sequence[Job], device: Device, steps: int) -> object:
    with patch.object(measurement, "JobProgram", functools.partial(FaultyProgram, fault)):
        return _measure_here(jobs, device, steps)


@mutant(Kind.SOUND, "llama-small and predicted")
def gradients_clamped_in_place(program: FaultyProgram, phase: str) -> None:
    if phase.startswith(BACKWARD):
        torch.nn.utils.clip_grad_value_(program.model.parameters(), 1)


@mutant(Kind.GROWTH, "llama-small and predicted")
def fp32_copy_kept(program: FaultyProgram, phase: str) -> None:
    if phase == LOAD:
        program.kept += [parameter.detach().float() for parameter in program.model.parameters()]


@mutant(Kind.GROWTH, "mistral-small and predicted")
def fp32_copy_for_a_moment(program: FaultyProgram, phase: str) -> None:
    if phase == LOAD:
        [parameter.detach().float() for parameter in program.model.parameters()]


@mutant(Kind.LEAK, "grows")
def one_tensor_leaked_a_step(program: FaultyProgram, phase: str) -> None:
    if phase.startswith(UPDATE):
        program.kept.append(program.tokens[0, 0].clone())


@mutant(Kind.HIDDEN, "grows", backend="cuda")
def memory_taken_outside_the_allocator(program: FaultyProgram, phase: str) -> None:
    import cupy

    if phase.startswith(UPDATE):
        program.kept.append(cupy.cuda.runtime.malloc(HIDDEN_BYTES))
