"""Emitting LLVM IR for the CPU. No instruction has a fast-math flag, so LLVM fuses and reorders no arithmetic.

The buffers are the address of a table of addresses, and a structure is the address of its first word.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from gpuconform.workloads.spiking.translate import program as p

FLOAT, INT, BOOL, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(1), ir.IntType(64)
SCALARS = {p.Scalar.FLOAT: FLOAT, p.Scalar.INT: INT, p.Scalar.BOOL: BOOL}
WORDS = INT.as_pointer()
TABLE = WORDS.as_pointer()
INSTRUCTIONS = {
    p.Scalar.FLOAT: {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv", "neg": "fneg"},
    p.Scalar.INT: {"+": "add", "-": "sub", "*": "mul", ">>": "ashr", "&": "and_", "neg": "neg"},
    p.Scalar.BOOL: {"not": "not_"},
}
CONVERSIONS = {"float": "sitofp", "int": "fptosi", "float_from_bits": "bitcast"}
CHUNK_INDEXES = 32


def emit_host(program: p.Program, module: ir.Module) -> ir.Function:
    """Add `run(buffers, stage, count, thread, threads)` to the module. It does one thread's part of a stage."""
    functions: dict[str, ir.Function] = {}
    for function in program.functions:
        functions[function.name] = _FunctionEmitter(module, program.buffers, functions).emit(function)
    run, builder = _begin(module, "run", ir.VoidType(), [LONG] * 5)
    address, stage, count, thread, threads = run.args
    buffers = builder.inttoptr(address, TABLE)
    for number, task in enumerate(program.stages.values()):
        with builder.if_then(builder.icmp_signed("==", stage, LONG(number))):
            # A stage with a limit has few indexes and much work in each, so threads take them one at a time.
            chunk, stop = LONG(1 if task.limit else CHUNK_INDEXES), count
            if task.limit:
                limit = builder.sext(builder.call(functions[task.limit.name], [buffers]), LONG)
                stop = _least(builder, limit, count)
            lanes = [INT(0), INT(1)] if task.function.takes_lanes else []
            with (
                _loop(builder, builder.mul(thread, chunk), stop, builder.mul(threads, chunk)) as first,
                _loop(builder, first, _least(builder, builder.add(first, chunk), stop), LONG(1)) as index,
            ):
                builder.call(functions[task.function.name], [buffers, builder.trunc(index, INT), *lanes])
    builder.ret_void()
    return run


def _begin(module: ir.Module, name: str, result: ir.Type, takes: list[ir.Type]) -> tuple[ir.Function, ir.IRBuilder]:
    function = ir.Function(module, ir.FunctionType(result, takes), f"translated.{name}")
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())


@contextmanager
def _loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: ir.Value) -> Iterator[ir.Value]:
    """Yield the counter of a loop whose body is emitted meanwhile. It has 64 bits, so that no last step wraps."""
    before, (test, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    counter = builder.phi(LONG)
    counter.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", counter, stop), body, after)
    builder.position_at_end(body)
    yield counter
    counter.add_incoming(builder.add(counter, step), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def _compare(builder: ir.IRBuilder, operator: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """Compare as Python does, where only `!=` holds of a NaN."""
    if a.type != FLOAT:
        return builder.icmp_signed(operator, a, b)
    return (builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered)(operator, a, b)


def _least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: str = "<") -> ir.Value:
    """Python's min and max keep the first operand on a tie, which decides the sign of a zero."""
    return builder.select(_compare(builder, order, b, a), b, a)


def _floor_divide(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Round down, as Python does. The CPU would trap on a divisor of 0, and in 32 bits on the least int over -1."""
    a, b = (builder.sext(one, LONG) for one in (a, builder.select(_compare(builder, "==", b, INT(0)), INT(1), b)))
    rounded_up = _compare(builder, "<", builder.mul(builder.srem(a, b), b), LONG(0))
    return builder.sub(builder.trunc(builder.sdiv(a, b), INT), builder.zext(rounded_up, INT))


def _type(of: p.Type) -> ir.Type:
    match of:
        case p.Struct():
            return WORDS
        case p.Buffers():
            return TABLE
        case tuple():
            return ir.LiteralStructType([SCALARS[part] for part in of])
    return SCALARS[of] if of else ir.VoidType()


class _FunctionEmitter:
    """Emits one function. Its variables are on the stack, from where LLVM moves them into registers."""

    def __init__(self, module: ir.Module, buffers: p.Buffers, functions: dict[str, ir.Function]) -> None:
        self._module, self._functions = module, functions
        self._slots = {name: slot for slot, (name, _) in enumerate(buffers.elements)}
        self._structs = {struct.name: struct for struct in buffers.structs.values()}

    def emit(self, function: p.Function) -> ir.Function:
        takes = [_type(v.type) for v in function.parameters]
        emitted, self._builder = _begin(self._module, f"{function.name}_", _type(function.result), takes)
        self._variables = {v: self._builder.alloca(_type(v.type)) for v in (*function.parameters, *function.locals)}
        for parameter, argument in zip(function.parameters, emitted.args, strict=True):
            self._store(parameter, argument)
        self._block(function.body)
        (self._builder.unreachable if function.result else self._builder.ret_void)()
        return emitted

    def _block(self, statements: Sequence[p.Statement]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement: p.Statement) -> None:
        builder = self._builder
        match statement:
            case p.Assign(target, value):
                self._store(target, self._value(value))
            case p.Unpack(targets, value):
                parts = self._value(value)
                for i, target in enumerate(targets):
                    self._store(target, builder.extract_value(parts, i))
            case p.Atomic(operation, place, value, old):
                held = builder.atomic_rmw(operation, self._address(place), self._value(value), "monotonic")
                if old:
                    self._store(old, held)
            case p.If(condition, then, otherwise):
                with builder.if_else(self._value(condition)) as branches:
                    for branch, statements in zip(branches, (then, otherwise), strict=True):
                        with branch:
                            self._block(statements)
            case p.For(counter, start, stop, step, body):
                with _loop(builder, *(builder.sext(self._value(one), LONG) for one in (start, stop, step))) as wide:
                    self._store(counter, builder.trunc(wide, INT))
                    self._block(body)
            case p.Return(value):
                builder.ret(self._value(value)) if value else builder.ret_void()
                builder.position_at_end(builder.append_basic_block())
            case p.Call():
                self._value(statement)

    def _store(self, target: p.Variable | p.Element | p.Field, value: ir.Value) -> None:
        if isinstance(target, p.Variable):
            self._builder.store(value, self._variables[target])
        else:
            as_word = self._builder.zext if target.type is p.Scalar.BOOL else self._builder.bitcast
            self._builder.store(as_word(value, INT), self._address(target))

    def _address(self, place: p.Element | p.Field) -> ir.Value:
        builder = self._builder
        if isinstance(place, p.Field):
            assert isinstance(place.owner.type, p.Struct)
            offset = self._structs[place.owner.type.name].offset(place.name)
            return builder.gep(self._value(place.owner), [LONG(offset // p.FIELD_BYTES)])
        start = builder.load(builder.gep(self._value(place.buffers), [LONG(self._slots[place.buffer])]))
        words = LONG(place.type.dtype.itemsize // p.FIELD_BYTES)
        return builder.gep(start, [builder.mul(builder.sext(self._value(place.index), LONG), words)])

    def _value(self, expression: p.Expression) -> ir.Value:
        builder = self._builder
        match expression:
            case p.Constant(of, value):
                return SCALARS[of](value)
            case p.Variable():
                return builder.load(self._variables[expression])
            case p.Element(of) | p.Field(of):
                if isinstance(of, p.Struct):
                    return self._address(expression)
                word = builder.load(self._address(expression))
                return (
                    _compare(builder, "!=", word, INT(0)) if of is p.Scalar.BOOL else builder.bitcast(word, _type(of))
                )
            case p.Call(_, function, arguments):
                return builder.call(self._functions[function], [self._value(one) for one in arguments])
            case p.Operation(_, "if", operands):
                return self._choice(*operands)
            case p.Operation(_, "and" | "or" as operator, (first, *rest)):
                others = rest[0] if len(rest) == 1 else p.Operation(p.Scalar.BOOL, operator, tuple(rest))
                decided = p.Constant(p.Scalar.BOOL, operator == "or")
                return self._choice(first, *((decided, others) if operator == "or" else (others, decided)))
            case p.Operation(of, operator, operands):
                return self._operation(of, operator, [self._value(one) for one in operands])

    def _choice(self, condition: p.Expression, *sides: p.Expression) -> ir.Value:
        """Work out only the side that is chosen, since the other may be out of a buffer's range."""
        builder, results = self._builder, []
        with builder.if_else(self._value(condition)) as branches:
            for branch, side in zip(branches, sides, strict=True):
                with branch:
                    results.append((self._value(side), builder.block))
        chosen = builder.phi(_type(sides[0].type))
        for result in results:
            chosen.add_incoming(*result)
        return chosen

    def _operation(self, of: p.Type, operator: str, parts: list[ir.Value]) -> ir.Value:
        builder = self._builder
        match operator:
            case "tuple":
                whole = _type(of)(ir.Undefined)
                for i, part in enumerate(parts):
                    whole = builder.insert_value(whole, part, i)
                return whole
            case "<" | "<=" | ">" | ">=" | "==" | "!=":
                return _compare(builder, operator, *parts)
            case "min" | "max":
                return _least(builder, parts[0], parts[1], "<" if operator == "min" else ">")
            case "//":
                return _floor_divide(builder, *parts)
            case "%":
                return builder.sub(parts[0], builder.mul(_floor_divide(builder, *parts), parts[1]))
            case "abs":
                return builder.call(self._module.declare_intrinsic("llvm.fabs", [FLOAT]), parts)
            case _ if operator in CONVERSIONS:
                return getattr(builder, CONVERSIONS[operator])(*parts, _type(of))
        assert isinstance(of, p.Scalar)
        return getattr(builder, INSTRUCTIONS[of][operator])(*parts)
