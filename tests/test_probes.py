"""Every known kind of wrong value, looked for in every subject of every operator."""

import pytest

from gpuconform.operators.catalogue import (
    all_subjects,
    probed_subjects,
    spread_subjects,
    stretched_subjects,
    tiled_subjects,
)
from gpuconform.probes import crossings, huge, memory, shapes, state, streams, values

pytestmark = pytest.mark.workload(None)
every_subject = pytest.mark.over(subject=probed_subjects)


@pytest.mark.over(subject=all_subjects)
def test_typical_cases_conform(bench, check):
    check(bench.run(shapes.typical_cases))


@every_subject
def test_parameters_combine(bench, check):
    check(bench.run(shapes.parameter_combinations))


@every_subject
def test_every_bit_of_an_operand_counts(bench, check):
    check(bench.run(values.every_bit))


@every_subject
def test_extreme_values_conform(bench, check):
    check(bench.run(values.extreme_values))


@every_subject
def test_long_sums_lose_nothing(bench, check):
    check(bench.run(values.long_sums))


@every_subject
def test_nan_reaches_its_outputs_and_no_others(bench, check):
    check(bench.run(values.nan_footprint))


@every_subject
def test_samples_do_not_touch(bench, check):
    check(bench.run(values.crosstalk))


@every_subject
def test_no_state_passes_between_calls(bench, check):
    check(bench.run(state.state_across_calls))


@every_subject
def test_views_are_read_right_or_refused(bench, check):
    check(bench.run(shapes.views))


@every_subject
def test_only_its_own_memory_is_touched(bench, check):
    check(bench.run(memory.foreign_memory))


@every_subject
def test_tile_tails_are_right(bench, check):
    check(bench.run(shapes.tile_tails))


@pytest.mark.over(subject=tiled_subjects)
def test_several_tiles_join_up(bench, check):
    check(bench.run(shapes.several_tiles))


@every_subject
def test_sizes_past_the_grid_limit_are_right(bench, check):
    check(bench.run(shapes.past_the_grid, optional=True))


@every_subject
def test_degenerate_shapes_are_right(bench, check):
    check(bench.run(crossings.degenerate_shapes))


@every_subject
def test_views_combine_with_tails_and_parameters(bench, check):
    check(bench.run(crossings.crossed_views))


@pytest.mark.backends("cuda")
@every_subject
def test_work_stays_on_the_callers_stream(bench, check):
    check(bench.run(streams.side_stream))


@pytest.mark.backends("cuda")
@every_subject
def test_a_replayed_graph_computes_anew(bench, check):
    check(bench.run(streams.graph_replay))


@every_subject
def test_equal_calls_give_equal_bits(bench, check):
    check(bench.run(state.repeats))


@every_subject
def test_drawn_cases_conform(bench, drawn_cases, check):
    check(bench.run(drawn_cases))


@pytest.mark.alone
@pytest.mark.over(subject=stretched_subjects)
def test_offsets_do_not_wrap(bench, check):
    check(bench.run(huge.huge_operands, optional=True))


@pytest.mark.alone
@pytest.mark.over(subject=spread_subjects)
def test_long_strides_do_not_wrap(bench, check):
    check(bench.run(huge.distant_elements))
