"""The registry of subjects: implementations under test, built in or a user's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable, Suspect
from gpuconform.numerics.arithmetic import Arithmetic

if TYPE_CHECKING:
    import torch

Causal = Literal["top-left", "bottom-right"]
Supports = Callable[[Any], str | None]

DTYPE_NAMES = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
DEVICE_KINDS = ("cpu", "cuda")
# A name becomes part of test ids, so it holds only what `-k` can spell.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}")

_running = ContextVar("running", default=False)


class BadSupports(TypeError):
    """A subject's `supports` gave no usable answer."""


@dataclass(frozen=True)
class Variant:
    """How a subject computes a declared `operator`: by which `formula`, and with which operands packed."""

    operator: Any
    formula: Callable[..., Any]
    packs: tuple[str, ...] = ()
    outputs: int | None = None

    def computed(self, *arguments: Any, **keywords: Any) -> Any:
        return self.judged(self.formula(*arguments, **keywords))

    def judged(self, result: Any) -> Any:
        """Keep those of the formula's outputs that the subject returns."""
        return result[: self.outputs] if self.outputs and isinstance(result, tuple | list) else result


@dataclass(frozen=True)
class Subject:
    """One implementation of one operator in one dtype.

    It is judged from `level` up, and on the CPU not below `cpu_level` either. Below the deep level it meets only every
    `case_stride`-th case of a probe that has many, and every combination of any `strength` factors. built_in.py sets
    these four and `timed`; a user's subject keeps the defaults.

    A subject that `compiles_each_shape` meets only two small probes. A `vendor` subject is built in, but its code is a
    library's. `torch_changes` holds the global settings of torch that a user's subject, or its module, has changed.

    `cases` holds the fields of its author's own cases, by name. If its operator is defined by a formula, `variant` has
    that and what the subject has declared about it.
    """

    operator: str
    name: str
    function: Callable[..., Any]
    dtype: torch.dtype
    devices: tuple[str, ...]
    arithmetic: Arithmetic
    supports: Supports | None = None
    bits: int | None = None
    differentiable: bool = False
    timed: bool = True
    level: Level = Level.SMOKE
    cpu_level: Level = Level.SMOKE
    case_stride: int = 1
    strength: int = 3
    compiles_each_shape: bool = False
    vendor: bool = False
    causal: Causal = "top-left"
    cases: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    variant: Variant | None = field(default=None, repr=False)
    torch_changes: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def id(self) -> str:
        precision = "tf32" if self.arithmetic.operands == "tf32" else DTYPE_NAMES.get(str(self.dtype), "fp64")
        return f"{self.name}{'-int8' if self.bits == 8 else ''}-{precision}"

    @property
    def built_in(self) -> bool:
        return (getattr(self.function, "__module__", None) or "").startswith("gpuconform.")

    @property
    def suspect(self) -> Suspect:
        """Says what a wrong answer points to. Our own kernels are right on healthy cards."""
        return "library" if self.vendor else "card" if self.built_in else "kernel"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the subject's code. That code keeps the settings of torch that it makes, and no other sees them."""
        if self.built_in or _running.get():
            yield
            return
        from gpuconform.device import torch_state

        token = _running.set(True)
        try:
            with torch_state.applied(self.torch_changes):
                yield
        finally:
            _running.reset(token)

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the function while `running`, and likewise a function that it returns."""
        __tracebackhide__ = True
        return self._call(self.function, *arguments, **keywords)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with self.running():
            result = function(*arguments, **keywords)
        return functools.partial(self._call, result) if callable(result) else result

    def require_support(self, case: object) -> None:
        """Raise NotApplicable, with the subject's own reason, if it does not take this case."""
        try:
            reason = self._call(self.supports, case) if self.supports else None
        except Exception as error:
            raise BadSupports(f"{self.id}: supports raised {type(error).__name__}: {error}") from error
        # With `supports=lambda case: case.groups == 1`, every case would be declined and nothing judged.
        if not isinstance(reason, str | None):
            raise BadSupports(f"{self.id}: supports returned {reason!r}; it must return a reason, or None to accept")
        if reason is not None:
            raise NotApplicable(f"{self.id}: {reason}")


_registry: dict[tuple[object, str], Subject] = {}


def registered(operator: object, device_kind: str, level: Level = Level.DEEP) -> list[Subject]:
    """The subjects of one operator, or of all, that run on a kind of device, in order of registration."""
    return [
        subject
        for (its_operator, _), subject in _registry.items()
        if operator in (None, its_operator) and device_kind in subject.devices and subject.level <= level
        if device_kind != "cpu" or subject.cpu_level <= level
    ]


def subjects_of(function: object) -> list[Subject]:
    """The subjects that a function is registered as, or those of an operator."""
    return [subject for key, subject in _registry.items() if function is subject.function or function is key[0]]


def register(subject: Subject) -> None:
    if _key(subject) in _registry:
        raise ValueError(f"subject {subject.id!r} is registered twice for {subject.operator}; rename one")
    _registry[_key(subject)] = subject


def unregister(subject: Subject) -> None:
    del _registry[_key(subject)]


def _key(subject: Subject) -> tuple[object, str]:
    """Two test files may each define an operator of one name."""
    return subject.variant.operator if subject.variant else subject.operator, subject.id


@contextmanager
def only(subjects: Sequence[Subject]) -> Iterator[None]:
    """Makes these the only subjects until the context ends."""
    before = dict(_registry)
    _registry.clear()
    try:
        for subject in subjects:
            register(subject)
        yield
    finally:
        _registry.clear()
        _registry.update(before)
