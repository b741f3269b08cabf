"""Two published estimates of the activations that a layer keeps for the backward pass, term by term.

Stas Bekman's is in his notebook "memory allocations breakdown" (2023). Korthikanti et al.'s, sbh(34 + 5as/h), is in
"Reducing Activation Recomputation in Large Transformer Models" (arXiv 2205.05198).
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from gpuconform.workloads.vram.job import Job, Precision

MASK_BYTES, HALF_BYTES, FP32_BYTES = 1, 2, 4
USUAL_EXPANSION = 4


class LayerPart(Enum):
    """The part of a layer that makes a tensor."""

    NORM = auto()
    ATTENTION = auto()
    MLP = auto()
    RESIDUAL = auto()


@dataclass(frozen=True)
class Term:
    """One tensor that a formula counts. `scores` marks attention's scores, which grow with the length squared."""

    name: str
    part: LayerPart
    elements: int
    element_bytes: int
    scores: bool = False

    @property
    def size_bytes(self) -> int:
        return self.elements * self.element_bytes


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    heads: int
    key_heads: int
    intermediate: int


def dimensions_of(job: Job) -> Dimensions | None:
    """Reads the sizes as the notebook does. Returns None for a model with no attention, or with unequal layers."""
    import transformers

    config = transformers.AutoConfig.for_model(**job.settings).get_text_config(decoder=True)
    if getattr(config, "is_heterogeneous", False):
        return None
    layers, hidden, heads, key_heads, intermediate = (
        getattr(config, name, None)
        for name in (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "intermediate_size",
        )
    )
    if not (isinstance(layers, int) and isinstance(hidden, int) and isinstance(heads, int) and heads):
        return None
    sizes = layers, hidden, heads, key_heads or heads, intermediate or USUAL_EXPANSION * hidden
    return Dimensions(*sizes) if all(isinstance(size, int) for size in sizes) else None


def notebook_activation_bytes(job: Job) -> int:
    """The notebook's estimate, summed over all layers."""
    if (model := dimensions_of(job)) is None:
        raise ValueError(f"{job.model} is not a stack of equal transformer layers")
    return model.layers * sum(term.size_bytes for term in notebook_terms(job, model))


def notebook_terms(job: Job, model: Dimensions) -> list[Term]:
    return _terms(job, model, FP32_BYTES if job.precision is Precision.FP32 else HALF_BYTES)


def korthikanti_terms(job: Job, model: Dimensions) -> list[Term]:
    """These are the notebook's terms, but always of 16 bits, with a key for each head and an MLP four times as wide."""
    return _terms(job, replace(model, key_heads=model.heads, intermediate=USUAL_EXPANSION * model.hidden), HALF_BYTES)


def _terms(job: Job, model: Dimensions, value_bytes: int) -> list[Term]:
    tokens = job.batch * job.length
    hidden, inner, scores = tokens * model.hidden, tokens * model.intermediate, tokens * model.heads * job.length
    keys = hidden * model.key_heads // model.heads
    return [
        Term("first norm's input", LayerPart.RESIDUAL, hidden, value_bytes),
        Term("attention's input", LayerPart.NORM, hidden, value_bytes),
        Term("queries", LayerPart.ATTENTION, hidden, value_bytes),
        Term("keys", LayerPart.ATTENTION, keys, value_bytes),
        Term("values", LayerPart.ATTENTION, keys, value_bytes),
        Term("softmax's output", LayerPart.ATTENTION, scores, value_bytes, scores=True),
        Term("dropout mask of the softmax", LayerPart.ATTENTION, scores, MASK_BYTES, scores=True),
        Term("softmax after dropout", LayerPart.ATTENTION, scores, value_bytes, scores=True),
        Term("output projection's input", LayerPart.ATTENTION, hidden, value_bytes),
        Term("dropout mask after attention", LayerPart.ATTENTION, hidden, MASK_BYTES),
        Term("second norm's input", LayerPart.RESIDUAL, hidden, value_bytes),
        Term("MLP's input", LayerPart.NORM, hidden, value_bytes),
        Term("activation function's input", LayerPart.MLP, inner, value_bytes),
        Term("down projection's input", LayerPart.MLP, inner, value_bytes),
        Term("dropout mask after the MLP", LayerPart.MLP, hidden, MASK_BYTES),
    ]
