"""What all formats share: the description of a layer, and the checks around quantizing, packing and unpacking."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.workloads.checkpoint.formats.quantize import grouped, ungrouped

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDEXES = (torch.int32, torch.int64)
WORDS = (torch.int32,)

Tensors = Mapping[str, torch.Tensor]
Rounded = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class FormatError(ValueError):
    """Weights or tensors that a format cannot hold. `tensor` names the one at fault, if there is one."""

    def __init__(self, cause: str, tensor: str | None = None) -> None:
        super().__init__(f"tensor {tensor} {cause}" if tensor else cause)
        self.cause, self.tensor = cause, tensor


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized. The fields are those of a QgemmCase."""

    bits: int
    group_size: int | None
    zero_points: bool = False
    activation_order: bool = False

    def __str__(self) -> str:
        return f"{self.bits} bits " + (f"in groups of {self.group_size}" if self.group_size else "with one scale a row")

    def groups(self, k: int) -> int:
        return -(-k // (self.group_size or k))

    def sequential_groups(self, k: int, device: torch.device) -> torch.Tensor:
        """Returns the group of each column where there is no activation order."""
        return torch.arange(k, device=device) // min(self.group_size or k, k)


@dataclass(frozen=True)
class TensorSpec:
    """The dtypes and the shape that a format expects of one of its tensors."""

    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]
    optional: bool = False


class WeightFormat(ABC):
    """A way to store a quantized layer. `parts` names all of a layer's tensors: first the codes, then the scales."""

    name: str
    parts: tuple[str, ...]
    bit_widths: tuple[int, ...] = (4, 8)

    def quantize(self, dense: torch.Tensor, scheme: Scheme, order: torch.Tensor | None = None) -> Weights:
        """Rounds [N, K] weights as the format's own quantizer does. `order` is the columns' activation order."""
        groups = grouped(dense if order is None else dense[:, order], scheme.bits, scheme.group_size)
        n, k = dense.shape
        self._require_support(n, k, scheme)
        if scheme.activation_order != (order is not None):
            raise FormatError("an order of the columns is needed with activation order, and only then")
        if order is not None and not torch.equal(order.sort().values, torch.arange(k, device=order.device)):
            raise FormatError(f"the order must list each of the {k} columns once")
        weights = ungrouped(*self._round(groups.to(dense.dtype), scheme), k, scheme.bits)
        if order is None:
            return weights
        inverse = order.argsort()
        return replace(weights, codes=weights.codes[:, inverse], group_index=weights.group_index[inverse])

    def pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]:
        """Returns the format's tensors. Weights that would not survive a round trip through them are refused."""
        n, k = weights.codes.shape
        self._require_support(n, k, scheme)
        if weights.bits != scheme.bits or weights.scales.shape != (n, scheme.groups(k)):
            raise FormatError(f"weights of {weights.bits} bits in {weights.scales.shape[1]} groups are not {scheme}")
        self._check_values(weights, scheme)
        tensors = {name: tensor.contiguous() for name, tensor in self._pack(weights, scheme).items()}
        unpacked = self._unpack(tensors, n, k, scheme)
        for name, given, kept in (
            ("code", weights.codes, unpacked.codes),
            ("zero point", weights.zeros, unpacked.zeros),
        ):
            if (lost := given != kept).any():
                raise FormatError(f"{self.name} cannot hold the {name} {given[lost][0].item():g}")
        return tensors

    def unpack(self, tensors: Tensors, scheme: Scheme) -> Weights:
        """Checks and unpacks the format's tensors. The scales keep their dtype, and the zero points get the same."""
        weights = self._unpack(tensors, *self.size(tensors, scheme), scheme)
        self._check_values(weights, scheme)
        tables = (weights.codes, weights.scales, weights.zeros.to(weights.scales.dtype))
        codes, scales, zeros = (table.clone(memory_format=torch.contiguous_format) for table in tables)
        return Weights(codes, scales, zeros, weights.group_index.long(), scheme.bits)

    def size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        """Checks that the tensors fit together, and returns N and K. Those with codes or tables may be meta tensors."""
        for name in self.parts[:2]:
            _require(tensors, name)
        if (codes := tensors[self.parts[0]]).ndim != 2 or not codes.numel():
            raise FormatError(f"has the shape {list(codes.shape)}, but must be a matrix", self.parts[0])
        n, k = self._size(tensors, scheme)
        self._require_support(n, k, scheme)
        specs, layer = self._tensor_specs(n, k, scheme), f"{self.name} with N = {n}, K = {k} and {scheme}"
        for name, spec in specs.items():
            if spec.optional and name not in tensors:
                continue
            tensor = _require(tensors, name)
            if tensor.dtype not in spec.dtypes:
                wanted = " or ".join(map(dtype_name, spec.dtypes))
                raise FormatError(f"is {dtype_name(tensor.dtype)}, but {self.name} needs {wanted}", name)
            if tensor.shape != spec.shape:
                raise FormatError(f"has the shape {list(tensor.shape)}, but {layer} needs {list(spec.shape)}", name)
        if extra := sorted(tensors.keys() - specs.keys()):
            kind = "with" if scheme.zero_points else "without"
            raise FormatError(f"has no place in {self.name} {kind} zero points", extra[0])
        return n, k

    def unmet_requirement(self, n: int, k: int, scheme: Scheme) -> str | None:
        """Returns the requirement of the format that such a layer misses, apart from its bits, or None."""
        return None

    def _require_support(self, n: int, k: int, scheme: Scheme) -> None:
        if scheme.bits not in self.bit_widths:
            raise FormatError(f"{self.name} takes {' or '.join(map(str, self.bit_widths))} bits, not {scheme.bits}")
        if need := self.unmet_requirement(n, k, scheme):
            raise FormatError(f"{self.name} needs {need}; this layer has N = {n}, K = {k} and {scheme}")

    def _check_values(self, weights: Weights, scheme: Scheme) -> None:
        if not weights.scales.isfinite().all():
            raise FormatError("holds NaN or infinity", self.parts[1])
        index, middle = weights.group_index.long(), 2 ** (scheme.bits - 1)
        sequential = scheme.sequential_groups(len(index), index.device)
        if not torch.equal(index.sort().values, sequential):
            raise FormatError(f"the group index does not put the columns into whole groups, as {scheme} must")
        if not scheme.activation_order and not torch.equal(index, sequential):
            raise FormatError("the group index scatters the columns, but no activation order is declared")
        if not scheme.zero_points and (off := weights.zeros != middle).any():
            raise FormatError(self._not_symmetric(float(weights.zeros[off][0]), middle))

    def _not_symmetric(self, zero: float, middle: int) -> str:
        return f"the weights are declared symmetric, but have the zero point {zero:g} and not {middle}"

    @abstractmethod
    def _round(self, groups: torch.Tensor, scheme: Scheme) -> Rounded:
        """Returns codes [N, G, group size], scales [N, G] and zeros [N, G], from weights laid out like the codes."""

    @abstractmethod
    def _size(self, tensors: Tensors, scheme: Scheme) -> tuple[int, int]:
        """Returns N and K as the tensors claim them, unchecked."""

    @abstractmethod
    def _tensor_specs(self, n: int, k: int, scheme: Scheme) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def _pack(self, weights: Weights, scheme: Scheme) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def _unpack(self, tensors: Tensors, n: int, k: int, scheme: Scheme) -> Weights:
        """The result's tensors may be views, and its zeros and group index may have any dtype."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require(tensors: Tensors, name: str) -> torch.Tensor:
    if name not in tensors:
        raise FormatError("is missing", name)
    return tensors[name]
