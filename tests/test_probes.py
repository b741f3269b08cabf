"""Every known kind of wrong value, looked for in every subject of every operator."""

import pytest

from gpuconform.probes import crossings, drawn, huge, memory, shapes, state, streams, values
from gpuconform.probes.catalogue import PROBES

pytestmark = pytest.mark.workload(None)


def subjects_of(probe):
    return pytest.mark.over(subject=PROBES[probe].subjects)


@subjects_of(shapes.typical_cases)
def test_typical_cases_conform(probe_runner, check):
    check(probe_runner.run(shapes.typical_cases))


@subjects_of(shapes.parameter_combinations)
def test_parameters_combine(probe_runner, check):
    check(probe_runner.run(shapes.parameter_combinations))


@subjects_of(values.every_bit)
def test_every_bit_of_an_operand_counts(probe_runner, check):
    check(probe_runner.run(values.every_bit))


@subjects_of(values.extreme_values)
def test_extreme_values_conform(probe_runner, check):
    check(probe_runner.run(values.extreme_values))


@subjects_of(values.long_sums)
def test_long_sums_lose_nothing(probe_runner, check):
    check(probe_runner.run(values.long_sums))


@subjects_of(values.nan_footprint)
def test_nan_reaches_its_outputs_and_no_others(probe_runner, check):
    check(probe_runner.run(values.nan_footprint))


@subjects_of(values.crosstalk)
def test_samples_do_not_touch(probe_runner, check):
    check(probe_runner.run(values.crosstalk))


@subjects_of(state.state_across_calls)
def test_no_state_passes_between_calls(probe_runner, check):
    check(probe_runner.run(state.state_across_calls))


@subjects_of(shapes.views)
def test_views_are_read_right_or_refused(probe_runner, check):
    check(probe_runner.run(shapes.views))


@subjects_of(memory.foreign_memory)
def test_only_its_own_memory_is_touched(probe_runner, check):
    check(probe_runner.run(memory.foreign_memory))


@subjects_of(shapes.tile_tails)
def test_tile_tails_are_right(probe_runner, check):
    check(probe_runner.run(shapes.tile_tails))


@subjects_of(shapes.several_tiles)
def test_several_tiles_join_up(probe_runner, check):
    check(probe_runner.run(shapes.several_tiles))


@subjects_of(shapes.past_the_grid)
def test_sizes_past_the_grid_limit_are_right(probe_runner, check):
    check(probe_runner.run(shapes.past_the_grid, optional=True))


@subjects_of(crossings.degenerate_shapes)
def test_degenerate_shapes_are_right(probe_runner, check):
    check(probe_runner.run(crossings.degenerate_shapes))


@subjects_of(crossings.crossed_views)
def test_views_combine_with_tails_and_parameters(probe_runner, check):
    check(probe_runner.run(crossings.crossed_views))


@subjects_of(streams.side_stream)
def test_work_stays_on_the_callers_stream(probe_runner, check):
    check(probe_runner.run(streams.side_stream))


@subjects_of(streams.graph_replay)
def test_a_replayed_graph_computes_anew(probe_runner, check):
    check(probe_runner.run(streams.graph_replay))


@subjects_of(state.repeats)
def test_equal_calls_give_equal_bits(probe_runner, check):
    check(probe_runner.run(state.repeats))


@subjects_of(drawn.drawn_cases)
def test_drawn_cases_conform(probe_runner, drawn_cases, check):
    check(probe_runner.run(drawn_cases))


@pytest.mark.alone
@subjects_of(huge.huge_operands)
def test_offsets_do_not_wrap(probe_runner, check):
    check(probe_runner.run(huge.huge_operands, optional=True))


@pytest.mark.alone
@subjects_of(huge.distant_elements)
def test_long_strides_do_not_wrap(probe_runner, check):
    check(probe_runner.run(huge.distant_elements))
