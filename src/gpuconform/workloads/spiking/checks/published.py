"""Reproducing the values that axon's own tests publish, and a recorded trace.

The values in data/axon.json are from axon/basic_test.go of emer/axon v1.7.9 (BSD-3-Clause).
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.construction import initial_state, inverse_contrast, matrix
from gpuconform.workloads.spiking.engines import EngineFactory
from gpuconform.workloads.spiking.model import learning, phases
from gpuconform.workloads.spiking.model.state import HIDDEN, INPUT, TARGET
from gpuconform.workloads.spiking.network import Inhibition, LayerSpec, Network, ProjectionSpec, bench
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES
from gpuconform.workloads.spiking.simulation import Simulation

DATA = Path(__file__).with_name("data")
TOLERANCE = 1e-6
"""This is the absolute tolerance of axon's own tests."""

UNITS = 4
KINDS = {"Input": INPUT, "Hidden": HIDDEN, "Output": TARGET}


@dataclass(frozen=True)
class Measurement:
    label: str
    got: npt.ArrayLike
    published: npt.ArrayLike
    tolerance: float = TOLERANCE


@dataclass(frozen=True)
class Experiment:
    """One of axon's tests."""

    id: str
    run: Callable[[EngineFactory, Any], Iterator[Measurement]]

    def reproduce(self, engine: EngineFactory) -> list[Finding]:
        values = list(self.run(engine, json.loads((DATA / "axon.json").read_text())[self.id]))
        shares = [np.abs(np.subtract(v.got, v.published, dtype=np.float64)).max() / v.tolerance for v in values]
        shares = [float(np.nan_to_num(share, nan=np.inf, posinf=np.inf)) for share in shares]
        failures = [
            f"{value.label}: got {value.got!s}, published {value.published!s}, {share:.3g} × the bound"
            for value, share in zip(values, shares, strict=True)
            if share > 1
        ]
        return [Finding("published values", max(shares), failures[0] if failures else None)]


def _axon_test_network(units: int = UNITS, inhibition: bool = True, hidden_rl: bool = False) -> Network:
    layers = tuple(
        LayerSpec(
            name, kind, units, inhibition=Inhibition(inhibition, feedback=0.5), rl_on=hidden_rl and kind == HIDDEN
        )
        for name, kind in KINDS.items()
    )
    forward = ProjectionSpec("Input", "Hidden", one_to_one=True, spread=0)
    projections = (
        forward,
        *(() if inhibition else [replace(forward, inhibitory=True, absolute=0.1)]),
        replace(forward, sender="Hidden", receiver="Output"),
        replace(forward, sender="Output", relative=0.2),
    )
    return Network("reference", layers, projections)


def _one_hot(network: Network, unit: int) -> npt.NDArray[np.float32]:
    ones = np.arange(network.layers[0].size) == unit
    return network.pattern(Input=ones, Output=ones)


def _weights(engine: EngineFactory, published: Any) -> Iterator[Measurement]:
    simulation = Simulation(_axon_test_network(), engine)
    plasticity, after = simulation.engine.read("plasticity")[:1], published["after_setting_w"]
    yield Measurement("initial w", simulation.engine.read("w")[0], published["initial"]["w"])
    yield Measurement("initial lw", plasticity["lw"][0], published["initial"]["lw"])
    yield Measurement("sw", plasticity["sw"], after["sw"])
    lw = inverse_contrast(np.float32(after["w"]) / plasticity["sw"])
    yield Measurement("lw after setting w", lw, after["lw"])
    # A weight of zero is recomputed from its linear form, so this runs the engine's own sigmoid.
    plasticity["lw"] = lw
    simulation.engine.write("plasticity", plasticity.repeat(simulation.network.synapse_count))
    simulation.engine.write("w", np.zeros(simulation.network.synapse_count))
    simulation.engine.run(learning.wt_from_dwt.name)
    yield Measurement("w from that lw", simulation.engine.read("w")[0], after["w"])


def _delays(engine: EngineFactory, published: Any) -> Iterator[Measurement]:
    single = _axon_test_network(units=1)
    for delay, expected in zip(published["delays"], published["expected"], strict=True):
        simulation = Simulation(replace(single, projections=(replace(single.projections[0], delay=delay),)), engine)
        sent = lag = np.nan
        for step in simulation.stepwise(_one_hot(single, 0), learn=False):
            if step.stage is phases.tick:
                sent = step.cycle if simulation.neurons("Input")["s"][0] else sent
                if simulation.neurons("Hidden")["ge"][0] > 0:
                    lag = step.cycle - sent
                    break
        yield Measurement(f"cycles until a spike is felt, delay {delay}", lag, expected)


def _activity(network: Network, engine: EngineFactory, published: Any) -> Iterator[Measurement]:
    simulation = Simulation(network, engine)
    readings = {(reading["trial"], reading["after_cycles"]): reading["values"] for reading in published}
    for trial in range(max(readings)[0] + 1):
        for step in simulation.stepwise(_one_hot(network, trial), learn=False):
            expected = readings.get((trial, step.cycle + 1), {}) if step.stage is phases.tick else {}
            for layer, fields in expected.items():
                for field, values in fields.items():
                    label = f"trial {trial}, after {step.cycle + 1} cycles, {layer} {field}"
                    yield Measurement(label, simulation.neurons(layer)[field], values)


def _learning(network: Network, engine: EngineFactory, published: Any) -> Iterator[Measurement]:
    simulation = Simulation(network, engine)
    for trial in range(UNITS):
        for step in simulation.stepwise(_one_hot(network, trial)):
            if step.stage is learning.dwt:
                dw = simulation.engine.read("plasticity")["dw"]
        hidden, output, w = simulation.neurons("Hidden"), simulation.neurons("Output"), simulation.engine.read("w")
        got = {"hidden_rl": hidden["rl"]}
        for layer, neurons in (("hidden", hidden), ("output", output)):
            got |= {f"{layer}_l_p": neurons["l_p"][trial], f"{layer}_l_d": neurons["l_d"][trial]}
        for position, name in enumerate(("input_hidden", "hidden_output")):
            got |= {f"{name}_{k}": matrix(network, v, position)[0, trial] for k, v in (("dw", dw), ("w", w))}
        for name, values in published.items():
            # dw is proportional to rl, so where rl makes it tiny the bound shrinks with it.
            scaled = name == "input_hidden_dw" and "hidden_rl" in published
            scale = published["hidden_rl"][trial][trial] if scaled else 1.0
            yield Measurement(f"trial {trial}, {name}", got[name], values[trial], TOLERANCE * scale)


EXPERIMENTS = (
    Experiment("weights", _weights),
    Experiment("delays", _delays),
    Experiment("activity", partial(_activity, _axon_test_network())),
    Experiment("inhibitory_projection", partial(_activity, _axon_test_network(inhibition=False))),
    Experiment("learning", partial(_learning, _axon_test_network())),
    Experiment("learning_rate", partial(_learning, _axon_test_network(hidden_rl=True))),
)


def reproduce_trace(engine: EngineFactory) -> list[Finding]:
    """Compare four learning trials of the 5 × 25 network with a recording of an independent NumPy implementation."""
    network = bench(25)
    with np.load(DATA / "trace.npz") as file:
        trace = dict(file)
    state = initial_state(network, seed=0)
    # The trace orders synapses by receiver, and the engines by sender.
    state["w"][:] = trace["initial_w"].mT.ravel()
    for field in ("lw", "sw"):
        state["plasticity"][field] = trace[f"initial_{field}"].mT.ravel()
    simulation, spikes, voltages = Simulation(network, engine, state=state), [], []
    for inputs, targets in zip(trace["inputs"], trace["targets"], strict=True):
        simulation.trial(network.pattern(Input=inputs, Output=targets))
        spikes.append(simulation.spikes())
        voltages.append(simulation.engine.read("neurons")["v"])
    final_w = simulation.engine.read("w").reshape(trace["final_w"].shape).mT
    assert len(trace["spikes"]) == len(spikes) * TRIAL_CYCLES
    return [
        _same_bits("spikes", np.concatenate(spikes), trace["spikes"], ("cycle", "neuron")),
        _same_bits("v", np.stack(voltages), trace["v_after_trial"], ("trial", "neuron")),
        _same_bits("w", final_w, trace["final_w"], ("projection", "receiver", "sender")),
    ]


def _same_bits(field: str, got: npt.NDArray[Any], recorded: npt.NDArray[Any], axes: tuple[str, ...]) -> Finding:
    differing = np.argwhere(got.astype(np.float32).view(np.int32) != recorded.astype(np.float32).view(np.int32))
    if not len(differing):
        return Finding(f"trace of {field}")
    first = tuple(differing[0])
    where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, first, strict=True))
    failure = f"first differs at {where}: got {got[first]!s}, recorded {recorded[first]!s}; {len(differing):,} differ"
    return Finding(f"trace of {field}", failure=failure)
