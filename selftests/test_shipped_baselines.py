"""The committed baselines fit the suite as it is now, which CI can check without a GPU."""

import itertools

from gpuconform.ceilings.cases import ceilings
from gpuconform.conv import layers
from gpuconform.conv import subjects as conv
from gpuconform.levels import Level
from gpuconform.measure.readings import ALLOCATOR, NVML, Timing
from gpuconform.qgemm import projections
from gpuconform.qgemm import subjects as qgemm
from gpuconform.results.baseline import expected_of, stored_entries
from gpuconform.results.gate import MIB, Gate
from gpuconform.results.latency import smallest_change_us
from gpuconform.spiking.cases import timed_networks
from gpuconform.vram import case as vram
from gpuconform.vram import jobs


def test_the_h100_has_a_current_entry_for_every_measuring_test_and_no_other(root, h100):
    on, wanted = (h100, Level.STANDARD), {}

    def record(workload, *parameters, measure):
        gate = Gate(workload, "-".join(getattr(p, "id", p) for p in parameters), h100, {}, "", recording=True)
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
    for subject, case in itertools.product(qgemm.entry_point(*on), projections.timed_projections(*on)):
        record_latency("qgemm", subject, case)
    record_latency("spiking", *timed_networks(*on))
    record_latency("vram", *vram.models(*on))
    for model, part, meter in itertools.product(vram.models(*on), vram.parts(*on), vram.meters(*on)):
        record("vram", model, part, meter, measure=lambda gate, model=model, meter=meter: gate.memory(model, 0, meter))
    phases = [(ALLOCATOR, *one) for one in itertools.product(jobs.jobs(*on), jobs.phases(*on)) if jobs.has_phase(*one)]
    shares = itertools.product([NVML], jobs.long_jobs(*on), jobs.loadings(*on), jobs.driver_parts(*on))
    for meter, job, *rest in (*phases, *shares):
        record("vram", job, *rest, measure=lambda gate, job=job, meter=meter: gate.memory(job, 0, meter))

    assert {
        key: entry.case_hash for key, entry in stored_entries([root / "baselines"], h100.hardware).items()
    } == wanted


def test_every_entry_would_catch_20_percent_or_64_mib(root, h100):
    expected = expected_of([root / "baselines"], h100)
    assert expected
    for key, one in expected.items():
        if one.entry.unit == "us":
            assert smallest_change_us(one, tests=len(expected)) < one.entry.value / 6, key
        else:
            assert one.entry.tolerance < 64 * MIB, key
