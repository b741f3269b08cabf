"""Parsing stages, and every function that they call, into a typed program."""

import ast
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate import subset
from gpuconform.workloads.spiking.translate.expressions import BOOL, INT, ExpressionParser, Translate
from gpuconform.workloads.spiking.translate.source import SourceTree, describe

ATOMICS = ((subset.atomic_add, "add"), (subset.atomic_max, "max"))


def parse(stages: Sequence[subset.Stage], fusions: Sequence[subset.Fusion] = ()) -> p.Program:
    """Build the program. Raise TranslationError, with file and line, for code outside the subset."""
    done: dict[Callable[..., Any], p.Function] = {}
    started: dict[str, Callable[..., Any]] = {}

    def translate(function: Callable[..., Any], caller: SourceTree, call: ast.AST) -> p.Function:
        if function not in done:
            if function.__name__ in started:
                clash = "calls itself" if started[function.__name__] is function else "is the name of two functions"
                raise caller.error(call, f"'{function.__name__}' {clash}")
            started[function.__name__] = function
            done[function] = _FunctionParser(function, translate).function()
        return done[function]

    buffers, tasks = None, {}
    for stage in stages:
        definition = SourceTree(stage.function)
        function = translate(stage.function, definition, definition.node)
        types = [parameter.type for parameter in function.parameters]
        buffers = buffers or next((of for of in types if isinstance(of, p.Buffers)), None)
        if function.result or buffers is None or types not in ([buffers, INT], [buffers, INT, INT, INT]):
            raise definition.error(definition.node, "a stage takes (buffers, index) or (buffers, index, lane, lanes)")
        if stage.over not in dict(buffers.elements):
            raise definition.error(definition.node, f"{buffers.name} has no buffer '{stage.over}' to be over")
        limit = translate(stage.limit, definition, definition.node) if stage.limit else None
        if limit and (limit.result, [one.type for one in limit.parameters], len(types)) != (INT, [buffers], 4):
            raise definition.error(definition.node, "`limit` must map the buffers to an int, in a stage with lanes")
        tasks[stage.name] = p.Task(function, stage.over, limit)
    assert buffers is not None
    launches = {name: p.Launch(subset.Order.ANY, (task,)) for name, task in tasks.items()}
    launches |= {fusion.name: _fused(fusion, tasks) for fusion in fusions}
    return p.Program(buffers, tuple(done.values()), tasks, launches)


def _fused(fusion: subset.Fusion, tasks: dict[str, p.Task]) -> p.Launch:
    for stage in fusion.stages:
        definition = SourceTree(stage.function)
        if fusion.order is not subset.Order.ANY and tasks[stage.name].function.takes_lanes:
            raise definition.error(definition.node, f"'{stage.name}' takes lanes, so it fuses only in any order")
        if fusion.order is subset.Order.BY_INDEX and stage.over != fusion.stages[0].over:
            raise definition.error(definition.node, f"'{stage.name}' is over another buffer than '{fusion.name}' is")
    return p.Launch(fusion.order, tuple(tasks[stage.name] for stage in fusion.stages))


class _FunctionParser:
    def __init__(self, function: Callable[..., Any], translate: Translate) -> None:
        self._definition = SourceTree(function)
        self._hints = typing.get_type_hints(function)
        self._scope = ExpressionParser(function, self._definition, translate)
        self._error = self._definition.error
        self._counters: set[str] = set()
        self._result: p.Type = None

    def function(self) -> p.Function:
        node, scope = self._definition.node, self._scope
        if not isinstance(node, ast.FunctionDef):
            raise self._error(node, "only functions made with `def` can be translated")
        signature = node.args
        if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.posonlyargs or signature.defaults:
            raise self._error(node, "parameters must be plain: no defaults, *, ** or /")
        parameters = tuple(self._declare(one.arg, self._annotation(one.arg, one), one) for one in signature.args)
        self._result = self._annotation("return", node)
        if isinstance(self._result, p.Struct | p.Buffers):
            raise self._error(node, "a function returns None, a scalar or a tuple of scalars")
        body = self._block(node.body)
        if self._result and not _always_returns(body):
            raise self._error(node, f"'{node.name}' can end without returning a value")
        # C++ leaves the order of operands open, so values must come without side effects.
        if self._result and scope.writes:
            raise self._error(node, f"'{node.name}' both returns a value and changes state; split it")
        locals_ = tuple(scope.variables.values())[len(parameters) :]
        return p.Function(node.name, parameters, self._result, locals_, body, frozenset(scope.writes))

    def _annotation(self, name: str, node: ast.AST) -> p.Type:
        if name not in self._hints:
            raise self._error(node, f"'{name}' needs a type annotation")
        return self._definition.type_of(self._hints[name], node)

    def _block(self, nodes: Sequence[ast.stmt]) -> tuple[p.Statement, ...]:
        return tuple(self._statement(node) for node in nodes if not _is_no_op(node))

    def _statement(self, node: ast.stmt) -> p.Statement:
        scope = self._scope
        match node:
            case ast.Assign([ast.Tuple(targets)], value):
                call = scope.read(value)
                if not isinstance(call.type, tuple) or len(call.type) != len(targets):
                    raise self._error(node, f"cannot unpack {describe(call.type)} into {len(targets)} targets")
                places = tuple(self._target(target, of) for target, of in zip(targets, call.type, strict=True))
                if tuple(place.type for place in places) != call.type:
                    raise self._error(node, f"the targets do not have the types of {describe(call.type)}")
                return p.Unpack(places, call)
            case ast.Assign([ast.Name() as name], ast.Call() as add) if scope.resolve(add.func) is subset.atomic_add:
                atomic, old = self._effect(add), self._target(name, INT)
                assert isinstance(atomic, p.Atomic)
                assert isinstance(old, p.Variable)
                scope.coerce(old, INT, name)
                return replace(atomic, old=old)
            case ast.Assign([target], value):
                result = scope.read(value)
                place = self._target(target, result.type)
                return p.Assign(place, scope.coerce(result, place.type, node))
            case ast.AugAssign(target, operator, value):
                result = scope.operation(operator, [scope.read(target), scope.read(value)], node)
                return p.Assign(self._target(target, result.type), result)
            case ast.If():
                return self._if(node)
            case ast.For(ast.Name() as counter, ast.Call() as span, body, []) if scope.resolve(span.func) is range:
                return self._for(counter, span, body)
            case ast.Return(None) if self._result is None:
                return p.Return(None)
            case ast.Return(ast.expr() as value) if self._result is not None:
                return p.Return(scope.typed(value, self._result))
            case ast.Return():
                raise self._error(node, f"this function is declared to return {describe(self._result)}")
            case ast.Expr(ast.Call() as call_node):
                return self._effect(call_node)
        first_line = ast.unparse(node).splitlines()[0]
        raise self._error(node, f"`{first_line}` ({type(node).__name__}) is outside the translatable subset")

    def _effect(self, node: ast.Call) -> p.Statement:
        callee = self._scope.resolve(node.func)
        for atomic, operation in ATOMICS:
            if callee is atomic:
                target, value = self._scope.arguments(node, 2)
                place = self._stored(target)
                self._scope.coerce(place, INT, target)
                return p.Atomic(operation, place, self._scope.typed(value, INT))
        call = self._scope.read(node)
        if not isinstance(call, p.Call) or call.type is not None:
            raise self._error(node, f"the result of `{ast.unparse(node)}` is not used")
        return call

    def _if(self, node: ast.If) -> p.If:
        scope = self._scope
        condition, before = scope.typed(node.test, BOOL), scope.assigned
        branches, endings = [], []
        for nodes in (node.body, node.orelse):
            scope.assigned = set(before)
            branches.append(self._block(nodes))
            if not _always_returns(branches[-1]):
                endings.append(scope.assigned)
        scope.assigned = set.intersection(*endings) if endings else before
        return p.If(condition, *branches)

    def _for(self, name: ast.Name, span: ast.Call, nodes: Sequence[ast.stmt]) -> p.For:
        scope = self._scope
        limits = [scope.typed(limit, INT) for limit in scope.arguments(span, min(max(len(span.args), 1), 3))]
        start, stop, *steps = [p.Constant(INT, 0), *limits] if len(limits) == 1 else limits
        step = steps[0] if steps else p.Constant(INT, 1)
        if isinstance(step, p.Constant) and step.value <= 0:
            raise self._error(span, "a range must count upward")
        if name.id in scope.assigned:
            raise self._error(name, f"the loop's counter '{name.id}' is already in use")
        before = set(scope.assigned)
        counter = self._declare(name.id, INT, name)
        scope.coerce(counter, INT, name)
        self._counters.add(name.id)
        body = self._block(nodes)
        self._counters.remove(name.id)
        scope.assigned = before
        return p.For(counter, start, stop, step, body)

    def _target(self, node: ast.expr, of: p.Type) -> p.Variable | p.Element | p.Field:
        if not isinstance(node, ast.Name):
            return self._stored(node)
        if node.id in self._counters:
            raise self._error(node, f"the loop's counter '{node.id}' cannot be assigned")
        if isinstance(of, p.Buffers):
            raise self._error(node, "the buffers cannot have a second name")
        return self._declare(node.id, of, node)

    def _stored(self, node: ast.expr) -> p.Element | p.Field:
        place = self._scope.place(node)
        if not isinstance(place.type, p.Scalar):
            raise self._error(node, "a structure cannot be assigned whole; assign its fields")
        self._scope.writes.add(place.buffer if isinstance(place, p.Element) else describe(place.owner.type))
        return place

    def _declare(self, name: str, of: p.Type, node: ast.AST) -> p.Variable:
        """A variable keeps the type of its first value."""
        if of is None or isinstance(of, tuple):
            raise self._error(node, f"'{name}' cannot hold {describe(of)}")
        self._scope.assigned.add(name)
        return self._scope.variables.setdefault(name, p.Variable(of, name))


def _is_no_op(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _always_returns(body: Sequence[p.Statement]) -> bool:
    return any(
        isinstance(s, p.Return) or (isinstance(s, p.If) and _always_returns(s.then) and _always_returns(s.otherwise))
        for s in body
    )
