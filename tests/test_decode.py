"""Decoding on int4 weights. Exercises long chains of overlapping launches, graph replay and the KV cache."""

import pytest

from gpuconform.workloads.decode.cases import checked_cases, full_cases, generate, replayed_cases
from gpuconform.workloads.decode.judgement import check_logits, same_bits

pytestmark = pytest.mark.workload("qgemm")


@pytest.mark.over(case=checked_cases)
def test_logits_conform_to_the_dequantized_model(case, device, seed, check):
    check(check_logits(*generate(case, device, seed)))


@pytest.mark.over(case=replayed_cases)
def test_graph_replay_equals_eager_launches(case, device, seed, check):
    (replayed, _), (eager, _) = generate(case, device, seed), generate(case.eager, device, seed)
    check(same_bits(replayed, eager))


@pytest.mark.alone
@pytest.mark.over(case=full_cases)
def test_logits_conform_at_full_size(case, device, seed, check, progress):
    progress(f"decoding with {case.model.title} at batch {case.batch} on {device.id}")
    check(check_logits(*generate(case, device, seed)))
