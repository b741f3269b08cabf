"""The memory of language models against its prediction. Exercises the allocator, autocast, attention and the driver."""

import pytest

from gpuconform.measure.readings import ALLOCATOR, NVML
from gpuconform.workloads.vram.validation import judgement
from gpuconform.workloads.vram.validation.jobs import (
    EAGER,
    LAZY,
    driver_parts,
    eagerly_loaded_jobs,
    has_phase,
    jobs,
    loadings,
    long_jobs,
    phases,
)

pytestmark = [pytest.mark.workload("vram", suspect="library"), pytest.mark.alone, pytest.mark.repeats]
on_cuda = pytest.mark.backends("cuda")


@pytest.mark.over(job=jobs)
def test_each_phase_ends_with_the_predicted_bytes(job, pair, check):
    check(judgement.boundaries_as_predicted(pair))


@pytest.mark.over(job=jobs)
def test_peak_is_as_predicted(job, pair, check):
    check(judgement.peak_as_predicted(pair))


@on_cuda
@pytest.mark.over(job=jobs)
def test_reserved_memory_is_as_predicted(job, pair, check):
    check(judgement.reserved_as_predicted(pair))


@pytest.mark.over(has_phase, job=jobs, phase=phases)
def test_peak_of_a_phase_is_within_the_baseline(job, phase, pair, gate, check):
    name = phase.replace("-", " ")
    check(judgement.with_tensors_named(gate.memory(job, pair.measured.phases[name].peak_bytes, ALLOCATOR), pair, name))


@pytest.mark.over(job=long_jobs)
def test_nothing_grows_over_many_steps(job, long_run, check):
    check(judgement.no_growth(long_run(LAZY)))


@on_cuda
@pytest.mark.over(job=long_jobs)
def test_nothing_grows_outside_the_allocator(job, long_run, check):
    check(judgement.no_hidden_growth(long_run(LAZY)))


@on_cuda
@pytest.mark.over(job=eagerly_loaded_jobs)
def test_lazy_loading_makes_the_context_smaller(job, long_run, check):
    check(judgement.eager_is_larger(long_run(EAGER), long_run(LAZY)))


@on_cuda
@pytest.mark.over(job=long_jobs, loading=loadings, part=driver_parts)
def test_the_drivers_share_is_within_the_baseline(job, loading, part, long_run, gate, check):
    check(gate.memory(job, judgement.DRIVER_PARTS[part](long_run(loading)), NVML))
