"""The memory of a transformer, and the time of its training step. Exercises the allocator, autocast and the driver."""

import pytest

from gpuconform.core.finding import equal_count
from gpuconform.measure.readings import ALLOCATOR
from gpuconform.workloads.vram.phi.case import closed_form_parts, meters, models, parts
from gpuconform.workloads.vram.phi.footprint import time_training_step

pytestmark = [pytest.mark.workload("vram", suspect="library"), pytest.mark.alone]


@pytest.mark.over(model=models, part=closed_form_parts)
def test_part_equals_its_closed_form(model, part, footprint, check):
    expected = model.closed_forms(footprint.buffer_bytes)[part]
    check(equal_count(f"closed form of {part}", footprint.bytes_of(part, ALLOCATOR), expected, "bytes"))


@pytest.mark.over(model=models, meter=meters)
def test_memory_returns_to_where_it_began(meter, footprint, check):
    check(equal_count("left after two warm steps", footprint.bytes_of("leftover", meter), 0, "bytes"))


@pytest.mark.over(model=models, part=parts, meter=meters)
def test_memory_is_within_the_baseline(model, part, meter, footprint, gate, check):
    check(gate.memory(model, footprint.bytes_of(part, meter), meter))


@pytest.mark.over(model=models)
def test_latency_is_within_the_baseline(model, device, gate, check):
    check(gate.latency(model, lambda: time_training_step(model, device)))
