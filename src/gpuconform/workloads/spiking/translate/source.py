"""Reading the source and the annotations of translatable code, and pointing at a line of it."""

import ast
import functools
import inspect
import textwrap
import typing
from collections.abc import Callable
from typing import Any

from gpuconform.workloads.spiking.translate.program import FIELD_BYTES, STRUCT_ALIGNMENT, Buffers, Scalar, Struct, Type
from gpuconform.workloads.spiking.translate.subset import Array

SCALARS: dict[object, Scalar] = {float: Scalar.FLOAT, int: Scalar.INT, bool: Scalar.BOOL}


class TranslationError(Exception):
    """Some code is outside the translatable subset."""

    def __init__(self, file: str, line: int, problem: str) -> None:
        super().__init__(f"{file}:{line}: {problem}")


class SourceTree:
    """The syntax tree of a function or class, with the line numbers of its file."""

    def __init__(self, defined: Callable[..., Any]) -> None:
        lines, first_line = inspect.getsourcelines(defined)
        self.file = inspect.getsourcefile(defined) or "<unknown>"
        self.node = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1).body[0]

    def error(self, node: ast.AST, problem: str) -> TranslationError:
        return TranslationError(self.file, getattr(node, "lineno", self.node.lineno), problem)

    def type_of(self, annotation: object, node: ast.AST) -> Type:
        if annotation in (None, type(None)):
            return None
        if annotation in SCALARS:
            return SCALARS[annotation]
        parts = typing.get_args(annotation)
        if typing.get_origin(annotation) is tuple and parts and all(part in SCALARS for part in parts):
            return tuple(SCALARS[part] for part in parts)
        if inspect.isclass(annotation) and inspect.get_annotations(annotation):
            return record_type(typing.cast(type, annotation))
        raise self.error(
            node, f"{annotation!r} is not float, int, bool, a tuple of them or a class of annotated fields"
        )


@functools.cache
def record_type(record: type) -> Struct | Buffers:
    """A class of scalar fields is a structure; a class of `Array` fields holds the buffers."""
    definition, hints = SourceTree(record), typing.get_type_hints(record)
    nodes = {ast.unparse(node.target): node for node in ast.walk(definition.node) if isinstance(node, ast.AnnAssign)}
    holds_buffers = any(typing.get_origin(hint) is Array for hint in hints.values())
    fields: list[Any] = []
    buffer_of: dict[str, str] = {}
    for name, hint in hints.items():
        node, of = nodes.get(name, definition.node), SCALARS.get(hint)
        if not holds_buffers and of is None:
            raise definition.error(node, f"field '{name}' must be float, int or bool")
        element = definition.type_of(typing.get_args(hint)[0], node) if typing.get_origin(hint) is Array else None
        if holds_buffers and not isinstance(element, Scalar | Struct):
            raise definition.error(node, f"buffer '{name}' must be an Array of float, int, bool or a structure")
        if isinstance(element, Struct) and (other := buffer_of.setdefault(element.name, name)) != name:
            # WGSL cannot point into either of two buffers, so a structure is known by its name and index alone.
            raise definition.error(
                node, f"buffer '{name}' holds {element.name}, as '{other}' does; give each its own class"
            )
        fields.append((name, element or of))
    if not holds_buffers and (missing := -len(fields) * FIELD_BYTES % STRUCT_ALIGNMENT):
        raise definition.error(
            node,
            f"field '{name}' ends {record.__name__} at {len(fields) * FIELD_BYTES} bytes, so the next in a buffer "
            f"would not be aligned to {STRUCT_ALIGNMENT}; pad it with {missing // FIELD_BYTES} more of type int",
        )
    return (Buffers if holds_buffers else Struct)(record.__name__, tuple(fields))


def describe(type_: Type) -> str:
    if isinstance(type_, Struct | Buffers):
        return type_.name
    return f"tuple[{', '.join(type_)}]" if isinstance(type_, tuple) else str(type_)
