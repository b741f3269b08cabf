"""Values for declared operands: random ones, and the patterns of extreme values."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.declared.operands import Declared, Index, Lengths, Offsets, Operand, sizes_in
from gpuconform.operators.definition import Trial, ValuePattern, is_upstream

Fields = Mapping[str, Any]
Change = Callable[[Tensor], Tensor]

POSITIVE, UNUSED = "every operand positive", "NaN in unused places"
IGNORED_PART = 1 / 4
MAX_INTEGER = 100
"""An integer operand with no limits of its own stays within this, or within its dtype if that has 8 bits."""


def draw(declared: Declared, fields: Fields, dtype: torch.dtype, draws: RandomSource) -> Tensor:
    """Draw one operand. Indices and lengths take both ends of their range, and indices repeat."""
    shape = torch.Size(size.of(fields) for size in declared.sizes)
    if isinstance(declared, Operand):
        return _values(declared, shape, declared.dtype or dtype, draws)
    assert isinstance(declared, Index | Lengths | Offsets)
    low, high = integer_range(declared, fields)
    values = draws.integers((shape.numel(),), torch.int64, low, high)
    if isinstance(declared, Offsets):
        values[1::4] = values[::4][: len(values[1::4])]
        values = values.sort().values
        values[: declared.sizes[0].extra], values[-1] = 0, high
    elif isinstance(declared, Index) and declared.unique:
        row = shape.numel() if declared.unique is True or not shape else shape[-1]
        if row > high + 1:
            raise ValueError(f"{row} unique indices do not fit an axis of {high + 1}")
        ranks = draws.uniform((shape.numel() // row, high + 1), torch.float32, 0, 1)
        ranks[0, 0], ranks[0, -1] = 2, 3
        values = ranks.topk(row).indices[:, draws.permutation(row)].flatten()
    else:
        places = draws.permutation(len(values))[:3]
        values[places] = torch.tensor([high, low, high])[: len(places)]
    if isinstance(declared, Index) and declared.ignore is not None:
        ignored = (draws.uniform(values.shape, torch.float32, 0, 1) < IGNORED_PART) & (values > low) & (values < high)
        values.masked_fill_(ignored, declared.ignore)
    return values.view(shape).to(declared.dtype or torch.int64)


def integer_range(declared: Index | Lengths | Offsets, fields: Fields) -> tuple[int, int]:
    length = math.prod(
        size.of(fields) for size in sizes_in(declared.up_to if isinstance(declared, Lengths) else declared.into)
    )
    if length > torch.iinfo(declared.dtype or torch.int64).max:
        raise ValueError(f"an axis of {length} does not fit {declared.dtype}")
    return (declared.at_least, length) if isinstance(declared, Lengths) else (0, length - isinstance(declared, Index))


def _values(declared: Operand, shape: torch.Size, dtype: torch.dtype, draws: RandomSource) -> Tensor:
    low, high = declared.low, declared.high
    if dtype == torch.bool:
        return restricted(declared, draws.integers(shape, torch.int64, 0, 3) > 0, dtype)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        top = info.max if info.bits == 8 else MAX_INTEGER
        low = max(info.min, min(high or 0, 0) - top - 1) if low is None else low
        high = min(info.max, max(low, 0) + top) if high is None else high
        return restricted(declared, draws.integers(shape, dtype, int(low), int(high)), dtype)
    if low is None and high is None and not declared.restrict:
        return draws.normal(shape, dtype)
    if low is not None and high is not None:
        return restricted(declared, draws.uniform(shape, torch.float64, low, high), dtype)
    values = draws.normal(shape, torch.float64)
    if low is not None or high is not None:
        # The margin keeps a bound such as 0 for a logarithm from being reached.
        values = low + 2**-6 + values.abs() if low is not None else (high or 0) - 2**-6 - values.abs()
    return restricted(declared, values, dtype)


def restricted(declared: Operand, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring values into the operand's range and dtype."""
    if declared.restrict:
        values = declared.restrict(values)
    if not dtype.is_floating_point:
        return values.to(dtype)
    top = torch.finfo(dtype).max
    # Infinity that `restrict` has put there is meant, and stays.
    rounded = values.double().clamp(-top, top).where(values.isfinite(), values).to(dtype)
    low, high = (
        -math.inf if declared.low is None else declared.low,
        math.inf if declared.high is None else declared.high,
    )
    outside = (rounded.double() < low) | (rounded.double() > high)
    if not outside.any():
        return rounded
    # The bound itself may round to a value outside the range, so this keeps one unit in the last place inside it.
    eps = torch.finfo(dtype).eps
    inner = (b + sign * abs(b) * eps if math.isfinite(b) else b for b, sign in ((low, 1), (high, -1)))
    return rounded.double().clamp(*inner).where(outside, rounded.double()).to(dtype)


def patterns(
    operands: Mapping[str, Declared], dtype: torch.dtype, polynomial: bool, fields_of: Callable[[Any], Fields]
) -> dict[str, ValuePattern]:
    """Return the patterns by label. The probe drops a trial on which the formula itself overflows or has no answer.

    Only a `polynomial` formula is taken to the ends of fp32's range, since a correct kernel for another may form powers
    that the formula does not.
    """
    floating = {name: one for name, one in operands.items() if isinstance(one, Operand) and one.is_floating}
    found: dict[str, ValuePattern] = {}

    def changing(names: list[str], change: Change) -> ValuePattern:
        def apply(trial: Trial[Any]) -> Trial[Any] | None:
            changed = {
                name: restricted(floating.get(name, Operand("")), change(tensor.double()), tensor.dtype)
                for name, tensor in trial.operands.items()
                if name in names or (is_upstream(name) and not names)
            }
            return replace(trial, operands=trial.operands | changed) if changed else None

        return apply

    def masking(name: str, change: Change) -> ValuePattern:
        """Indices into the masked axis move to its end, which stays unmasked."""
        axis = floating[name].axes.split()[-1:]
        indices = {key: one for key, one in operands.items() if isinstance(one, Index) and [one.into] == axis}
        steps = [
            changing([name], change),
            *(_at_an_end(*pair, 1, fields_of) for pair in indices.items() if not pair[1].unique),
        ]
        return lambda trial: functools.reduce(lambda so_far, step: step(so_far) or so_far, steps, trial)

    for position, (name, declared) in enumerate(floating.items()):
        for label, change in _changes(declared.dtype or dtype, polynomial).items():
            # The first operand is the usual input. The others get the patterns that most often matter.
            if not position or not label.startswith(("times 2^4", "plus -", "sorted", "with one")):
                found[f"{name} {label}"] = changing([name], change)
    for power in (-7, 4) if dtype == torch.float16 else (-12, 10):
        found[f"every operand times 2^{power}"] = changing(list(floating), _times(power))
    for name in (name for name, declared in floating.items() if declared.masked):
        found[f"{name} masked at random"] = masking(name, lambda x: _masked(x, (x * 61).frac().abs() < 0.5))
        found[f"{name} masked but for the last few"] = masking(name, lambda x: _masked(x, torch.ones_like(x).bool(), 3))
    if unused := {name: declared.unused for name, declared in floating.items() if declared.unused}:
        found[UNUSED] = functools.partial(_with_nan, unused)
    found[POSITIVE] = changing(list(floating), torch.abs)
    for power in (-8, 6) if dtype == torch.float16 else (-30, 30):
        found[f"upstream times 2^{power}"] = changing([], _times(power))
    found["upstream constant"] = changing([], torch.ones_like)
    for name, integers in operands.items():
        if isinstance(integers, Index | Lengths | Offsets) and not getattr(integers, "unique", False):
            for end, label in enumerate(("lowest", "highest")):
                found[f"{name} all at their {label}"] = _at_an_end(name, integers, end, fields_of)
    return found


def _changes(dtype: torch.dtype, polynomial: bool) -> dict[str, Change]:
    info = torch.finfo(dtype)
    powers = (-14, -7, 4, 9, 13) if info.max < 2**16 else (-30, -10, 4, 9, 30, *((-100, 100) if polynomial else ()))
    # The largest offset still leaves the spread a few bits.
    offset = min(4096, round(1 / (4 * info.eps)))
    return {
        **{f"times 2^{power}": _times(power) for power in powers},
        **{f"plus {shift}": _plus(shift) for shift in (offset * 1.25, -min(4 * offset, 160) * 1.25)},
        "all zero": torch.zeros_like,
        "constant": lambda x: torch.full_like(x, 0.7),
        "sorted and times 8": lambda x: 8 * torch.atleast_1d(x).sort().values.view(x.shape),
        "with one outlier in 61": lambda x: x * (1 + 255 * (torch.arange(x.numel()).view(x.shape) % 61 == 30)),
    }


def _masked(x: Tensor, hidden: Tensor, kept: int = 1) -> Tensor:
    """The last values of each row stay, so that the row still has a maximum."""
    torch.atleast_1d(hidden)[..., -kept:] = False
    return x.masked_fill(hidden, -math.inf)


def _with_nan(unused: Mapping[str, Callable[..., Tensor]], trial: Trial[Any]) -> Trial[Any]:
    operands = dict(trial.operands)
    for name in unused.keys() & operands.keys():
        places = unused[name](**{read: trial.operands.get(read) for read in inspect.signature(unused[name]).parameters})
        operands[name] = operands[name].double().masked_fill(places, math.nan).to(operands[name].dtype)
    return replace(trial, operands=operands, equivalent=trial.operands)


def _times(power: int) -> Change:
    return lambda x: x * 2.0**power


def _plus(shift: float) -> Change:
    return lambda x: x + shift


def _at_an_end(
    name: str, declared: Index | Lengths | Offsets, end: int, fields_of: Callable[[Any], Fields]
) -> ValuePattern:
    def apply(trial: Trial[Any]) -> Trial[Any] | None:
        if name not in trial.operands:
            return None
        ends = integer_range(declared, fields_of(trial.case))
        values = torch.full_like(trial.operands[name], ends[end])
        if isinstance(declared, Offsets):
            values[: declared.sizes[0].extra], values[-1] = ends
        return replace(trial, operands=trial.operands | {name: values})

    return apply
