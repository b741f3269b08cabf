"""What the probes and `assert_conforms` both say about the outputs of one call."""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from gpuconform.core.finding import Finding
from gpuconform.numerics.checks import exact_answer, within_bounds
from gpuconform.numerics.reference import OutOfDomain, Reference
from gpuconform.operators.declared.operands import Operand
from gpuconform.operators.declared.signature import Signature
from gpuconform.operators.definition import OUTPUT
from gpuconform.operators.subjects import Subject

MAX_FAILURES_SHOWN = MAX_DECLARATIONS_SHOWN = 3


def of_output(finding: Finding, name: str) -> Finding:
    return finding if name == OUTPUT else replace(finding, check=f"{finding.check} of {name}")


def summary_of(findings: Sequence[Finding]) -> str:
    """Return the first few failures that are no known fault, or nothing if there is none."""
    failures = [f"{one.check}: {one.failure}" for one in findings if one.failure and not one.known_fault]
    more = len(failures) - MAX_FAILURES_SHOWN
    return "\n".join(failures[:MAX_FAILURES_SHOWN] + ([f"and {more} more"] if more > 0 else []))


def conforms(outputs: Mapping[str, tuple[torch.Tensor, Reference]], subject: Subject, exact: bool = False) -> bool:
    check = exact_answer if exact else within_bounds
    try:
        return not any(finding.failure for pair in outputs.values() for finding in check(*pair, subject))
    except OutOfDomain:
        return False


def in_place_operands(formula: object, given: Container[str]) -> list[str]:
    """Name the given operands that an operator lets its subjects write to."""
    declared = formula.operands if isinstance(formula, Signature) else {}
    return [name for name, one in declared.items() if isinstance(one, Operand) and one.in_place and name in given]


def would_pass_with(declarations: Iterable[str]) -> str:
    """Name the first few declarations, since other cases may need a later one. Return nothing if there is none."""
    named = ", or with ".join(itertools.islice(declarations, MAX_DECLARATIONS_SHOWN))
    return named and f"This case would pass with {named}: declare that if the kernel is meant to compute so."
