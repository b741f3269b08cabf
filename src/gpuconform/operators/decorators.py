"""The decorators that define an operator or register a subject. Importing them needs no torch."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.operators.declared.signature import Signature
from gpuconform.operators.subjects import DEVICE_KINDS, DTYPE_NAMES, NAME, Causal, Subject, Supports, Variant, register

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Cases = Sequence[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]


def operator(**declarations: Any) -> Callable[[Callable[..., Any]], Formula]:
    """Define an operator by its formula, in plain torch. See docs/kernels/operators.md.

    A string names the axes of a floating operand, and a list gives a parameter's values. `Operand`, `Index`, `Lengths`,
    `Offsets` and `Axis` say more. The formula and its subjects are called with operands and parameters in this order.
    """
    return lambda function: Formula(function, declarations)


class Formula(Signature):
    """An operator that is defined by a formula. Calling it runs the formula."""

    def __init__(self, function: Callable[..., Any], declarations: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, declarations)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<operator {self.name}({', '.join(self.arguments)})>"

    def subject(
        self,
        name: str,
        *,
        dtypes: Sequence[torch.dtype],
        devices: Sequence[str],
        supports: Supports | None = None,
        differentiable: bool = False,
        arithmetic: Arithmetic | None = None,
        formula: Callable[..., Any] | None = None,
        packs: Sequence[str] = (),
        outputs: int | None = None,
        cases: Cases = (),
    ) -> Callable[[Function], Function]:
        """Register an implementation of this operator. See docs/kernels/registering.md.

        One that rounds elsewhere than the operator's formula gives a `formula` of its own. One that `packs` some
        operands takes those, and returns a function of the other operands and the parameters.
        With `outputs`, it returns only so many of the formula's first outputs.
        """
        if isinstance(packs, str) or not set(packs) <= set(self.operands):
            raise ValueError(f"subject {name!r}: packs={packs!r} must be a list drawn from {', '.join(self.operands)}")
        if not (outputs is None or (isinstance(outputs, int) and outputs > 0)):
            raise ValueError(f"subject {name!r}: outputs={outputs!r} must be a positive integer")
        if not (formula is None or callable(formula)):
            raise ValueError(f"subject {name!r}: formula must be a function with the operator's arguments")
        variant = Variant(self, formula or self.function, tuple(one for one in self.operands if one in packs), outputs)
        return _registrar(
            self.name,
            name,
            dtypes,
            devices,
            supports,
            arithmetic,
            cases,
            differentiable=differentiable,
            variant=variant,
        )


def conv2d(
    name: str,
    *,
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None = None,
    differentiable: bool = False,
    arithmetic: Arithmetic | None = None,
    cases: Cases = (),
) -> Callable[[Function], Function]:
    """Register `f(x, weight, bias, stride, padding, dilation, groups)`, as `torch.nn.functional.conv2d`."""
    return _registrar("conv", name, dtypes, devices, supports, arithmetic, cases, differentiable=differentiable)


def quantized_gemm(
    name: str,
    *,
    bits: Sequence[int],
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None = None,
    differentiable: bool = False,
    arithmetic: Arithmetic | None = None,
    cases: Cases = (),
) -> Callable[[Function], Function]:
    """Register `f(weights)`, which packs the weights once and returns a function from [M, K] to [M, N]."""
    _require_among(name, "bits", bits, (4, 8))
    return _registrar("qgemm", name, dtypes, devices, supports, arithmetic, cases, bits, differentiable=differentiable)


def attention(
    name: str,
    *,
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None = None,
    differentiable: bool = False,
    arithmetic: Arithmetic | None = None,
    cases: Cases = (),
    causal: Causal = "top-left",
) -> Callable[[Function], Function]:
    """Register a function with the signature of `torch.nn.functional.scaled_dot_product_attention`.

    `causal` says which corner of the scores the mask of `is_causal` is aligned to. torch's is the top left.
    """
    _require_among(name, "causal", [causal], get_args(Causal))
    return _registrar(
        "attention", name, dtypes, devices, supports, arithmetic, cases, differentiable=differentiable, causal=causal
    )


def _registrar(
    operator: str,
    name: str,
    dtypes: Sequence[torch.dtype],
    devices: Sequence[str],
    supports: Supports | None,
    arithmetic: Arithmetic | None,
    cases: Cases,
    widths: Sequence[int | None] = (None,),
    **fields: Any,
) -> Callable[[Function], Function]:
    """Check what a decorator was given, and return the function that registers a subject for each dtype."""
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError(f"subject name {name!r}: use up to 64 letters, digits and '_.+-', starting with no sign")
    _require_among(name, "dtypes", dtypes, tuple(DTYPE_NAMES))
    _require_among(name, "devices", devices, DEVICE_KINDS)
    declared = Arithmetic() if arithmetic is None else arithmetic
    if not isinstance(declared, Arithmetic):
        raise ValueError(f"subject {name!r}: arithmetic={arithmetic!r} must be a gpuconform.Arithmetic")
    if not (supports is None or callable(supports)):
        raise ValueError(f"subject {name!r}: supports must be a function from a case to a reason or None")
    fields["cases"] = _named_cases(name, cases)

    def decorate(function: Function) -> Function:
        for dtype, bits in itertools.product(dtypes, widths):
            subject = Subject(operator, name, function, dtype, tuple(devices), declared, supports, bits, **fields)
            # The project's own tests check the built-in ones, which must be quick to import.
            if not subject.built_in:
                from gpuconform.operators.catalogue import require_judgeable

                require_judgeable(subject)
            register(subject)
        return function

    return decorate


def _named_cases(subject: str, cases: Cases) -> dict[str, Mapping[str, Any]]:
    listed = list(cases.values()) if isinstance(cases, Mapping) else cases
    if not (isinstance(listed, list | tuple) and all(isinstance(case, Mapping) for case in listed)):
        raise ValueError(f"subject {subject!r}: cases must be a list of dictionaries, each with the fields of one case")
    spelled = ("-".join(f"{key}={value}" for key, value in case.items()).replace(", ", "x") for case in listed)
    names = cases if isinstance(cases, Mapping) else spelled
    return {re.sub(r"[^\w.+=-]", "", str(name)): dict(case) for name, case in zip(names, listed, strict=True)}


def _require_among(name: str, keyword: str, given: Sequence[object], known: Sequence[object]) -> None:
    spelled = [str(choice) for choice in known]
    if not isinstance(given, list | tuple) or not given or any(str(value) not in spelled for value in given):
        raise ValueError(f"subject {name!r}: {keyword}={given!r} must be a list drawn from {', '.join(spelled)}")
