"""Emitting CUDA: one kernel for each launch, all taking the buffers' addresses as one structure, and their grid.

Every name from the source gets a trailing underscore, so none can be a keyword or a function of CUDA's.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuconform.device.cuda import read_source
from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.grid import THREADS, threads_of
from gpuconform.workloads.spiking.translate.registers import accesses, own_elements, read_only_variables, stored_fields
from gpuconform.workloads.spiking.translate.subset import Order

BY_INDEX_THREADS = 32
"""Each thread's structure is in cache lines of its own, so warps that share a multiprocessor queue for its cache."""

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


@functools.cache
def emit_cuda(program: p.Program) -> str:
    """Return the CUDA source. It must be compiled without fused multiply-adds and with subnormals kept."""
    lines = [read_source(Path(__file__).with_name("prelude.cuh")).text]
    for struct in program.buffers.structs.values():
        # Aligned, a structure's neighbouring fields move in one instruction.
        members = [f"{_stored(of)} {name}_" for name, of in struct.fields]
        lines += _struct(f"alignas({p.STRUCT_ALIGNMENT}) {struct.name}_", members)
    lines += _struct(f"{program.buffers.name}_", [f"{_stored(of)}* {name}_" for name, of in program.buffers.elements])
    for parts in dict.fromkeys(f.result for f in program.functions if isinstance(f.result, tuple)):
        lines += _struct(_type(parts), [f"{part} item{i}" for i, part in enumerate(parts)])
    own = {name: own_elements(program, task.function) for name, task in program.stages.items()}
    for function in program.functions:
        lines += _FunctionEmitter(function, own.get(function.name, [])).lines()
    for name, launch in program.launches.items():
        if launch.order is Order.BY_INDEX or (name in own and not launch.tasks[0].function.takes_lanes):
            lines += _one_index(program, name, {task.function.name: own[task.function.name] for task in launch.tasks})
    for name, launch in program.launches.items():
        parameters = f"const {program.buffers.name}_ buffers, const Grid<{len(launch.tasks)}> grid"
        lines.append(f'extern "C" __global__ void __launch_bounds__({threads_of(launch, BY_INDEX_THREADS)})')
        lines += [f"{kernel_name(name)}({parameters}) {{", *(f"  {line}" for line in _kernel(name, launch)), "}", ""]
    return "\n".join(lines)


def kernel_name(launch: str) -> str:
    return f"{launch}_kernel"


def _one_index(program: p.Program, name: str, own: dict[str, list[p.Element]]) -> Iterator[str]:
    """Emit the function that takes one index through some stages, with copies of the structures that are its own."""
    stages = [program.stages[stage].function for stage in own]
    taken = {stage: [element.buffer for element in elements] for stage, elements in own.items()}
    stores = []
    yield f"__device__ inline void {name}_at(const {program.buffers.name}_& buffers, int index) {{"
    for buffer in dict.fromkeys(buffer for buffers in taken.values() for buffer in buffers):
        shared = any(buffer not in taken[stage.name] and accesses(program, stage, buffer) for stage in stages)
        yield f"  auto{'&' * shared} {buffer}_own = buffers.{buffer}_[index];"
        fields = [] if shared else stored_fields(program, stages, buffer)
        stores += [f"  buffers.{buffer}_[index].{field}_ = {buffer}_own.{field}_;" for field in fields]
    yield from (f"  {stage}_(buffers, index{''.join(f', {one}_own' for one in taken[stage])});" for stage in own)
    yield from (*stores, "}", "")


def _kernel(name: str, launch: p.Launch) -> Iterator[str]:
    """Emit a launch's body, which divides the work as grid.py describes."""
    # In this order only one kernel waits at a time. More would fill the multiprocessors that the running one needs.
    yield from ("wait_for_earlier_kernels();", "let_next_kernel_start();")
    if launch.order is Order.BY_INDEX:
        yield f"const int index = blockIdx.x * {BY_INDEX_THREADS} + threadIdx.x;"
        yield f"if (index < grid.stages[0].length) {name}_at(buffers, index);"
        return
    for number, task in enumerate(launch.tasks):
        grid, call = (
            f"grid.stages[{number}]",
            f"{task.function.name}_{'' if task.function.takes_lanes else 'at'}(buffers, ",
        )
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


class _FunctionEmitter:
    """Emits one function. A stage gets its `own` structures as further parameters."""

    def __init__(self, function: p.Function, own: list[p.Element]) -> None:
        self._function, self._own, self._read_only = function, own, read_only_variables(function)

    def lines(self) -> Iterator[str]:
        function = self._function
        parameters = [f"{_type(v.type)} {v.name}_" for v in function.parameters]
        parameters += [f"{_stored(own.type)}& {own.buffer}_own" for own in self._own]
        yield f"__device__ inline {_type(function.result)} {function.name}_({', '.join(parameters)}) {{"
        yield from (f"  {_type(v.type)} {v.name}_;" for v in function.locals)
        yield from (f"  {_type(v.type).removesuffix('*')} {v.name}_copy;" for v in self._read_only)
        yield from (*self._block(function.body), "}", "")

    def _block(self, statements: Sequence[p.Statement]) -> list[str]:
        return [f"  {line}" for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: p.Statement) -> Iterator[str]:
        match statement:
            case p.Assign(p.Variable(_, name) as target, value) if target in self._read_only:
                yield f"{name}_ = &({name}_copy = *{self._expression(value)});"
            case p.Assign(target, value):
                yield f"{self._expression(target)} = {self._expression(value)};"
            case p.Unpack(targets, value):
                assignments = " ".join(
                    f"{self._expression(target)} = parts.item{i};" for i, target in enumerate(targets)
                )
                yield f"{{ const auto parts = {self._expression(value)}; {assignments} }}"
            case p.Atomic(operation, p.Field() as place, value, None):
                yield f"{operation}_as_a_warp(&{self._expression(place)}, {self._expression(value)});"
            case p.Atomic(operation, place, value, old):
                taken = f"{self._expression(old)} = " if old else ""
                yield f"{taken}atomic{operation.title()}(&{self._expression(place)}, {self._expression(value)});"
            case p.If(condition, then, otherwise):
                yield from (f"if ({self._expression(condition)}) {{", *self._block(then))
                yield from ("} else {", *self._block(otherwise), "}") if otherwise else "}"
            case p.For(counter, start, stop, step, body):
                i, first, end, stride = map(self._expression, (counter, start, stop, step))
                yield f"{i} = {first};"
                yield f"for (const int stop = {end}, step = {stride}; {i} < stop; {i} += step) {{"
                yield from (*self._block(body), "}")
            case p.Return(value):
                yield f"return {self._expression(value)};" if value else "return;"
            case p.Call():
                yield f"{self._expression(statement)};"

    def _expression(self, expression: p.Expression) -> str:
        match expression:
            case p.Constant(of, value):
                return f"{value!r}f" if of is p.Scalar.FLOAT else str(value).lower()
            case p.Variable(_, name):
                return f"{name}_"
            case p.Element(_, _, buffer) if expression in self._own:
                return f"(&{buffer}_own)"
            case p.Element(of, buffers, buffer, index):
                element = f"{buffers.name}_.{buffer}_[{self._expression(index)}]"
                return f"(&{element})" if isinstance(of, p.Struct) else element
            case p.Field(_, owner, name):
                return f"{self._expression(owner)}->{name}_"
            case p.Call(_, function, arguments):
                return f"{function}_({', '.join(map(self._expression, arguments))})"
            case p.Operation(_, operator, operands):
                parts = [self._expression(operand) for operand in operands]
                if operator == "if":
                    return "({} ? {} : {})".format(*parts)
                if operator == "tuple":
                    return f"{{{', '.join(parts)}}}"
                if operator in PREFIX:
                    return f"{PREFIX[operator]}({', '.join(parts)})"
                return f"({f' {INFIX.get(operator, operator)} '.join(parts)})"
