"""Judging one call of a function on its author's own operands."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpuconform.core.finding import Finding
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.checks import malformed, within_bounds
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.formula.program import FormulaError, Program, leaves, replaced
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
from gpuconform.numerics.reference import Reference, WrongReference
from gpuconform.operators.declared import calling
from gpuconform.operators.declared.operands import Operand
from gpuconform.operators.declared.operator import looser_formulas
from gpuconform.operators.declared.signature import Signature
from gpuconform.operators.definition import OUTPUT, Operands, Outputs
from gpuconform.operators.findings import conforms, of_output, would_pass_with
from gpuconform.operators.subjects import Subject, Variant, subjects_of
from gpuconform.probes.runner import same_bits


class _Arguments:
    """The arguments of one call, with a name for each tensor among them."""

    def __init__(self, formula: Callable[..., Any], positional: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        names = _parameter_names(formula)
        self._positional = {names[i] if i < len(names) else f"operand {i}": one for i, one in enumerate(positional)}
        self._keywords = dict(keywords)
        self.tensors: Operands = {}
        for name, value in (*self._positional.items(), *keywords.items()):
            found = [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
            self.tensors |= {name if one is value else f"{name}[{i}]": one for i, one in enumerate(found)}

    def call(self, function: Callable[..., Any], tensors: Operands, packs: Sequence[str] = ()) -> Any:
        """Call a function with other tensors in place of the arguments'."""
        __tracebackhide__ = True
        others = iter([tensors[name] for name in self.tensors])
        positional, keywords = replaced((self._positional, self._keywords), Tensor, lambda _: next(others))
        if packs:
            function = function(*((positional if name in positional else keywords).pop(name) for name in packs))
        return function(*positional.values(), **keywords)


def failures_of(
    function: Callable[..., Any], formula: Callable[..., Any], positional: Sequence[Any], keywords: dict[str, Any]
) -> list[str]:
    """Call the function, and return what is wrong with its outputs and gradients."""
    __tracebackhide__ = True
    for role, one in (("subject", function), ("formula", formula)):
        if not callable(one):
            raise TypeError(f"assert_conforms takes the {role} as a function, not as a {type(one).__name__}")
    declared = keywords.pop("arithmetic") if isinstance(keywords.get("arithmetic"), Arithmetic) else None
    arguments = _Arguments(formula, positional, keywords)
    if not (operands := arguments.tensors):
        raise TypeError("assert_conforms needs a tensor among the operands")
    subject = _subject(function, formula, operands)
    variant = subject.variant or Variant(formula, formula)
    subject = replace(subject, arithmetic=declared or subject.arithmetic)
    before = {name: tensor.detach().to(HOST, copy=True) for name, tensor in operands.items()}
    variables = [name for name, tensor in operands.items() if tensor.requires_grad and torch.is_grad_enabled()]
    program, upstream = _traced(arguments, variant.formula, before, variables)
    device = next((tensor.device for tensor in operands.values() if tensor.device != HOST), HOST)
    references = _references(program, before, device)

    written = [name for name in operands if calling.written(name) in references]
    writable = written + [name for name in _declared_in_place(formula) if name in operands and name not in written]
    given = {name: tensor.detach().requires_grad_(name in variables) for name, tensor in operands.items()}
    outputs = calling.subject_outputs(lambda named: arguments.call(function, named, variant.packs), given, writable)
    outputs = {name: one for name, one in outputs.items() if name in references or name.startswith(OUTPUT)}
    findings = _wrong_forms(outputs, {name: references[name] for name in program.forward}, subject, device)
    if upstream and not findings:
        findings = _add_gradients(outputs, upstream, {name: given[name] for name in variables}, subject)
    if not findings:
        findings = _wrong_values(outputs, references, subject)
    for name in (name for name, tensor in before.items() if not same_bits(operands[name].detach().cpu(), tensor)):
        findings.append(Finding("operands unchanged", failure=f"{subject.id} changed {name}, and the formula does not"))
        calling.restore(operands[name], before[name])
    return [f"{finding.check}: {finding.failure}" for finding in findings]


def _subject(function: Callable[..., Any], formula: Callable[..., Any], operands: Operands) -> Subject:
    """A function that is registered for this operator keeps what it has declared there."""
    dtypes = [tensor.dtype for tensor in operands.values() if tensor.is_floating_point() and tensor.element_size() > 1]
    dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    known = [one for one in subjects_of(function) if not one.variant or one.variant.operator is formula]
    name = getattr(function, "__name__", type(function).__name__).replace("<lambda>", "subject")
    plain = Subject("", name, function, dtype, (), Arithmetic())
    return replace(next((one for one in known if one.dtype == dtype), known[0] if known else plain), dtype=dtype)


def _traced(
    arguments: _Arguments, formula: Callable[..., Any], operands: Operands, variables: Sequence[str]
) -> tuple[Program, Operands]:
    """Return the formula's steps, with those of its gradients, and the gradients of its outputs that were drawn."""

    def outputs(named: Operands) -> Outputs:
        return calling.formula_outputs(lambda given: arguments.call(formula, given), named, operands)

    first = trace(outputs, operands, differentiated=variables)
    draws, slots = RandomSource(0, "upstream", HOST), {name: first.outputs[name] for name in first.differentiable}
    upstream = {name: draws.normal(slot.shape, slot.dtype) for name, slot in slots.items()}
    program = trace(outputs, operands, upstream, variables)
    calling.require_deterministic(first, program)
    return program, upstream


def _references(program: Program, operands: Operands, device: torch.device) -> dict[str, Reference]:
    references = references_of(program)
    for name, reference in references.items():
        count = reference.value.sum().isnan() and int(reference.value.isnan().sum())
        if count and not any(tensor.double().isnan().any() for tensor in operands.values()):
            raise FormulaError(f"the formula's {name} is NaN in {count:,} places, though no operand is")
    return {name: replace(one, may_be_infinite=True, for_gpu=device != HOST) for name, one in references.items()}


def _wrong_forms(
    outputs: Outputs, references: Mapping[str, Reference], subject: Subject, device: torch.device
) -> list[Finding]:
    if outputs.keys() != references.keys():
        counts = [sum(name.startswith(OUTPUT) for name in named) for named in (outputs, references)]
        return [Finding("outputs", failure=f"{subject.id} returned {counts[0]} tensors, and the formula {counts[1]}")]
    found = {name: malformed(outputs[name], reference, subject, device) for name, reference in references.items()}
    return [of_output(finding, name) for name, finding in found.items() if finding]


def _add_gradients(outputs: Outputs, upstream: Operands, variables: Operands, subject: Subject) -> list[Finding]:
    __tracebackhide__ = True
    ends = [name for name in upstream if outputs[name].requires_grad]
    if not ends:
        problem = f"{subject.id} gives no gradient, though {', '.join(variables)} requires one"
        return [Finding("gradients", failure=f"{problem}; detach the operands to judge the forward pass alone")]
    incoming = [upstream[name].to(outputs[name].device, copy=True) for name in ends]
    gradients = torch.autograd.grad(
        [outputs[name] for name in ends], list(variables.values()), incoming, materialize_grads=True
    )
    outputs |= {f"d{name}": gradient for name, gradient in zip(variables, gradients, strict=True)}
    return []


def _wrong_values(outputs: Outputs, references: Mapping[str, Reference], subject: Subject) -> list[Finding]:
    pairs = {name: (outputs[name].detach().cpu(), one) for name, one in references.items() if one.value.numel()}
    failures = []
    for name, pair in pairs.items():
        try:
            failures += [of_output(finding, name) for finding in within_bounds(*pair, subject) if finding.failure][:1]
        except WrongReference as error:
            raise FormulaError(f"the formula's {name} cannot be judged on these operands: {error}") from None
    for declaration, looser in looser_formulas(subject) if failures else ():
        if conforms(pairs, looser):
            return [
                *failures[:-1],
                replace(failures[-1], failure=f"{failures[-1].failure} {would_pass_with(declaration)}"),
            ]
    return failures


def _declared_in_place(formula: Callable[..., Any]) -> list[str]:
    declared = formula.operands if isinstance(formula, Signature) else {}
    return [name for name, one in declared.items() if isinstance(one, Operand) and one.in_place]


def _parameter_names(formula: Callable[..., Any]) -> list[str]:
    if isinstance(formula, Signature):
        return formula.arguments
    # torch's own functions have no signature.
    with suppress(ValueError):
        parameters = inspect.signature(formula).parameters.values()
        return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return []
