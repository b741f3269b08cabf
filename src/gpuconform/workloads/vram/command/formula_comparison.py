"""Compares a published formula's terms with the tensors that one layer keeps for the backward pass.

A term is paired with a tensor of as many elements from the same part of the layer. Where several could be meant, the
bytes come out the same whichever is taken.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gpuconform.workloads.vram.command.formulas import (
    MASK_BYTES,
    Dimensions,
    LayerPart,
    Term,
    dimensions_of,
    korthikanti_terms,
    notebook_terms,
)
from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.prediction.predict import Prediction, Role
from gpuconform.workloads.vram.prediction.trace import Allocation
from gpuconform.workloads.vram.program import FORWARD, STEPS

FORMULAS = {"Bekman": notebook_terms, "Korthikanti et al.": korthikanti_terms}
LAYER = re.compile(r"(.*?\.\d+)(?:\.|$)")
NORM, ATTENTION = re.compile(r"norm|(^|_)ln(_|$)"), re.compile(r"attn|attention")
COUNTED, MISSED, TOO_NARROW = "counted", "missed", "too narrow"
TOO_WIDE, TOO_SMALL, TOO_LARGE = "too wide", "too small", "too large"


@dataclass(frozen=True)
class FormulaCount:
    """The bytes that a formula counts for a tensor. Narrow and wide refer to its type, small and large to its shape."""

    size_bytes: int
    verdict: str


@dataclass(frozen=True)
class SavedTensor:
    tensor: str
    size_bytes: int
    counts: dict[str, FormulaCount]


@dataclass(frozen=True)
class FormulaTotals:
    """What a formula gives in all. `absent_bytes` has the terms for which the layer keeps no tensor."""

    layer_bytes: int
    all_layers_bytes: int
    absent_bytes: dict[str, int]


@dataclass(frozen=True)
class FormulaComparison:
    """The middle layer's tensors beside each formula. The first and the last layer may be unlike the rest."""

    layer: str
    layers: int
    layer_bytes: int
    all_layers_bytes: int
    tensors: list[SavedTensor]
    formulas: dict[str, FormulaTotals]


def compare_formulas(job: Job, prediction: Prediction) -> FormulaComparison | None:
    """Returns None unless the job trains all of a stack of transformer layers, and keeps their activations."""
    if (
        not job.trains
        or job.lora
        or job.checkpointing
        or job.tensor_parallel > 1
        or (model := dimensions_of(job)) is None
    ):
        return None
    layers = _saved_by_layer(prediction)
    if not layers:
        return None
    layer = list(layers)[len(layers) // 2]
    tensors, counts, formulas = layers[layer], {}, {}
    for name, terms_of in FORMULAS.items():
        terms = terms_of(job, model)
        paired, absent = _match_terms(terms, tensors, job, model)
        counts[name] = {tensor: _count(tensor, paired.get(tensor, ())) for tensor in tensors}
        size = sum(term.size_bytes for term in terms)
        formulas[name] = FormulaTotals(size, model.layers * size, {term.name: term.size_bytes for term in absent})
    saved = [SavedTensor(str(one), one.size_bytes, {name: counts[name][one] for name in counts}) for one in tensors]
    total = sum(tensor.size_bytes for kept in layers.values() for tensor in kept)
    return FormulaComparison(layer, model.layers, sum(one.size_bytes for one in saved), total, saved, formulas)


def _saved_by_layer(prediction: Prediction) -> dict[str, list[Allocation]]:
    """Groups the saved activations by layer. Each one's module is named relative to its layer."""
    layers: dict[str, list[Allocation]] = {}
    for tensor in prediction.phases[f"{FORWARD} {STEPS}"].held:
        if prediction.roles[tensor] is Role.ACTIVATIONS and (found := LAYER.match(tensor.module)):
            layers.setdefault(found[1], []).append(replace(tensor, module=tensor.module[found.end() :]))
    return layers


def _match_terms(
    terms: Sequence[Term], tensors: Sequence[Allocation], job: Job, model: Dimensions
) -> tuple[dict[Allocation, tuple[Term, ...]], list[Term]]:
    paired: dict[Allocation, tuple[Term, ...]] = {}
    # A fused attention keeps no scores, and at some lengths they have as many elements as the queries.
    left = sorted(terms, key=lambda term: term.scores)
    last_of_its_part = {term.part: term for term in terms if term.element_bytes != MASK_BYTES}.values()

    def pair(group: tuple[Term, ...], exactly: bool) -> None:
        elements, first = sum(term.elements for term in group), group[0]
        free = [
            tensor
            for tensor in (reversed(tensors) if first in last_of_its_part else tensors)
            if tensor not in paired
            and all(term in left and _may_be(term, tensor, model) for term in group)
            and (_elements(tensor) == elements if exactly else _is_activation(tensor, job, model))
        ]
        if free:
            best = min(free, key=lambda t: (abs(_elements(t) - elements), _element_bytes(t) != first.element_bytes))
            paired[best] = group
            left[:] = [term for term in left if term not in group]

    for term in tuple(left):
        pair((term,), exactly=True)
    # Queries, keys and values may be views of one product.
    for size in (3, 2):
        for group in itertools.combinations([term for term in left if not term.scores], size):
            pair(group, exactly=True)
    for term in [term for term in left if not term.scores]:
        pair((term,), exactly=False)
    return paired, [term for term in terms if term in left]


def _may_be(term: Term, tensor: Allocation, model: Dimensions) -> bool:
    if term.element_bytes == MASK_BYTES:
        return tensor.dtype is torch.bool
    return tensor.dtype is not None and tensor.dtype.is_floating_point and _layer_part(tensor, model) is term.part


def _layer_part(tensor: Allocation, model: Dimensions) -> LayerPart | None:
    """A converted copy stands for what it was made from: a norm's input, or the norm's output for a projection."""
    path, is_copy = tensor.module.split("."), tensor.operation == "_to_copy"
    if not tensor.module:
        return LayerPart.RESIDUAL
    if NORM.search(path[0]):
        return (LayerPart.RESIDUAL if tensor.dtype is torch.float32 else None) if is_copy else LayerPart.NORM
    if is_copy and tensor.shape[-1:] == (model.hidden,) and not ATTENTION.search(path[-1]):
        return LayerPart.NORM
    return LayerPart.ATTENTION if ATTENTION.search(path[0]) else LayerPart.MLP


def _is_activation(tensor: Allocation, job: Job, model: Dimensions) -> bool:
    """Whether the tensor is larger than one statistic for each token and head."""
    return _elements(tensor) > job.batch * job.length * model.heads


def _count(tensor: Allocation, terms: Sequence[Term]) -> FormulaCount:
    size, elements = sum(term.size_bytes for term in terms), sum(term.elements for term in terms)
    if not terms or size == tensor.size_bytes:
        return FormulaCount(size, COUNTED if terms else MISSED)
    if elements != _elements(tensor):
        return FormulaCount(size, TOO_SMALL if size < tensor.size_bytes else TOO_LARGE)
    return FormulaCount(size, TOO_NARROW if size < tensor.size_bytes else TOO_WIDE)


def _elements(tensor: Allocation) -> int:
    return math.prod(tensor.shape)


def _element_bytes(tensor: Allocation) -> int:
    return tensor.size_bytes // _elements(tensor)
