"""The shape of one quantized product, and its operands."""

from dataclasses import dataclass, field, replace

import torch

from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.subjects import Subject

MAX_INTEGER_SCALE = 4
"""Integer scales are powers of two, so that no dequantized weight needs more bits than its code."""


@dataclass(frozen=True)
class QgemmCase:
    """[m, k] activations times [n, k] weights. A subject's `supports` function receives one of these.

    `group_size` is None for one scale a row. Without `zero_points`, every zero is 2^(bits − 1). With
    `activation_order`, the columns of a group are scattered.
    """

    m: int
    k: int
    n: int
    group_size: int | None
    bits: int = 4
    zero_points: bool = False
    activation_order: bool = False
    name: str = field(default="", repr=False, compare=False)

    @property
    def id(self) -> str:
        return f"{self.name}-group={self.group_size or 'row'}-m={self.m}"

    @property
    def groups(self) -> int:
        return -(-self.k // (self.group_size or self.k))

    def for_subject(self, subject: Subject) -> "QgemmCase":
        return replace(self, bits=subject.bits or self.bits)


@dataclass(frozen=True)
class Weights:
    """`w[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g]` with `g = group_index[k]`.

    `codes` is uint8 [N, K], one code an element. `scales` and `zeros` are [N, G] in the activations' dtype,
    so that subtracting a zero cannot wrap. `group_index` is int64 [K].
    """

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    group_index: torch.Tensor
    bits: int = 4

    @property
    def packed_bytes(self) -> int:
        """The least that a kernel must read: the codes, packed, and the scales."""
        return self.codes.numel() * self.bits // 8 + self.scales.nbytes

    def rows(self, rows: slice) -> "Weights":
        return Weights(self.codes[rows], self.scales[rows], self.zeros[rows], self.group_index, self.bits)

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        groups = self.group_index.long().expand(self.codes.shape)
        zeros, scales = (table.to(dtype).gather(1, groups) for table in (self.zeros, self.scales))
        return self.codes.to(dtype, copy=True).sub_(zeros).mul_(scales)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.codes, self.scales, self.zeros, self.group_index

    def to(self, device: torch.device) -> "Weights":
        codes, scales, zeros, group_index = (tensor.to(device) for tensor in self.tensors)
        return Weights(codes, scales, zeros, group_index, self.bits)

    def copy(self) -> "Weights":
        return Weights(self.codes.clone(), self.scales.clone(), self.zeros.clone(), self.group_index.clone(), self.bits)


def random_weights(case: QgemmCase, dtype: torch.dtype, draws: RandomSource, integers: bool = False) -> Weights:
    """Uniform codes, and scales that differ from group to group: those of a real model, or small `integers`."""
    table = (case.n, case.groups)
    scales = draws.integers(table, dtype, 0, 2).exp2() if integers else draws.uniform(table, dtype, 0.001, 0.01)
    zeros = (
        draws.codes(table, case.bits).to(dtype) if case.zero_points else torch.full_like(scales, 2 ** (case.bits - 1))
    )
    columns = draws.permutation(case.k) if case.activation_order else torch.arange(case.k, device=scales.device)
    group_index = columns // (case.group_size or case.k)
    return Weights(draws.codes((case.n, case.k), case.bits), scales, zeros, group_index, case.bits)


def integer_activations(case: QgemmCase, dtype: torch.dtype, draws: RandomSource, largest_product: int) -> torch.Tensor:
    """Integers whose products with integer weights stay within `largest_product`, or else −1, 0 and 1.

    For 8-bit weights they are in sixteenths, which keeps the output as far from overflow as with 4 bits.
    """
    largest_weight = (1 << (case.bits - (0 if case.zero_points else 1))) * MAX_INTEGER_SCALE
    largest = max(1, largest_product // largest_weight)
    return draws.integers((case.m, case.k), dtype, -largest, largest) / (1 << (case.bits - 4))
