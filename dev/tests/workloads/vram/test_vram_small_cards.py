"""The VRAM tests' cases on cards of each size, and the memory that they need."""

import functools
from dataclasses import replace

import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import BusyOrThrottled, NotApplicable
from gpuconform.device.architectures import ARCHITECTURES, architecture_named
from gpuconform.workloads.vram import free_memory
from gpuconform.workloads.vram.free_memory import (
    GIB,
    MIN_BYTES_FOR_FULL_SIZE,
    OTHER_PROCESSES_BYTES,
    require_free_memory,
)
from gpuconform.workloads.vram.job import BUILT_IN, Precision
from gpuconform.workloads.vram.phi.case import models
from gpuconform.workloads.vram.prediction.predict import predict
from gpuconform.workloads.vram.prediction.target_gpu import H100
from gpuconform.workloads.vram.validation.jobs import eagerly_loaded_jobs, jobs, long_jobs
from gpuconform.workloads.vram.validation.runs import shortage_for

OF_8_GB = int(7.6 * GIB)


@pytest.fixture
def card(h100, monkeypatch):
    """Makes a GPU on which the worker and a desktop hold all that they may."""

    def of(total_bytes, architecture="sm_89", used_bytes=OTHER_PROCESSES_BYTES):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total_bytes - used_bytes, total_bytes))
        return replace(h100, architecture=architecture, memory_bytes=total_bytes)

    return of


def memory_shortage(job, device):
    return shortage_for(job, predict(job, replace(H100, architecture=architecture_named(device.architecture))), device)


@pytest.mark.parametrize(
    "total_bytes", [OF_8_GB, 24 * GIB, MIN_BYTES_FOR_FULL_SIZE - 1, MIN_BYTES_FOR_FULL_SIZE], ids=str
)
def test_a_card_of_any_size_has_memory_for_both_leak_checks(card, total_bytes):
    device = card(total_bytes)
    (case,), (job,) = models(device, Level.SMOKE), long_jobs(device, Level.STANDARD)
    require_free_memory(case.id, case.needs_bytes, device)
    assert memory_shortage(job, device) is None
    assert eagerly_loaded_jobs(device, Level.DEEP) == [job]


def test_every_job_of_the_deep_level_fits_an_8_gb_card(card):
    """Turing takes the most, since it has the fewest fused kernels."""
    device = card(OF_8_GB, "sm_75")
    assert [problem for job in jobs(device, Level.DEEP) if (problem := memory_shortage(job, device))] == []


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda row: row.name)
def test_a_small_card_gets_every_model_in_the_types_that_it_has(card, architecture):
    device = card(OF_8_GB, architecture.name)
    chosen = jobs(device, Level.DEEP)
    assert len({job.id for job in chosen}) == len(chosen) >= 30
    assert [job.model for job in jobs(device, Level.STANDARD)] == [f"{name}-cut" for name in BUILT_IN]
    lacking = set() if architecture.has_bf16 else {Precision.BF16, Precision.MIXED_BF16}
    assert {job.precision for job in chosen} == set(Precision) - lacking
    assert models(device, Level.SMOKE)[0].in_bf16 == architecture.has_bf16


@pytest.mark.parametrize("total_gib", [39, 79, 140])
def test_a_large_card_gets_the_cases_of_the_shipped_baseline_and_no_more(card, h100, total_gib):
    for cases in (models, jobs):
        assert cases(card(total_gib * GIB, "sm_80"), Level.DEEP) == cases(h100, Level.DEEP)


@pytest.mark.parametrize(("total_gib", "used_gib", "outcome"), [(6, 2, NotApplicable), (8, 4, BusyOrThrottled)])
def test_a_small_gpu_is_told_from_a_busy_one(card, total_gib, used_gib, outcome):
    device = card(total_gib * GIB, used_bytes=used_gib * GIB)
    with pytest.raises(outcome, match=rf"a job needs 5\.0 GiB, and 4\.0 of {total_gib}\.0 are free"):
        require_free_memory("a job", 5 * GIB, device)


def test_operands_that_earlier_tests_keep_do_not_make_the_gpu_busy(h100, monkeypatch):
    operands = functools.lru_cache(maxsize=1)(object)
    monkeypatch.setattr(free_memory, "operands", operands, raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((7 - 4 * operands.cache_info().currsize) * GIB, 8 * GIB))
    operands()
    assert free_memory.memory_shortage("a job", 2 * GIB, h100) is None
    assert operands.cache_info().currsize == 1
    assert free_memory.memory_shortage("a job", 5 * GIB, h100) is None
