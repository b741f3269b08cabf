"""Emitting CUDA: one kernel for each launch, all taking the buffers' addresses as one structure, and their grid.

Every name from the source gets a trailing underscore, so none can be a keyword or a function of CUDA's.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.grid import THREADS, threads_of
from gpuconform.workloads.spiking.translate.subset import Order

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
    """Return the CUDA source. It must be compiled without fused multiply-adds and with subnormals kept."""
    lines = [Path(__file__).with_name("prelude.cuh").read_text()]
    for struct in program.buffers.structs.values():
        # Aligned, a structure's neighbouring fields move in one instruction.
        members = [f"{_stored(of)} {name}_" for name, of in struct.fields]
        lines += _struct(f"alignas({p.STRUCT_ALIGNMENT}) {struct.name}_", members)
    lines += _struct(f"{program.buffers.name}_", [f"{_stored(of)}* {name}_" for name, of in program.buffers.elements])
    for parts in dict.fromkeys(f.result for f in program.functions if isinstance(f.result, tuple)):
        lines += _struct(_type(parts), [f"{part} item{i}" for i, part in enumerate(parts)])
    for function in program.functions:
        parameters = ", ".join(f"{_type(v.type)} {v.name}_" for v in function.parameters)
        lines.append(f"__device__ inline {_type(function.result)} {function.name}_({parameters}) {{")
        lines += [f"  {_type(v.type)} {v.name}_;" for v in function.locals]
        lines += [*_block(function.body), "}", ""]
    for name, launch in program.launches.items():
        parameters = f"const {program.buffers.name}_ buffers, const Grid<{len(launch.tasks)}> grid"
        lines.append(f'extern "C" __global__ void __launch_bounds__({threads_of(launch)})')
        lines += [f"{kernel_name(name)}({parameters}) {{", *(f"  {line}" for line in _kernel(launch)), "}", ""]
    return "\n".join(lines)


def kernel_name(launch: str) -> str:
    return f"{launch}_kernel"


def _kernel(launch: p.Launch) -> Iterator[str]:
    """Emit a launch's body, which divides the work as grid.py describes."""
    if launch.order is Order.BY_INDEX:
        yield f"const int index = blockIdx.x * {THREADS} + threadIdx.x;"
        yield from (f"if (index < grid.stages[0].length) {stage}_(buffers, index);" for stage in launch.stages)
        return
    for number, task in enumerate(launch.tasks):
        grid, call = f"grid.stages[{number}]", f"{task.function.name}_(buffers, "
        if launch.order is Order.ONE_BLOCK:
            yield from ["__syncthreads();"] * (number > 0)
            yield f"for (int index = threadIdx.x; index < {grid}.length; index += blockDim.x) {call}index);"
            continue
        yield f"if (const int block = blockIdx.x - {grid}.first_block; 0 <= block && block < {grid}.blocks) {{"
        if task.limit:
            yield f"  const int parts = {grid}.parts, items = {task.limit.name}_(buffers) * parts;"
            yield f"  for (int item = block; item < items; item += {grid}.blocks)"
            yield f"    {call}item / parts, item % parts * {THREADS} + threadIdx.x, parts * {THREADS});"
        elif task.function.takes_lanes:
            yield f"  {call}block, threadIdx.x, {THREADS});"
        else:
            yield f"  if (const int index = block * {THREADS} + threadIdx.x; index < {grid}.length) {call}index);"
        yield "}"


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
        case p.Atomic(operation, p.Field() as place, value, None):
            yield f"{operation}_as_a_warp(&{_expression(place)}, {_expression(value)});"
        case p.Atomic(operation, place, value, old):
            taken = f"{_expression(old)} = " if old else ""
            yield f"{taken}atomic{operation.title()}(&{_expression(place)}, {_expression(value)});"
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
