"""Operators that the suite does not know get sharp tests from their formulas alone.

dev/benchmarks/zoo_verdicts.py runs every probe over many seeds. These tests take the probe that each subject needs.
"""

import pytest
import zoo

from gpuconform.probes.catalogue import PROBES

BY_NAME = {probe.name: probe for probe in PROBES.values()}
CAUGHT_BY = {
    "tokens_in_sixteen_bits": "past_the_grid",
    "padding_multiplied_by_zero": "nan_footprint",
    "experts_padded_with_zeros": "parameter_combinations",
    "subnormal_codes_flushed": "parameter_combinations",
    "variance_in_one_pass": "every_bit",
    "squares_in_fp16": "every_bit",
    "residual_written_to_a_dense_copy": "views",
    "gradient_used_as_scratch": "foreign_memory",
    "carry_lost_after_4096": "long_sums",
    **dict.fromkeys(("ties_taken_out_together", "no_floor_under_the_scale"), "extreme_values"),
    **dict.fromkeys(
        ("no_maximum_taken_off", "maximum_starts_at_zero", "one_maximum_for_all_columns"), "extreme_values"
    ),
}


@pytest.mark.parametrize("subject", zoo.MUTANTS, ids=lambda subject: subject.name)
def test_a_mutant_that_allclose_passes_is_caught(subject):
    assert zoo.passes_allclose(subject)
    _, _, failure = next(zoo.failures_of([subject], 0, [BY_NAME[CAUGHT_BY.get(subject.name, "typical_cases")]]))
    assert not failure.startswith("call")


@pytest.mark.parametrize("subject", zoo.SOUND, ids=lambda subject: subject.name)
def test_another_order_of_arithmetic_conforms(subject):
    assert not list(zoo.failures_of([subject], 0, [BY_NAME["typical_cases"]]))


@pytest.mark.parametrize("seed", [1, 2])
def test_a_scatter_of_equal_terms_raises_no_alarm(seed):
    subjects = [subject for subject in zoo.SOUND if subject.name == "torchs_embedding_bag"]
    assert not list(zoo.failures_of(subjects, seed, [BY_NAME["long_sums"]]))
