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
def test_typical_cases_conform(probe_runner, check):
    check(probe_runner.run(shapes.typical_cases))


@every_subject
def test_parameters_combine(probe_runner, check):
    check(probe_runner.run(shapes.parameter_combinations))


@every_subject
def test_every_bit_of_an_operand_counts(probe_runner, check):
    check(probe_runner.run(values.every_bit))


@every_subject
def test_extreme_values_conform(probe_runner, check):
    check(probe_runner.run(values.extreme_values))


@every_subject
def test_long_sums_lose_nothing(probe_runner, check):
    check(probe_runner.run(values.long_sums))


@every_subject
def test_nan_reaches_its_outputs_and_no_others(probe_runner, check):
    check(probe_runner.run(values.nan_footprint))


@every_subject
def test_samples_do_not_touch(probe_runner, check):
    check(probe_runner.run(values.crosstalk))


@every_subject
def test_no_state_passes_between_calls(probe_runner, check):
    check(probe_runner.run(state.state_across_calls))


@every_subject
def test_views_are_read_right_or_refused(probe_runner, check):
    check(probe_runner.run(shapes.views))


@every_subject
def test_only_its_own_memory_is_touched(probe_runner, check):
    check(probe_runner.run(memory.foreign_memory))


@every_subject
def test_tile_tails_are_right(probe_runner, check):
    check(probe_runner.run(shapes.tile_tails))


@pytest.mark.over(subject=tiled_subjects)
def test_several_tiles_join_up(probe_runner, check):
    check(probe_runner.run(shapes.several_tiles))


@every_subject
def test_sizes_past_the_grid_limit_are_right(probe_runner, check):
    check(probe_runner.run(shapes.past_the_grid, optional=True))


@every_subject
def test_degenerate_shapes_are_right(probe_runner, check):
    check(probe_runner.run(crossings.degenerate_shapes))


@every_subject
def test_views_combine_with_tails_and_parameters(probe_runner, check):
    check(probe_runner.run(crossings.crossed_views))


@pytest.mark.backends("cuda")
@every_subject
def test_work_stays_on_the_callers_stream(probe_runner, check):
    check(probe_runner.run(streams.side_stream))


@pytest.mark.backends("cuda")
@every_subject
def test_a_replayed_graph_computes_anew(probe_runner, check):
    check(probe_runner.run(streams.graph_replay))


@every_subject
def test_equal_calls_give_equal_bits(probe_runner, check):
    check(probe_runner.run(state.repeats))


@every_subject
def test_drawn_cases_conform(probe_runner, drawn_cases, check):
    check(probe_runner.run(drawn_cases))


@pytest.mark.alone
@pytest.mark.over(subject=stretched_subjects)
def test_offsets_do_not_wrap(probe_runner, check):
    check(probe_runner.run(huge.huge_operands, optional=True))


@pytest.mark.alone
@pytest.mark.over(subject=spread_subjects)
def test_long_strides_do_not_wrap(probe_runner, check):
    check(probe_runner.run(huge.distant_elements))
