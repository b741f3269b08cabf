"""Sorting and drawing shares. A share is an error divided by its bound."""

import math

SHARE_AXIS = 1.25
"""The share at which a bar's axis ends. The bound is at 1."""


def nan_as_worst(number: float) -> float:
    """Return a sort key. NaN fails every comparison, so it would otherwise drop out of a maximum."""
    return math.inf if math.isnan(number) else number


def bar_length(share: float) -> float:
    """Return the part of the axis that the share's bar fills, from 0 to 1."""
    return min(max(share / SHARE_AXIS, 0), 1) if math.isfinite(share) else 1.0
