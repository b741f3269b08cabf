"""Large matrix products whose every output is known exactly, for the price of a small product on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.exact import FP32_EXACT_INTEGERS

HOST = torch.device("cpu")
WIDEST_SHIFT = 4
SCALE = 2**-3
"""Operands of 16 bits or more are multiplied by this, so that the sums also fit fp16."""
FP8_EXACT_INTEGERS = 2**14
"""The fp8 accumulators of Ada and Hopper keep 14 bits."""
FP8_DEVIATIONS = 10
"""By Hoeffding's inequality, a partial sum passes this many standard deviations with a chance below 1e-21."""


@dataclass(frozen=True)
class ProductShape:
    """a [m, k] times the transpose of b [n, k]. a repeats after `a_period` rows, and b after `b_period`.

    No period is a multiple of eight, so a tile that lands in another's place is wrong.
    """

    m: int
    n: int
    k: int
    a_period: int = 509
    b_period: int = 516

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True)
class KnownProduct:
    """The rows that repeat, and in `table` the product of each pair of them: in int32 for int8, and else in fp32."""

    shape: ProductShape
    a_rows: torch.Tensor
    b_rows: torch.Tensor
    table: torch.Tensor

    def to(self, device: torch.device) -> "KnownProduct":
        return KnownProduct(self.shape, self.a_rows.to(device), self.b_rows.to(device), self.table.to(device))

    def operands(self, buffers: Sequence[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Return a and b, which lie at the start of two `buffers` of int64 if those are given."""
        operands = []
        for index, (rows, size) in enumerate(((self.a_rows, self.shape.m), (self.b_rows, self.shape.n))):
            # Not every format can be indexed.
            words = rows.view(torch.int64)
            place = buffers[index][: size * words.shape[1]].view(size, -1) if buffers else None
            operands.append(_repeated(words, 0, size, place).view(rows.dtype))
        return operands

    def answer(self) -> torch.Tensor:
        return _repeated(_repeated(self.table, 1, self.shape.n), 0, self.shape.m)


def known_product(shape: ProductShape, limits: tuple[int, int], dtype: torch.dtype, seed: int) -> KnownProduct:
    """Build a product on the host, from integers up to `limits` in size.

    The sizes of a sum's terms add up to less than 2²⁴, so it is exact in fp32 in any order, also if it is truncated.
    In fp8, every partial sum also stays below 2¹⁴, because the terms have random signs.
    Each column of a is scaled by a power of two and that of b by its inverse, which moves the exponents and no term.
    """
    draws, periods = RandomSource(seed, ("known product", limits), HOST), (shape.a_period, shape.b_period)
    a, b = (
        draws.integers((rows, shape.k), torch.float64, -top, top) for rows, top in zip(periods, limits, strict=True)
    )
    # By Cauchy and Schwarz, the product of two rows' lengths bounds the sum of their terms' sizes.
    largest, exact, scale = a.norm(dim=1).max() * b.norm(dim=1).max(), FP32_EXACT_INTEGERS, SCALE
    if dtype == torch.int8:
        exact = 2**31
    elif dtype.itemsize == 1:
        # The same inequality bounds the sum of the terms' squares, which is the variance of their sum.
        deviation = (a.square().norm(dim=1).max() * b.square().norm(dim=1).max()).sqrt()
        largest, exact, scale = FP8_DEVIATIONS * deviation, FP8_EXACT_INTEGERS, 1
    if largest >= exact:
        raise ValueError(f"sums of {shape.k} terms with factors up to {limits} may not be exact for {dtype}")
    if dtype == torch.int8:
        return KnownProduct(shape, a.to(dtype), b.to(dtype), (a @ b.T).int())
    powers = torch.exp2(draws.integers((shape.k,), torch.float64, -WIDEST_SHIFT, WIDEST_SHIFT))
    a, b = a * powers * scale, b / powers * scale
    return KnownProduct(shape, a.to(dtype), b.to(dtype), (a @ b.T).float())


def _repeated(part: torch.Tensor, dimension: int, size: int, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.index_select(part, dimension, torch.arange(size, device=part.device) % part.shape[dimension], out=out)
