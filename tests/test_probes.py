"""Every known kind of wrong value, looked for in every subject of every operator."""

import pytest

from gpuconform.probes import crossings, drawn, huge, memory, shapes, state, streams, values
from gpuconform.probes.catalogue import PROBES

pytestmark = pytest.mark.workload(None)


def subjects_of(probe):
    return pytest.mark.over(subject=PROBES[probe].subjects)


@subjects_of(shapes.typical_cases)
def test_typical_cases_conform(check_probe):
    check_probe(shapes.typical_cases)


@subjects_of(shapes.parameter_combinations)
def test_parameters_combine(check_probe):
    check_probe(shapes.parameter_combinations)


@subjects_of(values.every_bit)
def test_every_bit_of_an_operand_counts(check_probe):
    check_probe(values.every_bit)


@subjects_of(values.extreme_values)
def test_extreme_values_conform(check_probe):
    check_probe(values.extreme_values)


@subjects_of(values.long_sums)
def test_long_sums_lose_nothing(check_probe):
    check_probe(values.long_sums)


@subjects_of(values.nan_footprint)
def test_nan_reaches_its_outputs_and_no_others(check_probe):
    check_probe(values.nan_footprint)


@subjects_of(values.crosstalk)
def test_samples_do_not_touch(check_probe):
    check_probe(values.crosstalk)


@subjects_of(state.state_across_calls)
def test_no_state_passes_between_calls(check_probe):
    check_probe(state.state_across_calls)


@subjects_of(shapes.views)
def test_views_are_read_right_or_refused(check_probe):
    check_probe(shapes.views)


@subjects_of(memory.foreign_memory)
def test_only_its_own_memory_is_touched(check_probe):
    check_probe(memory.foreign_memory)


@subjects_of(shapes.tile_tails)
def test_tile_tails_are_right(check_probe):
    check_probe(shapes.tile_tails)


@subjects_of(shapes.several_tiles)
def test_several_tiles_join_up(check_probe):
    check_probe(shapes.several_tiles)


@subjects_of(shapes.past_the_grid)
def test_sizes_past_the_grid_limit_are_right(check_probe):
    check_probe(shapes.past_the_grid)


@subjects_of(crossings.degenerate_shapes)
def test_degenerate_shapes_are_right(check_probe):
    check_probe(crossings.degenerate_shapes)


@subjects_of(crossings.crossed_views)
def test_views_combine_with_tails_and_parameters(check_probe):
    check_probe(crossings.crossed_views)


@subjects_of(streams.side_stream)
def test_work_stays_on_the_callers_stream(check_probe):
    check_probe(streams.side_stream)


@subjects_of(streams.graph_replay)
def test_a_replayed_graph_computes_anew(check_probe):
    check_probe(streams.graph_replay)


@subjects_of(state.repeats)
def test_equal_calls_give_equal_bits(check_probe):
    check_probe(state.repeats)


@subjects_of(drawn.drawn_cases)
def test_drawn_cases_conform(check_probe, drawn_cases):
    check_probe(drawn_cases)


@pytest.mark.alone
@subjects_of(huge.huge_operands)
def test_offsets_do_not_wrap(check_probe):
    check_probe(huge.huge_operands)


@pytest.mark.alone
@subjects_of(huge.distant_elements)
def test_long_strides_do_not_wrap(check_probe):
    check_probe(huge.distant_elements)
