"""From a traced formula to the reference of each of its outputs."""

import functools
from dataclasses import replace
from typing import Any

import torch

from gpuconform.numerics.formula.evaluation import exact_step, run, starting_values
from gpuconform.numerics.formula.noise import Sampler, rounding_steps
from gpuconform.numerics.formula.program import Kind, Program, Slot, Step, leaves
from gpuconform.numerics.formula.ranges import require_answers, require_fitting, step_in_range
from gpuconform.numerics.formula.sums import product_reference, sum_reference
from gpuconform.numerics.reference import Reference


def references_of(program: Program, in_range: bool = False) -> dict[str, Reference]:
    """Return the reference of each output.

    An output that is one sum of exact or once-rounded terms has its budget in closed form. Any other gets it from noisy
    runs, which are made when a check first asks for it. With `in_range`, this raises as `require_in_range` does.
    """
    dtypes = {name: slot.dtype for name, slot in program.outputs.items()}
    rounding = rounding_steps(program)
    outputs = {name: _before_last_rounding(program, slot) for name, slot in program.outputs.items()}
    program = replace(program, steps=[_kept_exact(program, step) for step in program.steps])
    noisy = program.reached_by(rounding)
    closed = {
        step: factors
        for slot in outputs.values()
        if (step := program.producer(slot)) and (factors := _closed_form(program, step, rounding, noisy)) is not None
    }
    sums: dict[int, Reference] = {}

    def compute(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = (step_in_range if in_range else exact_step)(program, step, args, kwargs)
        if step in closed:
            value = next(leaf for leaf in leaves(result) if leaf is not None)
            is_sum = step.kind is Kind.SUM
            sums[step.result.index] = (
                sum_reference(args, value) if is_sum else product_reference(step, args, value, closed[step])
            )
        return result

    with torch.no_grad():
        wanted = {slot.index for slot in outputs.values()}
        values = run(program.steps_for(outputs.values()), starting_values(program), wanted, compute)
    if in_range:
        require_answers({name: values[slot.index] for name, slot in outputs.items()})
        for name, slot in outputs.items():
            require_fitting(name, values[slot.index], dtypes[name])
    sampled = {
        name: slot
        for name, slot in outputs.items()
        if slot.index not in sums and (slot.base in noisy or program.has_ties)
    }
    sampler = Sampler(program, sampled, {name: values[slot.index] for name, slot in sampled.items()})
    references = {}
    for name, slot in outputs.items():
        value = values[slot.index].double()
        reference = sums.get(slot.index) or Reference(value, value.new_zeros(()), terms=0)
        spread = functools.partial(sampler.spread, name) if name in sampled else None
        jumps = program.has_jumps or program.has_ties
        references[name] = replace(reference, dtype=dtypes[name], spread=spread, has_jumps=jumps)
    return references


def _before_last_rounding(program: Program, slot: Slot) -> Slot:
    step = program.producer(slot)
    return (
        step.inputs[0]
        if step and step.kind in (Kind.ROUND, Kind.QUANTIZE) and step.inputs[0].base not in program.mutated
        else slot
    )


def _kept_exact(program: Program, step: Step) -> Step:
    """A quantization that only leads to outputs is their last rounding, so the reference leaves it out."""
    if step.kind is not Kind.QUANTIZE:
        return step
    readers = {step.result.base}
    for later in program.steps:
        if any(slot.base in readers for slot in later.inputs):
            if later.kind is not Kind.EXACT or later.result.dtype != step.result.dtype:
                return step
            readers.add(later.result.base)
    return replace(step, kind=Kind.EXACT)


def _closed_form(program: Program, step: Step, rounding: set[Step], noisy: set[int]) -> list[torch.dtype | None] | None:
    """For a sum whose budget has a closed form, return the dtype that each factor was rounded to. Else return None."""
    if step not in rounding or step.result.dtype != torch.float32 or program.has_ties or step.coarse:
        return None
    if any(slot.source_dtype.is_floating_point and slot.source_dtype.itemsize == 1 for slot in step.inputs):
        return None
    if step.name in ("mm", "bmm"):
        casts = [_cast_of(program, slot, noisy) if slot.base in noisy else None for slot in step.inputs]
        return (
            casts
            if all(cast or slot.base not in noisy for cast, slot in zip(casts, step.inputs, strict=True))
            else None
        )
    is_sum = step.kind is Kind.PRODUCT or step.name == "sum"
    return [None, None] if is_sum and not any(slot.base in noisy for slot in step.inputs) else None


def _cast_of(program: Program, slot: Slot, noisy: set[int]) -> torch.dtype | None:
    """Return the dtype that a tensor was rounded to, if that is its only error and no value of it is used twice."""
    while (step := program.producer(slot)) and step.inputs[0].shape.numel() == slot.shape.numel():
        if step.kind is Kind.ROUND:
            return None if step.inputs[0].base in noisy else slot.dtype
        if step.name != "clone" and slot.base != step.inputs[0].base:
            break
        slot = step.inputs[0]
    return None
