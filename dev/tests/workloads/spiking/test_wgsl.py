"""Where WGSL and wgpu differ from Python and CUDA, on Mesa's software Vulkan. Without that driver these fail."""

import functools
from dataclasses import replace
from unittest.mock import patch

import emulator
import numpy as np
import pytest
import wgpu
from system_programs import software_adapter

from gpuconform.core.levels import Level
from gpuconform.mutants.catalogue import MUTANTS
from gpuconform.workloads.spiking.checks.layout import round_trip, structures
from gpuconform.workloads.spiking.schedule import model_program
from gpuconform.workloads.spiking.translate import wgsl
from gpuconform.workloads.spiking.translate.parse import parse
from gpuconform.workloads.spiking.translate.subset import Array, Fusion, Order, atomic_add, atomic_max, stage
from gpuconform.workloads.spiking.vulkan import DeviceLimitError, VulkanEngine


class Cell:
    loop: int
    let: float
    on: bool
    count: int


class World:
    cells: Array[Cell]
    a: Array[int]
    b: Array[int]
    reals: Array[float]


def engine_of(*stages, order=None, lanes=1, **buffers):
    program = parse(stages, [Fusion("fused", order, stages)] if order else [])
    state = {name: np.array(buffers.get(name, []), of.dtype) for name, of in program.buffers.elements}
    return VulkanEngine(program, state, lanes, software_adapter())


def after(*stages, order=None, **buffers):
    """Return every buffer as a list, after one launch."""
    engine = engine_of(*stages, order=order, **buffers)
    engine.run("fused" if order else stages[0].name)
    return {name: engine.read(name).tolist() for name in engine.dtypes}


def select(fn: int, _: int) -> int:
    fn += _
    return fn


@stage(over="cells")
def main(world: World, var: int) -> None:
    cells = world.cells[var]
    cells.loop = select(var, 2)
    cells.let = 0.5


def test_names_may_be_reserved_words_or_those_of_buffers():
    assert after(main, cells=[(0, 0, 0, 0)] * 2)["cells"] == [(2, 0.5, 0, 0), (3, 0.5, 0, 0)]


@stage(over="a")
def constants(world: World, index: int) -> None:
    world.reals[0] = (16777216.0 + 1) - 16777216.0
    world.reals[1] = 1.4 / 3.57 * 0.1
    world.reals[2] = min(3e38 * 10, 7)
    world.a[index] = 2147483647 + 1


def test_arithmetic_on_constants_has_32_bits_and_may_overflow():
    got, f32 = after(constants, a=[0], reals=[9, 9, 9]), np.float32
    assert got["reals"] == [0, f32(1.4) / f32(3.57) * f32(0.1), 7]
    assert got["a"] == [-(2**31)]


@stage(over="a")
def divide(world: World, index: int) -> None:
    world.a[index], world.b[index] = quotient_and_remainder(world.a[index], world.b[index])


def quotient_and_remainder(a: int, b: int) -> tuple[int, int]:
    return a // b, a % b


def test_division_rounds_down_whatever_the_signs():
    pairs = [(a, b) for a in (*range(-7, 8), 2**31 - 1, 1 - 2**31) for b in (-3, -1, 1, 2, 3)]
    got = after(divide, a=[a for a, _ in pairs], b=[b for _, b in pairs])
    assert list(zip(got["a"], got["b"], strict=True)) == [divmod(*pair) for pair in pairs]


def steps_to(end: int) -> int:
    steps = 0
    for _ in range(end):
        steps += 1
    return steps


@stage(over="a")
def choose(world: World, index: int) -> None:
    end = world.a[index]
    world.a[index] = steps_to(end) if end < 10 else -1
    world.b[index] = steps_to(world.b[index])


def test_only_the_chosen_side_of_a_conditional_is_worked_out():
    """The other side would use up the iterations that Mesa allows a thread, and cut the second loop short."""
    got = after(choose, a=[3, 2**31 - 1], b=[5, 5])
    assert (got["a"], got["b"]) == ([3, -1], [5, 5])


@stage(over="a")
def tally(world: World, index: int) -> None:
    total = world.cells[0]
    atomic_add(total.count, world.a[index])
    atomic_max(total.loop, world.a[index])
    if index == 0:
        world.cells[1].count = world.cells[2].count
    ticket = atomic_add(world.b[0], 1)
    world.b[ticket + 1] = ticket


def test_an_int_may_be_both_atomic_and_plain():
    values = range(-500, 1)
    got = after(tally, a=values, b=[0] * 502, cells=[(-900, 0, 0, 0), (0, 0, 0, 0), (0, 0, 0, 7)])
    assert got["cells"] == [(0, 0, 0, sum(values)), (0, 0, 0, 7), (0, 0, 0, 7)]
    assert got["b"] == [501, *range(501)]


@stage(over="a")
def increment(world: World, index: int) -> None:
    world.a[index] += 1


@stage(over="b")
def mirror(world: World, index: int) -> None:
    world.b[index] = world.a[599 - index]


def test_stages_in_one_block_see_what_the_earlier_ones_wrote():
    got = after(increment, mirror, order=Order.ONE_BLOCK, a=range(600), b=[0] * 600)
    assert got["b"] == list(range(600, 0, -1))


def test_a_recurring_submission_runs_once_each_time_and_in_order_with_writes():
    engine = engine_of(increment, a=[0])
    for start in (0, 10, 20, 30):
        engine.write("a", [start])
        engine.submit(("increment",) * 3)
        engine.wait()
        assert engine.read("a").tolist() == [start + 3]


def test_a_stage_over_an_empty_buffer_does_nothing():
    assert after(increment)["a"] == []


@stage(over="a")
def count_lanes(world: World, index: int, lane: int, lanes: int) -> None:
    if lane == lanes - 1:
        world.a[index] += lanes


def test_a_launch_may_have_more_blocks_than_a_dimension_holds():
    blocks = software_adapter().limits["max-compute-workgroups-per-dimension"] + 2
    assert after(count_lanes, a=[0] * blocks)["a"] == [128] * blocks


def listed(world: World) -> int:
    return world.b[0]


@stage(over="a", limit=listed)
def count_listed_lanes(world: World, index: int, lane: int, lanes: int) -> None:
    for _ in range(lane, 1000, lanes):
        atomic_add(world.a[index], 1)


def test_the_indexes_below_a_limit_are_shared_among_fewer_blocks():
    assert after(count_listed_lanes, lanes=300, a=[0] * 50, b=[40])["a"] == [1000] * 40 + [0] * 10


def test_a_buffer_too_large_to_bind_is_refused_by_name():
    most = software_adapter().limits["max-storage-buffer-binding-size"]
    program = parse([increment])
    state = {name: np.zeros(0, of.dtype) for name, of in program.buffers.elements}
    state["b"] = np.broadcast_to(np.int32(0), most // 4 + 1)
    with pytest.raises(DeviceLimitError, match=rf"buffer 'b' takes {most + 4:,} bytes, but .* binds at most"):
        VulkanEngine(program, state, 1, software_adapter())


def test_a_launch_with_too_many_buffers_is_refused_by_name():
    engine = engine_of(mirror, b=[0])
    limit = patch.dict(engine._limits, {"max-storage-buffers-per-shader-stage": 1})
    with limit, pytest.raises(DeviceLimitError, match="launch 'mirror' uses 2 buffers"):
        engine.run("mirror")


def test_no_launch_of_the_model_binds_more_than_sixteen_buffers():
    program = model_program()
    assert max(len(wgsl.emit_wgsl(program, launch).buffers) for launch in program.launches) <= 16


def test_values_of_another_length_are_refused():
    with pytest.raises(ValueError, match="buffer 'a' has 2 elements"):
        engine_of(increment, a=[0, 0]).write("a", [1])


def test_what_wgpu_refuses_is_raised():
    engine = engine_of(increment, a=[0])
    shader = wgsl.emit_wgsl(engine.program, "increment")
    broken = patch.object(wgsl, "emit_wgsl", return_value=replace(shader, text=shader.text + "nonsense"))
    with broken, pytest.raises(wgpu.GPUValidationError):
        engine.run("increment")
    engine.run("increment")
    engine._dispatches["increment"] = engine._dispatches["increment"]._replace(columns=2**20)
    with pytest.raises(wgpu.GPUValidationError):
        engine.run("increment")


def test_every_field_survives_a_round_trip_through_cuda():
    assert [finding.failure for finding in round_trip(emulator.SpikingEngine)] == [None, None]


@pytest.mark.parametrize("kind", ["cuda", "vulkan"])
def test_a_shifted_field_is_named_in_both_directions(kind):
    engine = emulator.SpikingEngine if kind == "cuda" else functools.partial(VulkanEngine, adapter=software_adapter())
    with MUTANTS[f"spiking/shifted-field-on-{kind}"].applied(None):
        written, read = round_trip(engine)
    assert written.failure.startswith("field Neuron.rl, at offset")
    assert read.failure.startswith("field Neuron.rl, at offset")


def test_the_round_trip_is_in_the_default_cuda_run(h100):
    assert structures(h100, Level.STANDARD)
