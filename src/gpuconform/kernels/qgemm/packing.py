"""The steps of packing that all kernels share: columns are sorted by group, padded to whole tiles, and permuted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from gpuconform.operators.quantized_gemm.case import QgemmCase, Weights
from gpuconform.operators.subjects import DTYPE_NAMES

K_TILE = 128
GROUP_SIZES = (32, 64, 128)
VECTOR_BYTES = 16


def why_not(case: QgemmCase) -> str | None:
    if case.groups > 1 and case.group_size not in GROUP_SIZES:
        return f"scales must be row-wise or in groups of 32, 64 or 128, not {case.group_size}"
    return None


@dataclass(frozen=True)
class KernelFormat:
    """The format of weights that a kernel is compiled for. `group_size` is 0 for one scale a row."""

    group_size: int
    zero_points: bool
    bits: int = 4
    dtype: torch.dtype = torch.float16

    @property
    def constants(self) -> dict[str, int]:
        is_bf16 = self.dtype == torch.bfloat16
        return {"GROUP": self.group_size, "ZEROS": self.zero_points, "BITS": self.bits, "BF16": is_bf16}


@dataclass(frozen=True)
class PackedLayout:
    """The original shape of packed weights, and the order of their columns if it has changed."""

    n: int
    k: int
    format: KernelFormat
    column_order: torch.Tensor | None

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % K_TILE

    def arrange(self, x: torch.Tensor, multiple: int = K_TILE) -> torch.Tensor:
        """Orders, pads to a `multiple` of columns and aligns the activations. Most need none of that, and no copy."""
        if x.dim() != 2 or x.shape[1] != self.k or x.dtype != self.format.dtype:
            wanted = f"{DTYPE_NAMES[str(self.format.dtype)]} activations of shape [M, {self.k}]"
            raise ValueError(f"expected {wanted}, got {x.dtype} {list(x.shape)}")
        if self.column_order is not None:
            x = x[:, self.column_order]
        if self.k % multiple:
            x = functional.pad(x, (0, -self.k % multiple))
        aligned = x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0
        return x if aligned else x.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Tables:
    """The codes, scales and zero points. `zeros` is None if all are 2^(bits − 1), which saves bandwidth."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def sorted_and_padded(weights: Weights, n_tile: int) -> tuple[PackedLayout, Tables]:
    """Puts each group's columns together and pads to whole tiles. The padding meets scales or activations of zero."""
    (n, k), groups, zeros = weights.codes.shape, weights.scales.shape[1], weights.zeros
    if weights.bits not in (4, 8) or weights.scales.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"expected 4 or 8 bits with fp16 or bf16 scales, got {weights.bits}, {weights.scales.dtype}")
    sorted_groups, order = weights.group_index.sort(stable=True)
    columns = torch.arange(k, device=order.device)
    group_size = int((sorted_groups == 0).sum()) if groups > 1 else 0
    if groups > 1 and not (group_size in GROUP_SIZES and torch.equal(sorted_groups.long(), columns // group_size)):
        raise ValueError("group_index must give every group but the last 32, 64 or 128 columns")
    zero_points = bool((zeros != 1 << (weights.bits - 1)).any())
    if zero_points and not torch.equal(zeros, zeros.round().clamp(0, 1 << weights.bits)):
        raise ValueError(f"zero points must be integers from 0 to {1 << weights.bits}")
    format_ = KernelFormat(group_size, zero_points, weights.bits, weights.scales.dtype)
    layout = PackedLayout(n, k, format_, None if torch.equal(order, columns) else order)

    def pad(table: torch.Tensor, width: int) -> torch.Tensor:
        return functional.pad(table, (0, width - table.shape[1], 0, -n % n_tile)).contiguous()

    width = layout.padded_k // group_size if group_size else 1
    codes = pad(weights.codes if layout.column_order is None else weights.codes[:, order], layout.padded_k)
    return layout, Tables(codes, pad(weights.scales, width), pad(zeros, width) if zero_points else None)


def in_groups(layout: PackedLayout, tables: Tables) -> tuple[PackedLayout, Tables]:
    """Repeats a row's single scale for each tile of columns, for a kernel that knows only groups."""
    if layout.format.group_size:
        return layout, tables
    scales, zeros = (t if t is None else t.repeat(1, layout.padded_k // K_TILE) for t in (tables.scales, tables.zeros))
    assert scales is not None
    return replace(layout, format=replace(layout.format, group_size=K_TILE)), Tables(tables.codes, scales, zeros)


@dataclass(frozen=True)
class Permutation:
    """Splits a matrix's rows and columns into named axes, the outermost of size −1, and stores them in a new order."""

    rows: Mapping[str, int]
    columns: Mapping[str, int]
    stored: Sequence[str]

    def apply(self, matrix: torch.Tensor) -> torch.Tensor:
        split = torch.unflatten(torch.unflatten(matrix, 1, [*self.columns.values()]), 0, [*self.rows.values()])
        return split.permute([[*self.rows, *self.columns].index(axis) for axis in self.stored])

    def undo(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        matrix = stored.new_empty(stored.numel() // width, width)
        view = self.apply(matrix)
        view.copy_(stored.reshape(view.shape))
        return matrix


def fragment_axes(bits: int) -> tuple[str, ...]:
    """Returns the order of the axes within one lane's A fragment, as fragments.cuh reads it."""
    return ("element", "register", "upper") if bits == 4 else ("register", "element", "upper")
