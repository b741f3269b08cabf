"""The probe for memory that a subject does not own, or has not written yet."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpuconform.device.discovery import Device
from gpuconform.device.dispatch import DispatchMode
from gpuconform.operators.definition import Trial
from gpuconform.probes.layouts import POISON
from gpuconform.probes.runner import ProbeRunner, same_bits

GUARD_BYTES = 4096
M_PERTURB = -6
MALLOC_POISON = 0x7F
"""glibc fills new blocks with the complement of its setting. This byte makes NaN in fp16 and 3e38 otherwise."""

CUDA_POISON_BYTES = (2**20,) * 16 + (2**28,)
"""These sizes reach both pools of torch's allocator."""

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted")
FILLED_ALLOCATIONS = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full")


class GuardZones(DispatchMode):
    """Gives each tensor that is allocated from Python a zone of poison on both sides, and poison within."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[tuple[str, torch.Tensor]] = []

    def around(self, name: str, tensor: torch.Tensor, keep_values: bool = True) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=tensor.device)
        self._buffers.append((name, buffer))
        inner = buffer.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        guarded = tensor.new_empty(0).set_(inner, 0, tensor.shape, tensor.stride())
        return guarded.copy_(tensor) if keep_values else guarded

    def breached(self) -> list[str]:
        zones = ((name, torch.cat((r[:GUARD_BYTES].cpu(), r[-GUARD_BYTES:].cpu()))) for name, r in self._buffers)
        return [name for name, zone in zones if (zone != POISON).any()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ALLOCATIONS + FILLED_ALLOCATIONS and type(result) is torch.Tensor and result.numel():
            if result.is_meta or result.is_pinned() or result.layout != torch.strided:
                return result
            return self.around(f"a tensor of shape {list(result.shape)}", result, name in FILLED_ALLOCATIONS)
        return result


def foreign_memory(runner: ProbeRunner) -> None:
    """The answer is right when all fresh memory is NaN, and nothing outside outputs and workspaces is written."""
    if runner.device.is_gpu:
        torch.cuda.empty_cache()
    tails, combinations = runner.cases.tails[:: runner.case_stride], runner.cases.combinations[:: runner.case_stride]
    for case in runner.fitted([*runner.cases.typical, *tails[3::7], *combinations[::4]]):
        guarded(runner, runner.exact_or_random(case))


def guarded(runner: ProbeRunner, trial: Trial[Any]) -> None:
    for _ in runner.unless_known_crash(trial):
        with runner.catching():
            _guarded_call(runner, trial)


def _guarded_call(runner: ProbeRunner, trial: Trial[Any]) -> None:
    guards = GuardZones()
    with _poisoned_heap(runner.device):
        placed = {name: guards.around(name, tensor) for name, tensor in runner.place(trial.operands).items()}
        with guards:
            outputs = runner.call(trial, placed)
    runner.judge(trial, outputs)
    changed = [name for name, tensor in trial.operands.items() if not same_bits(placed[name].cpu(), tensor)]
    runner.require("operands unchanged", not changed, f"changed {', '.join(changed)}")
    breached = guards.breached()
    runner.require("guard zones", not breached, f"wrote beside {', '.join(breached)}")


@contextmanager
def _poisoned_heap(device: Device) -> Iterator[None]:
    """Fill free memory with NaN, for allocations that `GuardZones` cannot see: those of libraries and NumPy."""
    if device.is_gpu:
        blocks = [torch.full((size,), POISON, dtype=torch.uint8, device=device.torch) for size in CUDA_POISON_BYTES]
        del blocks
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_PERTURB, MALLOC_POISON ^ 0xFF)
    try:
        yield
    finally:
        libc.mallopt(M_PERTURB, 0)
