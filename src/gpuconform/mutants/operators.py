"""Builds the mutants of an operator: each is a subject written in torch, and is the only subject while it runs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeVar
from unittest.mock import patch

import torch

from gpuconform.built_in import SAMPLED
from gpuconform.device.discovery import Device
from gpuconform.device.precision import fp32_precision
from gpuconform.mutants.mutant import EVERY_TEST, Kind, Mutant, name_of
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.decorators import Formula
from gpuconform.operators.definition import Trial
from gpuconform.operators.subjects import DEVICE_KINDS, Subject, Variant, only
from gpuconform.probes.runner import ProbeRunner

Body = TypeVar("Body", bound=Callable[..., Any])

GRID_LIMIT = 65_535

PROBES_OF = {
    Kind.GRID: "past_the_grid",
    Kind.TAIL: "tile_tails",
    Kind.STRIDES: "test_views",
    Kind.ALIGNMENT: "test_views",
    Kind.MEMORY: "own_memory",
    Kind.RACE: "equal_calls",
    Kind.STREAM: "callers_stream or replayed_graph",
    Kind.DEGENERATE: "degenerate_shapes",
    Kind.STATE: "no_state",
    Kind.OVERFLOW: "extreme_values",
    Kind.NAN: "nan_reaches or samples_do_not_touch",
}
"""A kind of fault that has probes of its own must be caught by those, and not by chance in another."""

CPU_SAMPLE_OF = {
    "conv": "test_probes or batch=1",
    "qgemm": "test_probes or vicuna7b.down or gpt2xl or ragged or reordered",
}
"""Beside every probe, a sound variant meets only these layers of real models on the CPU."""

_start_trial = ProbeRunner.unless_known_crash


class OperatorMutants:
    """A decorator that collects the mutants of one operator. `adapt` gives a short body the operator's signature.

    On the CPU, a sound variant meets every probe, but only every `cpu_stride`-th case of one that has many.
    """

    def __init__(
        self,
        operator: str,
        dtype: torch.dtype,
        adapt: Callable[[Any], Callable[..., Any]],
        cpu_stride: int = SAMPLED.case_stride,
    ) -> None:
        self.mutants: list[Mutant] = []
        self._operator, self._dtype, self._adapt, self._cpu_stride = operator, dtype, adapt, cpu_stride

    def __call__(
        self,
        kind: Kind,
        dtype: torch.dtype | None = None,
        arithmetic: Arithmetic | None = None,
        backend: Literal["cuda"] | None = None,
        keyword: str | None = None,
        **subject_fields: Any,
    ) -> Callable[[Body], Body]:
        """`keyword` names the probes that must catch it, in place of those of its kind."""
        probes, is_sound = keyword or PROBES_OF.get(kind), kind is Kind.SOUND
        sample: dict[str, Any] = {"case_stride": self._cpu_stride, "strength": SAMPLED.strength} if is_sound else {}
        layers = CPU_SAMPLE_OF.get(self._operator) if is_sound else None

        def add(body: Body) -> Body:
            name, described = name_of(body), (dtype or self._dtype, DEVICE_KINDS, arithmetic or Arithmetic())
            subject = Subject(self._operator, name, self._adapt(body), *described, timed=False, **subject_fields)
            applied = functools.partial(_as_only_subject, subject, **sample)
            mutant = Mutant(self._operator, name, kind, applied, backend, cpu_sample=layers)
            self.mutants.append(replace(mutant, keyword=probes, test_files=("probes",)) if probes else mutant)
            return body

        return add


class FormulaMutants:
    """A decorator that collects mutants of operators that a formula defines. A body has its operator's signature.

    They meet only the sample of each probe's cases that torch's subjects meet at the standard level.
    """

    def __init__(self) -> None:
        self.mutants: list[Mutant] = []

    def __call__(
        self,
        operator: Formula,
        kind: Kind,
        keyword: str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        arithmetic: Arithmetic | None = None,
        cards: Callable[[Device], bool] | None = None,
        **subject_fields: Any,
    ) -> Callable[[Body], Body]:
        """`keyword` names the probe that must catch it. With `cards`, it runs only on those CUDA devices."""
        fields: dict[str, Any] = {"case_stride": SAMPLED.case_stride, "strength": SAMPLED.strength} | subject_fields
        fields["variant"] = Variant(operator, operator.function)

        def add(body: Body) -> Body:
            name, described = name_of(body), (dtype, DEVICE_KINDS, arithmetic or Arithmetic())
            subject = Subject(operator.name, name, body, *described, timed=False, **fields)
            applied, probes = functools.partial(_as_only_subject, subject), keyword or PROBES_OF.get(kind, EVERY_TEST)
            mutant = Mutant(operator.name, name, kind, applied, keyword=probes, test_files=("probes",))
            self.mutants.append(replace(mutant, backend="cuda", supports=cards) if cards else mutant)
            return body

        return add


@contextmanager
def _as_only_subject(subject: Subject, device: Device, **on_cpu: Any) -> Iterator[None]:
    subject = subject if device.is_gpu else replace(subject, **on_cpu)
    with only([subject]), fp32_precision("ieee"), patch.object(ProbeRunner, "unless_known_crash", _until_caught):
        yield


def _until_caught(runner: ProbeRunner, trial: Trial[Any]) -> Iterator[None]:
    """Start no more trials once a check has failed. The outcome is known by then, and references are slow."""
    if all(failure.check == "call" for failure in runner.failures):
        yield from _start_trial(runner, trial)


def as_if_dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what a kernel reads if it takes the address and ignores the strides."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def from_aligned_address(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what vector loads read, since they drop the low bits of the address."""
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() // 4 * 4)


def truncated(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """Converts to fp32 and keeps only this many leading bits of the significand. NaN stays NaN."""
    return (tensor.float().contiguous().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)


def nudged(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the last element larger by one unit in the last place."""
    flat = tensor.contiguous().view(-1)
    flat[-1] = torch.nextafter(flat[-1], flat.new_tensor(torch.inf))
    return flat.view(tensor.shape)


def with_gradient(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Returns the same values, whose gradient passes through `change`."""
    view = tensor.view_as(tensor)
    if view.requires_grad:
        view.register_hook(change)
    return view
