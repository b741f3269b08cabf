"""Operands at the ends of their dtype's range."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpuconform.operators.definition import UPSTREAM, Trial, ValuePattern
from gpuconform.operators.subjects import Subject

HEADROOM_BITS = 28
"""Sound kernels scale after they sum, transform their operands, or split them, so fp32 needs room at both ends."""


def exponent_range(subject: Subject, headroom: bool) -> tuple[int, int]:
    """The exponents of the smallest and the largest magnitudes that a subject must take.

    Those of fp16 leave room enough in fp32, and its subnormals count. Those of fp32 and bf16 may be flushed.
    """
    if subject.dtype == torch.float16:
        return (-14, 5) if subject.arithmetic.sums == "16-bit" else (-20, 15)
    spare = HEADROOM_BITS if headroom else 0
    return round(math.log2(torch.finfo(subject.dtype).smallest_normal)) + spare, 127 - spare


def at_exponent(tensor: torch.Tensor, exponent: int, signed: bool = True) -> torch.Tensor:
    """Magnitudes from 1 to 1.5 times a power of two. At the top of the range, any two of one sign overflow if added."""
    wide = tensor.double()
    magnitudes = (1 + (wide.abs() * 61).frac() / 2) * 2.0**exponent
    return (magnitudes.copysign(wide) if signed else magnitudes).to(tensor.dtype)


def scaled_by_powers(**exponents: int) -> ValuePattern:
    """Multiplies each of the named operands that the trial has by a power of two."""
    return transforming(**{name: _multiplier(exponent) for name, exponent in exponents.items()})


def at_range_end(operand: str, exponent: int, signed: bool, **others: int) -> ValuePattern:
    """Puts one operand at an end of the range. The `others` are multiplied by powers of two, so that results fit."""
    multipliers = {name: _multiplier(power) for name, power in others.items()}
    return transforming(**{operand: lambda tensor: at_exponent(tensor, exponent, signed)}, **multipliers)


def transforming(**changes: Callable[[torch.Tensor], torch.Tensor]) -> ValuePattern:
    def apply(trial: Trial[Any]) -> Trial[Any]:
        changed = {name: change(trial.operands[name]) for name, change in changes.items() if name in trial.operands}
        return replace(trial, operands=trial.operands | changed)

    return apply


def product_patterns(subject: Subject, left: str, right: str, headroom: bool, gain: int = 0) -> dict[str, ValuePattern]:
    """For a sum of products of two operands, and perhaps a bias. The gradients fit the dtype too.

    A kernel may multiply the right operand by up to 2^`gain` first, in its dtype.
    """
    low, high = exponent_range(subject, headroom)
    half = subject.dtype == torch.float16
    down, up, tame = (-8, 10, -10) if half else (-50, 60, -24)
    patterns: dict[str, ValuePattern] = {}
    for a, b in ((-14, 10), (10, -10), (-8, -6), (5, 5)) if half else ((-60, 60), (60, -60), (-40, -40), (40, 40)):
        label = f"{left} times 2^{a}, {right} times 2^{b}"
        patterns[label] = scaled_by_powers(**{left: a, right: b}, bias=a + b)
    for name, other, top in ((left, right, high), (right, left, high - gain)):
        patterns[f"{name} near 2^{top}"] = at_range_end(name, top, True, **{other: down}, upstream=tame)
        others = {other: up, "bias": low + up, UPSTREAM: 0 if half else 30}
        patterns[f"{name} near 2^{low}"] = at_range_end(name, low, True, **others)
    patterns[f"{left} near 2^{high} and positive"] = at_range_end(left, high, False, **{right: down}, upstream=tame)
    if subject.differentiable:
        patterns |= {f"{UPSTREAM} times 2^{power}": scaled_by_powers(upstream=power) for power in (-up, up - 2)}
    return patterns | {f"{left} all zero": transforming(**{left: torch.zeros_like})}


def _multiplier(exponent: int) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: (tensor.double() * 2.0**exponent).to(tensor.dtype)
