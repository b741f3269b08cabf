"""Tiled projections, the network of LVis's size, and networks side by side."""

import numpy as np
import pytest

from gpuconform.core.levels import Level
from gpuconform.workloads.spiking.adaptation import SlowAdaptation
from gpuconform.workloads.spiking.checks import cases
from gpuconform.workloads.spiking.construction import conductance_scale, initial_state
from gpuconform.workloads.spiking.copies import side_by_side
from gpuconform.workloads.spiking.index_lists import pairs_of
from gpuconform.workloads.spiking.lvis import lvis
from gpuconform.workloads.spiking.model.state import HIDDEN
from gpuconform.workloads.spiking.network import LayerSpec, Network, ProjectionSpec, Tiled, bench, pooled

LAYERS = (LayerSpec("A", HIDDEN, 16 * 5, 16), LayerSpec("B", HIDDEN, 4 * 3, 4))
FORWARD = Tiled("A", "B", window=2, taken=3)


def dense(network, values, position):
    """A projection by sender and receiver, with NaN where there is no synapse."""
    pairs = pairs_of(network, network.projections[position])
    table = np.full((pairs.senders, pairs.receivers), np.nan, np.float32)
    table[pairs.sender, pairs.receiver] = values[network.synapses(position)]
    return table


def test_the_network_has_the_size_of_lvis():
    assert (lvis().neuron_count, lvis().synapse_count) == (47_872, 31_326_208)


def test_a_synapse_takes_at_most_48_bytes():
    """All state is counted, each buffer scaled from a small network by what it is over."""
    small, large = lvis(shrink=8), lvis()
    sizes = {name: buffer.nbytes for name, buffer in initial_state(small, seed=0).items()}
    of_synapses = sum(sizes.pop(name) for name in ("w", "tr", "plasticity", "calcium", "targets", "sources"))
    others = sum(sizes.values()) / small.neuron_count * large.neuron_count
    assert of_synapses / small.synapse_count + others / large.synapse_count <= 48


def test_each_neuron_takes_so_many_from_each_of_the_nearest_pools():
    network = Network("toy", LAYERS, (FORWARD,))
    joined = ~np.isnan(dense(network, np.ones(network.synapse_count), 0))
    by_pool = joined.reshape(4, 4, 5, 2, 2, 3).sum(axis=2)
    for row, column, neuron in np.ndindex(2, 2, 3):
        expected = np.zeros((4, 4))
        expected[2 * row : 2 * row + 2, 2 * column : 2 * column + 2] = 3
        assert (by_pool[:, :, row, column, neuron] == expected).all()
    assert (joined[:, 0] != joined[:, 1]).any()
    assert conductance_scale(network, FORWARD) == np.float32(1 / 3)


@pytest.mark.parametrize(
    "back", [Tiled("B", "A", window=2, taken=3), Tiled("B", "A", window=3, taken=2), ProjectionSpec("B", "A")]
)
def test_starting_weights_are_centred_and_mirrored_wherever_there_is_an_image(back):
    network = Network("toy", LAYERS, (FORWARD, back))
    state = initial_state(network, seed=1)
    np.testing.assert_allclose(np.nanmean(dense(network, state["plasticity"]["sw"], 0), axis=0), 0.5, atol=1e-6)
    there, here = dense(network, state["w"], 0), dense(network, state["w"], 1).T
    both = ~np.isnan(there + here)
    assert both.any()
    assert ((there == here) == both).all()


def test_a_tiling_of_all_pairs_starts_and_adapts_as_a_full_projection():
    results = []
    for projection in (Tiled("A", "B", window=4, taken=5), ProjectionSpec("A", "B")):
        network = Network("toy", LAYERS, (projection,))
        state, adaptation = initial_state(network, seed=0), SlowAdaptation(network, seed=0)
        state["plasticity"]["dsw"] = np.random.default_rng(0).normal(size=network.synapse_count)
        adaptation.adapt(state["w"], state["plasticity"])
        results.append([state["w"], state["plasticity"]["sw"], state["plasticity"]["lw"]])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_each_copy_has_its_own_weights_patterns_and_goals():
    one, network = pooled(16), side_by_side(pooled(16), 3)
    for of in (
        lambda network, seed: initial_state(network, seed)["w"],
        lambda network, seed: network.random_patterns(2, seed)[1],
        lambda network, seed: SlowAdaptation(network, seed).goal,
    ):
        copies = of(network, 5).reshape(3, -1)
        assert (copies == [of(one, seed) for seed in (5, 6, 7)]).all()
        assert (copies[0] != copies[1]).any()


def test_cuda_runs_the_invariances_by_default_and_the_largest_networks_at_the_deep_level(h100):
    assert all(source(h100, Level.STANDARD) for source in (cases.invariance_networks, cases.copied_networks))
    assert cases.oversubscribed_networks(h100, Level.DEEP)
    assert {"5x1024", "5x2025", "lvis"} <= {one.id for one in cases.compared_networks(h100, Level.DEEP)}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Network("toy", LAYERS, (Tiled("A", "B", window=5),)), "A has no 5 × 5 pools"),
        (lambda: Network("toy", LAYERS, (Tiled("B", "A", taken=6),)), "pools of 6 neurons"),
        (lambda: Network("toy", (LAYERS[0], LayerSpec("B", HIDDEN, 6, 3)), (FORWARD,)), "square grids"),
        (lambda: Network("toy", (LAYERS[0], LayerSpec("B", HIDDEN, 2**17, 4)), (FORWARD,)), "up to 65,536"),
        (lambda: lvis(shrink=3), "not by 3"),
        (lambda: side_by_side(bench(4), 0), "not 0"),
        (lambda: side_by_side(side_by_side(bench(4), 2), 2), "already"),
        (lambda: side_by_side(lvis(), 100), "the limit is"),
    ],
)
def test_what_cannot_be_built_is_refused(make, problem):
    with pytest.raises(ValueError, match=problem):
        make()
