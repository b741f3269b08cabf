"""The configs of fp8 checkpoints, and the schemes that they declare."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator

from gpuconform.operators.language.scaled_products import BLOCK, Scaling

Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


@dataclass(frozen=True)
class Fp8Scheme:
    """What shares a scale, among the weights and among the activations. `static` activations have a stored scale."""

    weights: Scaling
    activations: Scaling
    static: bool = False
    powers_of_two: bool = False

    def __str__(self) -> str:
        traits = ", with a stored scale" * self.static + ", in powers of two" * self.powers_of_two
        return f"weights by {self.weights} and activations by {self.activations}{traits}"

    @property
    def scaling(self) -> Scaling:
        """The finer of the two, which can express the other by repeating its scales."""
        return max(self.weights, self.activations, key=list(Scaling).index)


def _square_blocks(size: list[int]) -> list[int]:
    if size != [BLOCK, BLOCK]:
        raise ValueError(f"scaled_gemm has blocks of {BLOCK} × {BLOCK} only")
    return size


BlockSize = Annotated[list[int], pydantic.AfterValidator(_square_blocks)]


class Fp8Config(BaseModel):
    """The config of DeepSeek-V3, Qwen3, transformers and AutoFP8."""

    fmt: Annotated[Literal["e4m3"], Lowercase] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Annotated[Literal["dynamic", "static"], Lowercase] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    weight_block_size: BlockSize | None = None

    def schemes(self) -> Iterator[Fp8Scheme]:
        """With no block size, transformers assumes blocks and AutoFP8 means none, so the shapes decide."""
        static = self.activation_scheme == "static"
        for weights in (Scaling.BLOCK,) if self.weight_block_size else (Scaling.TENSOR, Scaling.BLOCK):
            yield Fp8Scheme(weights, Scaling.TENSOR if static else weights, static, self.scale_fmt == "ue8m0")


class FbgemmConfig(BaseModel):
    def schemes(self) -> Iterator[Fp8Scheme]:
        yield Fp8Scheme(Scaling.ROW, Scaling.ROW)


class _E4m3(BaseModel):
    type: Annotated[Literal["float"], Lowercase]
    num_bits: Literal[8]
    symmetric: Literal[True] = True


class _Weights(_E4m3):
    strategy: Annotated[Literal["tensor", "channel", "block"], Lowercase]
    block_structure: BlockSize | None = None


class _Activations(_E4m3):
    strategy: Annotated[Literal["tensor", "token", "group"], Lowercase]
    group_size: Literal[128] | None = None
    dynamic: bool = False


_SCALINGS = {"channel": "row", "token": "row", "group": "block"}


class _Group(BaseModel):
    format: Literal["float-quantized", "naive-quantized"] | None = None
    weights: _Weights
    input_activations: _Activations | None = None

    @pydantic.model_validator(mode="after")
    def _fits_scaled_gemm(self) -> "_Group":
        if not (activations := self.input_activations):
            raise ValueError("it quantizes no input_activations, but scaled_gemm multiplies fp8 by fp8")
        if not activations.dynamic and activations.strategy != "tensor":
            raise ValueError(f"input_activations by {activations.strategy} must be dynamic")
        if (self.weights.strategy, activations.strategy) == ("channel", "group"):
            raise ValueError("scaled_gemm has no scaling for weights by channel with activations by group")
        return self

    def scheme(self) -> Fp8Scheme:
        assert self.input_activations
        weights, activations = (_SCALINGS.get(x.strategy, x.strategy) for x in (self.weights, self.input_activations))
        return Fp8Scheme(Scaling(weights), Scaling(activations), static=not self.input_activations.dynamic)


class CompressedFloatsConfig(BaseModel):
    format: Literal["float-quantized", "naive-quantized", "mixed-precision"]
    config_groups: dict[str, _Group]

    def schemes(self) -> Iterator[Fp8Scheme]:
        return (group.scheme() for group in self.config_groups.values())
