"""Checks every multiprocessor's tensor cores against a bit-exact model, and against each other."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.device.architectures import Architecture
from gpuconform.device.cuda import THREADS_PER_BLOCK, architecture_on
from gpuconform.device.tensor_cores import MMA_SYNC, WGMMA, OperandFormat, instructions_on
from gpuconform.workloads.hardware import mma_operands
from gpuconform.workloads.hardware.bit_patterns import generator, random_bits
from gpuconform.workloads.hardware.every_multiprocessor import (
    all_were_compared,
    compare_with_host,
    disagreement,
    run_everywhere,
)
from gpuconform.workloads.hardware.formats import BF16, E4M3, E5M2, FP16, FP32, TF32, Bits, in_hex
from gpuconform.workloads.hardware.mma_model import integer_dot
from gpuconform.workloads.hardware.mma_operands import FAMILIES, FOR_WIDE_FORMATS, Draw, Operands
from gpuconform.workloads.hardware.mma_table import model_of
from gpuconform.workloads.hardware.sources import mma_source
from gpuconform.workloads.hardware.transfer import upload

FLOAT_FORMATS = {format_.name: format_ for format_ in (FP16, BF16, TF32, E4M3, E5M2)}
REPEATS_PER_WARP = {MMA_SYNC: 1, WGMMA: 16}


@dataclass(frozen=True)
class TensorCase:
    instruction: str
    format: OperandFormat
    products: int
    """The number of instructions for each family of operands."""

    @property
    def id(self) -> str:
        return f"{self.instruction}-{self.format.name}"


@dataclass(frozen=True)
class Problem:
    """One family's operands as they lie in memory, and the model's results."""

    family: str
    operands: Operands
    expected: Bits
    is_confirmed: bool
    """Whether it is known that a sound card gives these results."""


def matches_the_model(case: TensorCase, device: torch.device, seed: int) -> list[Finding]:
    """Multiprocessors that differ are a failure. If all contradict a confirmed model alike, there is no verdict."""
    architecture = architecture_on(device)
    if case.instruction not in instructions_on(architecture) or not case.format.exists_on(architecture):
        raise NotApplicable(f"{architecture.name} has no {case.instruction} for {case.format.name}")
    findings, contradictions = [], []
    for problem in problems(case, architecture, seed):
        finding, contradiction = _judged(case, problem, device)
        findings.append(finding)
        if contradiction and problem.is_confirmed:
            contradictions.append((problem.family, contradiction))
        elif contradiction:
            findings.append(Finding(f"{problem.family}: the published model does not fit this GPU", remark=True))
    if contradictions and not any(finding.failure for finding in findings):
        raise Inconclusive(
            f"all multiprocessors agree with each other, but not with the model of {architecture.name}, on "
            f"{', '.join(family for family, _ in contradictions)}. That points to the model or the compiler, and not "
            f"to the card.\n{contradictions[0][1]}"
        )
    return findings


def problems(case: TensorCase, architecture: Architecture, seed: int) -> Iterator[Problem]:
    random, terms = generator(seed, case.id), case.format.terms
    if not (format_ := FLOAT_FORMATS.get(case.format.name)):
        for name, drawn in mma_operands.integers(random, case.products, terms).items():
            yield Problem(name, drawn, integer_dot(drawn.a[:, :, None], drawn.b[:, None], drawn.c), is_confirmed=True)
        return
    model, draw = model_of(architecture, case.instruction, case.format), Draw(random, case.products, terms, format_)
    families = [("exact", mma_operands.exact(draw), True)]
    if model.recorded_terms:
        families.append(("as recorded", mma_operands.as_recorded(draw, model.recorded_terms), True))
    for family in FAMILIES + (FOR_WIDE_FORMATS if format_.bias == FP32.bias else ()):
        families.append((family.__name__.replace("_", " "), family(draw), model.has_run))
    ignored = 8 * case.format.dtype.itemsize - format_.width
    for name, drawn, is_confirmed in families:
        expected = model.summation.dot(drawn.a[:, :, None], drawn.b[:, None], drawn.c, format_)
        # TF32 lies in the high bits of a word. The low ones must not count, though the recordings do not show that.
        noise = 0 if name in ("exact", "as recorded") else ignored
        a, b = (bits << ignored | random_bits(random, noise, bits.shape) for bits in (drawn.a, drawn.b))
        yield Problem(name, Operands(a, b, drawn.c), expected, is_confirmed)


def _judged(case: TensorCase, problem: Problem, device: torch.device) -> tuple[Finding, str | None]:
    """Returns the finding, and a description if all multiprocessors contradict the model alike."""
    operands, expected, width = problem.operands, problem.expected, 8 * case.format.dtype.itemsize

    def describe(index: int) -> str:
        product, row, column = np.unravel_index(index, expected.shape)
        a, b = in_hex(operands.a[product, row], width), in_hex(operands.b[product, column], width)
        return f"c = {in_hex(operands.c[product, row, column], 32)}, a = {a}, b = {b}"

    a, b = (upload(bits, f"uint{width}", device) for bits in (operands.a, operands.b))
    arguments = (a, b, upload(operands.c, np.uint32, device), case.products)
    tallies = run_everywhere(mma_source(case.instruction, case.format), "products", arguments, expected, device)
    repeats = THREADS_PER_BLOCK // 32 * REPEATS_PER_WARP[case.instruction]
    check = f"{problem.family}: " + ("the model's bits" if problem.is_confirmed else "the same bits everywhere")
    against_the_model = compare_with_host(check, tallies, expected, repeats, describe)
    if odd_ones_out := disagreement(tallies):
        # The model's examples would mislead if no warp at all matched it.
        some_match = not tallies["wrong"].reshape(-1, 32).any(axis=1).all()
        return Finding(check, failure=(some_match and against_the_model.failure) or odd_ones_out), None
    if tallies["wrong"].any():
        return all_were_compared(check, tallies, expected.size * repeats), against_the_model.failure
    return against_the_model, None
