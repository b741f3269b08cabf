"""A round trip of every field of the model's structures, which shows that host and device agree where each lies.

The device copies each field, by name, from or to a plain array. The host knows the structures only as words at offsets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.workloads.spiking.engines import Engine, EngineFactory
from gpuconform.workloads.spiking.schedule import model_program
from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.subset import Order

PLAIN = {p.Scalar.FLOAT: "plain_floats", p.Scalar.INT: "plain_ints", p.Scalar.BOOL: "plain_bools"}
UNWRITTEN = -1

Words = npt.NDArray[np.int32]


class _StructField(NamedTuple):
    buffer: str
    struct: p.Struct
    field: str
    type: p.Scalar


def round_trip(engine: EngineFactory) -> list[Finding]:
    structs = model_program().buffers.structs
    members = [_StructField(buffer, struct, *field) for buffer, struct in structs.items() for field in struct.fields]
    words, program = _distinct_words(members), _copy_program(structs, members)
    plain = dict.fromkeys(PLAIN.values(), words)
    records = {buffer: words[:, [member.buffer == buffer for member in members]] for buffer in structs}

    def after(stage: str, given: dict[str, Words]) -> Engine:
        start = {name: given.get(name, np.full_like(full, UNWRITTEN)) for name, full in (records | plain).items()}
        state = {name: start[name].ravel().view(of.dtype) for name, of in program.buffers.elements}
        device = engine(program, state, 1)
        device.run(stage)
        return device

    writer, reader = after("write_fields", plain), after("read_fields", records)
    written = np.hstack([writer.read(buffer).view(np.int32).reshape(len(words), -1) for buffer in structs])
    copies = {of: reader.read(name).view(np.int32).reshape(words.shape) for of, name in PLAIN.items()}
    read = np.column_stack([copies[member.type][:, column] for column, member in enumerate(members)])
    return [
        _equal("fields written by the device", written, words, members),
        _equal("fields read by the device", read, words, members),
    ]


def structures(device: Device, level: Level) -> list[str]:
    """List the one case, which covers all structures, or none at the smoke level."""
    return ["all"] if level > Level.SMOKE or device.kind == "vulkan" else []


def _distinct_words(members: list[_StructField]) -> Words:
    """Return a distinct word for each [element, field]. Each bool of a structure is true in an element of its own."""
    flags = [
        [one for one in members if one.buffer == member.buffer and one.type is p.Scalar.BOOL] for member in members
    ]
    elements = max(map(len, flags)) + 2
    words = np.arange(elements * len(members), dtype=np.int32).reshape(elements, -1) + 2
    for column, member in enumerate(members):
        if member.type is p.Scalar.FLOAT:
            words[:, column] = words[:, column].astype(np.float32).view(np.int32)
        elif member.type is p.Scalar.BOOL:
            words[:, column] = np.arange(elements) == flags[column].index(member)
    return words


def _copy_program(structs: dict[str, p.Struct], members: list[_StructField]) -> p.Program:
    """Build the stages that copy the fields. They are generated, since they need a statement for each field."""
    buffers = p.Buffers("Probe", (*structs.items(), *((name, of) for of, name in PLAIN.items())))
    owner, index = p.Variable(buffers, "probe"), p.Variable(p.Scalar.INT, "index")
    row, records = p.Variable(p.Scalar.INT, "row"), {name: p.Variable(of, name) for name, of in structs.items()}
    opening = (
        p.Assign(row, p.Operation(p.Scalar.INT, "*", (index, p.Constant(p.Scalar.INT, len(members))))),
        *(p.Assign(records[name], p.Element(of, owner, name, index)) for name, of in structs.items()),
    )

    def pairs() -> Iterator[tuple[p.Field, p.Element]]:
        for column, member in enumerate(members):
            at = p.Operation(p.Scalar.INT, "+", (row, p.Constant(p.Scalar.INT, column)))
            yield (
                p.Field(member.type, records[member.buffer], member.field),
                p.Element(member.type, owner, PLAIN[member.type], at),
            )

    stages = {
        "write_fields": ([p.Assign(field, plain) for field, plain in pairs()], [of.name for of in structs.values()]),
        "read_fields": ([p.Assign(plain, field) for field, plain in pairs()], list(PLAIN.values())),
    }
    functions = tuple(
        p.Function(name, (owner, index), None, (row, *records.values()), (*opening, *body), frozenset(writes))
        for name, (body, writes) in stages.items()
    )
    tasks = {function.name: p.Task(function, members[0].buffer, None) for function in functions}
    return p.Program(buffers, functions, tasks, {name: p.Launch(Order.ANY, (task,)) for name, task in tasks.items()})


def _equal(check: str, got: Words, expected: Words, members: list[_StructField]) -> Finding:
    wrong = np.argwhere(got != expected)
    if not len(wrong):
        return Finding(check)
    element, column = wrong[0]
    _, struct, field, of = members[column]
    shown = [words[element, column].view(of.dtype) for words in (got, expected)]
    sources = [members[other] for other in np.flatnonzero(expected[element] == got[element, column])]
    origin = f", which is the value of {sources[0].struct.name}.{sources[0].field}" if len(sources) == 1 else ""
    return Finding(
        check,
        failure=f"field {struct.name}.{field}, at offset {struct.offset(field)} of element {element}: "
        f"expected {shown[1]}, got {shown[0]}{origin}; {len(set(wrong[:, 1]))} of {len(members)} fields differ",
    )
