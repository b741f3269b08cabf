"""The registry of subjects: implementations under test, built in or a user's."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.outcomes import NotApplicable

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Supports = Callable[[Any], str | None]

DTYPE_NAMES = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
DEVICE_KINDS = ("cpu", "cuda")
# A name becomes part of test ids, so it holds only what `-k` can spell.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}")


@dataclass(frozen=True)
class Subject:
    """One implementation of one operator in one dtype."""

    operator: str
    name: str
    function: Callable[..., Any]
    dtype: torch.dtype
    devices: tuple[str, ...]
    arithmetic: Arithmetic
    supports: Supports | None = None
    bits: tuple[int, ...] = ()

    @property
    def id(self) -> str:
        precision = "tf32" if self.arithmetic.operands == "tf32" else DTYPE_NAMES[str(self.dtype)]
        return f"{self.name}-{precision}"

    @property
    def built_in(self) -> bool:
        return (getattr(self.function, "__module__", None) or "").startswith("gpuconform.")

    def require_support(self, case: object) -> None:
        """Raise NotApplicable, with the subject's own reason, if it does not take this case."""
        reason = self.supports(case) if self.supports else None
        if reason is not None:
            raise NotApplicable(f"{self.id}: {reason}")


_registry: dict[tuple[str, str], Subject] = {}


def registered(operator: str, device_kind: str) -> list[Subject]:
    """The subjects of an operator that run on a kind of device, in order of registration."""
    return [s for s in _registry.values() if s.operator == operator and device_kind in s.devices]


def conv2d(
    name: str,
    *,
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None = None,
    arithmetic: Arithmetic | None = None,
) -> Callable[[Function], Function]:
    """Register `f(x, weight, bias, stride, padding, dilation, groups)`, as `torch.nn.functional.conv2d`."""
    return _registrar("conv", name, dtypes, devices, supports, arithmetic, bits=())


def quantized_gemm(
    name: str,
    *,
    bits: Sequence[int],
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None = None,
    arithmetic: Arithmetic | None = None,
) -> Callable[[Function], Function]:
    """Register `f(weights)`, which packs the weights once and returns a function from [M, K] to [M, N]."""
    _require_among(name, "bits", bits, (4,))
    return _registrar("qgemm", name, dtypes, devices, supports, arithmetic, bits=tuple(bits))


def _registrar(
    operator: str,
    name: str,
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None,
    arithmetic: Arithmetic | None,
    bits: tuple[int, ...],
) -> Callable[[Function], Function]:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError(f"subject name {name!r}: use up to 64 letters, digits and '_.+-', starting with no sign")
    _require_among(name, "dtypes", dtypes, tuple(DTYPE_NAMES))
    _require_among(name, "devices", devices, DEVICE_KINDS)

    def register(function: Function) -> Function:
        for dtype in dtypes:
            subject = Subject(
                operator, name, function, dtype, tuple(devices), arithmetic or Arithmetic(), supports, bits
            )
            if (operator, subject.id) in _registry:
                raise ValueError(f"subject {subject.id!r} is registered twice for {operator}; rename one")
            _registry[operator, subject.id] = subject
        return function

    return register


def _require_among(name: str, keyword: str, given: Sequence[object], known: Sequence[object]) -> None:
    spelled = [str(choice) for choice in known]
    if not isinstance(given, list | tuple) or not given or any(str(value) not in spelled for value in given):
        raise ValueError(f"subject {name!r}: {keyword}={given!r} must be a list drawn from {', '.join(spelled)}")
