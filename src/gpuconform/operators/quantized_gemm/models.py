"""The language models whose projections and decoders are measured: their sizes and their architectures."""

from dataclasses import dataclass, replace
from typing import Literal

ROTARY_BASE = 10_000.0


@dataclass(frozen=True)
class Model:
    """A decoder-only transformer. The defaults are Llama's.

    The first `rotary` elements of a head turn in pairs: neighbours if `interleaved`, else i and i + rotary / 2. With
    none, positions have learned embeddings. In a `parallel` layer the MLP reads the layer's input, not the
    attention's output, and with `shared_norm` both read it through one norm. `biased` names projections.
    """

    id: str
    title: str
    layers: int
    hidden: int
    heads: int
    intermediate: int
    vocabulary: int
    rotary: int
    interleaved: bool = False
    norm: Literal["rms", "layer"] = "rms"
    epsilon: float = 1e-6
    activation: Literal["gated_silu", "gelu", "gelu_tanh"] = "gated_silu"
    parallel: bool = False
    shared_norm: bool = False
    biased: tuple[str, ...] = ()
    positions: int = 2048

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def gated(self) -> bool:
        return self.activation == "gated_silu"

    @property
    def up(self) -> str:
        """The name of the MLP's first projection."""
        return "gate_up" if self.gated else "up"

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """(K, N) of a layer's products, and of the head. Q, K and V are one product, and so are gate and up."""
        return {
            "qkv": (self.hidden, 3 * self.hidden),
            "out": (self.hidden, self.hidden),
            self.up: (self.hidden, (2 if self.gated else 1) * self.intermediate),
            "down": (self.intermediate, self.hidden),
            "head": (self.hidden, self.vocabulary),
        }

    def shrunken(self) -> "Model":
        """The same architecture and head size, small enough for a CPU. An odd vocabulary stays odd."""
        hidden, vocabulary = max(2 * self.head_size, 192), 256 + self.vocabulary % 16
        heads = hidden // self.head_size
        return replace(self, layers=2, hidden=hidden, heads=heads, intermediate=384, vocabulary=vocabulary)


_LAYER_BIASES = ("qkv", "out", "up", "down")

MODELS = {
    model.id: model
    for model in (
        Model("vicuna7b", "Vicuna 7B", 32, 4096, 32, 11008, 32000, rotary=128),
        Model("vicuna13b", "Vicuna 13B", 40, 5120, 40, 13824, 32000, rotary=128),
        Model(
            *("dolly12b", "Dolly v2 12B", 36, 5120, 40, 20480, 50280),
            rotary=32,
            norm="layer",
            epsilon=1e-5,
            activation="gelu",
            parallel=True,
            biased=_LAYER_BIASES,
        ),
        Model(
            *("gptj6b", "GPT-J 6B", 28, 4096, 16, 16384, 50400),
            rotary=64,
            interleaved=True,
            norm="layer",
            epsilon=1e-5,
            activation="gelu_tanh",
            parallel=True,
            shared_norm=True,
            biased=("up", "down", "head"),
        ),
        Model(
            *("gpt2xl", "GPT2-XL", 48, 1600, 25, 6400, 50257),
            rotary=0,
            norm="layer",
            epsilon=1e-5,
            activation="gelu_tanh",
            biased=_LAYER_BIASES,
            positions=1024,
        ),
    )
}
