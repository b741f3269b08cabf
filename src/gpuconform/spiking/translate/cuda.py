"""Emitting CUDA: one kernel for each stage, all taking the buffers' addresses as one structure.

Every name from the source gets a trailing underscore, so none can be a keyword or a function of CUDA's.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuconform.spiking.translate import program as p

THREADS = 128
"""In a block. A stage with lanes gets a block for each index, and any other a thread."""

INFIX = {"and": "&&", "or": "||"}
PREFIX = {
    "neg": "-",
    "not": "!",
    "min": "first_min",
    "max": "first_max",
    "//": "floor_divide",
    "%": "floor_modulo",
    "abs": "fabsf",
    "float": "__int2float_rn",
    "int": "__float2int_rz",
    "float_from_bits": "__int_as_float",
}


def emit_cuda(program: p.Program) -> str:
    """The text must be compiled without fused multiply-adds and with subnormals kept."""
    lines = [Path(__file__).with_name("prelude.cuh").read_text()]
    for struct in dict.fromkeys(of for _, of in program.buffers.elements if isinstance(of, p.Struct)):
        lines += _struct(f"{struct.name}_", [f"{_stored(of)} {name}_" for name, of in struct.fields])
    lines += _struct(f"{program.buffers.name}_", [f"{_stored(of)}* {name}_" for name, of in program.buffers.elements])
    for parts in dict.fromkeys(f.result for f in program.functions if isinstance(f.result, tuple)):
        lines += _struct(_type(parts), [f"{part} item{i}" for i, part in enumerate(parts)])
    for function in program.functions:
        parameters = ", ".join(f"{_type(v.type)} {v.name}_" for v in function.parameters)
        lines.append(f"__device__ inline {_type(function.result)} {function.name}_({parameters}) {{")
        lines += [f"  {_type(v.type)} {v.name}_;" for v in function.locals]
        lines += [*_block(function.body), "}", ""]
    for stage in program.stages.values():
        lines += _kernel(stage, program.buffers)
    return "\n".join(lines)


def kernel_name(stage: str) -> str:
    return f"{stage}_kernel"


def _kernel(stage: p.Function, buffers: p.Buffers) -> list[str]:
    index = "blockIdx.x" if stage.takes_lanes else f"blockIdx.x * {THREADS} + threadIdx.x"
    lanes = f", threadIdx.x, {THREADS}" if stage.takes_lanes else ""
    return [
        f'extern "C" __global__ void {kernel_name(stage.name)}(const {buffers.name}_ buffers, long long count) {{',
        f"  const int index = {index};",
        f"  if (index < count) {stage.name}_(buffers, index{lanes});",
        "}",
        "",
    ]


def _struct(name: str, members: list[str]) -> list[str]:
    return [f"struct {name} {{", *(f"  {member};" for member in members), "};", ""]


def _stored(of: p.Scalar | p.Struct) -> str:
    return f"{of.name}_" if isinstance(of, p.Struct) else "float" if of is p.Scalar.FLOAT else "int"


def _type(of: p.Type) -> str:
    match of:
        case p.Struct(name):
            return f"{name}_*"
        case p.Buffers(name):
            return f"const {name}_&"
        case tuple():
            return "tuple_of_" + "_".join(of)
    return of or "void"


def _block(statements: Sequence[p.Statement]) -> list[str]:
    return [f"  {line}" for statement in statements for line in _statement(statement)]


def _statement(statement: p.Statement) -> Iterator[str]:
    match statement:
        case p.Assign(target, value):
            yield f"{_expression(target)} = {_expression(value)};"
        case p.Unpack(targets, value):
            assignments = " ".join(f"{_expression(target)} = parts.item{i};" for i, target in enumerate(targets))
            yield f"{{ const auto parts = {_expression(value)}; {assignments} }}"
        case p.Atomic(operation, place, value):
            yield f"atomic{operation.title()}(&{_expression(place)}, {_expression(value)});"
        case p.If(condition, then, otherwise):
            yield from (f"if ({_expression(condition)}) {{", *_block(then))
            yield from ("} else {", *_block(otherwise), "}") if otherwise else "}"
        case p.For(counter, start, stop, step, body):
            i = _expression(counter)
            yield f"{i} = {_expression(start)};"
            yield f"for (const int stop = {_expression(stop)}, step = {_expression(step)}; {i} < stop; {i} += step) {{"
            yield from (*_block(body), "}")
        case p.Return(value):
            yield f"return {_expression(value)};" if value else "return;"
        case p.Call():
            yield f"{_expression(statement)};"


def _expression(expression: p.Expression) -> str:
    match expression:
        case p.Constant(of, value):
            return f"{value!r}f" if of is p.Scalar.FLOAT else str(value).lower()
        case p.Variable(_, name):
            return f"{name}_"
        case p.Element(of, buffers, buffer, index):
            element = f"{buffers.name}_.{buffer}_[{_expression(index)}]"
            return f"(&{element})" if isinstance(of, p.Struct) else element
        case p.Field(_, owner, name):
            return f"{_expression(owner)}->{name}_"
        case p.Call(_, function, arguments):
            return f"{function}_({', '.join(map(_expression, arguments))})"
        case p.Operation(_, operator, operands):
            parts = [_expression(operand) for operand in operands]
            if operator == "if":
                return "({} ? {} : {})".format(*parts)
            if operator == "tuple":
                return f"{{{', '.join(parts)}}}"
            if operator in PREFIX:
                return f"{PREFIX[operator]}({', '.join(parts)})"
            return f"({f' {INFIX.get(operator, operator)} '.join(parts)})"
