"""Extreme values for attention of any shape."""

import math
from dataclasses import replace
from functools import partial

import torch

from gpuconform.operators.attention.case import MASKS_WITH_EMPTY_ROWS, AttentionCase, with_empty_rows
from gpuconform.operators.definition import Operands, Trial, ValuePattern
from gpuconform.operators.magnitudes import at_range_end, exponent_range, scaled_by_powers
from gpuconform.operators.subjects import Subject

AttentionTrial = Trial[AttentionCase]

BEYOND_FP16 = "products of query and key beyond fp16's range"


def patterns(subject: Subject) -> dict[str, ValuePattern]:
    low, high = exponent_range(subject, headroom=True)
    half = subject.dtype == torch.float16
    scores_in_fp16 = half and subject.arithmetic.scores == "16-bit"
    # The largest that a query and a key can both be while their product fits the dtype of the scores.
    far = 7 if scores_in_fp16 else 15 if half else 63
    found: dict[str, ValuePattern] = {}
    # Softmax ignores a shift of all scores, but a kernel's padding, which scores 0, does not move with them.
    for shift in (-128, 128):
        found[f"every score shifted by {shift}"] = partial(_shift_scores, shift)
        found[f"mask shifted by {shift}"] = partial(_shift_mask, shift)
    for sign in (-1, 1):
        found[f"every product {sign * 2}^{2 * far}"] = partial(_equal_scores, sign, far)
    for query, key in ((-14, 10), (10, -10)) if half else ((low + 8, -low - 8), (-low - 8, low + 8)):
        found[f"query times 2^{query}, key 2^{key}"] = scaled_by_powers(query=query, key=key)
    if subject.differentiable:
        found |= {
            f"upstream times 2^{power}": scaled_by_powers(upstream=power) for power in ((-8, 8) if half else (-60, 60))
        }
    found |= {
        "the lowest finite number as a mask": _lowest_as_a_mask,
        "every third query sees no key": _empty_rows,
        "every third query has the lowest finite number for all keys": _lowest_rows,
        "the last key scoring far above the others, hidden or not": partial(
            _last_key_far_above, 16 if scores_in_fp16 else 256
        ),
        BEYOND_FP16: partial(_first_feature, 272, 272),
        "sharp scores": scaled_by_powers(query=4),
        f"value near 2^{high} and positive": at_range_end("value", high, False, query=-4, upstream=-10),
        f"value near 2^{low}": at_range_end("value", low, True, upstream=0 if half else 30),
    }
    return {label: one for label, one in found.items() if not (scores_in_fp16 and label == BEYOND_FP16)}


def _copy(trial: AttentionTrial) -> Operands:
    return {name: tensor.clone() for name, tensor in trial.operands.items()}


def _first_feature(query: float, key: float, trial: AttentionTrial) -> AttentionTrial:
    operands = _copy(trial)
    operands["query"][..., 0], operands["key"][..., 0] = query, key
    return replace(trial, operands=operands)


def _shift_scores(shift: int, trial: AttentionTrial) -> AttentionTrial:
    return _first_feature(32, shift / 32 / trial.case.score_scale, trial)


def _shift_mask(shift: int, trial: AttentionTrial) -> AttentionTrial | None:
    if trial.case.mask != "additive":
        return None
    return replace(trial, operands=trial.operands | {"mask": trial.operands["mask"] + shift})


def _lowest_as_a_mask(trial: AttentionTrial) -> AttentionTrial | None:
    if trial.case.mask != "additive":
        return None
    mask = trial.operands["mask"]
    return replace(trial, operands=trial.operands | {"mask": mask.clamp_min(torch.finfo(mask.dtype).min)})


def _empty_rows(trial: AttentionTrial) -> AttentionTrial | None:
    if trial.case.mask not in MASKS_WITH_EMPTY_ROWS:
        return None
    operands = trial.operands | {"mask": with_empty_rows(trial.operands["mask"])}
    return replace(trial, case=replace(trial.case, empty_rows=True), operands=operands)


def _lowest_rows(trial: AttentionTrial) -> AttentionTrial | None:
    """Those queries are zero, so their weights are equal whether or not the mask absorbs the scores."""
    if trial.case.mask != "additive":
        return None
    plain, lowest = _copy(trial.forward_only()), trial.operands["mask"].clone()
    plain["query"][..., ::3, :], plain["mask"][..., ::3, :] = 0, 0
    lowest[..., ::3, :] = torch.finfo(lowest.dtype).min
    return replace(trial, operands=plain | {"mask": lowest}, equivalent=plain)


def _last_key_far_above(query: float, trial: AttentionTrial) -> AttentionTrial:
    changed = _first_feature(query, 0, trial.forward_only())
    changed.operands["key"][..., -1, 0] = 1024
    return changed


def _equal_scores(sign: int, exponent: int, trial: AttentionTrial) -> AttentionTrial:
    """Scores beyond any finite floor. They are one power of two, so however they round, the weights are equal.

    The backward pass is left out: it recovers weights from a log-sum-exp, in which the number of keys is lost.
    """
    plain = _copy(trial.forward_only())
    plain["query"].zero_()
    if trial.case.mask == "additive":
        plain["mask"].masked_fill_(plain["mask"].isfinite(), 0)
    # A scale above 1 must not take the scores out of range.
    key = sign * 2.0 ** (exponent - max(0, math.ceil(math.log2(trial.case.score_scale))))
    return replace(_first_feature(2.0**exponent, key, replace(trial, operands=plain)), equivalent=plain)
