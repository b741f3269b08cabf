"""Spelling a live value, such as a subject or its arguments, as a Python expression."""

import ast
import base64
import copy
import dataclasses
import functools
import inspect
import math
import sys
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gpuconform.operators.declared.signature import Signature
from gpuconform.testing.reproducer.excerpts import Excerpts, NotWritable, is_installed, without_our_decorators

MAX_BYTES = 32 * 2**20
"""The most that a reproducer's tensors may hold together, before they are compressed."""


class Speller:
    """Spells values, and collects the source and the tensors that they need. `known` spells some by their `id`."""

    def __init__(self) -> None:
        self.excerpts = Excerpts()
        self.tensors: list[str] = []
        self.known: dict[int, str] = {}
        self._bytes = 0
        self._open: set[int] = set()

    def __call__(self, value: Any) -> str:
        if id(value) in self.known:
            return self.known[id(value)]
        if id(value) in self._open:
            raise NotWritable(f"a {type(value).__name__} that the subject needs refers to itself")
        self._open.add(id(value))
        try:
            return self._data(value) or self._by_name(value) or self._object(value)
        finally:
            self._open.remove(id(value))

    def arguments(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        return f"({', '.join([*map(self, positional), *(f'{name}={self(one)}' for name, one in keywords.items())])})"

    def _data(self, value: Any) -> str | None:
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, bytes, slice, range, torch.dtype, torch.Size):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({value.type!r})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self(key)}: {self(one)}" for key, one in value.items()) + "}"
        if type(value) in (list, tuple, set, frozenset):
            items = ", ".join(map(self, value))
            spellings: dict[type, str] = {list: f"[{items}]", tuple: f"({items}{',' * (len(value) == 1)})"}
            return spellings.get(type(value), f"{type(value).__name__}([{items}])")
        return None

    def _tensor(self, tensor: torch.Tensor) -> str:
        self._bytes += tensor.nbytes
        if self._bytes > MAX_BYTES:
            raise NotWritable(f"its operands, expected values and bounds take more than {MAX_BYTES >> 20} MiB")
        data = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        text = base64.b64encode(zlib.compress(data.numpy().tobytes())).decode()
        self.tensors.append(f'Reproducer.tensor({tensor.dtype}, {tuple(tensor.shape)}, "{text}")')
        return f"TENSORS[{len(self.tensors) - 1}]" + ".cuda()" * tensor.is_cuda

    def _by_name(self, value: Any) -> str | None:
        """Spell a value that can be imported, or that a module's top level defines."""
        if isinstance(value, ModuleType):
            if value.__name__.startswith("gpuconform"):
                raise NotWritable("the subject needs gpuconform itself")
            self.excerpts.add_import(value.__name__, f"import {value.__name__}")
            return value.__name__
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return f"torch.ops.{value}"
        if inspect.isroutine(value) and (name := torch.overrides.resolve_name(value)):
            return name  # type: ignore[no-any-return]
        inner = _wrapped_by(value)
        for module in filter(None, (sys.modules.get(getattr(one, "__module__", None) or "") for one in (inner, value))):
            names = [name for name, one in vars(module).items() if one is value]
            name = getattr(value, "__name__", None)
            name = name if name in names else next(iter(names), None)
            if name and is_installed(module):
                return f"{self(module)}.{name}"
            if name and (name == getattr(value, "__name__", None) or inner is not value):
                self.excerpts.require(vars(module), [name])
                return name
        return None

    def _object(self, value: Any) -> str:
        kind: Any = type(value)
        if isinstance(value, Signature):
            return self(value.function)
        if isinstance(value, MethodType):
            return f"{self(value.__self__)}.{value.__name__}"
        if isinstance(value, functools.partial):
            return self(functools.partial) + self.arguments([value.func, *value.args], value.keywords)
        if isinstance(inner := _wrapped_by(value), FunctionType):
            return self._closure(inner, inner is not value)
        if isinstance(value, type):
            raise NotWritable(f"the class {value.__qualname__} is not defined at the top level of a module")
        if hasattr(kind, "__members__"):
            return f"{self(kind)}.{value.name}"
        if dataclasses.is_dataclass(kind):
            fields = {one.name: getattr(value, one.name) for one in dataclasses.fields(kind) if one.init}
            return self(kind) + self.arguments((), fields)
        if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):
            return f"Reproducer.instance({self(kind)}, {self(vars(value))})"
        raise NotWritable(f"the subject needs a {kind.__name__}, which cannot be written as source")

    def _closure(self, function: FunctionType, is_wrapped: bool) -> str:
        """Define a lambda or a nested function inside a function that first sets the variables that it has captured."""
        namespace, code = function.__globals__, function.__code__
        node = copy.deepcopy(_definition(function, self.excerpts.tree(namespace)))
        node.args.defaults = [_parsed(self(one)) for one in function.__defaults__ or ()]
        defaults = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            _parsed(self(defaults[one.arg])) if one.arg in defaults else None for one in node.args.kwonlyargs
        ]
        statement = ast.Return(node) if isinstance(node, ast.Lambda) else without_our_decorators(node, namespace)
        if is_wrapped and not getattr(statement, "decorator_list", None):
            raise NotWritable(f"{function.__name__} is wrapped by a call; give the wrapper a name at the top level")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        lines = [f"{name} = {self(cell.cell_contents)}" for name, cell in cells.items() if name != code.co_name]
        self.excerpts.require(namespace, set(self.excerpts.names_in(statement, namespace)) - cells.keys())
        lines += [ast.unparse(statement), *([f"return {node.name}"] if isinstance(node, ast.FunctionDef) else [])]
        factory = f"make_{code.co_name.strip('<>')}_{len(self.excerpts.statements)}"
        self.excerpts.statements.append(f"def {factory}():\n" + textwrap.indent("\n".join(lines), "    "))
        return f"{factory}()"


def _wrapped_by(value: Any) -> Any:
    """Return the function inside a decorator's result. Triton keeps it as `fn`."""
    value = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
    return _wrapped_by(value.fn) if type(value).__module__.startswith("triton.") and hasattr(value, "fn") else value


def _definition(function: FunctionType, tree: ast.Module) -> ast.FunctionDef | ast.Lambda:
    """Find the innermost definition of this name that spans all of the function's instructions."""
    code = function.__code__
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name
        if min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        if isinstance(node, ast.FunctionDef)
        or all(
            (node.lineno, node.col_offset) <= s[:2] and s[2:] <= (node.end_lineno, node.end_col_offset) for s in spans
        )
    ]
    if not found:
        raise NotWritable(f"the source of {function.__qualname__} cannot be found")
    return found[-1]


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body
