"""Walking a program: the nodes under a statement, and the functions that a launch calls."""

import dataclasses
from collections.abc import Iterable, Iterator

from gpuconform.workloads.spiking.translate import program as p


def nodes(root: object) -> Iterator[p.Statement | p.Expression]:
    """Yield every statement and expression in a statement, an expression or a tuple of them."""
    if isinstance(root, tuple):
        for part in root:
            yield from nodes(part)
    elif isinstance(root, p.Statement | p.Expression):
        yield root
        for field in dataclasses.fields(root):
            yield from nodes(getattr(root, field.name))


def functions_of(program: p.Program, launch: p.Launch) -> list[p.Function]:
    return called_by(program, [f for task in launch.tasks for f in (task.function, task.limit) if f])


def called_by(program: p.Program, callers: Iterable[p.Function]) -> list[p.Function]:
    """List these functions and all that they call, directly or not, with callees before callers."""
    needed = {function.name for function in callers}
    for function in reversed(program.functions):
        if function.name in needed:
            needed |= {node.function for node in nodes(function.body) if isinstance(node, p.Call)}
    return [function for function in program.functions if function.name in needed]
