"""The generated CUDA works on a copy of a structure only where no other path leads to it."""

import emulator
import numpy as np
import pytest

from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.schedule import model_program
from gpuconform.workloads.spiking.translate.parse import parse
from gpuconform.workloads.spiking.translate.registers import own_elements
from gpuconform.workloads.spiking.translate.subset import Array, Fusion, Order, atomic_add, stage


class Cell:
    a: int
    b: int
    c: int
    d: int


class Rare:
    a: int
    b: int
    c: int
    d: int


class World:
    cells: Array[Cell]
    rare: Array[Rare]


def double(world: World, index: int) -> None:
    world.cells[index].a *= 2


@stage(over="cells")
def returns_early(world: World, index: int) -> None:
    cell = world.cells[index]
    cell.a += 1
    if index > 0:
        return
    rare = world.rare[index]
    rare.a = cell.a


@stage(over="cells")
def by_another_index(world: World, index: int) -> None:
    cell = world.cells[index]
    cell.b = cell.a
    world.cells[index + 0].b += 5


@stage(over="cells")
def through_a_callee(world: World, index: int) -> None:
    cell = world.cells[index]
    double(world, index)
    cell.c = cell.a


@stage(over="cells")
def changes_its_index(world: World, index: int) -> None:
    index = 3 - index
    cell = world.cells[index]
    cell.d = index


@stage(over="cells")
def updates_atomically(world: World, index: int) -> None:
    cell = world.cells[index]
    atomic_add(cell.d, 7)


@stage(over="cells")
def takes_one_under_a_condition(world: World, index: int) -> None:
    if index == 0:
        rare = world.rare[index]
        rare.b += 1


STAGES = (
    *(returns_early, by_another_index, through_a_callee),
    *(changes_its_index, updates_atomically, takes_one_under_a_condition),
)
PROGRAM = parse(STAGES, [Fusion("fused", Order.BY_INDEX, STAGES[:3])])


@pytest.mark.parametrize("launch", PROGRAM.launches)
def test_cuda_leaves_what_the_cpu_does(launch):
    state = {
        name: np.arange(1, 4 * count + 1, dtype=np.int32).view(of.dtype)
        for (name, of), count in zip(PROGRAM.buffers.elements, (4, 1), strict=True)
    }
    results = []
    for engine in (emulator.SpikingEngine(PROGRAM, state, 1), HostEngine(PROGRAM, state)):
        engine.run(launch)
        results.append([engine.read(name).tolist() for name in state])
    assert results[0] == results[1] != [values.tolist() for values in state.values()]


def owned_by(program):
    owned = {name: own_elements(program, task.function) for name, task in program.stages.items()}
    return {name: [element.buffer for element in elements] for name, elements in owned.items() if elements}


def test_only_a_structure_that_is_always_and_only_taken_at_the_index_is_copied():
    assert owned_by(PROGRAM) == {"returns_early": ["cells"]}


def test_the_stages_of_a_cycle_keep_their_neuron_in_registers():
    owned = owned_by(model_program())
    assert all("neurons" in owned[name] for name in ("gather_spikes", "cycle", "list_spikes"))
