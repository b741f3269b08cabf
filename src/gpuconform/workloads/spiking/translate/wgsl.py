"""Emitting WGSL: one module for each launch, which binds the launch's grid and only the buffers that it uses.

So a buffer is read-only, and an int plain, in every launch that allows it, and a launch needs few bindings.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuconform.workloads.spiking.translate import program as p
from gpuconform.workloads.spiking.translate.grid import THREADS, threads_of
from gpuconform.workloads.spiking.translate.subset import Order
from gpuconform.workloads.spiking.translate.walk import functions_of
from gpuconform.workloads.spiking.translate.wgsl_functions import FunctionEmitter

ENTRY_POINT = "main"


@dataclass(frozen=True)
class Shader:
    """A WGSL module. Binding 0 is the grid, and `buffers` follow from 1 on, read-only unless `written`."""

    text: str
    buffers: tuple[str, ...]
    written: frozenset[str]


@functools.cache
def emit_wgsl(program: p.Program, launch_name: str) -> Shader:
    launch = program.launches[launch_name]
    functions = functions_of(program, launch)
    emitter = FunctionEmitter(program.buffers, functions)
    code = [line for function in functions for line in emitter.function(function)]
    used = {name: of for name, of in program.buffers.elements if name in emitter.used}
    written = frozenset(name for stage in launch.stages for name in program.buffers_written_by(stage))
    lines = [
        Path(__file__).with_name("prelude.wgsl").read_text(),
        f"@group(0) @binding(0) var<uniform> stages: array<StageGrid, {len(launch.tasks)}>;",
    ]
    for binding, (name, of) in enumerate(used.items(), 1):
        if isinstance(of, p.Struct):
            members = [f"  m_{field}: {emitter.stored(scalar, name, field)}," for field, scalar in of.fields]
            lines += [f"struct s_{of.name} {{", *members, "}"]
        element = f"s_{of.name}" if isinstance(of, p.Struct) else emitter.stored(of, name)
        access = "read_write" if name in written else "read"
        lines.append(f"@group(0) @binding({binding}) var<storage, {access}> b_{name}: array<{element}>;")
    lines += ["", *emitter.declarations, *code, *_entry_point(launch), ""]
    return Shader("\n".join(lines), tuple(used), written)


def _entry_point(launch: p.Launch) -> Iterator[str]:
    """Emit `main`. A dimension holds few workgroups, so blocks come in rows, and the last row may have spare ones."""
    yield f"@compute @workgroup_size({threads_of(launch)})"
    yield f"fn {ENTRY_POINT}(@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>,"
    yield "        @builtin(local_invocation_index) invocation: u32) {"
    yield "  let launch_block = i32(group.y * groups.x + group.x);"
    yield "  let thread = i32(invocation);"
    yield from (f"  {line}" for line in _kernel(launch))
    yield "}"


def _kernel(launch: p.Launch) -> Iterator[str]:
    """Emit a launch's body, which divides the work as grid.py describes."""
    if launch.order is Order.BY_INDEX:
        yield f"let index = launch_block * {THREADS} + thread;"
        yield from (f"if (index < stages[0].length) {{ f_{stage}(index); }}" for stage in launch.stages)
        return
    for number, task in enumerate(launch.tasks):
        grid, call = f"stages[{number}]", f"f_{task.function.name}("
        if launch.order is Order.ONE_BLOCK:
            # Every thread must reach a barrier, so it stands outside all conditions.
            yield from ["storageBarrier();"] * (number > 0)
            yield f"for (var index = thread; index < {grid}.length; index += {threads_of(launch)}) {{ {call}index); }}"
            continue
        yield f"if ({grid}.first_block <= launch_block && launch_block < {grid}.first_block + {grid}.blocks) {{"
        yield f"  let block = launch_block - {grid}.first_block;"
        if task.limit:
            yield f"  let parts = {grid}.parts;"
            yield f"  let items = f_{task.limit.name}() * parts;"
            yield f"  for (var item = block; item < items; item += {grid}.blocks) {{"
            yield f"    {call}item / parts, item % parts * {THREADS} + thread, parts * {THREADS});"
            yield "  }"
        elif task.function.takes_lanes:
            yield f"  {call}block, thread, {THREADS});"
        else:
            yield f"  let index = block * {THREADS} + thread;"
            yield f"  if (index < {grid}.length) {{ {call}index); }}"
        yield "}"
