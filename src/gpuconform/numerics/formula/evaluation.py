"""Running a traced formula in float64."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuconform.numerics.formula.products import product_of
from gpuconform.numerics.formula.program import Kind, Program, Slot, Step, leaves, replaced

Values = dict[int, Tensor]
"""Maps the index of a Slot to its float64, integer or boolean tensor."""

Compute = Callable[[Step, tuple[Any, ...], dict[str, Any]], Any]
"""Gives the result of a step from its arguments."""


def starting_values(program: Program) -> Values:
    """Return the operands and constants in float64. Those that the formula writes to are copies."""
    device = next(iter(program.operands.values())).device
    return {
        slot.index: _laid_out(
            tensor.to(device, torch.float64 if tensor.is_floating_point() else None, copy=slot.base in program.mutated),
            slot,
        )
        for slot, tensor in (program.operands | program.constants).items()
    }


def run(steps: Sequence[Step], values: Values, keep: Collection[int], compute: Compute) -> Values:
    """Run the steps, adding their results to `values`. Each that is not to `keep` is dropped after its last use."""
    last_use = {slot.index: step for step in steps for slot in step.inputs}

    def value_of(slot: Slot) -> Tensor:
        return values[slot.index]

    for step in steps:
        if step.is_flat:
            result = compute(step, tuple([values[a.index] if type(a) is Slot else a for a in step.args]), step.kwargs)
        else:
            result = compute(step, replaced(step.args, Slot, value_of), replaced(step.kwargs, Slot, value_of))
        for slot, tensor in zip(step.results, (result,) if type(result) is Tensor else leaves(result), strict=True):
            if slot:
                values[slot.index] = tensor if slot.base != slot.index else _laid_out(tensor, slot)
        for slot in step.inputs:
            if last_use[slot.index] is step and slot.index not in keep:
                values.pop(slot.index, None)
    return values


def exact_step(program: Program, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute one step with no rounding. A cast may return its argument itself, unless either is written to."""
    result = step.result
    if step.kind is Kind.PRODUCT:
        value = product_of(step.name, args).value
        return [value if slot else None for slot in step.results]
    if step.kind is Kind.QUANTIZE:
        return args[0].to(result.dtype).double()
    if step.name == "clone":
        written = result.base in program.mutated or step.inputs[0].base in program.mutated
        return args[0].to(torch.float64 if result.dtype.is_floating_point else result.dtype, copy=written)
    if step.name in ("view", "_unsafe_view") and result.base not in program.mutated and result.dtype == args[0].dtype:
        return args[0].reshape(result.shape)
    if result.dtype.is_floating_point:
        if "dtype" in kwargs:
            kwargs = kwargs | {"dtype": torch.float64}
        if step.kind is Kind.POINTWISE or step.name.startswith("clamp"):
            args = tuple([a.double() if type(a) is Tensor and a.dtype != torch.float64 else a for a in args])
    return step.op(*args, **kwargs)


def evaluate(program: Program, compute: Compute | None = None) -> dict[str, Tensor]:
    """Return the formula's outputs in float64."""
    wanted = program.outputs
    values = run(
        program.steps_for(wanted.values()),
        starting_values(program),
        {slot.index for slot in wanted.values()},
        compute or (lambda *step: exact_step(program, *step)),
    )
    return {name: values[slot.index] for name, slot in wanted.items()}


def unquantized(program: Program) -> dict[str, Tensor]:
    """Return the outputs as they would be if rounding to integers or to 8-bit floats changed nothing."""

    def compute(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        to_integer = step.name == "_to_copy" and step.result.dtype != torch.bool and args[0].is_floating_point()
        if step.kind is Kind.QUANTIZE or step.name == "round" or to_integer:
            return args[0].clone()
        return exact_step(program, step, args, kwargs)

    return evaluate(program, compute)


def _laid_out(tensor: Tensor, slot: Slot) -> Tensor:
    """Later views rely on the strides that the tensor had when it was traced."""
    if tensor.stride() == slot.stride or 0 in slot.stride or tensor.numel() <= 1:
        return tensor
    return tensor.new_empty_strided(slot.shape, slot.stride).copy_(tensor)
