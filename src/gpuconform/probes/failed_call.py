"""What is kept of a call that has failed, for a debugger and for a reproducer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gpuconform.core.finding import Finding
from gpuconform.numerics.reference import Reference
from gpuconform.operators.definition import Operands
from gpuconform.operators.subjects import Subject

UNCHANGED = "operands unchanged"


class Placement(NamedTuple):
    """Where a tensor's elements lie in a storage of `storage_bytes`."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int
    device: str


def placements_of(operands: Operands) -> dict[str, Placement]:
    return {
        name: Placement(
            tuple(t.shape), t.stride(), int(t.storage_offset()), t.untyped_storage().nbytes(), t.device.type
        )
        for name, t in operands.items()
    }


@dataclass(frozen=True, repr=False, eq=False)
class FailedCall:
    """One call of a subject, and what was wrong with it.

    `operands` holds their values on the host, and `placements` how the subject got them. `invoke` calls any function
    as the subject was called. `upstream` maps outputs to the operands that hold their gradients, and `variables` names
    the operands that required one.

    A call that raised has a `traceback`, and its `error` unless that would keep gigabytes alive. Otherwise `output` is
    what was wrong. `references` gives what the outputs that count should have been, but for the `ignored` places.
    """

    subject: Subject
    finding: Finding
    operands: Operands
    placements: Mapping[str, Placement]
    invoke: Callable[[Callable[..., Any], Operands], object]
    variables: Sequence[str] = ()
    upstream: Mapping[str, str] = field(default_factory=dict)
    writable: Sequence[str] = ()
    may_refuse: bool = False
    exact: bool = False
    traceback: str = ""
    error: Exception | None = None
    output: Any = None
    references: Callable[[], Mapping[str, Reference]] | None = None
    ignored: torch.Tensor | None = None

    @property
    def reference(self) -> torch.Tensor | None:
        """The float64 values that `output` should have had."""
        return next(iter(self.references().values())).value if self.references and not self.traceback else None

    @property
    def is_whole(self) -> bool:
        """Whether these operands alone show the failure, as they do not if it took several calls or a huge one."""
        alike = all(
            name in self.operands and self.operands[name].shape == p.shape for name, p in self.placements.items()
        )
        return alike and bool(self.traceback or self.references or self.finding.check == UNCHANGED)

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Orders failures by how well they suit a bug report: new ones first, then whole ones, then small ones."""
        size = sum(torch.Size(placement.shape).numel() for placement in self.placements.values())
        return bool(self.finding.known_fault), not self.is_whole, size
