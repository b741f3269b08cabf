"""The typed form of translated code, which every emitter starts from."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from gpuconform.workloads.spiking.translate.subset import Order

FIELD_BYTES = 4
STRUCT_ALIGNMENT = 16


class Scalar(StrEnum):
    FLOAT = "float"
    INT = "int"
    BOOL = "bool"

    @property
    def dtype(self) -> np.dtype[Any]:
        """In a buffer, a bool is an int32 of 0 or 1."""
        return np.dtype(np.float32 if self is Scalar.FLOAT else np.int32)


@dataclass(frozen=True)
class Struct:
    name: str
    fields: tuple[tuple[str, Scalar], ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(name, scalar.dtype) for name, scalar in self.fields])

    def offset(self, field: str) -> int:
        return [name for name, _ in self.fields].index(field) * FIELD_BYTES


@dataclass(frozen=True)
class Buffers:
    """The one object through which code reaches all state: each buffer's name and element type."""

    name: str
    elements: tuple[tuple[str, Scalar | Struct], ...]

    @property
    def structs(self) -> dict[str, Struct]:
        """The structure that each buffer of structures holds. Every emitter takes layouts from here."""
        return {name: of for name, of in self.elements if isinstance(of, Struct)}


Type = Scalar | Struct | Buffers | tuple[Scalar, ...] | None


@dataclass(frozen=True)
class Constant:
    type: Scalar
    value: float


@dataclass(frozen=True)
class Variable:
    type: Type
    name: str


@dataclass(frozen=True)
class Element:
    type: Scalar | Struct
    buffers: Variable
    buffer: str
    index: Expression


@dataclass(frozen=True)
class Field:
    type: Scalar
    owner: Expression
    name: str


@dataclass(frozen=True)
class Operation:
    """An operator or built-in function, by its Python spelling; "neg" is unary minus and "if" a conditional."""

    type: Type
    operator: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Call:
    type: Type
    function: str
    arguments: tuple[Expression, ...]


Expression = Constant | Variable | Element | Field | Operation | Call


@dataclass(frozen=True)
class Assign:
    target: Variable | Element | Field
    value: Expression


@dataclass(frozen=True)
class Unpack:
    targets: tuple[Variable | Element | Field, ...]
    value: Expression


@dataclass(frozen=True)
class Atomic:
    operation: str
    place: Element | Field
    value: Expression
    old: Variable | None = None


@dataclass(frozen=True)
class If:
    condition: Expression
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


@dataclass(frozen=True)
class For:
    counter: Variable
    start: Expression
    stop: Expression
    step: Expression
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Return:
    value: Expression | None


Statement = Assign | Unpack | Atomic | If | For | Return | Call


@dataclass(frozen=True)
class Function:
    """A translated function. `writes` names the scalar buffers and structures that it or its callees store to."""

    name: str
    parameters: tuple[Variable, ...]
    result: Type
    locals: tuple[Variable, ...]
    body: tuple[Statement, ...]
    writes: frozenset[str]

    @property
    def takes_lanes(self) -> bool:
        """Whether this stage lets several threads share one index."""
        return len(self.parameters) > 2


@dataclass(frozen=True)
class Task:
    """A translated `subset.Stage`."""

    function: Function
    over: str
    limit: Function | None


@dataclass(frozen=True)
class Launch:
    """One kernel launch, of a single stage or of a fusion."""

    order: Order
    tasks: tuple[Task, ...]

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(task.function.name for task in self.tasks)


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that an emitter needs.

    `functions` includes the stages, and has every callee before its callers. `launches` has each stage alone under its
    own name, and then the fusions.
    """

    buffers: Buffers
    functions: tuple[Function, ...]
    stages: dict[str, Task]
    launches: dict[str, Launch]

    def buffers_written_by(self, stage: str) -> list[str]:
        writes = self.stages[stage].function.writes
        return [name for name, of in self.buffers.elements if (of.name if isinstance(of, Struct) else name) in writes]
