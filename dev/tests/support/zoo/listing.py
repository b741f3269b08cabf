"""Collecting the zoo's subjects, and the two ways of testing one: the probes, and the usual `allclose`."""

import torch

from gpuconform import Arithmetic
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import cpu_device
from gpuconform.numerics.formula.program import leaves
from gpuconform.operators.catalogue import operator_of
from gpuconform.operators.subjects import Subject, Variant
from gpuconform.probes.catalogue import PROBES
from gpuconform.probes.runner import ProbeRunner

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
SOUND, MUTANTS = [], []


def _listing(subjects):
    def declare(operator, dtype, differentiable=False, formula=None, packs=(), arithmetic=None):
        def add(function):
            variant = Variant(operator, formula or operator.function, packs)
            described = (function.__name__, function, dtype, ("cpu",), arithmetic or Arithmetic())
            subjects.append(Subject(operator.name, *described, differentiable=differentiable, variant=variant))
            return function

        return add

    return declare


sound, mutant = _listing(SOUND), _listing(MUTANTS)


def failures_of(subjects, seed, probes=None):
    """Yield the subject, the probe's name and the first failure, for each probe of the standard level that fails."""
    for probe in probes or PROBES.values():
        for subject in (one for one in subjects if probe.applies(one, "cpu", Level.STANDARD)):
            try:
                findings = ProbeRunner(subject, operator_of(subject), cpu_device(), seed).run(probe.run, probe.optional)
            except NotApplicable:
                continue
            yield from [(subject, probe.name, f"{one.check}: {one.failure}") for one in findings if one.failure][:1]


def passes_allclose(subject):
    """Test as is usual: normal operands, round sizes, the first value of each parameter, and tolerances of 1e-2."""
    operator, signature = operator_of(subject), subject.variant.operator
    (case, *_) = operator.cases_from(dict.fromkeys(signature.axes, 64) | {next(iter(signature.axes)): 32})
    formula = Subject(subject.operator, "formula", signature.function, subject.dtype, ("cpu",), Arithmetic())
    runner = ProbeRunner(subject, operator, cpu_device(), seed=0)
    trial = runner.random(case)
    plain = operator_of(Subject(**vars(formula) | {"variant": Variant(signature, signature.function)}))
    expected = ProbeRunner(formula, plain, cpu_device(), seed=0).call(trial, runner.place(trial.operands))
    pairs = zip(leaves(runner.call(trial, runner.place(trial.operands))), leaves(expected), strict=True)
    return all(torch.allclose(got.float(), wanted.float(), rtol=1e-2, atol=1e-2) for got, wanted in pairs)


def in_order(terms, axis=-1, block=1):
    """Sum blocks of terms one after another in fp32. torch's own scans add in float64 on the CPU."""
    lines = torch.nn.functional.pad(terms.float().movedim(axis, -1), (0, -terms.shape[axis] % block))
    blocks = lines.unflatten(-1, (-1, block)).sum(-1)
    return torch.from_numpy(blocks.numpy().cumsum(-1, dtype="float32")[..., -1].copy())


def truncated(tensor, bits):
    """Keep only so many leading bits of each significand."""
    return (tensor.float().contiguous().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)
