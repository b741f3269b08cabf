"""The base classes of our weight-only GEMMs: checking the operands, launching, and the CPU implementation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch.nn import functional

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import Source, architecture_on, blocks_for, read_source
from gpuconform.kernels.qgemm.packing import K_TILE, KernelFormat, Tables, in_groups, sorted_and_padded
from gpuconform.operators.quantized_gemm.case import Weights

Addend = torch.Tensor | None


class PackedProduct(ABC):
    """Packs weights once; then maps [M, K] to [M, N], from the packed weights on either kind of device.

    Weights are padded to `n_tile` rows, and activations to `k_multiple` columns. A kernel that `rounds_weights`
    scales them in the activations' dtype; any other multiplies by integers and scales each group's sum.
    """

    kernel: ClassVar[str]
    n_tile: ClassVar[int] = 64
    k_multiple: ClassVar[int] = K_TILE
    rounds_weights: ClassVar[bool] = False

    def __init__(self, weights: Weights) -> None:
        codes = weights.codes
        if codes.is_cuda and (reason := self.why_not_on(architecture_on(codes.device), weights.scales.dtype)):
            raise NotApplicable(f"{self.kernel}: {reason}")
        layout, tables = sorted_and_padded(weights, self.n_tile)
        self.layout, tables = in_groups(layout, tables) if self.rounds_weights else (layout, tables)
        self.packed = self.pack(tables)

    @classmethod
    def why_not_on(cls, architecture: Architecture, dtype: torch.dtype) -> str | None:
        return "bf16 needs compute capability 8.0" if dtype == torch.bfloat16 and not architecture.has_bf16 else None

    @abstractmethod
    def pack(self, tables: Tables) -> Tables:
        """Converts tables with one code in each element to the kernel's layout."""

    @abstractmethod
    def unpack(self) -> Tables:
        """Undoes `pack`."""

    @abstractmethod
    def on_cuda(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        """Launches the kernel. `x` has been through `PackedLayout.arrange`, and the addends are contiguous."""

    def __call__(self, x: torch.Tensor, bias: Addend = None, residual: Addend = None) -> torch.Tensor:
        """`bias` [N] and `residual` [M, N] are added in fp32, before the one rounding."""
        if x.device != self.packed.codes.device:
            raise ValueError(f"the activations are on {x.device}, and the weights on {self.packed.codes.device}")
        x, n = self.layout.arrange(x, self.k_multiple), self.layout.n
        bias, residual = _dense("bias", bias, x, (n,)), _dense("residual", residual, x, (len(x), n))
        if not len(x):
            return x.new_empty(0, n)
        return self.on_cuda(x, bias, residual) if x.is_cuda else self.on_cpu(x, bias, residual)

    def on_cpu(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        """Rounds where the kernel does, with sums in fp32."""
        tables, n = self.unpack(), self.layout.n
        wide, groups = functional.pad(x, (0, self.layout.padded_k - x.shape[1])).float(), tables.scales.shape[1]
        zeros = 1 << (self.layout.format.bits - 1) if tables.zeros is None else tables.zeros[:n, :, None]
        integers, scales = tables.codes[:n].view(n, groups, -1).float().sub_(zeros), tables.scales[:n].float()
        if self.rounds_weights:
            sums = wide @ integers.mul_(scales[:, :, None]).flatten(1).to(x.dtype).float().T
        else:
            sums = torch.zeros(len(x), n)
            for group, columns in enumerate(wide.chunk(groups, 1)):
                sums.addcmul_(columns @ integers[:, group].T, scales[:, group])
        return add_and_round(sums, bias, residual, x.dtype)


@dataclass(frozen=True)
class BlockConfig:
    """One specialization of a kernel: the piece of y that a block makes, and the constants that give it."""

    rows: int
    outputs: int
    warps: int
    constants: tuple[tuple[str, int], ...]


class PortableProduct(PackedProduct):
    """A kernel whose blocks each take all of K, so that it needs no clusters."""

    @classmethod
    @abstractmethod
    def block_for(cls, m: int, bits: int) -> BlockConfig:
        """Returns the fastest specialization for this many rows."""

    @classmethod
    def source(cls, block: BlockConfig, format_: KernelFormat, fused: bool = False) -> Source:
        constants = format_.constants | dict(block.constants, WARPS=block.warps, FUSED=fused)
        return read_source(Path(__file__).with_name(f"{cls.kernel}.cu"), None, **constants)

    def on_cuda(self, x: torch.Tensor, bias: Addend, residual: Addend) -> torch.Tensor:
        (m, k), n, format_, packed = x.shape, self.layout.n, self.layout.format, self.packed
        block, y = self.block_for(m, format_.bits), x.new_empty(m, n)
        grid = blocks_for(m, block.rows) * blocks_for(n, block.outputs)
        self.source(block, format_, fused=bias is not None or residual is not None).launch(
            self.kernel,
            grid,
            block.warps * 32,
            packed.codes,
            packed.scales,
            packed.zeros,
            x,
            y,
            m,
            n,
            k,
            bias,
            residual,
        )
        return y


def add_and_round(sums: torch.Tensor, bias: Addend, residual: Addend, dtype: torch.dtype) -> torch.Tensor:
    for addend in (bias, residual):
        if addend is not None:
            sums += addend
    return sums.to(dtype)


def _dense(name: str, addend: Addend, x: torch.Tensor, shape: tuple[int, ...]) -> Addend:
    if addend is not None and (addend.shape, addend.dtype, addend.device) != (shape, x.dtype, x.device):
        got = f"{addend.dtype} {list(addend.shape)} on {addend.device}"
        raise ValueError(f"expected a {name} of {x.dtype} {list(shape)} on {x.device}, got {got}")
    return addend if addend is None else addend.contiguous()
