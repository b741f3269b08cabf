"""Parsing and typing the expressions of one function. The only implicit conversion is of an int literal to float."""

import ast
import builtins
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate import subset
from gpuconform.workloads.spiking.translate.source import SCALARS, SourceTree, describe

FLOAT, INT, BOOL = p.Scalar.FLOAT, p.Scalar.INT, p.Scalar.BOOL
NUMBERS = (FLOAT, INT)

OPERATORS: dict[type[ast.AST], tuple[str, tuple[p.Scalar, ...]]] = {
    ast.Add: ("+", NUMBERS),
    ast.Sub: ("-", NUMBERS),
    ast.Mult: ("*", NUMBERS),
    ast.Div: ("/", (FLOAT,)),
    ast.FloorDiv: ("//", (INT,)),
    ast.Mod: ("%", (INT,)),
    ast.RShift: (">>", (INT,)),
    ast.BitAnd: ("&", (INT,)),
    ast.And: ("and", (BOOL,)),
    ast.Or: ("or", (BOOL,)),
    ast.USub: ("neg", NUMBERS),
    ast.Not: ("not", (BOOL,)),
}
COMPARISONS: dict[type[ast.AST], str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
# The number of operands, their possible types, and the result's type if it is not theirs.
BUILT_INS: dict[object, tuple[int, tuple[p.Scalar, ...], p.Scalar | None]] = {
    min: (2, NUMBERS, None),
    max: (2, NUMBERS, None),
    abs: (1, (FLOAT,), None),
    float: (1, (INT,), FLOAT),
    int: (1, (FLOAT,), INT),
    subset.float_from_bits: (1, (INT,), FLOAT),
}

Translate = Callable[[Callable[..., Any], SourceTree, ast.AST], p.Function]


class ExpressionParser:
    """The scope of one function. `variables` holds every local so far, and `assigned` those set on every path."""

    def __init__(self, function: Callable[..., Any], definition: SourceTree, translate: Translate) -> None:
        self.error = definition.error
        self.variables: dict[str, p.Variable] = {}
        self.assigned: set[str] = set()
        self.writes: set[str] = set()
        self._definition, self._translate = definition, translate
        self._local_names = set(function.__code__.co_varnames)
        self._globals = vars(builtins) | function.__globals__

    def read(self, node: ast.expr) -> p.Expression:
        match node:
            case ast.Constant(value):
                return self._constant(value, node)
            case ast.Name(name) if name in self._local_names:
                if name not in self.assigned:
                    raise self.error(node, f"'{name}' may have no value here; assign it on every path")
                return self.variables[name]
            case ast.Name():
                return self._constant(self.resolve(node), node)
            case ast.Attribute() | ast.Subscript():
                return self.place(node)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return self._constant(-value, node)
            case ast.UnaryOp(operator, operand):
                return self.operation(operator, [self.read(operand)], node)
            case ast.BinOp(left, operator, right):
                return self.operation(operator, [self.read(left), self.read(right)], node)
            case ast.BoolOp(operator, values):
                return self.operation(operator, [self.read(value) for value in values], node)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp(test, body, otherwise):
                choices = self._same_type([self.read(body), self.read(otherwise)], tuple(p.Scalar), "if-else", node)
                return p.Operation(choices[0].type, "if", (self.typed(test, BOOL), *choices))
            case ast.Call():
                return self._call(node)
        raise self.error(node, f"`{ast.unparse(node)}` ({type(node).__name__}) is outside the translatable subset")

    def typed(self, node: ast.expr, expected: p.Type) -> p.Expression:
        if isinstance(node, ast.Tuple) and isinstance(expected, tuple) and len(node.elts) == len(expected):
            return p.Operation(expected, "tuple", tuple(map(self.typed, node.elts, expected)))
        return self.coerce(self.read(node), expected, node)

    def coerce(self, value: p.Expression, expected: p.Type, node: ast.AST) -> p.Expression:
        if expected is FLOAT:
            value = _int_literal_as_float(value)
        if value.type != expected:
            raise self.error(node, f"expected {describe(expected)}, found {describe(value.type)}")
        return value

    def place(self, node: ast.expr) -> p.Element | p.Field:
        match node:
            case ast.Subscript(ast.Attribute(ast.Name() as owner, buffer), index):
                buffers = self.read(owner)
                if isinstance(buffers, p.Variable) and isinstance(buffers.type, p.Buffers):
                    element = dict(buffers.type.elements).get(buffer)
                    if element is None:
                        raise self.error(node, f"{buffers.type.name} has no buffer '{buffer}'")
                    return p.Element(element, buffers, buffer, self.typed(index, INT))
            case ast.Attribute(owner, name):
                record = self.read(owner)
                if isinstance(record.type, p.Struct):
                    if name not in dict(record.type.fields):
                        raise self.error(node, f"{record.type.name} has no field '{name}'")
                    return p.Field(dict(record.type.fields)[name], record, name)
        raise self.error(node, f"`{ast.unparse(node)}` is neither an element of a buffer nor a field of a structure")

    def operation(self, operator: ast.AST, operands: Sequence[p.Expression], node: ast.AST) -> p.Operation:
        if type(operator) not in OPERATORS:
            raise self.error(node, f"the operator {type(operator).__name__} is outside the translatable subset")
        spelling, allowed = OPERATORS[type(operator)]
        typed = self._same_type(operands, allowed, spelling, node)
        return p.Operation(typed[0].type, spelling, typed)

    def resolve(self, node: ast.expr) -> Any:
        """Return the Python object behind a name that is not local."""
        if not isinstance(node, ast.Name) or node.id in self._local_names:
            raise self.error(node, f"`{ast.unparse(node)}` must be the plain name of a function")
        if node.id not in self._globals:
            raise self.error(node, f"'{node.id}' is not defined in this module")
        return self._globals[node.id]

    def _constant(self, value: Any, node: ast.expr) -> p.Constant:
        scalar = SCALARS.get(type(value))
        if scalar is None:
            raise self.error(node, f"`{ast.unparse(node)}` is a {type(value).__name__}, not a float, int or bool")
        if not abs(value) <= (float(np.finfo(np.float32).max) if scalar is FLOAT else 2**31 - 1):
            raise self.error(node, f"{value} does not fit a 32-bit {scalar}")
        return p.Constant(scalar, float(np.float32(value)) if scalar is FLOAT else value)

    def _same_type(
        self, operands: Sequence[p.Expression], allowed: tuple[p.Scalar, ...], what: str, node: ast.AST
    ) -> tuple[p.Expression, ...]:
        if allowed == (FLOAT,) or any(operand.type is FLOAT for operand in operands):
            operands = [_int_literal_as_float(operand) for operand in operands]
        if operands[0].type not in allowed or any(operand.type != operands[0].type for operand in operands):
            found = " and ".join(describe(operand.type) for operand in operands)
            raise self.error(node, f"'{what}' needs operands all {' or all '.join(allowed)}, found {found}")
        return tuple(operands)

    def _comparison(self, node: ast.Compare) -> p.Operation:
        sides, links = [self.read(side) for side in (node.left, *node.comparators)], []
        for position, operator in enumerate(node.ops):
            if type(operator) not in COMPARISONS:
                raise self.error(node, f"the operator {type(operator).__name__} is outside the translatable subset")
            spelling = COMPARISONS[type(operator)]
            links.append(
                p.Operation(BOOL, spelling, self._same_type(sides[position : position + 2], NUMBERS, spelling, node))
            )
        return links[0] if len(links) == 1 else p.Operation(BOOL, "and", tuple(links))

    def _call(self, node: ast.Call) -> p.Expression:
        callee, name = self.resolve(node.func), ast.unparse(node.func)
        if callable(callee) and callee in BUILT_INS:
            count, allowed, result = BUILT_INS[callee]
            operands = self._same_type([self.read(a) for a in self.arguments(node, count)], allowed, name, node)
            return p.Operation(result or operands[0].type, callee.__name__, operands)
        if not inspect.isfunction(callee) or callee.__module__ == subset.__name__:
            raise self.error(node, f"'{name}' cannot be called here: it is outside the translatable subset")
        function = self._translate(callee, self._definition, node)
        self.writes |= function.writes
        arguments = zip(self.arguments(node, len(function.parameters)), function.parameters, strict=True)
        return p.Call(function.result, function.name, tuple(self.typed(given, one.type) for given, one in arguments))

    def arguments(self, node: ast.Call, count: int) -> list[ast.expr]:
        if node.keywords or len(node.args) != count:
            raise self.error(node, f"'{ast.unparse(node.func)}' takes {count} arguments here, none by keyword")
        return node.args


def _int_literal_as_float(value: p.Expression) -> p.Expression:
    match value:
        case p.Constant(p.Scalar.INT, integer):
            return p.Constant(FLOAT, float(np.float32(integer)))
    return value
