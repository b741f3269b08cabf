"""A stand-in for the AdamW8bit of bitsandbytes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MIN_QUANTIZED_ELEMENTS, BLOCK, CODES = 4096, 256, 256
MOMENTS = 2


class Adam8bit(torch.optim.Optimizer):
    """Holds the same state, and like its fused kernel takes no other memory. It changes no parameter."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {})
        self._code_tables: list[Tensor] = []

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None and not self.state[parameter]:
                # Under FSDP, a rank has the state of its shard.
                self.state[parameter]["moments"] = self._new_state(getattr(parameter, "_local_tensor", parameter))

    def _new_state(self, weights: Tensor) -> list[Tensor]:
        def zeros(count: int, dtype: torch.dtype) -> list[Tensor]:
            return [weights.new_zeros(count, dtype=dtype) for _ in range(MOMENTS)]

        if (count := weights.numel()) < MIN_QUANTIZED_ELEMENTS:
            return zeros(count, torch.float32)
        self._code_tables = self._code_tables or zeros(CODES, torch.float32)
        return [*zeros(count, torch.uint8), *zeros(-(-count // BLOCK), torch.float32)]
