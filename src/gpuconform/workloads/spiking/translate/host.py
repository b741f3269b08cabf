"""Emitting Python for Numba, with every width spelled out: left alone, Numba widens to float64 and int64.

The buffers are the address of a table of addresses, and a structure is its own address. With nothing but
numbers to pass, there are no reference counts for threads to contend on.
"""

from collections.abc import Iterator, Sequence

from gpuconform.workloads.spiking.translate import program as p

CASTS: dict[p.Type, str] = {p.Scalar.FLOAT: "float32", p.Scalar.INT: "int32"}
HEADER = """\
import numpy
from numba import float32, int32, njit

from gpuconform.workloads.spiking.translate.intrinsics import *

compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""
CHUNK_INDEXES = 32


def emit_host(program: p.Program) -> str:
    """Return a module with `run(buffers, stage, count, thread, threads)`, which does one thread's part of a stage."""
    emitter, lines = _Emitter(program.buffers), []
    for function in program.functions:
        lines += ["@compiled", f"def {function.name}_({', '.join(f'{v.name}_' for v in function.parameters)}):"]
        lines += [*emitter.block(function.body), ""]
    lines += [
        '@njit("void(int64, int64, int64, int64, int64)", nogil=True, cache=True)',
        "def run(buffers, stage, count, thread, threads):",
    ]
    for number, task in enumerate(program.stages.values()):
        lanes = ", int32(0), int32(1)" if task.function.takes_lanes else ""
        # A stage with a limit has few indexes and much work in each, so threads take them one at a time.
        count, run = (f"{task.limit.name}_(buffers)", 1) if task.limit else ("count", CHUNK_INDEXES)
        lines += [
            f"    if stage == {number}:",
            f"        for first in range(thread * {run}, {count}, threads * {run}):",
            f"            for index in range(first, min(first + {run}, count)):",
            f"                {task.function.name}_(buffers, int32(index){lanes})",
        ]
    constants = [f"{name} = numpy.{value}" for value, name in emitter.constants.items()]
    return "\n".join([HEADER, *constants, *lines, ""])


class _Emitter:
    """Emits statements, and collects their `constants`, which compile faster as globals than as casts."""

    def __init__(self, buffers: p.Buffers) -> None:
        self._slots = {name: slot for slot, (name, _) in enumerate(buffers.elements)}
        self._structs = {struct.name: struct for struct in buffers.structs.values()}
        self.constants: dict[str, str] = {}

    def block(self, statements: Sequence[p.Statement]) -> list[str]:
        return [f"    {line}" for statement in statements for line in self._statement(statement)] or ["    pass"]

    def _statement(self, statement: p.Statement) -> Iterator[str]:
        match statement:
            case p.Assign(target, value):
                yield self._store(target, self._expression(value))
            case p.Unpack(targets, value):
                yield f"{''.join(f'item{i}, ' for i in range(len(targets)))}= {self._expression(value)}"
                yield from (self._store(target, f"item{i}") for i, target in enumerate(targets))
            case p.Atomic(operation, place, value, old):
                update = f"atomic_{operation}({self._address(place)}, {self._expression(value)})"
                yield self._store(old, update) if old else update
            case p.If(condition, then, otherwise):
                yield from (f"if {self._expression(condition)}:", *self.block(then))
                yield from ("else:", *self.block(otherwise)) if otherwise else ()
            case p.For(counter, start, stop, step, body):
                yield f"for wide_{counter.name} in range({', '.join(map(self._expression, (start, stop, step)))}):"
                yield from (f"    {counter.name}_ = int32(wide_{counter.name})", *self.block(body))
            case p.Return(value):
                yield f"return {self._expression(value)}" if value else "return"
            case p.Call():
                yield self._expression(statement)

    def _store(self, target: p.Variable | p.Element | p.Field, value: str) -> str:
        if isinstance(target, p.Variable):
            return f"{target.name}_ = {value}"
        return f"store({self._address(target)}, {f'int32({value})' if target.type is p.Scalar.BOOL else value})"

    def _address(self, place: p.Element | p.Field) -> str:
        if isinstance(place, p.Element):
            slot, size = self._slots[place.buffer], place.type.dtype.itemsize
            return f"element({place.buffers.name}_, {slot}, {size}, {self._expression(place.index)})"
        assert isinstance(place.owner.type, p.Struct)
        return f"field({self._expression(place.owner)}, {self._structs[place.owner.type.name].offset(place.name)})"

    def _expression(self, expression: p.Expression) -> str:
        match expression:
            case p.Constant(p.Scalar.BOOL, value):
                return repr(value)
            case p.Constant(of, value):
                return self.constants.setdefault(f"{CASTS[of]}({value!r})", f"constant{len(self.constants)}")
            case p.Variable(_, name):
                return f"{name}_"
            case p.Element(of) | p.Field(of):
                address = self._address(expression)
                if isinstance(of, p.Struct):
                    return address
                return f"(load_int({address}) != 0)" if of is p.Scalar.BOOL else f"load_{of}({address})"
            case p.Call(_, function, arguments):
                return f"{function}_({', '.join(map(self._expression, arguments))})"
            case p.Operation(of, operator, operands):
                text = _operation(operator, [self._expression(operand) for operand in operands])
                # Operations on float32 stay float32, so only these results need narrowing.
                return f"{CASTS[of]}({text})" if of is p.Scalar.INT or operator == "float" else text


def _operation(operator: str, parts: list[str]) -> str:
    match operator:
        case "if":
            return "({1} if {0} else {2})".format(*parts)
        case "tuple":
            return f"({', '.join(parts)},)"
        case "float" | "int":
            return parts[0]
        case "neg" | "not":
            return f"({'-' if operator == 'neg' else 'not '}{parts[0]})"
        case "min" | "max":
            return f"first_{operator}({', '.join(parts)})"
        case "abs" | "float_from_bits":
            return f"{operator}({parts[0]})"
    return f"({f' {operator} '.join(parts)})"
