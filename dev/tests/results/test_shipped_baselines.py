"""The committed baselines fit the suite as it is now, which CI can check without a GPU."""

import itertools
from pathlib import Path

import pytest

from gpuconform.built_in import qgemm_entry_point
from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device, Hardware
from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.operators.conv2d import layers
from gpuconform.operators.conv2d import subjects as conv
from gpuconform.operators.quantized_gemm import projections
from gpuconform.operators.quantized_gemm import subjects as qgemm
from gpuconform.results.baselines.gate import MIB, Gate
from gpuconform.results.baselines.latency import smallest_change_us
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.baselines.storage import expected_entries, merge_into, read_baseline
from gpuconform.workloads.ceilings.cases import ceilings
from gpuconform.workloads.language import cases as language
from gpuconform.workloads.spiking.checks.cases import timed_networks
from gpuconform.workloads.vram.phi import case as vram
from gpuconform.workloads.vram.validation import jobs

FILES = map(read_baseline, sorted((Path(__file__).parents[3] / "baselines").glob("*.json")))
MODELS = [stored for stored in FILES if not stored.card]
SHIPPED = [stored for stored in MODELS if any(source.shipped for source in stored.provenance.values())]
ARCHITECTURES = {"NVIDIA H100 80GB HBM3": "sm_90", "NVIDIA H200": "sm_90"}
WITH_THE_DEEP_LEVEL = ("NVIDIA H100 80GB HBM3",)
GATED_WORKLOADS = ("conv/", "qgemm/", "ceilings/", "spiking/", "vram/")
MIN_COVERAGE = 0.9
"""A refresh and `baseline ship` leave out the few entries that are noisy."""

each_shipped = pytest.mark.parametrize("stored", SHIPPED, ids=lambda stored: str(stored.hardware))


def card_of(stored):
    return Device("cuda", stored.hardware, 0, "GPU-0", ARCHITECTURES[stored.hardware.model])


def test_the_files_of_our_cards_are_marked_as_shipped():
    """Otherwise they count as the user's own, and every other card ends with exit code 6."""
    ours = [stored for stored in MODELS if stored.hardware.model in ARCHITECTURES]
    assert ours
    for stored in ours:
        assert all(source.shipped for source in stored.provenance.values()), "run `gpuconform baseline ship FILE`"


def test_a_card_that_none_is_of_misses_no_baseline(tmp_path):
    for stored in SHIPPED:
        merge_into(tmp_path, stored)
    card = Device("cuda", Hardware("Tesla T4", None, 70), 0, "GPU-0", "sm_75")
    assert not DeviceBaselines([tmp_path], card, {}).why_missing(next(iter(SHIPPED[0].entries))).required


def measured_at(card, level):
    """Map the key of each measurement to the hash of its case."""
    on, wanted = (card, level), {}

    def record(workload, *parameters, measure):
        gate = Gate(workload, "-".join(getattr(p, "id", p) for p in parameters), card, {}, "", recording=True)
        measure(gate)
        wanted[gate.measurement.key] = gate.measurement.case_hash

    def record_latency(workload, *parameters):
        record(workload, *parameters, measure=lambda gate: gate.latency(parameters[-1], lambda: Timing((1.0,))))

    for workload, subjects, cases in (("conv", conv, layers), ("qgemm", qgemm, projections)):
        for subject, case in itertools.product(subjects.timed_subjects(*on), cases.timed_cases(*on)):
            if subject.built_in and not (subject.supports and subject.supports(case)):
                record_latency(workload, subject, case)
    for ceiling in ceilings(*on):
        record_latency("ceilings", ceiling)
    for subject, case in itertools.product(qgemm_entry_point(*on), projections.timed_projections(*on)):
        record_latency("qgemm", subject, case)
    record_latency("spiking", *timed_networks(*on))
    record_latency("vram", *vram.models(*on))
    for model, part, meter in itertools.product(vram.models(*on), vram.parts(*on), vram.meters(*on)):
        record("vram", model, part, meter, measure=lambda gate, model=model, meter=meter: gate.memory(model, 0, meter))
    phases = [(ALLOCATOR, *one) for one in itertools.product(jobs.jobs(*on), jobs.phases(*on)) if jobs.has_phase(*one)]
    shares = itertools.product([NVML], jobs.long_jobs(*on), jobs.loadings(*on), jobs.driver_parts(*on))
    for meter, job, *rest in (*phases, *shares):
        record("vram", job, *rest, measure=lambda gate, job=job, meter=meter: gate.memory(job, 0, meter))

    for subject, case in itertools.product(language.timed_subjects(*on), language.timed_cases(*on)):
        if subject.built_in and language.belongs(subject, case) and case.is_taken_by(subject):
            timed = case.of(subject)
            record(
                subject.operator, subject, case, measure=lambda gate, c=timed: gate.latency(c, lambda: Timing((1.0,)))
            )
    return wanted


@each_shipped
def test_every_entry_is_of_a_current_test_and_few_tests_have_none(stored):
    hashes = {key: entry.case_hash for key, entry in stored.entries.items()}
    standard, deep = (measured_at(card_of(stored), level) for level in (Level.STANDARD, Level.DEEP))
    assert hashes == {key: deep.get(key) for key in hashes}
    for wanted in (standard, deep) if stored.hardware.model in WITH_THE_DEEP_LEVEL else (standard,):
        assert len(hashes.keys() & wanted) >= MIN_COVERAGE * len(wanted)
    for kind in {key.rpartition("/")[0] for key in standard if key.startswith(GATED_WORKLOADS)}:
        assert any(key.startswith(kind) for key in hashes), kind


@each_shipped
def test_every_entry_would_catch_20_percent_or_64_mib(root, stored):
    expected = expected_entries([root / "baselines"], card_of(stored))
    assert expected
    for key, one in expected.items():
        if one.entry.unit == "us":
            assert smallest_change_us(one, tests=len(expected)) < one.entry.value / 6, key
        else:
            assert one.entry.tolerance < 64 * MIB, key
