"""The result of one comparison."""

import math
from dataclasses import dataclass

CRASH = "crash"
"""The name of the check that fails when the process can no longer use its GPU."""

DECLINED, FIXED = "declined: ", "fixed: "
"""The prefixes of remarks that give a subject's reason for declining cases, or name a known fault that is absent."""

TORCH_CHANGED = "torch changed by: "
"""The prefix of the remark that names a subject and the global settings of torch that it has changed."""


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check, which has passed unless `failure` explains why not.

    `share` is the fraction of its bound that was used, if the check has a bound.
    `error` is the largest error over the largest reference value, where values failed.
    `known_fault` names the entry of known-faults.toml that the failure is an instance of.
    `digest` changes with any bit of an output that should repeat bitwise.
    `amount` is a count or a rate that is kept for the record, and `check` then says of what.
    A `remark` could not have failed, so it does not count as a check.
    """

    check: str
    share: float | None = None
    failure: str | None = None
    known_fault: str | None = None
    error: float | None = None
    digest: str | None = None
    amount: float | None = None
    remark: bool = False

    def __post_init__(self) -> None:
        # Every comparison with NaN is false, so a check that asks "is it over the bound?" would let it pass.
        if self.failure is None and self.share is not None and math.isnan(self.share):
            object.__setattr__(self, "failure", "the share of the bound is NaN, so nothing shows that it holds")


def equal_count(check: str, got: int, expected: int, unit: str) -> Finding:
    """Check that a count is exactly as expected."""
    if got == expected:
        return Finding(check)
    return Finding(check, failure=f"{got:,} {unit}, expected {expected:,} ({got - expected:+,})")
