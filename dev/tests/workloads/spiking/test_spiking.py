"""The parts of the spiking model that the published values and the trace do not reach, and the comparison."""

from dataclasses import replace

import numpy as np
import pytest

from gpuconform.workloads.spiking.adaptation import SlowAdaptation
from gpuconform.workloads.spiking.checks.bit_identity import bit_identical, fires_and_learns
from gpuconform.workloads.spiking.checks.gather import scatter_equals_gather
from gpuconform.workloads.spiking.checks.invariances import batches_agree, copies_agree, resuming_agrees
from gpuconform.workloads.spiking.checks.memory import holds_only_its_state
from gpuconform.workloads.spiking.checks.published import EXPERIMENTS, reproduce_trace
from gpuconform.workloads.spiking.checks.volley import volley_sums
from gpuconform.workloads.spiking.construction import conductance_scale, contrast, initial_state, matrix
from gpuconform.workloads.spiking.copies import side_by_side
from gpuconform.workloads.spiking.engines import HostEngine
from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT
from gpuconform.workloads.spiking.network import Inhibition, LayerSpec, Network, ProjectionSpec, bench, pooled
from gpuconform.workloads.spiking.simulation import Simulation


def faulty(stage, nth, buffer, field, index, bit=1):
    """Make an engine that flips one bit of one field after the n-th run of a stage."""

    class Faulty(HostEngine):
        runs = 0

        def run(self, launch):
            for one in self.program.launches[launch].stages:
                super().run(one)
                self.runs += one == stage
                if one == stage and self.runs == nth:
                    values = self.read(buffer)
                    (values[field] if field else values)[index : index + 1].view(np.int32)[:] ^= bit
                    self.write(buffer, values)

    return Faulty


def with_all(network, part, **changes):
    return replace(network, **{part: tuple(replace(one, **changes) for one in getattr(network, part))})


def inhibition_from(layers, e_ext):
    """The pools after one cycle in which nothing but a clamp drives the neurons."""
    network = Network("toy", layers, ())
    state = initial_state(network, seed=0)
    state["neurons"]["e_ext"] = e_ext
    simulation = Simulation(network, HostEngine, state=state)
    simulation.engine.submit(("gather_spikes", "lay_gi", "between_gi", "pool_gi"))
    return simulation


def test_the_benchmark_has_the_published_size():
    assert (bench(1024).neuron_count, bench(1024).synapse_count) == (5120, 7_340_032)
    assert bench(2025).synapse_count == bench(2048).synapse_count == 28_704_375


@pytest.mark.parametrize(("layer_on", "expected"), [(True, [0.5, 2, 0.5]), (False, [0, 2, 0])])
def test_a_sub_pool_inhibits_by_its_own_mean_but_no_less_than_its_layer(layer_on, expected):
    layer = LayerSpec("A", HIDDEN, 4, 2, inhibition=Inhibition(layer_on), sub_pool_inhibition=Inhibition(gain=2))
    simulation = inhibition_from((layer,), e_ext=[1, 1, 0, 0])
    assert list(simulation.engine.read("pools")["g"]) == expected
    simulation.engine.run("cycle")
    assert list(simulation.neurons("A")["gi"]) == [expected[1]] * 2 + [expected[2]] * 2


def test_a_rival_raises_inhibition_but_not_along_a_chain():
    layers = (
        LayerSpec("A", HIDDEN, 1),
        LayerSpec("B", HIDDEN, 1, rivals=("A",)),
        LayerSpec("C", HIDDEN, 1, rivals=("B",)),
    )
    assert list(inhibition_from(layers, e_ext=[0.75, 0.5, 0.25]).engine.read("pools")["g"]) == [0.75, 0.75, 0.5]


def test_a_large_pool_does_not_overflow():
    assert inhibition_from((LayerSpec("A", HIDDEN, 2048),), e_ext=100).engine.read("pools")["g"][0] == 100


def test_an_overflowing_ring_is_an_error():
    layers = (LayerSpec("In", INPUT, 2, nominal=1), LayerSpec("Out", HIDDEN, 1))
    network = Network("toy", layers, (ProjectionSpec("In", "Out", absolute=400, spread=0),))
    with pytest.raises(OverflowError, match="below 128"):
        Simulation(network, HostEngine).trial(network.pattern(In=1))


def test_conductance_is_scaled_by_expected_activity_and_by_the_other_projections():
    network = bench(1024)
    scales = [conductance_scale(network, p) for p in network.projections[:3]]
    np.testing.assert_allclose(scales, np.array([1, 1, 0.2]) / 82 / 1.2, rtol=3e-7)


def test_starting_weights_are_centred_and_symmetric():
    network = bench(100)
    state = initial_state(network, seed=3)
    w, sw, lw = state["w"], state["plasticity"]["sw"], state["plasticity"]["lw"]
    np.testing.assert_allclose(matrix(network, sw, 1).mean(axis=0), 0.5, atol=1e-6)
    np.testing.assert_allclose(w, sw * contrast(lw), atol=1e-6)
    assert (matrix(network, sw, 5) == 0.5).all()
    assert 0.25 <= matrix(network, w, 5).min() < 0.26
    for field in (w, sw, lw):
        assert (matrix(network, field, 2) == matrix(network, field, 1).T).all()


def test_slow_adaptation_on_a_case_worked_by_hand():
    layers = (LayerSpec("In", INPUT, 2), LayerSpec("H", HIDDEN, 2))
    network = Network("toy", layers, (ProjectionSpec("In", "H", spread=0),))
    state, adaptation = initial_state(network, seed=0), SlowAdaptation(network, seed=0)
    adaptation.goal[2:], adaptation.average[2:] = [0.5, 2], [0.1, 0.1]
    state["neurons"]["act_m"][2:], state["neurons"]["s_p"][2:] = [0.5, 0.1], [1, 0]
    adaptation.record_trial(state["neurons"])
    np.testing.assert_allclose([adaptation.average[2:], adaptation.goal[2:]], [[0.12, 0.1], [0.51, 1.99]], atol=1e-6)

    state["plasticity"]["dsw"] = [1, 0, -1, 0]
    adaptation.adapt(state["w"], state["plasticity"])
    np.testing.assert_allclose(state["plasticity"]["sw"], [0.53, 0.5, 0.47, 0.5], atol=1e-6)
    assert state["plasticity"]["lw"][1] == pytest.approx(0.5 + 0.5 * 0.005 * (1.99 - 0.1 / 0.11) * 0.5, abs=1e-6)
    assert state["w"][0] < 0.5 < state["w"][1]
    assert not state["plasticity"]["dsw"].any()


def test_structural_weights_move_on_the_hundredth_learning_trial():
    network = bench(16)
    simulation, (pattern,) = Simulation(network, HostEngine), network.random_patterns(1, seed=0)
    start = simulation.engine.read("plasticity")["sw"]
    for _ in range(99):
        simulation.trial(pattern)
    assert (simulation.engine.read("plasticity")["sw"] == start).all()
    simulation.trial(pattern)
    assert (simulation.engine.read("plasticity")["sw"] != start).any()
    assert simulation.score("Output") > 0.9


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (("cycle", 38, "neurons", "k_slow", 61), "cycle 37 (trial 0), stage cycle: field neurons.k_slow, index 61"),
        (("lay_gi", 251, "pools", "ss_f", 2, 1 << 20), "cycle 250 (trial 1), stage lay_gi: field pools.ss_f, index 2"),
        (("wt_from_dwt", 1, "w", None, 700), "cycle 200 (trial 0), stage wt_from_dwt: field w, index 700"),
    ],
)
def test_a_mismatch_names_the_first_cycle_stage_field_and_index(fault, named):
    (finding,) = bit_identical(bench(25), faulty(*fault), HostEngine, seed=0)
    assert named in finding.failure


def test_a_fault_that_does_not_repeat_still_fails():
    (finding,) = bit_identical(bench(25), engines_in_turn(faulty("wt_from_dwt", 1, "w", None, 7)), HostEngine, seed=0)
    assert "field w, index 7" in finding.failure
    assert "comes and goes" in finding.failure


def test_the_trace_and_the_published_values_notice_a_fault():
    assert any(finding.failure for finding in reproduce_trace(faulty("wt_from_dwt", 4, "w", None, 9)))
    (finding,) = EXPERIMENTS[2].reproduce(faulty("cycle", 50, "neurons", "ge", 4, 1 << 7))
    assert "after 50 cycles, Hidden ge" in finding.failure


def engines_in_turn(*makers):
    """Return a factory that uses each of these once, and makes sound engines from then on."""
    remaining = iter(makers)
    return lambda *arguments: next(remaining, HostEngine)(*arguments)


def test_a_fault_at_one_batch_size_is_noticed():
    engine = engines_in_turn(HostEngine, HostEngine, faulty("wt_from_dwt", 2, "w", None, 7))
    assert [f.check for f in batches_agree(bench(16), engine, seed=0) if f.failure] == ["in batches of 10"]


def test_a_wrong_sum_is_noticed_by_the_gather():
    (finding,) = scatter_equals_gather(bench(16), faulty("send_spike", 31, "rings", None, 5), seed=0)
    assert "Input to Hidden1, cycle 30, receiver 5" in finding.failure


def test_a_silent_sender_is_no_pass_of_the_gather():
    muted = with_all(bench(16), "projections", absolute=0)
    assert "nothing was sent" in scatter_equals_gather(muted, HostEngine, seed=0)[0].failure


def test_a_fault_in_the_last_copy_is_noticed():
    network = side_by_side(bench(16), 3)
    engine = engines_in_turn(faulty("wt_from_dwt", 2, "w", None, network.synapse_count - 1))
    assert "network 2 of 3: field w, index 1791" in copies_agree(network, engine, seed=0)[0].failure


def test_a_fault_after_resuming_is_noticed(tmp_path):
    engine = engines_in_turn(*[HostEngine] * 4, faulty("wt_from_dwt", 1, "w", None, 7))
    assert "field w, index 7" in resuming_agrees(bench(16), engine, 0, tmp_path / "snapshot.zip")[0].failure


def test_a_wrong_last_entry_of_a_full_spike_list_is_noticed():
    findings = volley_sums(faulty("send_spike", 1, "spiking", None, 3071), seed=0)
    assert [finding.check for finding in findings if finding.failure] == ["spike list, sorted"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_network_whose_state_is_not_finite_proves_nothing(bad):
    state = initial_state(bench(16), 0)
    state["neurons"]["v"][3] = bad
    assert (
        "NaN or infinity in neurons.v" in fires_and_learns(Simulation(bench(16), HostEngine, 0, state), state).failure
    )


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("projections", {"absolute": 0}, "silent"),
        ("projections", {"lrate": 0}, "no weight changed"),
        ("layers", {"inhibition": Inhibition(on=False)}, "runs away"),
    ],
)
def test_a_network_that_is_silent_frozen_or_uninhibited_proves_nothing(part, changes, words):
    assert words in bit_identical(with_all(bench(25), part, **changes), HostEngine, HostEngine, seed=0)[1].failure


@pytest.mark.parametrize("network", [bench(25), pooled(72)], ids=lambda network: network.id)
def test_the_smallest_networks_fire_and_learn_whatever_the_seed(network):
    for seed in range(1, 9):
        assert not any(finding.failure for finding in bit_identical(network, HostEngine, HostEngine, seed))


def test_resuming_across_an_adaptation_that_does_nothing_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(SlowAdaptation, "adapt", lambda *arguments: None)
    findings = resuming_agrees(bench(16), HostEngine, 0, tmp_path / "snapshot.zip")
    assert [finding.check for finding in findings if finding.failure] == ["adapts"]


def test_an_engine_that_copies_its_weights_in_each_trial_fails_the_memory_check(cpu, monkeypatch):
    def submit(engine, launches):
        engine.words["w"].clone()

    monkeypatch.setattr(HostEngine, "submit", submit)
    assert [bool(finding.failure) for finding in holds_only_its_state(bench(25), cpu)] == [False, True]


@pytest.mark.parametrize(
    ("layer", "projection", "problem"),
    [
        ({"sub_pools": 3}, {}, "equal pools"),
        ({"rivals": ("C",)}, {}, "no layer 'C'"),
        ({}, {"one_to_one": True}, "unequal layers"),
        ({"size": 2**30}, {}, "the limit is"),
    ],
)
def test_a_network_that_would_index_out_of_range_is_refused(layer, projection, problem):
    layers = (replace(LayerSpec("A", INPUT, 4), **layer), LayerSpec("B", HIDDEN, 2))
    with pytest.raises(ValueError, match=problem):
        Network("toy", layers, (ProjectionSpec("A", "B", **projection),))
