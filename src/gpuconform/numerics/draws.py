"""Random operands, drawn on the host so that a seed means the same on every device."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

HOST = torch.device("cpu")


class RandomSource:
    """A stream of tensors that depends on the seed and on a label, and on nothing that ran before."""

    def __init__(self, seed: int, label: object, device: torch.device) -> None:
        self._generator = np.random.default_rng([seed, zlib.crc32(repr(label).encode())])
        self._device = device

    def normal(self, shape: Sequence[int], dtype: torch.dtype, deviation: float = 1.0) -> torch.Tensor:
        return self._place(self._generator.standard_normal(shape, dtype=np.float32)).mul_(deviation).to(dtype)

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
        return self._place(self._generator.uniform(low, high, shape).astype(np.float32)).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int) -> torch.Tensor:
        """Integers from `low` to `high`, both included."""
        narrow = np.int16 if max(-low, high) < 2**15 else np.int64
        return self._place(self._generator.integers(low, high, shape, dtype=narrow, endpoint=True)).to(dtype)

    def codes(self, shape: Sequence[int], bits: int) -> torch.Tensor:
        """Unsigned codes of up to 8 bits, as uint8."""
        count = int(np.prod(shape))
        raw = self._generator.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
        return self._place(raw).bitwise_and_((1 << bits) - 1).view(*shape)

    def permutation(self, count: int) -> torch.Tensor:
        return self._place(self._generator.permutation(count))

    def _place(self, array: object) -> torch.Tensor:
        return torch.as_tensor(array).to(self._device)
