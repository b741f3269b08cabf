"""The statements of Python modules that some of their names depend on, as source that needs no gpuconform."""

import ast
import copy
import importlib.util
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

Namespace = dict[str, Any]
Definition = ast.FunctionDef | ast.ClassDef

OURS = "gpuconform"
FUTURE = "from __future__ import annotations"
CUSTOM_OPS = "torch.ops"
"""Stands for the names that a module's custom operators come from, since code that calls one does not mention them."""


class NotWritable(Exception):
    """A failure cannot be written out. The message says why."""


class Excerpts:
    """Collects top-level statements. What a module imports stays an import, unless it comes from gpuconform."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.folders: set[str] = set()
        """The folders that the imports need on `sys.path`."""
        self.statements: list[str] = []
        self._modules: dict[str, ast.Module] = {}
        self._taken: set[ast.stmt] = set()
        self._required: set[tuple[str, str]] = set()
        self._definers: dict[str, str] = {}

    def tree(self, namespace: Namespace) -> ast.Module:
        if (name := namespace["__name__"]) not in self._modules:
            if not (text := _text_of(namespace)):
                raise NotWritable(f"the source of the module {name} cannot be read")
            self._modules[name] = ast.parse(text)
        return self._modules[name]

    def require(self, namespace: Namespace, names: Iterable[str]) -> None:
        """Take the statements that make these globals or add to them, each after those that it needs."""
        module, body = namespace["__name__"], self.tree(namespace).body
        wanted, chosen = list(names), set[ast.stmt]()
        while wanted:
            if (name := wanted.pop()) == CUSTOM_OPS:
                wanted += _makers_of_operators(self.tree(namespace), namespace)
            if (module, name) in self._required or name not in namespace:
                continue
            self._required.add((module, name))
            for statement in body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    self._import(namespace, statement, name)
                elif statement not in self._taken and (
                    name in _bound_by(statement) or _adds_to(statement, name, namespace)
                ):
                    if name in _bound_by(statement) and self._definers.setdefault(name, module) != module:
                        raise NotWritable(f"both {module} and {self._definers[name]} define {name}")
                    self._taken.add(statement)
                    chosen.add(statement)
                    wanted += self.names_in(without_our_decorators(statement, namespace), namespace)
        self.statements += [_source_of(statement, namespace) for statement in body if statement in chosen]

    def names_in(self, node: ast.AST, namespace: Namespace) -> list[str]:
        """List the globals that some code may read. In our own modules, those of annotations are not needed."""
        is_ours = _is_ours(namespace["__name__"])
        if is_ours or "annotations" in namespace:
            self.imports.add(FUTURE)
        return list(_free_names(node, not is_ours))

    def add_import(self, module: str, line: str) -> None:
        self.imports.add(line)
        top = sys.modules.get(module.partition(".")[0])
        if top and not is_installed(top):
            self.folders.update(str(Path(place).resolve().parent) for place in _places(top))

    def _import(self, namespace: Namespace, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in statement.names:
            rename = f" as {alias.asname}" if alias.asname else ""
            if isinstance(statement, ast.Import):
                module, line = alias.name, f"import {alias.name}{rename}"
            else:
                relative = "." * statement.level + (statement.module or "")
                module = importlib.util.resolve_name(relative, namespace.get("__package__"))
                line = f"from {module} import {alias.name}{rename}"
            starred = alias.name == "*" and hasattr(sys.modules.get(module), name)
            if not starred and (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            if not _is_ours(module):
                self.add_import(module, line)
            elif _is_ours(namespace["__name__"]) and not isinstance(namespace[name], ModuleType):
                self.require(vars(sys.modules[module]), [name])
            else:
                raise NotWritable(f"the subject needs {name}, which is part of gpuconform")


def is_installed(module: ModuleType) -> bool:
    """Whether a module is part of Python or of a package in site-packages, other than ours."""
    places, library = _places(module), sysconfig.get_path("stdlib")
    inside = (
        place.startswith(library) or {"site-packages", "dist-packages"} & set(Path(place).parts) for place in places
    )
    return not _is_ours(module.__name__) and module.__name__ != "__main__" and all(inside)


def without_our_decorators(statement: ast.stmt, namespace: Namespace) -> ast.stmt:
    if isinstance(statement, Definition):
        statement = copy.copy(statement)
        statement.decorator_list = [one for one in statement.decorator_list if not _registers(one, namespace)]
    return statement


def _places(module: ModuleType) -> list[str]:
    return [place for place in vars(module).get("__path__") or [vars(module).get("__file__")] if place]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == OURS


def _text_of(namespace: Namespace) -> str:
    return "".join(linecache.getlines(namespace.get("__file__") or ""))


def _source_of(statement: ast.stmt, namespace: Namespace) -> str:
    """Keep the author's own lines, with their comments."""
    lines, kept = _text_of(namespace).split("\n"), without_our_decorators(statement, namespace)
    decorators = [f"@{ast.unparse(one)}" for one in getattr(kept, "decorator_list", ())]
    if (
        statement.col_offset
        or lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :].strip()[:1] == b";"
    ):
        return ast.unparse(kept)
    return "\n".join(decorators + lines[statement.lineno - 1 : statement.end_lineno])


def _path_of(node: ast.AST) -> list[str]:
    """Return the names along an expression such as `a.b(...)[0].c`, or none if it does not start with a name."""
    if isinstance(node, ast.Attribute):
        return (path := _path_of(node.value)) and [*path, node.attr]
    if isinstance(node, ast.Call | ast.Subscript):
        return _path_of(node.func if isinstance(node, ast.Call) else node.value)
    return [node.id] if isinstance(node, ast.Name) else []


def _registers(node: ast.AST, namespace: Namespace) -> bool:
    """Whether a user's expression calls gpuconform, an operator, or a decorator that one of those has returned."""
    if not (path := _path_of(node)) or _is_ours(namespace["__name__"]):
        return False
    value = namespace.get(path[0])
    value = getattr(value, "func", value)
    homes = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""),
        type(value).__module__,
    )
    return "subject" in path[1:] or any(_is_ours(home or "") for home in homes)


def _bound_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, Definition):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    if isinstance(statement, ast.Name):
        return {statement.id} if isinstance(statement.ctx, ast.Store) else set()
    is_guard = isinstance(statement, ast.If) and ast.unparse(statement.test).startswith(("__name__", "TYPE_CHECKING"))
    if is_guard or isinstance(statement, ast.comprehension | ast.Lambda):
        return set()
    return {name for child in ast.iter_child_nodes(statement) for name in _bound_by(child)}


def _adds_to(statement: ast.stmt, name: str, namespace: Namespace) -> bool:
    """Whether a statement sets a global up, as `op.register_autograd(...)` and `torch.backends.x.y = ...` do."""
    if isinstance(statement, Definition):
        paths = [_path_of(one) for one in statement.decorator_list if not _registers(one, namespace)]
        return not isinstance(namespace[name], ModuleType) and any(path[1:] and path[0] == name for path in paths)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [statement.value] if isinstance(statement, ast.Expr) else targets
    return any(
        (path := _path_of(one))[:1] == [name] and path[1:] != [] and not _registers(one, namespace) for one in targets
    )


def _makers_of_operators(tree: ast.Module, namespace: Namespace) -> Iterator[str]:
    """Yield the names that `torch.library` makes, and those of modules that are imported only for their effect."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for statement in tree.body:
        makers = [statement.value] if isinstance(statement, ast.Assign) else getattr(statement, "decorator_list", [])
        if any({"library", "Library", "custom_op", "triton_op"} & set(_path_of(one)) for one in makers):
            yield from _bound_by(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from (name for name in _bound_by(statement) - used if isinstance(namespace.get(name), ModuleType))


def _free_names(node: ast.AST, in_annotations: bool) -> Iterator[str]:
    if _path_of(node) == CUSTOM_OPS.split("."):
        yield CUSTOM_OPS
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, children in ast.iter_fields(node):
        if in_annotations or field not in ("annotation", "returns"):
            nodes = (child for child in (children if isinstance(children, list) else [children]))
            names = (
                name for child in nodes if isinstance(child, ast.AST) for name in _free_names(child, in_annotations)
            )
            local = _locals_of(node) if field == "body" else set()
            yield from (name for name in names if name not in local)


def _locals_of(node: ast.AST) -> set[str]:
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return set()
    assigned = {name for part in node.body for name in _bound_by(part)} if isinstance(node.body, list) else set()
    declared = {name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names}
    return (assigned | {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}) - declared
