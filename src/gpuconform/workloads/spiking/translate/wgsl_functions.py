"""Emitting the functions of a WGSL module.

The buffers are globals, and a structure is its index in the one buffer that holds its kind. Every name from the source
gets a prefix for what it is, so none can be one of WGSL's many reserved words, or hide another.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.walk import nodes

SCALARS = {p.Scalar.FLOAT: "f32", p.Scalar.INT: "i32", p.Scalar.BOOL: "bool"}
INFIX = {"and": "&&", "or": "||"}
PREFIX = {
    "neg": "-",
    "not": "!",
    "min": "min",
    "max": "max",
    "//": "floor_divide",
    "%": "floor_modulo",
    ">>": "shift_right",
    "abs": "abs",
    "float": "f32",
    "int": "i32",
    "float_from_bits": "bitcast<f32>",
}
FOLDED: dict[str, np.ufunc] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "neg": np.negative}


class FunctionEmitter:
    """Emits functions, and meanwhile collects the buffers `used` and the `declarations` that they need."""

    def __init__(self, buffers: p.Buffers, functions: Sequence[p.Function]) -> None:
        self._buffer_of = {struct.name: buffer for buffer, struct in buffers.structs.items()}
        self._atomic = {self._key(n.place) for f in functions for n in nodes(f.body) if isinstance(n, p.Atomic)}
        self.used: set[str] = set()
        self.declarations: list[str] = []

    def stored(self, of: p.Scalar, buffer: str, field: str | None = None) -> str:
        """Return a value's type in memory. If any function updates it atomically, every access must be atomic."""
        return "atomic<i32>" if (buffer, field) in self._atomic else "f32" if of is p.Scalar.FLOAT else "i32"

    def function(self, function: p.Function) -> list[str]:
        """Parameters cannot be assigned in WGSL, so each is copied to a variable."""
        parameters = [v for v in function.parameters if not isinstance(v.type, p.Buffers)]
        signature = ", ".join(f"p_{v.name}: {self._type(v.type)}" for v in parameters)
        result = f" -> {self._type(function.result)}" if function.result else ""
        return [
            f"fn f_{function.name}({signature}){result} {{",
            *(f"  var v_{v.name} = p_{v.name};" for v in parameters),
            *(f"  var v_{v.name}: {self._type(v.type)};" for v in function.locals),
            *self._block(function.body),
            "}",
            "",
        ]

    def _type(self, of: p.Type) -> str:
        if not isinstance(of, tuple):
            return SCALARS[of] if isinstance(of, p.Scalar) else "i32"
        name = "tuple_of_" + "_".join(of)
        declaration = f"struct {name} {{ {', '.join(f'item{i}: {SCALARS[part]}' for i, part in enumerate(of))} }}"
        if declaration not in self.declarations:
            self.declarations.append(declaration)
        return name

    def _block(self, statements: Sequence[p.Statement]) -> list[str]:
        return [f"  {line}" for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: p.Statement) -> Iterator[str]:
        match statement:
            case p.Assign(target, value):
                yield self._store(target, self._expression(value))
            case p.Unpack(targets, value):
                stores = " ".join(self._store(target, f"parts.item{i}") for i, target in enumerate(targets))
                yield f"{{ let parts = {self._expression(value)}; {stores} }}"
            case p.Atomic(operation, p.Field() as place, value, None):
                # Atomics on one field are serialized, so those that would change nothing are skipped.
                pointer = f"&{self._place(place)}"
                changes = "value != 0" if operation == "add" else f"value > atomicLoad({pointer})"
                update = f"atomic{operation.title()}({pointer}, value);"
                yield f"{{ let value = {self._expression(value)}; if ({changes}) {{ {update} }} }}"
            case p.Atomic(operation, place, value, old):
                update = f"atomic{operation.title()}(&{self._place(place)}, {self._expression(value)})"
                yield self._store(old, update) if old else f"{update};"
            case p.If(condition, then, otherwise):
                yield from (f"if ({self._expression(condition)}) {{", *self._block(then))
                yield from ("} else {", *self._block(otherwise), "}") if otherwise else "}"
            case p.For(counter, start, stop, step, body):
                i, first, end, stride = map(self._expression, (counter, start, stop, step))
                yield f"{{ let stop = {end}; let stride = {stride}; for ({i} = {first}; {i} < stop; {i} += stride) {{"
                yield from (*self._block(body), "} }")
            case p.Return(value):
                yield f"return {self._expression(value)};" if value else "return;"
            case p.Call():
                yield f"{self._expression(statement)};"

    def _key(self, place: p.Element | p.Field) -> tuple[str, str | None]:
        if isinstance(place, p.Element):
            return place.buffer, None
        assert isinstance(place.owner.type, p.Struct)
        return self._buffer_of[place.owner.type.name], place.name

    def _place(self, place: p.Element | p.Field) -> str:
        buffer, field = self._key(place)
        self.used.add(buffer)
        index = self._expression(place.index if isinstance(place, p.Element) else place.owner)
        return f"b_{buffer}[{index}]" + (f".m_{field}" if field else "")

    def _store(self, target: p.Variable | p.Element | p.Field, value: str) -> str:
        if isinstance(target, p.Variable):
            return f"v_{target.name} = {value};"
        if self._key(target) in self._atomic:
            return f"atomicStore(&{self._place(target)}, {value});"
        return f"{self._place(target)} = {f'i32({value})' if target.type is p.Scalar.BOOL else value};"

    def _expression(self, expression: p.Expression) -> str:
        match expression := _folded(expression):
            case p.Constant(p.Scalar.BOOL, value):
                return str(value).lower()
            case p.Constant(of, value):
                # Without its suffix a literal is abstract, and arithmetic on it has 64 bits.
                return f"({value!r}{'f' if of is p.Scalar.FLOAT else 'i'})"
            case p.Variable(_, name):
                return f"v_{name}"
            case p.Element(p.Struct(), _, _, index):
                return self._expression(index)
            case p.Element(of) | p.Field(of):
                place = self._place(expression)
                if self._key(expression) in self._atomic:
                    return f"atomicLoad(&{place})"
                return f"({place} != 0)" if of is p.Scalar.BOOL else place
            case p.Call(_, function, arguments):
                values = (self._expression(one) for one in arguments if not isinstance(one.type, p.Buffers))
                return f"f_{function}({', '.join(values)})"
            case p.Operation(_, "if"):
                return self._choice(expression)
            case p.Operation():
                return self._operation(expression)

    def _operation(self, operation: p.Operation) -> str:
        operator, first = operation.operator, operation.operands[0]
        parts = [self._expression(operand) for operand in operation.operands]
        if first.type is not p.Scalar.BOOL and all(isinstance(one, p.Constant) for one in operation.operands):
            parts[0] = f"at_run_time_{first.type}({parts[0]})"
        if operator == "tuple":
            return f"{self._type(operation.type)}({', '.join(parts)})"
        if operator in ("min", "max") and operation.type is p.Scalar.FLOAT:
            return f"{operator}_float({', '.join(parts)})"
        if operator in PREFIX:
            return f"{PREFIX[operator]}({', '.join(parts)})"
        return f"({f' {INFIX.get(operator, operator)} '.join(parts)})"

    def _choice(self, choice: p.Operation) -> str:
        """WGSL's `select` evaluates both sides, so a conditional becomes a function of the variables in it."""
        read = (node for node in nodes(choice) if isinstance(node, p.Variable) and not isinstance(node.type, p.Buffers))
        variables = {f"v_{variable.name}": self._type(variable.type) for variable in read}
        body = "if ({}) {{ return {}; }} return {};".format(*map(self._expression, choice.operands))
        name, signature = f"choice{len(self.declarations)}", ", ".join(f"{v}: {of}" for v, of in variables.items())
        self.declarations.append(f"fn {name}({signature}) -> {self._type(choice.type)} {{ {body} }}")
        return f"{name}({', '.join(variables)})"


def _folded(expression: p.Expression) -> p.Expression:
    """Fold arithmetic on float constants, correctly rounded, which WGSL's division need not be."""
    if not isinstance(expression, p.Operation):
        return expression
    operands = tuple(map(_folded, expression.operands))
    values = [np.float32(operand.value) for operand in operands if isinstance(operand, p.Constant)]
    if expression.type is p.Scalar.FLOAT and expression.operator in FOLDED and len(values) == len(operands):
        with np.errstate(all="ignore"):
            value = FOLDED[expression.operator](*values)
        if np.isfinite(value):
            return p.Constant(p.Scalar.FLOAT, float(value))
    return p.Operation(expression.type, expression.operator, operands)
