"""Finds the e4m3 layers of a checkpoint. A weight is its code times the scale, even one named `weight_scale_inv`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from gpuconform.core.outcomes import quoted
from gpuconform.operators.language.scaled_products import BLOCK, Scaling
from gpuconform.workloads.checkpoint.fp8.config import Fp8Scheme
from gpuconform.workloads.checkpoint.layer import Layer, in_model_order
from gpuconform.workloads.checkpoint.shards import StoredTensor

CODES, SCALES, INPUT_SCALES = "weight", ("weight_scale_inv", "weight_scale"), ("input_scale", "activation_scale")
SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")
SINGLE = ((), (1,), (1, 1))
MAGNITUDE_BITS = 0x7F
"""An e4m3 code with all of these set is NaN."""


@dataclass(frozen=True)
class Fp8Weights:
    """A layer's codes, with fp32 scales in the shape that `scaled_gemm` takes."""

    codes: torch.Tensor
    scales: torch.Tensor
    input_scale: torch.Tensor | None


@dataclass(frozen=True)
class Fp8Layer(Layer):
    scheme: Fp8Scheme
    codes: StoredTensor
    scales: StoredTensor
    input_scale: StoredTensor | None

    @property
    def kind(self) -> str:
        return f"fp8, {self.scheme}"

    def load(self, rows: int) -> Fp8Weights:
        """Read the first `rows` rows. Of a cut layer with a short last block, that block takes the end of them."""
        codes, scales = self.codes.load().view(torch.uint8), _checked_scales(self.scales)
        if (codes & MAGNITUDE_BITS).max() == MAGNITUDE_BITS:
            raise self.codes.error("holds NaN")
        scales = scales.reshape(_scales_shape(self.scheme.weights, self.n, self.k))
        scales = scales.expand(_scales_shape(scaling := self.scheme.scaling, self.n, self.k))
        kept = torch.cat([torch.arange(rows - rows % BLOCK), torch.arange(self.n - rows % BLOCK, self.n)])
        input_scale = _checked_scales(self.input_scale).reshape(1, 1) if self.input_scale else None
        if self.input_scale and not input_scale:
            raise self.input_scale.error("is zero")
        scales = scales[kept[:: scaling.columns] // scaling.columns].contiguous()
        return Fp8Weights(codes[kept].view(torch.float8_e4m3fn), scales, input_scale)


def is_fp8(stored: StoredTensor) -> bool:
    return stored.dtype.startswith("F8_") and stored.dtype not in SCALE_DTYPES


def fp8_layers(tensors: Mapping[str, StoredTensor], schemes: Sequence[Fp8Scheme], source: str) -> list[Fp8Layer]:
    """A module with neither fp8 codes nor scales was left unquantized, and is no layer."""
    modules = set()
    for name, stored in tensors.items():
        module, _, part = name.rpartition(".")
        if is_fp8(stored) and len(stored.shape) != 2:
            raise stored.error(f"has the shape {quoted(list(stored.shape))}; stacked experts are not read")
        if is_fp8(stored) and part != CODES:
            raise stored.error(f"is {stored.dtype}, but only fp8 tensors named *.{CODES} are read")
        if is_fp8(stored) or part in SCALES:
            modules.add(module)
    return [_layer(name, tensors, schemes, source) for name in sorted(modules, key=in_model_order)]


def _layer(name: str, tensors: Mapping[str, StoredTensor], schemes: Sequence[Fp8Scheme], source: str) -> Fp8Layer:
    def one_of(*parts: str) -> StoredTensor | None:
        found = [tensors[key] for part in parts if (key := f"{name}.{part}" if name else part) in tensors]
        if len(found) > 1:
            raise found[0].error(f"and {quoted(found[1].name)} are both there, but a layer has only one of them")
        return next(iter(found), None)

    codes, scales, input_scale = one_of(CODES), one_of(*SCALES), one_of(*INPUT_SCALES)
    if not (codes and scales):
        present = codes or scales
        assert present
        raise present.error(f"has no {' or '.join(SCALES) if codes else CODES} beside it")
    if codes.dtype != "F8_E4M3":
        raise codes.error(f"is {codes.dtype}, but it has scales, and {source} declares e4m3 weights")
    if 0 in codes.shape:
        raise codes.error(f"is empty, with the shape {list(codes.shape)}")
    for stored in filter(None, (scales, input_scale)):
        if stored.dtype not in SCALE_DTYPES:
            raise stored.error(f"is {stored.dtype}, but scales must be {', '.join(SCALE_DTYPES)}")
    n, k = codes.shape
    if not (fitting := [scheme for scheme in schemes if scales.shape in _stored_shapes(scheme.weights, n, k)]):
        needs = dict.fromkeys(f"{list(_scales_shape(s.weights, n, k))} by {s.weights}" for s in schemes)
        problem = f"has the shape {quoted(list(scales.shape))}, but {n} × {k} weights need {' or '.join(needs)}"
        raise scales.error(f"{problem} (declared in {source})")
    scheme = next((one for one in fitting if one.static == bool(input_scale)), fitting[0])
    if not scheme.static:
        return Fp8Layer(name, n, k, scheme, codes, scales, None)
    if not input_scale:
        raise codes.error(f"has no {' or '.join(INPUT_SCALES)} beside it, but {source} declares static activations")
    if input_scale.shape not in SINGLE:
        raise input_scale.error(f"has the shape {quoted(list(input_scale.shape))}, but must hold one value")
    return Fp8Layer(name, n, k, scheme, codes, scales, input_scale)


def _scales_shape(scaling: Scaling, n: int, k: int) -> tuple[int, int]:
    return -(-n // scaling.columns), -(-k // scaling.depth)


def _stored_shapes(scaling: Scaling, n: int, k: int) -> Sequence[tuple[int, ...]]:
    return SINGLE if scaling == "tensor" else [(n, 1), (n,)] if scaling == "row" else [_scales_shape(scaling, n, k)]


def _checked_scales(stored: StoredTensor) -> torch.Tensor:
    scales = stored.load().float()
    if not scales.isfinite().all():
        raise stored.error("holds NaN or infinity")
    if (scales < 0).any():
        raise stored.error("holds a negative scale")
    return scales
