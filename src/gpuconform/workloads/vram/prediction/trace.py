"""Every allocation and release of a run, in order."""

from dataclasses import dataclass

import torch

SCRATCH, WORKSPACE, GATHERED = "scratch", "workspace", "FSDP's all-gather"


@dataclass(frozen=True, eq=False, slots=True)
class Allocation:
    """A tensor, or with no `dtype` an operation's scratch or a library's workspace.

    `module` is the one whose forward pass made it. `of_weights` marks a converted copy of a parameter.
    Only later allocations on the same `stream` can reuse its memory.
    """

    size_bytes: int
    operation: str
    module: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    of_weights: bool = False
    stream: int = 0

    def __str__(self) -> str:
        what = f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)} from " if self.dtype else ""
        return what + self.operation + (f" in {self.module}" if self.module else "")


@dataclass(frozen=True, slots=True)
class Release:
    allocation: Allocation


Event = Allocation | Release | str
"""A string ends the phase of that name."""
