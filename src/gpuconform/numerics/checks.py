"""Holding a subject's output against the reference: dtype, then shape, then values.

NaN in the output fails every check. NaN or infinity in the reference or its budget raises WrongReference.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from gpuconform.core.finding import Finding
from gpuconform.numerics.arithmetic import Arithmetic, Winograd
from gpuconform.numerics.audit import on_host, sampled_positions
from gpuconform.numerics.blocks import blocks, by_blocks
from gpuconform.numerics.bounds import element_factor, half_ulp, mean_square_allowance, rounding_budget, sampling_slack
from gpuconform.numerics.exact import is_exact_on_integers
from gpuconform.numerics.reference import MAX_RUNS, MIN_RUNS, Reference, WrongReference, require_finite

DIGEST_MULTIPLIER = 0x2545F4914F6CDD1D
MAX_QUICK_RUNS = 8
"""An output that fails after so many runs with only the main errors is judged anew, with every error."""


class Subject(Protocol):
    """What the checks need to know of the implementation under test."""

    @property
    def id(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def arithmetic(self) -> Arithmetic: ...


def within_bounds(got: torch.Tensor, reference: Reference, subject: Subject) -> list[Finding]:
    """Check the element-wise bound, which sees one bad output, and the RMS bound, which sees a small error in all."""
    largest = _largest_answer(reference)
    if wrong_form := malformed(got, reference, subject):
        return [wrong_form]
    got, reference = _finite(got, reference, largest)
    outputs, excess = got.numel(), _excess(got, reference, subject)
    reference = replace(reference, main_errors_only=bool(reference.spread) and reference.runs <= MAX_QUICK_RUNS)
    while True:
        budget = rounding_budget(reference, subject.arithmetic, subject.dtype)
        rms = _rms_share(got, reference, subject, budget)
        shares = torch.div(excess, budget.mul_(element_factor(outputs)), out=budget)
        worst = float(shares.amax())
        if not reference.spread or (worst <= 1 and rms <= 1):
            break
        most_runs = MAX_QUICK_RUNS if reference.main_errors_only else MAX_RUNS
        if reference.runs < most_runs and max(worst, rms) < sampling_slack(reference):
            reference = replace(reference, runs=2 * reference.runs)
        elif reference.main_errors_only:
            reference = replace(reference, main_errors_only=False, runs=MIN_RUNS)
        else:
            break
    _confirm_on_host(got, reference, worst <= 1, lambda y, sample: ~(_shares(y, sample, subject, outputs) <= 1))
    element_failure = rms_failure = None
    if not worst <= 1:
        element_failure = (
            f"{subject.id} uses {worst:.3g} × the bound. {_locate(~(shares <= 1), shares, got, reference)}"
        )
    if not rms <= 1:
        rms_failure = f"{subject.id} uses {rms:.3g} × the bound: its arithmetic is coarser than it declares"
    error = _relative_error(got, reference) if element_failure or rms_failure else None
    return [
        Finding("element-wise bound", worst, element_failure, error=error),
        Finding("RMS bound", rms, rms_failure, error=error),
    ]


def within_bounds_with_digest(got: torch.Tensor, reference: Reference, subject: Subject) -> list[Finding]:
    """Check as `within_bounds` does, and add a digest of the output by which two runs can be compared."""
    first, *others = within_bounds(got, reference, subject)
    if first.share is None or not subject.arithmetic.repeats_bitwise:
        return [first, *others]
    # A checksum on the device, since a hash on the host would take longer than the test. Odd factors lose no bit.
    words = got.detach().contiguous().view(-1).view(torch.int32 if got.element_size() == 4 else torch.int16).long()
    factors = torch.arange(1, 2 * len(words), 2, device=words.device).mul_(DIGEST_MULTIPLIER)
    factors.bitwise_xor_(factors >> 29).bitwise_or_(1)
    return [replace(first, digest=f"{int(words.mul_(factors).sum()) % 2**64:016x}"), *others]


def exact_answer(got: torch.Tensor, reference: Reference, subject: Subject) -> list[Finding]:
    """Check that each output is the true integer, rounded once. `exact.largest_product` sizes the operands."""
    largest = _largest_answer(reference)
    if wrong_form := malformed(got, reference, subject):
        return [wrong_form]
    exact, outputs = is_exact_on_integers(subject.arithmetic), got.numel()
    got, reference = _finite(got, reference, largest)
    wrong = _inexact(got, reference, subject, outputs)
    passed = not wrong.any()
    _confirm_on_host(got, reference, passed, lambda y, sample: _inexact(y, sample, subject, outputs))
    if passed:
        return [Finding("exact answer")]
    claim = "is not the exact answer rounded to nearest" if exact else "does not round to the exact answer"
    distance = (got.double() - reference.value).abs().nan_to_num(math.inf) * wrong
    failure = f"{subject.id} {claim}. {_locate(wrong, distance, got, reference)}"
    return [Finding("exact answer", failure=failure, error=_relative_error(got, reference))]


def malformed(
    got: object, reference: Reference, subject: Subject, device: torch.device | None = None
) -> Finding | None:
    """What is wrong with an output before its values are looked at. It belongs on `device`, or with the reference."""
    if not isinstance(got, torch.Tensor):
        return Finding("type", failure=f"{subject.id} returned {type(got).__name__}, expected a tensor")
    for check, found, expected in (
        ("dtype", got.dtype, reference.dtype or subject.dtype),
        ("shape", tuple(got.shape), tuple(reference.value.shape)),
        ("device", got.device, device or reference.value.device),
    ):
        if found != expected:
            return Finding(check, failure=f"{subject.id} returned {check} {found}, expected {expected}")
    return None


def _shares(got: torch.Tensor, reference: Reference, subject: Subject, outputs: int) -> torch.Tensor:
    """The fraction of its bound that each output uses, in a check of this many `outputs`."""
    bound = rounding_budget(reference, subject.arithmetic, subject.dtype).mul_(element_factor(outputs))
    return _excess(got, reference, subject).div_(bound)


def _inexact(got: torch.Tensor, reference: Reference, subject: Subject, outputs: int) -> torch.Tensor:
    """Mark the outputs that are not the integers that they should be."""
    if not is_exact_on_integers(subject.arithmetic):
        # An algorithm that is inaccurate by nature may miss by more than a half and still be within its bound.
        bound = element_factor(outputs) * rounding_budget(reference, subject.arithmetic, subject.dtype)
        return ~(_excess(got, reference, subject) < bound.clamp_min(0.5))
    wrong = got != reference.value.to(_dtype(reference, subject)).to(got.dtype)
    if reference.bias is not None and _rounds_twice(subject.arithmetic, subject.dtype):
        wrong &= got != (reference.unbiased.to(subject.dtype).double() + reference.bias).to(subject.dtype)
    return wrong


def _confirm_on_host(
    got: torch.Tensor, reference: Reference, passed: bool, fails: Callable[[torch.Tensor, Reference], torch.Tensor]
) -> None:
    """Raise WrongReference unless the CPU agrees with a verdict that the device under test has reached.

    The reference is audited where the output is farthest from it, so that its own error is not laid to the subject.
    A pass is judged again there and on a sample.
    """
    if reference.audit is None:
        return
    farthest = int((got.detach() - reference.value).abs_().argmax())
    reference.audit([farthest])
    if passed and fails(*on_host(got, reference, [*sampled_positions(got.numel()), farthest])).any():
        raise WrongReference(f"the comparison on {got.device} passed an output that fails on the CPU")


def _largest_answer(reference: Reference) -> float:
    """Return the largest magnitude among the answers, or raise WrongReference if one must be finite and is not."""
    if reference.may_be_infinite and not reference.value.sum().isfinite():
        require_finite(reference.value[reference.value.isfinite()], "finite part of the reference")
        return math.inf
    largest = require_finite(reference.value, "reference")
    require_finite(reference.norm, "norm of the reference")
    return largest


def _finite(got: torch.Tensor, reference: Reference, largest: float) -> tuple[torch.Tensor, Reference]:
    """Where an output is rightly infinite or NaN, give it and its reference one finite value.

    Infinity is right where the answer rounds to it. Where it is missing, the output becomes NaN and fails.
    """
    dtype, got = got.dtype, got.detach()
    if not got.is_floating_point() or got.element_size() == 1:
        got = got.double()
    if not dtype.is_floating_point or largest <= torch.finfo(dtype).max:
        return got, reference
    rounded, given = reference.value.to(dtype).double(), reference.value.isfinite()
    due = got.isinf() & (got == rounded) | got.isnan() & rounded.isnan()
    stand_in = (reference.value.sign() * torch.finfo(dtype).max).where(given, 0)
    got = stand_in.to(got.dtype).where(due, got.where(given, math.nan))
    bias = None if reference.bias is None else reference.bias.nan_to_num(0, 0, 0)
    value = stand_in.where(due | ~given, reference.value)
    if not given.all():
        reference = replace(reference, norm=reference.norm.where(given, 0), error_norm=None, bias=bias)
    return got, replace(reference, value=value)


def _dtype(reference: Reference, subject: Subject) -> torch.dtype:
    return reference.dtype or subject.dtype


def _rounds_twice(arithmetic: Arithmetic, dtype: torch.dtype) -> bool:
    return arithmetic.bias == "after-rounding" and dtype != torch.float32


def _excess(got: torch.Tensor, reference: Reference, subject: Subject) -> torch.Tensor:
    """The least error that the subject can have had before it rounded its output. Infinite where not finite."""
    dtype, twice = (
        _dtype(reference, subject),
        reference.bias is not None and _rounds_twice(subject.arithmetic, subject.dtype),
    )

    def excess(got: torch.Tensor, value: torch.Tensor, unbiased: torch.Tensor) -> torch.Tensor:
        wide = got.double()
        beyond = (wide - value).abs_().sub_(half_ulp(wide, dtype))
        if twice:
            beyond -= half_ulp(unbiased.to(dtype).double(), dtype)
        return beyond.nan_to_num_(math.inf, math.inf, math.inf).clamp_min_(0)

    return by_blocks(excess, got.detach(), reference.value, reference.unbiased if twice else reference.value)


def _rms_share(got: torch.Tensor, reference: Reference, subject: Subject, budgets: torch.Tensor) -> float:
    """The error that the subject adds to that of the correctly rounded answer, over the most that it should add."""
    dtype = _dtype(reference, subject)
    if not dtype.is_floating_point:
        return 0.0
    twice, top = reference.bias is not None and _rounds_twice(subject.arithmetic, dtype), torch.finfo(dtype).max
    if any(isinstance(one, Winograd) for one in subject.arithmetic.transforms):
        budgets = rounding_budget(reference, subject.arithmetic, subject.dtype, averaged=True)
    sums: list[torch.Tensor] = []
    for y, value, budget, unbiased in blocks(got, reference.value, budgets, reference.unbiased if twice else budgets):
        last_rounding, due = half_ulp(value, dtype).square_(), budget.square()
        if twice:
            # A sum of two rounded numbers is often a tie, which makes the last rounding up to twice as large.
            due += half_ulp(unbiased, dtype).square_().add_(last_rounding)
        total = last_rounding.add_(due)
        error, least = ((one.double() - value).square_() for one in (y, value.clamp(-top, top).to(dtype)))
        sums += error.sub_(least).div_(total).nan_to_num_(math.inf, math.inf).sum(), due.div_(total).sum()
    added, allowed = (torch.stack(sums).view(-1, 2).sum(0) / got.numel()).tolist()
    # An error spread evenly up to a limit has a third of the limit's square as its variance.
    return math.sqrt(3 * max(added, 0.0) / (allowed + mean_square_allowance(reference, subject.arithmetic)))


def _relative_error(got: torch.Tensor, reference: Reference) -> float:
    ratio = (got.detach().double() - reference.value).abs().max() / reference.value.abs().max()
    return float(ratio.nan_to_num(math.inf, math.inf))


def _locate(bad: torch.Tensor, severity: torch.Tensor, got: torch.Tensor, reference: Reference) -> str:
    """The worst element, and the box that the bad ones lie in: a fault's shape often names its cause."""
    worst = tuple(int(i) for i in np.unravel_index(int(severity.argmax()), bad.shape))
    spans, axes = [], reference.axes or tuple(f"axis {axis}" for axis in range(bad.dim()))
    for axis, name in enumerate(axes):
        hit = bad.movedim(axis, 0).reshape(bad.shape[axis], -1).any(dim=1).nonzero()
        spans.append(f"{name} {int(hit[0])}..{int(hit[-1])} ({len(hit)} of {bad.shape[axis]})")
    position = ", ".join(f"{name}={i}" for name, i in zip(axes, worst, strict=True))
    not_finite = int((~got.isfinite()).sum())
    return (
        f"Worst at [{position}]: got {float(got.detach()[worst]):.9g}, reference {float(reference.value[worst]):.9g}. "
        f"{int(bad.sum()):,} of {bad.numel():,} outputs are bad"
        + (f" ({not_finite:,} not finite)" if not_finite else "")
        + (f", in {', '.join(spans)}." if spans else ".")
    )
