"""Judging one call of a function on its author's own operands."""

import functools
import inspect
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpuconform.core.finding import Finding
from gpuconform.device import torch_state
from gpuconform.numerics.arithmetic import Arithmetic
from gpuconform.numerics.checks import malformed, within_bounds
from gpuconform.numerics.draws import HOST, RandomSource
from gpuconform.numerics.formula.program import FormulaError, Program, leaves, replaced
from gpuconform.numerics.formula.references import references_of
from gpuconform.numerics.formula.tracing import trace
from gpuconform.numerics.reference import Reference, WrongReference
from gpuconform.operators.declared import calling
from gpuconform.operators.declared.operator import looser_formulas
from gpuconform.operators.declared.signature import Signature
from gpuconform.operators.definition import OUTPUT, Operands, Outputs
from gpuconform.operators.findings import conforms, in_place_operands, of_output, would_pass_with
from gpuconform.operators.subjects import Subject, Variant, subjects_of
from gpuconform.probes.failed_call import UNCHANGED, FailedCall, placements_of
from gpuconform.probes.runner import SubjectRaised, same_bits
from gpuconform.probes.tracebacks import subjects_traceback
from gpuconform.testing.ambient import neutral_torch
from gpuconform.testing.failing import raise_beside, reproducer_note

Failures = dict[str, Finding]
"""What is wrong, by the name of the output or operand."""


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


def judge_call(
    function: Callable[..., Any], formula: Callable[..., Any], positional: Sequence[Any], keywords: dict[str, Any]
) -> None:
    """Call the function, and raise AssertionError with what is wrong with its outputs and gradients."""
    __tracebackhide__ = True
    _require_usable(function, formula, keywords)
    declared = keywords.pop("arithmetic") if isinstance(keywords.get("arithmetic"), Arithmetic) else None
    arguments = _Arguments(formula, positional, keywords)
    if not (operands := arguments.tensors):
        raise TypeError("assert_conforms needs a tensor among the operands")
    subject = _subject(function, formula, operands)
    variant = subject.variant or Variant(formula, formula)
    subject = replace(subject, arithmetic=declared or subject.arithmetic)
    variables = [name for name, tensor in operands.items() if tensor.requires_grad and torch.is_grad_enabled()]
    device = next((tensor.device for tensor in operands.values() if tensor.device != HOST), HOST)
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    with neutral_torch():
        before = {name: tensor.detach().to(HOST, copy=True) for name, tensor in operands.items()}
        program, upstream = _traced(arguments, variant.computed, before, variables, autocast)
        references = _references(program, before, device)

    written = [name for name in operands if calling.written(name) in references]
    writable = list(dict.fromkeys(written + in_place_operands(formula, operands)))
    given = {name: tensor.detach().requires_grad_(name in variables) for name, tensor in operands.items()}
    incoming = {f"gradient of {name}": gradient for name, gradient in upstream.items()}
    failed_call = functools.partial(
        FailedCall,
        subject,
        operands=before | incoming,
        placements=placements_of(operands | {name: gradient.to(device) for name, gradient in incoming.items()}),
        invoke=lambda other, named: arguments.call(other, named, variant.packs),
        variables=variables,
        upstream=dict(zip(upstream, incoming, strict=True)),
        writable=writable,
    )
    try:
        with torch_state.applied(dict(subject.torch_changes)):
            call = functools.partial(arguments.call, function, packs=variant.packs)
            outputs = calling.subject_outputs(call, given, writable)
            outputs = {name: one for name, one in outputs.items() if name in references or name.startswith(OUTPUT)}
            findings = _wrong_forms(outputs, {name: references[name] for name in program.forward}, subject, device)
            if upstream and not findings:
                findings = _add_gradients(outputs, upstream, {name: given[name] for name in variables}, subject)
    except Exception as error:
        finding = Finding("call", failure=f"{subject.id} raised {SubjectRaised(error)}")
        error.add_note(_note(failed_call(finding, traceback=subjects_traceback(error), references=references.copy)))
        raise
    with neutral_torch():
        findings = findings or _wrong_values(outputs, references, subject, [t.dtype for t in operands.values()])
        changed = [name for name, tensor in before.items() if not same_bits(operands[name].detach().cpu(), tensor)]
        # An output may be an operand, which is about to be put back.
        outputs = replaced(outputs, Tensor, Tensor.clone) if changed else outputs
    for name in changed:
        findings[name] = Finding(UNCHANGED, failure=f"{subject.id} changed {name}, and the formula does not")
        with torch.inference_mode(operands[name].is_inference()):
            calling.restore(operands[name], before[name])
    if findings:
        name, first = next(iter(findings.items()))
        wanted = {name: references[name]}.copy if name in references else None
        failed = failed_call(first, output=outputs.get(name), references=wanted)
        lines = [f"{finding.check}: {finding.failure}" for finding in findings.values()]
        raise_beside(AssertionError("\n".join([*lines, _note(failed)])), failed, operands)


def _require_usable(function: object, formula: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    for role, one in (("subject", function), ("formula", formula)):
        if not callable(one):
            raise TypeError(f"assert_conforms takes the {role} as a function, not as a {type(one).__name__}")
    if habits := [
        name for name in ("atol", "rtol") if name in keywords and name not in _parameter_names(formula, True)
    ]:
        raise TypeError(
            f"assert_conforms takes no {' or '.join(habits)}: there is no tolerance to pick, since the bound follows "
            "from the formula's dtypes. If the kernel rounds more, cast there in the formula, or pass "
            "arithmetic=gpuconform.Arithmetic(...)"
        )


def _note(failed: FailedCall) -> str:
    """Name a reproducer after the running test and the failure, since one test may fail at several calls."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].rpartition(" ")[0] or failed.subject.id
    with neutral_torch():
        return reproducer_note(failed, f"{test[:150]} {zlib.crc32(str(failed.finding.failure).encode()):08x}")


def _subject(function: Callable[..., Any], formula: Callable[..., Any], operands: Operands) -> Subject:
    """A function that is registered for this operator keeps what it has declared there."""
    dtypes = [tensor.dtype for tensor in operands.values() if tensor.is_floating_point() and tensor.element_size() > 1]
    dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    known = [one for one in subjects_of(function) if not one.variant or one.variant.operator is formula]
    name = getattr(function, "__name__", type(function).__name__).replace("<lambda>", "subject")
    plain = Subject("", name, function, dtype, (), Arithmetic())
    return replace(next((one for one in known if one.dtype == dtype), known[0] if known else plain), dtype=dtype)


def _traced(
    arguments: _Arguments,
    formula: Callable[..., Any],
    operands: Operands,
    variables: Sequence[str],
    autocast: torch.dtype | None,
) -> tuple[Program, Operands]:
    """Return the formula's steps, with those of its gradients, and the gradients of its outputs that were drawn.

    The formula runs on the host, so that is where the caller's `autocast` is applied to it.
    """
    __tracebackhide__ = True

    def outputs(named: Operands) -> Outputs:
        try:
            with torch_state.applied({}), torch.autocast("cpu", autocast, autocast is not None, cache_enabled=False):
                return calling.formula_outputs(lambda given: arguments.call(formula, given), named, operands)
        except FormulaError:
            raise
        except Exception as error:
            raise FormulaError(f"the formula raised {type(error).__name__}: {error}") from error

    first = trace(outputs, operands, differentiated=variables)
    draws, slots = RandomSource(0, "upstream", HOST), {name: first.outputs[name] for name in first.differentiable}
    # A module's output requires a gradient even if no operand does.
    upstream = {name: draws.normal(slot.shape, slot.dtype) for name, slot in slots.items() if variables}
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
) -> Failures:
    if outputs.keys() != references.keys():
        counts = [sum(name.startswith(OUTPUT) for name in named) for named in (outputs, references)]
        missing = next((name for name in references if name not in outputs), "outputs")
        problem = f"{subject.id} returned {counts[0]} tensors, and the formula {counts[1]}"
        return {missing: Finding("outputs", failure=problem)}
    found = {name: malformed(outputs[name], reference, subject, device) for name, reference in references.items()}
    return {name: of_output(finding, name) for name, finding in found.items() if finding}


def _add_gradients(outputs: Outputs, upstream: Operands, variables: Operands, subject: Subject) -> Failures:
    __tracebackhide__ = True
    ends = [name for name in upstream if outputs[name].requires_grad]
    if not ends:
        problem = f"{subject.id} gives no gradient, though {', '.join(variables)} requires one"
        advice = "detach the operands to judge the forward pass alone"
        return {"gradients": Finding("gradients", failure=f"{problem}; {advice}")}
    incoming = [upstream[name].to(outputs[name].device, copy=True) for name in ends]
    gradients = torch.autograd.grad(
        [outputs[name] for name in ends], list(variables.values()), incoming, materialize_grads=True
    )
    outputs |= {f"d{name}": gradient for name, gradient in zip(variables, gradients, strict=True)}
    return {}


def _wrong_values(
    outputs: Outputs, references: Mapping[str, Reference], subject: Subject, dtypes: Sequence[torch.dtype]
) -> Failures:
    pairs = {name: (outputs[name].detach().cpu(), one) for name, one in references.items() if one.value.numel()}
    failures = {}
    for name, pair in pairs.items():
        try:
            if failed := [finding for finding in within_bounds(*pair, subject) if finding.failure]:
                failures[name] = of_output(failed[0], name)
        except WrongReference as error:
            raise FormulaError(f"the formula's {name} cannot be judged on these operands: {error}") from None
    passing = (words for words, looser in looser_formulas(subject, dtypes) if conforms(pairs, looser))
    if failures and (hint := would_pass_with(passing)):
        name, last = failures.popitem()
        return failures | {name: replace(last, failure=f"{last.failure} {hint}")}
    return failures


def _parameter_names(formula: Callable[..., Any], with_keywords: bool = False) -> list[str]:
    if isinstance(formula, Signature):
        return formula.arguments
    # torch's own functions have no signature.
    with suppress(ValueError):
        parameters = inspect.signature(formula.forward if isinstance(formula, torch.nn.Module) else formula).parameters
        last = inspect.Parameter.KEYWORD_ONLY if with_keywords else inspect.Parameter.POSITIONAL_OR_KEYWORD
        return [name for name, one in parameters.items() if one.kind <= last]
    return []
