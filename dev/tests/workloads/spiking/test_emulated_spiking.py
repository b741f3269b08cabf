"""The generated CUDA with its fused launches, run on the host."""

from types import SimpleNamespace

import emulator
import pytest
import torch

from gpuconform.workloads.spiking.checks.bit_identity import bit_identical
from gpuconform.workloads.spiking.checks.cases import oversubscribe
from gpuconform.workloads.spiking.checks.gather import scatter_equals_gather
from gpuconform.workloads.spiking.checks.invariances import batches_agree, copies_agree, resuming_agrees
from gpuconform.workloads.spiking.checks.volley import volley_sums
from gpuconform.workloads.spiking.copies import side_by_side
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT
from gpuconform.workloads.spiking.network import LayerSpec, Network, Tiled, pooled
from gpuconform.workloads.spiking.schedule import submissions

TILED = Network(
    "tiled",
    (LayerSpec("In", INPUT, 36, 9), LayerSpec("A", HIDDEN, 27, 9), LayerSpec("B", HIDDEN, 12, 4)),
    (
        Tiled("In", "A", window=3, taken=3),
        Tiled("A", "B", window=2, taken=2),
        Tiled("B", "A", window=2, taken=2, relative=0.2),
    ),
)


def failures(findings):
    return [finding.failure for finding in findings if finding.failure]


def test_a_cycle_is_four_launches():
    assert submissions(learn=True, cycles=1)[7] == ("learning_and_gathering", "inhibiting", "firing", "sending")


@pytest.mark.parametrize(("cycles", "ticks"), [(1, [1] * 200), (70, [70, 70, 60]), (199, [199, 1]), (200, [200])])
def test_submissions_divide_the_same_launches_by_cycles(cycles, ticks):
    batches = submissions(learn=True, cycles=cycles)
    assert [batch.count("sending") for batch in batches] == ticks
    assert sum(batches, ()) == submissions(learn=True)[0]


def test_learning_is_bit_identical_to_the_cpu():
    findings = bit_identical(pooled(72), emulator.SpikingEngine, HostEngine, seed=0)
    assert [finding.failure for finding in findings] == [None, None]


def test_a_volley_of_more_spikes_than_blocks_sums_exactly():
    assert not any(finding.failure for finding in volley_sums(emulator.SpikingEngine, seed=0))


def test_more_neurons_than_resident_threads_are_bit_identical_to_the_cpu(monkeypatch):
    small = SimpleNamespace(multi_processor_count=1, max_threads_per_multi_processor=128)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: small)
    copies = oversubscribe(TILED, torch.device("cuda"))
    assert copies.neuron_count == 150
    assert not failures(bit_identical(copies, emulator.SpikingEngine, HostEngine, seed=0))


def test_batches_agree():
    assert not failures(batches_agree(TILED, emulator.SpikingEngine, seed=0))


def test_scatter_equals_gather():
    assert not failures(scatter_equals_gather(TILED, emulator.SpikingEngine, seed=0))


def test_copies_agree():
    assert not failures(copies_agree(side_by_side(TILED, 2), emulator.SpikingEngine, seed=0))


def test_resuming_agrees(tmp_path):
    assert not failures(resuming_agrees(TILED, emulator.SpikingEngine, 0, tmp_path / "snapshot.zip"))
