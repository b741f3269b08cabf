"""What a formula's steps say about its operands: how large they may be, and which have exact answers."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuconform.numerics.formula import steps
from gpuconform.numerics.formula.evaluation import evaluate, exact_step
from gpuconform.numerics.formula.program import Kind, Program, Slot, Step, leaves
from gpuconform.numerics.reference import OutOfDomain, largest_magnitude

HEADROOM = 2.0**12
"""A correct kernel may scale after it sums, or multiply in another order, so fp32 and bf16 keep this much spare."""


def require_in_range(program: Program) -> None:
    """Raise OutOfDomain if an output is empty or NaN, or if a step overflows its dtype."""
    with torch.no_grad():
        require_answers(evaluate(program, functools.partial(step_in_range, program)))


def require_answers(outputs: Mapping[str, Tensor]) -> None:
    for name, value in outputs.items():
        if not value.numel():
            raise OutOfDomain(f"the formula's {name} is empty")
        if not value.sum().isfinite() and (value.isnan().any() or not value.isfinite().any()):
            advice = "if the operator takes only some values, declare them with gpuconform.Operand(..., low=, high=)"
            raise OutOfDomain(f"the formula's {name} is NaN or all infinite; {advice}")


def require_fitting(name: str, value: Tensor, dtype: torch.dtype) -> None:
    """An output near its dtype's largest number may or may not round to infinity."""
    if dtype.is_floating_point and largest_magnitude(value.nan_to_num(0, 0, 0)) > torch.finfo(dtype).max:
        raise OutOfDomain(f"the formula's {name} overflows {dtype}")


def step_in_range(program: Program, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute one step as `exact_step` does, but raise OutOfDomain if its dtype could not hold the result."""
    result, dtype = exact_step(program, step, args, kwargs), step.result.dtype
    if step.kind is Kind.EXACT or not step.result.shape.numel():
        return result
    value, top = next(leaf for leaf in leaves(result) if leaf is not None), torch.finfo(dtype).max
    if not largest_magnitude(value) <= (limit := top / HEADROOM if top > 2**16 else top):
        # Minus infinity and the lowest finite number stand for masks.
        beyond = value[(value.abs() > limit) & ~value.isneginf() & ((value / top + 1).abs() > 2**-7)]
        given = all(largest_magnitude(a) < math.inf for a in args if isinstance(a, Tensor) and a.is_floating_point())
        if beyond.isfinite().any() or (given and len(beyond)):
            raise OutOfDomain(f"the formula's {step.name} overflows {dtype}")
    return result


def is_exact(program: Program, limits: Mapping[Slot, float]) -> bool:
    """Return whether no step but an output's last rounding can err, on integer operands up to these limits."""
    if program.has_ties:
        return False
    largest = {slot.base: limit for slot, limit in limits.items()}
    largest |= {slot.base: _largest_integer(tensor) for slot, tensor in program.constants.items()}
    outputs = {slot.base for slot in program.outputs.values()}
    read = {slot.base for step in program.steps for slot in step.inputs if step.result.base != slot.base}
    for step in program.steps_for(program.outputs.values()):
        result, bound = step.result, _bound(step, largest)
        if result.dtype.is_floating_point and step.kind is not Kind.EXACT:
            info = torch.finfo(result.dtype)
            is_last = step.kind in (Kind.ROUND, Kind.QUANTIZE) and result.base in outputs - read
            if not bound <= (min(info.max, 2.0**53) if is_last else 2 / info.eps):
                return False
        for slot in filter(None, step.results):
            largest[slot.base] = max(bound, largest.get(slot.base, 0)) if slot.dtype != torch.bool else 1
    return True


def _bound(step: Step, largest: Mapping[int, float]) -> float:
    """Return the largest magnitude that a step can reach on its way, or infinity if it may leave the integers."""
    floating = step.result.dtype.is_floating_point and step.kind is Kind.EXACT and step.name != "clone"
    sizes = [largest[slot.base] for slot in step.inputs if slot.dtype.is_floating_point or not floating]
    numbers = [leaf for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, int | float)]
    if step.kind is not Kind.POINTWISE:
        numbers = [number for number in numbers if isinstance(number, float)]
    sizes += [abs(number) if float(number).is_integer() else math.inf for number in numbers]
    first = step.inputs[0].shape
    if step.name == "mul":
        return math.prod(sizes)
    if step.name in ("add", "sub", "rsub"):
        return sum(sizes)
    if step.name == "pow" and step.args[1] == 2:
        return sizes[0] ** 2
    if step.kind is Kind.PRODUCT:
        terms = first[-1] if "mm" in step.name else max(slot.shape.numel() for slot in step.inputs)
        return (terms + 1) * math.prod(max(1, size) for size in sizes)
    if step.name in ("sum", "cumsum"):
        return sizes[0] * (first.numel() // step.result.shape.numel() if step.name == "sum" else max([1, *first]))
    if step.kind is Kind.SUM and step.name in steps.SCATTERED_SUMS:
        return sum(largest[slot.base] for slot in step.inputs if slot.dtype.is_floating_point) * (
            step.inputs[1].shape.numel() + 1
        )
    known = step.name in steps.EXACT or step.result.base != step.result.index or step.name == "_to_copy"
    return max(sizes, default=1) if known and step.kind is not Kind.POINTWISE else math.inf


def _largest_integer(constant: Tensor) -> float:
    wide = constant.double().nan_to_num(0, math.inf, -math.inf)
    return largest_magnitude(wide) if torch.equal(wide, wide.round()) else math.inf
