"""An fp8 layer as a case of `scaled_gemm`, with random activations that are quantized as its scheme says."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import Inconclusive
from gpuconform.numerics.draws import RandomSource
from gpuconform.numerics.reference import OutOfDomain
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.definition import Trial
from gpuconform.operators.language.scaled_products import BLOCK, E4M3, scaled_gemm
from gpuconform.operators.subjects import Subject, registered
from gpuconform.probes.runner import ProbeRunner
from gpuconform.workloads.checkpoint.fp8.config import Fp8Scheme
from gpuconform.workloads.checkpoint.fp8.layers import Fp8Layer, Fp8Weights

LARGEST_CODE = torch.finfo(E4M3).max
MAX_WEIGHTS = {Level.SMOKE: 2**22, Level.STANDARD: 2**24, Level.DEEP: 2**25}
"""References are computed on the host, so a larger layer is cut to fewer rows."""

_loaded = functools.lru_cache(maxsize=1)(Fp8Layer.load)


def subjects_on(device_kind: str, level: Level) -> list[Subject]:
    """The built-in subjects begin at the standard level, but a checkpoint asks for them at the smoke level too."""
    return registered(scaled_gemm, device_kind, max(level, Level.STANDARD))


def rows_taken(layer: Fp8Layer, level: Level) -> int:
    """A cut drops whole blocks, and keeps a multiple of four of them if it can, and any short one."""
    if layer.n * layer.k <= MAX_WEIGHTS[level]:
        return layer.n
    short = layer.n % BLOCK
    blocks = max(1, (MAX_WEIGHTS[level] // layer.k - short) // BLOCK)
    return min(layer.n, (blocks - blocks % 4 or blocks) * BLOCK + short)


@dataclass(frozen=True)
class Fp8Case:
    """`m` rows of activations times `n` rows of a layer. It is a probe too, whose reference all subjects share."""

    layer: Fp8Layer
    m: int
    n: int

    @property
    def id(self) -> str:
        return f"{self.layer.id}-m={self.m}"

    def fits(self, subject: Subject) -> bool:
        return subject.variant is not None and subject.variant.operator is scaled_gemm

    def of(self, subject: Subject) -> Any:
        """Return the case that the subject's `supports` sees, or raise NotApplicable if it declines that."""
        fields = {"m": self.m, "k": self.layer.k, "n": self.n, "scaling": self.layer.scheme.scaling}
        subject.require_support(case := operator_of(subject).cases_from(fields)[0])
        return case

    def weights(self) -> Fp8Weights:
        """Raise BadFile for values that contradict the config."""
        return _loaded(self.layer, self.n)

    def __call__(self, runner: ProbeRunner) -> None:
        weights, shape = self.weights(), (self.m, self.layer.k)
        x, x_scales = activations(shape, self.layer.scheme, weights.input_scale, runner.draws(self.id))
        operands = {"x": x, "weights": weights.codes, "x_scales": x_scales, "weight_scales": weights.scales}
        trial = Trial(self.of(runner.subject), operands)
        for _ in runner.unless_known_crash(trial):
            try:
                references = runner.references(trial)
            except OutOfDomain as error:
                raise Inconclusive(f"{self.layer.id} has no answer for {runner.subject.id}: {error}") from error
            with runner.catching():
                runner.judge(trial, runner.call(trial, runner.place(operands)), references)


def activations(
    shape: tuple[int, int], scheme: Fp8Scheme, input_scale: torch.Tensor | None, draws: RandomSource
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes, and scales in the shape that `scaled_gemm` takes. With a stored scale, they fill its range."""
    (m, k), x = shape, draws.normal(shape, torch.float32)
    width = BLOCK if scheme.activations == "block" else k
    groups = functional.pad(x, (0, -k % width)).unflatten(1, (-1, width))
    largest = groups.abs().amax(2)
    scales = (largest.amax().reshape(1, 1) if scheme.activations == "tensor" else largest).clamp(
        min=1e-4
    ) / LARGEST_CODE
    if scheme.powers_of_two:
        scales = scales.log2().ceil().exp2()
    codes = (groups / scales[..., None]).clamp(-LARGEST_CODE, LARGEST_CODE).flatten(1)[:, :k].contiguous().to(E4M3)
    taken = (-(-m // scheme.scaling.rows), -(-k // scheme.scaling.depth))
    return codes, (scales if input_scale is None else input_scale).expand(taken).clone()
