"""Calling a formula or a subject, and naming what it returns."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from gpuconform.numerics.formula.program import FormulaError, Program, Slot, Step, leaves, replaced
from gpuconform.operators.definition import OUTPUT, Operands, Outputs

DECLARE_IN_PLACE = "declare it as gpuconform.Operand(..., in_place=True)"
AGREEMENT = 2.0**-30
"""Two formulas are equal in float64 if no output differs by more than this part of the largest."""


def named_outputs(result: Any) -> Outputs:
    """Name one tensor OUTPUT, and several by their positions. None is no output."""
    found = [
        leaf
        for leaf in leaves(dict(sorted(result.items())) if isinstance(result, dict) else result)
        if leaf is not None
    ]
    return {OUTPUT: found[0]} if len(found) == 1 else {f"{OUTPUT} {i}": leaf for i, leaf in enumerate(found)}


def written(name: str) -> str:
    """Name the output that an operand holds after it has been written in place."""
    return f"new {name}"


def formula_outputs(call: Callable[[Operands], Any], operands: Operands, writable: Collection[str]) -> Outputs:
    """Call a formula. The `writable` operands that it writes to are among its outputs."""
    given = {name: tensor.clone() if name in writable else tensor for name, tensor in operands.items()}
    versions = {name: tensor._version for name, tensor in given.items()}
    try:
        outputs = named_outputs(call(given))
    except RuntimeError as error:
        if "leaf Variable" in str(error):
            raise FormulaError(f"the formula writes to an operand; {DECLARE_IN_PLACE}") from error
        raise
    for name in (name for name, tensor in given.items() if tensor._version != versions[name]):
        if name not in writable:
            raise FormulaError(f"the formula writes to {name}; {DECLARE_IN_PLACE}")
        outputs[written(name)] = given[name]
    if wrong := [type(output).__name__ for output in outputs.values() if not isinstance(output, torch.Tensor)]:
        raise FormulaError(f"the formula returns {wrong[0]}; it must return tensors")
    if not outputs:
        raise FormulaError("the formula returns no tensor and writes to none")
    return outputs


def subject_outputs(call: Callable[[Operands], Any], operands: Operands, writable: Collection[str]) -> Outputs:
    """Call a subject, and then put the `writable` operands back, so that it can be called on them again."""
    __tracebackhide__ = True
    before = {name: operands[name].detach().clone() for name in writable}
    # autograd does not let a leaf be written to.
    given = operands | {name: operands[name].clone() for name in writable if operands[name].requires_grad}
    outputs = named_outputs(call(given)) | {written(name): given[name] for name in writable}
    storages = {tensor.untyped_storage().data_ptr() for tensor in operands.values()}
    outputs |= replaced(outputs, torch.Tensor, lambda t: t.clone() if t.untyped_storage().data_ptr() in storages else t)
    for name, values in before.items():
        restore(operands[name], values)
    return outputs


def restore(operand: torch.Tensor, values: torch.Tensor) -> None:
    """Write through `data`, which autograd does not see, and only once to each place of an expanded operand."""
    once = tuple(slice(None if stride else 1) for stride in operand.stride())
    operand.data[once] = values[once].to(operand.device)


def require_deterministic(first: Program, second: Program) -> None:
    """Raise FormulaError unless two traces of one formula on equal operands are the same. The second may go further."""

    def described(step: Step) -> tuple[object, str]:
        return step.op, repr(replaced((step.args, step.kwargs), Slot, lambda slot: slot.shape))

    steps = [list(map(described, one.steps[: len(first.steps)])) for one in (first, second)]
    constants = zip(first.constants.values(), second.constants.values(), strict=False)
    if steps[0] != steps[1] or not all(torch.equal(*(t.double().nan_to_num() for t in pair)) for pair in constants):
        raise FormulaError("the formula is not deterministic: two calls on equal operands took other steps or numbers")


def disagreement(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> str | None:
    """Say how the float64 outputs of two formulas differ, if they do."""
    if ours.keys() != theirs.keys():
        return f"it gives {', '.join(ours)} in place of {', '.join(theirs)}"
    for name in ours:
        a, b = ours[name].double(), theirs[name].double()
        if a.shape != b.shape:
            return f"its {name} has shape {list(a.shape)} in place of {list(b.shape)}"
        scale = float(b.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(a, b, 0, AGREEMENT * scale, equal_nan=True):
            return f"its {name} differs by {float((a - b).abs().max()):.3g}, where the largest value is {scale:.3g}"
    return None
