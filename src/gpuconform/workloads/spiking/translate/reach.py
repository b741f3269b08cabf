"""What a part of a program reaches: the nodes under it, and the functions that a launch calls."""

import dataclasses
from collections.abc import Iterator

from gpuconform.workloads.spiking.translate import program as p


def nodes(root: object) -> Iterator[p.Statement | p.Expression]:
    """Every statement and expression in a statement, an expression or a tuple of them."""
    if isinstance(root, tuple):
        for part in root:
            yield from nodes(part)
    elif isinstance(root, p.Statement | p.Expression):
        yield root
        for field in dataclasses.fields(root):
            yield from nodes(getattr(root, field.name))


def functions_of(program: p.Program, launch: p.Launch) -> list[p.Function]:
    """In the program's order, callees first."""
    needed = {function.name for task in launch.tasks for function in (task.function, task.first) if function}
    for function in reversed(program.functions):
        if function.name in needed:
            needed |= {node.function for node in nodes(function.body) if isinstance(node, p.Call)}
    return [function for function in program.functions if function.name in needed]
