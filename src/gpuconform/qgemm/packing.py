"""What both kernels' formats share: columns in group order, padded to whole tiles, two codes a byte."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from gpuconform.qgemm.case import QgemmCase, Weights

K_TILE = 128
GROUP_SIZES = (32, 64, 128)
SYMMETRIC_ZERO = 8
VECTOR_BYTES = 16


def why_not(case: QgemmCase) -> str | None:
    if case.groups > 1 and case.group_size not in GROUP_SIZES:
        return f"scales must be row-wise or in groups of 32, 64 or 128, not {case.group_size}"
    return None


@dataclass(frozen=True)
class Layout:
    """How packed weights relate to the original ones. `group_size` is 0 for one scale a row."""

    n: int
    k: int
    group_size: int
    column_order: torch.Tensor | None

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % K_TILE

    def arrange(self, x: torch.Tensor) -> torch.Tensor:
        """Activations as the kernels read them. Those of a real layer are already so, and are not copied."""
        if x.dim() != 2 or x.shape[1] != self.k or x.dtype != torch.float16:
            raise ValueError(f"expected fp16 activations of shape [M, {self.k}], got {x.dtype} {list(x.shape)}")
        if self.column_order is not None:
            x = x[:, self.column_order]
        if self.padded_k != self.k:
            x = functional.pad(x, (0, self.padded_k - self.k))
        aligned = x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0
        return x if aligned else x.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Tables:
    """Codes, scales and zero points. `zeros` is None if all are SYMMETRIC_ZERO, and then costs no bandwidth."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def tiled(weights: Weights, n_tile: int) -> tuple[Layout, Tables]:
    """Unpacked tables with each group's columns together. The padding has scales or activations of zero."""
    (n, k), groups = weights.codes.shape, weights.scales.shape[1]
    sorted_groups, order = weights.group_index.sort(stable=True)
    columns = torch.arange(k, device=order.device)
    group_size = int((sorted_groups == 0).sum()) if groups > 1 else 0
    if groups > 1 and not (group_size in GROUP_SIZES and torch.equal(sorted_groups.long(), columns // group_size)):
        raise ValueError("group_index must give every group but the last 32, 64 or 128 columns")
    layout = Layout(n, k, group_size, None if torch.equal(order, columns) else order)

    def pad(table: torch.Tensor, width: int) -> torch.Tensor:
        return functional.pad(table, (0, width - table.shape[1], 0, -n % n_tile)).contiguous()

    padded_groups = layout.padded_k // group_size if group_size else 1
    codes = weights.codes if layout.column_order is None else weights.codes[:, order]
    zeros = None if bool((weights.zeros == SYMMETRIC_ZERO).all()) else pad(weights.zeros, padded_groups)
    return layout, Tables(pad(codes, layout.padded_k), pad(weights.scales, padded_groups), zeros)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Consecutive codes, the first in the low nibble."""
    pairs = codes.reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten()


def multiply_on_cpu(x: torch.Tensor, layout: Layout, tables: Tables) -> torch.Tensor:
    """The kernels' arithmetic on unpacked tables: whole-number weights summed by group in fp32, then scaled."""
    groups = tables.scales.shape[1]
    y = torch.zeros(len(x), len(tables.codes))
    for group, (columns, codes) in enumerate(
        zip(x.float().chunk(groups, 1), tables.codes.chunk(groups, 1), strict=True)
    ):
        zero = SYMMETRIC_ZERO if tables.zeros is None else tables.zeros[:, group, None].float()
        y.addcmul_(columns @ (codes.float() - zero).T, tables.scales[:, group].float())
    return y[:, : layout.n].half()
