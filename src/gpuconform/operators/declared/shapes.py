"""The cases of a declared operator: which lengths its axes may have, and how large a case is."""

import itertools
import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import make_dataclass, replace
from typing import Any

from gpuconform.numerics.formula.program import FormulaError, Program, Slot
from gpuconform.operators.declared.operands import Index, value_of
from gpuconform.operators.declared.signature import Signature

Fields = dict[str, Any]
"""The length of each axis, the value of each parameter, and whether each optional operand is given."""

PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
MAX_TRIAL_ELEMENTS = 2**22
MAX_LOOP_LENGTH = 130
"""The longest that an axis gets if the formula loops over it in Python, which traces a step for each position."""


class Shapes:
    """Makes valid cases. `trace` runs the formula on random operands of some fields, or raises if it cannot."""

    def __init__(self, formula: Signature, trace: Callable[[Fields], Program]) -> None:
        self._formula, self.axes = formula, dict(formula.axes)
        optional = {f"has_{name}": (True, False) for name, one in formula.operands.items() if one.optional}
        self.choices: dict[str, tuple[Any, ...]] = formula.parameters | optional
        self._attributes = {name: name + "_" * keyword.iskeyword(name) for name in (*self.axes, *self.choices)}
        self.case_type = make_dataclass(f"{formula.name}_case", self._attributes.values(), frozen=True)
        self._monomials: list[tuple[float, tuple[float, ...]]] = []
        self.output_axes: dict[str, list[str]] = {}
        self.base = self._working_fields(trace)
        self._measure(trace)

    def case(self, fields: Mapping[str, Any]) -> Any:
        return self.case_type(*(fields[name] for name in self._attributes))

    def fields(self, case: Any) -> Fields:
        return {name: getattr(case, attribute) for name, attribute in self._attributes.items()}

    def attribute(self, name: str) -> str:
        return self._attributes[name]

    def settings(self) -> list[Fields]:
        """Return the fewest settings of the parameters that hold every value."""
        turns = range(max(map(len, self.choices.values()), default=1))
        return [{name: values[turn % len(values)] for name, values in self.choices.items()} for turn in turns]

    def allowed(self, axis: str, length: int, fields: Mapping[str, Any]) -> int:
        """Return the allowed length that is nearest to this one, and not below it if possible."""
        rule, sizes = self.axes[axis], (s for operand in self._formula.operands.values() for s in operand.sizes)
        divisors = (value_of(s.divisor, fields) for s in sizes if axis == s.factors[-1] and not s.rounds_up)
        step = math.lcm(rule.multiple_of, *divisors)
        if rule.sizes:
            return min(rule.sizes, key=lambda size: abs(math.log(size / length)))
        length = -(-max(length, rule.at_least) // step) * step
        return length if rule.at_most is None else min(length, max(step, rule.at_most // step * step))

    def is_valid(self, fields: Fields) -> bool:
        return all(fields[axis] == self.allowed(axis, fields[axis], fields) for axis in self.axes)

    def elements(self, fields: Mapping[str, Any]) -> int:
        """Estimate the size of the formula's largest tensor."""
        ratios = [fields[axis] / self.base[axis] for axis in self.axes]
        operands = (math.prod(size.of(fields) for size in one.sizes) for one in self._formula.operands.values())
        return round(
            max(*operands, *(size * math.prod(map(pow, ratios, powers)) for size, powers in self._monomials), 1)
        )

    def sized(self, wanted: Mapping[str, Any], limit: int, fixed: Sequence[str] = ()) -> Any:
        """Return an allowed case near the wanted one. Axes that are not `fixed` shrink until `limit` elements do."""
        fields = self._snapped(wanted)
        while self.elements(fields) > limit:
            smaller = [fields | {a: self._halved(a, fields)} for a in self.axes if a not in fixed and fields[a] > 1]
            if not (smaller := [one for one in smaller if self.elements(one) < self.elements(fields)]):
                break
            # A length of one hides most faults along its axis, so it is the last resort.
            smaller = [one for one in smaller if all(one[a] > 1 or fields[a] == 1 for a in self.axes)] or smaller
            fields = max(smaller, key=lambda one: sum(fields[axis] - one[axis] for axis in self.axes))
        return self.case(self._snapped(fields))

    def _halved(self, axis: str, fields: Fields) -> int:
        length, sizes = fields[axis], self.axes[axis].sizes or ()
        shorter = max((size for size in sizes if size < length), default=length)
        return min(shorter, self.allowed(axis, length // 2 + (length > 4), fields))

    def _snapped(self, wanted: Mapping[str, Any]) -> Fields:
        """Give each axis an allowed length, and unique indices enough places to point to."""
        fields = dict(wanted) | {axis: self.allowed(axis, wanted[axis], wanted) for axis in self.axes}
        for index in self._formula.operands.values():
            if isinstance(index, Index) and index.unique and index.into in self.axes:
                count = math.prod(size.of(fields) for size in index.sizes[0 if index.unique is True else -1 :])
                fields[index.into] = self.allowed(index.into, max(count, fields[index.into]), fields)
        return fields

    def _working_fields(self, trace: Callable[[Fields], Program]) -> Fields:
        """Find lengths, all different, at which the formula runs with every value of its parameters."""
        errors: list[tuple[Fields, Exception]] = []
        primes = PRIMES[: len(self.axes)] if len(self.axes) < 6 else range(2, 2 + len(self.axes))
        for factor, order in itertools.product((1, 2, 8, 32), (primes, primes[::-1])):
            lengths = {axis: factor * prime for axis, prime in zip(self.axes, order, strict=True)}
            trials = [self._snapped(lengths | setting) for setting in self.settings()]
            if errors and math.prod(trials[0][axis] for axis in self.axes) > MAX_TRIAL_ELEMENTS:
                break
            try:
                for fields in trials:
                    trace(fields)
                return trials[0]
            except FormulaError:
                raise
            except Exception as error:
                errors.append((fields, error))
        fields, first = errors[0]
        shapes = (f"{name} {[size.of(fields) for size in one.sizes]}" for name, one in self._formula.operands.items())
        given = " ".join(f"{name}={value}" for name, value in fields.items())
        problem = f"the formula fails on operands that its axes allow: {given} gives {', '.join(shapes)}"
        raise FormulaError(f"{problem}, and then {type(first).__name__}: {first}") from first

    def _measure(self, trace: Callable[[Fields], Program]) -> None:
        """Lengthen each axis in turn, to learn what it must be a multiple of and which tensors grow with it."""
        base = trace(self.base)

        def sized_by_axes(program: Program) -> list[Slot]:
            return list(program.outputs.values()) if base.read_values else [step.result for step in program.steps]

        tensors = sized_by_axes(base)
        self.output_axes = {name: [f"axis {i}" for i in range(len(slot.shape))] for name, slot in base.outputs.items()}
        powers = []
        for axis, rule in self.axes.items():
            length, growth = self.base[axis], [0.0] * len(tensors)
            for step in (1, 2, 4, 8, 16, 32, *sorted((other - length for other in rule.sizes or ()), key=abs), -1):
                other = self._snapped(self.base | {axis: max(1, length + step)})
                if other[axis] == length or not (program := _traced_or_none(trace, other)):
                    continue
                if step > 1 and not length % step and not rule.sizes:
                    rule = self.axes[axis] = replace(rule, multiple_of=math.lcm(step, rule.multiple_of))
                if len(sized_by_axes(program)) == len(tensors):
                    sizes = zip((slot.shape.numel() for slot in sized_by_axes(program)), tensors, strict=True)
                    growth = [
                        round(math.log(max(1, new) / max(1, old.shape.numel()), other[axis] / length))
                        for new, old in sizes
                    ]
                if len(program.steps) - len(base.steps) >= other[axis] - length > 0:
                    self.axes[axis] = replace(rule, at_most=min(rule.at_most or MAX_LOOP_LENGTH, MAX_LOOP_LENGTH))
                for name, slot in base.outputs.items():
                    for i, (old, new) in enumerate(zip(slot.shape, program.outputs[name].shape, strict=False)):
                        if old != new:
                            label = self.output_axes[name][i]
                            self.output_axes[name][i] = axis if label.startswith("axis ") else f"{label}*{axis}"
                break
            powers.append(growth)
        self._monomials = list(
            {(slot.shape.numel(), each) for slot, each in zip(tensors, zip(*powers, strict=True), strict=True)}
        )
        self._monomials += [self._largest_tensor(trace, base)] if base.read_values else []

    def _largest_tensor(self, trace: Callable[[Fields], Program], base: Program) -> tuple[float, tuple[float, ...]]:
        """Where values decide the shapes, only a large change of an axis shows how the largest tensor grows."""

        def largest(program: Program) -> int:
            return max([1, *(step.result.shape.numel() for step in program.steps)])

        powers = []
        for axis, length in ((axis, self.base[axis]) for axis in self.axes):
            other = self._snapped(self.base | {axis: 16 * length})
            program = _traced_or_none(trace, other) if other[axis] > length else None
            powers.append(
                max(0, round(math.log(largest(program) / largest(base), other[axis] / length))) if program else 0
            )
        return largest(base), tuple(powers)


def _traced_or_none(trace: Callable[[Fields], Program], fields: Fields) -> Program | None:
    try:
        return trace(fields)
    except FormulaError:
        raise
    except Exception:
        return None
