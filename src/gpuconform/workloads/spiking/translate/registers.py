"""Finding the structures of which a thread may work on a copy in registers.

A compiler must assume that any store can change any field, so it loads each field where it is used, and the thread
waits for memory each time. A copy is loaded at once, in wide loads.
"""

from collections.abc import Sequence

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.walk import called_by, nodes


def read_only_variables(function: p.Function) -> list[p.Variable]:
    """List the local variables whose kind of structure the function and its callees never store to."""
    return [v for v in function.locals if isinstance(v.type, p.Struct) and v.type.name not in function.writes]


def own_elements(program: p.Program, stage: p.Function) -> list[p.Element]:
    """List the structures that only one thread of a stage touches.

    The stage takes each at its own index, under no condition, and reaches its buffer in no other way.
    """
    (buffers, index, *_), everything = stage.parameters, _nodes(program, [stage])
    if stage.takes_lanes or index in _targets(everything):
        return []
    unconditional: list[p.Expression] = []
    for statement in stage.body:
        if any(isinstance(node, p.Return) for node in nodes(statement)):
            break
        if isinstance(statement, p.Assign | p.Call):
            unconditional += [statement.value] if isinstance(statement, p.Assign) else statement.arguments
    updated = [node.place for node in everything if isinstance(node, p.Atomic)]
    candidates = (p.Element(struct, buffers, name, index) for name, struct in program.buffers.structs.items())
    return [
        own
        for own in candidates
        if own in unconditional
        and accesses(program, stage, own.buffer) == list(nodes(stage.body)).count(own)
        and not _fields(program, own.buffer, updated)
    ]


def accesses(program: p.Program, stage: p.Function, buffer: str) -> int:
    """Count the places at which a stage and its callees name an element of a buffer."""
    return sum(isinstance(node, p.Element) and node.buffer == buffer for node in _nodes(program, [stage]))


def stored_fields(program: p.Program, stages: Sequence[p.Function], buffer: str) -> list[str]:
    """List the fields to store from a copy: each aligned 16 bytes that may change, which then go in one instruction."""
    struct, changed = program.buffers.structs[buffer], _fields(program, buffer, _targets(_nodes(program, stages)))
    vectors = {struct.offset(name) // p.STRUCT_ALIGNMENT for name in changed}
    return [name for name, _ in struct.fields if struct.offset(name) // p.STRUCT_ALIGNMENT in vectors]


def _nodes(program: p.Program, stages: Sequence[p.Function]) -> list[p.Statement | p.Expression]:
    return [node for function in called_by(program, stages) for node in nodes(function.body)]


def _targets(everything: Sequence[p.Statement | p.Expression]) -> list[p.Expression]:
    targets: list[p.Expression] = [node.target for node in everything if isinstance(node, p.Assign)]
    targets += [node.old for node in everything if isinstance(node, p.Atomic) and node.old]
    return targets + [target for node in everything if isinstance(node, p.Unpack) for target in node.targets]


def _fields(program: p.Program, buffer: str, places: Sequence[p.Expression]) -> list[str]:
    struct = program.buffers.structs[buffer]
    names = {place.name for place in places if isinstance(place, p.Field) and place.owner.type == struct}
    return [name for name, _ in struct.fields if name in names]
