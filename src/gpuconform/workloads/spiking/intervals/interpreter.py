"""Running translated functions on ranges, for many threads at once.

A thread follows one path. Where rounding could take it either way, the next bit of its `choices` decides, so running it
again with other bits gives its other outcomes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpuconform.workloads.spiking.intervals import reals
from gpuconform.workloads.spiking.intervals.memory import BufferField, ThreadMemory, Writes
from gpuconform.workloads.spiking.intervals.ranges import (
    MAX_INT,
    Column,
    Range,
    UnjudgeableError,
    integer_operation,
    pick,
)
from gpuconform.workloads.spiking.intervals.values import Frame, Value, from_range, merged, to_range
from gpuconform.workloads.spiking.model.state import UNORDERED
from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.wgsl_functions import FOLDED

FLOAT = p.Scalar.FLOAT
UNARY: dict[str, Callable[[Value], Value]] = {
    "abs": reals.absolute,
    "int": reals.truncated,
    "float": reals.from_integer,
    "float_from_bits": reals.from_bits,
}


class Interpreter:
    def __init__(self, program: p.Program, memory: ThreadMemory, choices: Column) -> None:
        self._functions = {function.name: function for function in program.functions}
        self._elements, self._memory, self._choices = program.buffers.elements, memory, choices
        self._reserved_slots: dict[str, tuple[BufferField, Column]] = {}
        self.chosen, self.thresholds, self.undecided = np.zeros((3, len(choices)), np.int64)

    def call(self, function: p.Function, threads: Column, arguments: Sequence[Value]) -> Value:
        frame = Frame(threads, {one.name: value for one, value in zip(function.parameters, arguments, strict=True)})
        self._block(function.body, frame, np.arange(len(threads)))
        if len(frame.results) > 1:
            return merged(len(threads), frame.results)
        return frame.results[0][1] if frame.results else None

    def _block(self, statements: Sequence[p.Statement], frame: Frame, active: Column) -> Column:
        """Run statements, and return the threads that have not returned."""
        for statement in statements:
            if len(active):
                active = self._statement(statement, frame, active)
        return active

    def _statement(self, statement: p.Statement, frame: Frame, active: Column) -> Column:
        match statement:
            case p.Assign(target, value):
                self._assign(target, self._value(value, frame, active), frame, active)
            case p.Unpack(targets, value):
                for target, item in zip(targets, self._value(value, frame, active), strict=True):
                    self._assign(target, item, frame, active)
            case p.Atomic(operation, target, value, old):
                (place, cells), threads = self._place(target, frame, active), frame.threads[active]
                update = Writes(*np.broadcast_arrays(threads, cells, *self._value(value, frame, active)))
                self._memory.atomics[place, operation].append(update)
                if old:
                    self._reserved_slots[old.name] = place, merged(len(self.chosen), [(threads, cells)])
                    frame.set(old.name, active, Range(np.int64(-MAX_INT - 1), np.int64(MAX_INT)))
            case p.If(condition, then, otherwise):
                holds = np.broadcast_to(self._value(condition, frame, active), active.shape)
                remaining = np.concatenate(
                    [self._block(then, frame, active[holds]), self._block(otherwise, frame, active[~holds])]
                )
                return active if len(remaining) == len(active) else np.sort(remaining)
            case p.For():
                return self._loop(statement, frame, active)
            case p.Return(value):
                frame.results += [(active, self._value(value, frame, active))] if value else []
                return active[:0]
            case p.Call():
                self._value(statement, frame, active)
        return active

    def _loop(self, loop: p.For, frame: Frame, active: Column) -> Column:
        limits = [
            self._value(one, frame, active).exactly("a loop's range") for one in (loop.start, loop.stop, loop.step)
        ]
        counter, stop, step = (np.broadcast_to(limit, active.shape).copy() for limit in limits)
        not_returned = np.ones(len(active), np.bool_)
        frame.loops += 1
        while (running := not_returned & (counter < stop)).any():
            frame.set(loop.counter.name, active[running], Range(counter[running], counter[running]))
            if len(remaining := self._block(loop.body, frame, active[running])) < running.sum():
                not_returned &= ~running | np.isin(active, remaining)
            counter += step
        frame.loops -= 1
        return active[not_returned]

    def _assign(self, target: p.Variable | p.Element | p.Field, value: Value, frame: Frame, active: Column) -> None:
        threads = frame.threads[active]
        match target:
            case p.Variable(_, name):
                frame.set(name, active, value)
            case p.Element(_, _, buffer, p.Variable(_, name)) if buffer in UNORDERED and name in self._reserved_slots:
                counter, cells = self._reserved_slots[name]
                item = Writes(*np.broadcast_arrays(threads, pick(cells, threads), *to_range(value)))
                self._memory.appended[BufferField(buffer, None), counter].append(item)
            case _:
                place, cells = self._place(target, frame, active)
                self._memory.store(place, threads, cells, to_range(value))

    def _place(self, place: p.Element | p.Field, frame: Frame, active: Column) -> tuple[BufferField, Column]:
        if isinstance(place, p.Element):
            index = self._value(place.index, frame, active).exactly(f"an index of {place.buffer}")
            return BufferField(place.buffer, None), self._memory.cells(place.buffer, frame.threads[active], index)
        (buffer,) = (name for name, of in self._elements if of == place.owner.type)
        return BufferField(buffer, place.name), self._value(place.owner, frame, active)

    def _value(self, expression: p.Expression, frame: Frame, active: Column) -> Value:
        match expression:
            case p.Constant(of, value):
                number = np.float64(value) if of is FLOAT else np.int64(value)
                return from_range(of, Range(number, number))
            case p.Variable(_, name):
                return frame.get(name, active)
            case p.Element(of) | p.Field(of):
                place, cells = self._place(expression, frame, active)
                if isinstance(of, p.Struct):
                    return cells
                return from_range(of, self._memory.load(place, frame.threads[active], cells))
            case p.Call(_, name, arguments):
                values = [self._value(argument, frame, active) for argument in arguments]
                return self.call(self._functions[name], frame.threads[active], values)
            case p.Operation(_, "if", (condition, *choices)):
                holds = np.broadcast_to(self._value(condition, frame, active), active.shape)
                sides = zip((holds, ~holds), choices, strict=True)
                parts = [(side, self._value(one, frame, active[side])) for side, one in sides if side.any()]
                return merged(len(active), parts) if len(parts) > 1 else parts[0][1]
            case p.Operation(_, "and" | "or" as operator, operands):
                running = np.ones(len(active), np.bool_)
                for operand in operands:
                    if running.any():
                        running[running.copy()] = self._value(operand, frame, active[running]) == (operator == "and")
                return running == (operator == "and")
        return self._operation(expression, frame, active)

    def _operation(self, operation: p.Operation, frame: Frame, active: Column) -> Value:
        values = [self._value(operand, frame, active) for operand in operation.operands]
        match operation.operator:
            case "tuple":
                return values
            case "not":
                return ~values[0]
            case "<" | "<=" | ">" | ">=" | "==" | "!=":
                return self._compare(operation, *map(to_range, values), frame=frame, active=active)
            case operator if operator in UNARY:
                return UNARY[operator](values[0])
            case _ if operation.type is FLOAT:
                return _real_operation(operation, values)
            case "neg":
                return integer_operation("-", Range(np.int64(0), np.int64(0)), *values)
            case "&" if np.any(values[0].low != values[0].high):
                return self._low_bits(values[0], values[1].exactly("a mask"), frame.threads[active])
        return integer_operation(operation.operator, *values)

    def _compare(self, comparison: p.Operation, a: Range, b: Range, *, frame: Frame, active: Column) -> Column:
        operator, operands = comparison.operator, comparison.operands
        if operator in ("==", "!="):
            surely, possibly = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
        else:
            if operator in (">", "<="):
                a, b, operands = b, a, operands[::-1]
            surely, possibly = a.high < b.low, a.low < b.high
        undecided = np.broadcast_to(surely != possibly, active.shape)
        holds = surely | self._choose(undecided, frame.threads[active])
        if operands[0].type is FLOAT:
            self.thresholds[frame.threads[active]] += 1
            self.undecided[frame.threads[active]] += undecided
            if undecided.any() and operator not in ("==", "!="):
                for operand, limits in zip(operands, reals.limits_if_less(holds, a, b), strict=True):
                    self._narrow(operand, Range(*(end[undecided] for end in limits)), frame, active[undecided])
        return ~holds if operator in ("!=", ">=", "<=") else holds

    def _narrow(self, operand: p.Expression, limits: Range, frame: Frame, active: Column) -> None:
        """Narrow a stored operand, so that its value must agree with the branch that was taken on it."""
        if isinstance(operand, p.Element | p.Field):
            place, cells = self._place(operand, frame, active)
            self._memory.narrow(place, frame.threads[active], cells, limits)

    def _low_bits(self, a: Range, mask: Column, threads: Column) -> Range:
        """A range that crosses a multiple of the mask's period has two outcomes, one at either end."""
        if np.any((mask < 0) | (mask & (mask + 1) != 0)):
            raise UnjudgeableError("an integer that depends on rounding is masked with other than its low bits")
        crossings = np.broadcast_to(a.high // (mask + 1) - a.low // (mask + 1), threads.shape)
        beyond = self._choose(crossings == 1, threads)
        low = np.where(beyond | (crossings > 1), 0, a.low & mask)
        return Range(low, np.where(beyond | (crossings == 0), a.high & mask, mask))

    def _choose(self, undecided: Column, threads: Column) -> Column:
        answers, deciding = np.zeros(len(threads), np.bool_), threads[undecided]
        answers[undecided] = self._choices[deciding] >> self.chosen[deciding] & 1
        self.chosen[deciding] += 1
        return answers


def _is_literal(expression: p.Expression) -> bool:
    if isinstance(expression, p.Operation):
        return expression.operator in FOLDED and all(map(_is_literal, expression.operands))
    return isinstance(expression, p.Constant)


def _real_operation(operation: p.Operation, values: list[reals.Real]) -> reals.Real:
    # The translator folds these itself.
    if _is_literal(operation):
        number = np.float64(FOLDED[operation.operator](*(np.float32(value.centre) for value in values)))
        return reals.operand(number, number)
    match operation.operator:
        case "neg":
            return reals.negated(values[0])
        case "+" | "-":
            return reals.add(values[0], values[1] if operation.operator == "+" else reals.negated(values[1]))
        case "min" | "max":
            return reals.extreme(operation.operator, *values)
    # A sum is multiplied out only where it is written in place, or its factor is a constant.
    a, b = (
        value if isinstance(operand, p.Operation) or not np.ndim(other.centre) else reals.as_factor(value)
        for operand, value, other in zip(operation.operands, values, values[::-1], strict=True)
    )
    return reals.multiply(a, b) if operation.operator == "*" else reals.divide(a, values[1])
