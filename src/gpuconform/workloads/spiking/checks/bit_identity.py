"""Running one network on two engines, and finding the first bit in which they differ."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import Buffer, Engine, EngineFactory, State, TorchEngine
from gpuconform.workloads.spiking.model.state import HIDDEN, UNORDERED
from gpuconform.workloads.spiking.network import Network, Pattern
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES
from gpuconform.workloads.spiking.simulation import Simulation

TRIALS = 2
RUNAWAY_HZ = 50
"""A hidden layer whose mean rate reaches this has lost its inhibition. Sound ones fire several times more slowly."""

SYNAPSE_BUFFERS = ("w", "tr", "plasticity", "calcium")
FLOAT_BUFFERS = ("neurons", "pools", "w")
"""A value that is not finite anywhere else in the state reaches one of these."""

LARGE_BUFFERS = (*SYNAPSE_BUFFERS, "targets", "sources", "raster")
"""The search for the first difference compares these only after the stages that write them."""


def bit_identical(network: Network, subject: EngineFactory, reference: EngineFactory, seed: int) -> list[Finding]:
    """Compare all state, spikes included, after each of two learning trials from one starting state."""
    state, patterns = initial_state(network, seed), network.random_patterns(TRIALS, seed)
    got, expected = (Simulation(network, engine, seed, state) for engine in (subject, reference))
    for trial, pattern in enumerate(patterns):
        expected.trial(pattern)
        # The count of overflows is state too, and the comparison says where it began.
        with contextlib.suppress(OverflowError):
            got.trial(pattern)
        if found := state_difference(got, expected, state):
            replay = (Simulation(network, engine, seed, state) for engine in (subject, reference))
            failure = _first_difference(*replay, patterns=patterns[: trial + 1]) or (
                f"after trial {trial}, {found}. A replay stage by stage agreed throughout, "
                "so the fault comes and goes, as with a race or failing hardware, or needs fused launches"
            )
            return [Finding("bit-identical", failure=failure)]
    return [Finding("bit-identical"), fires_and_learns(expected, state)]


def _first_difference(got: Simulation, expected: Simulation, *, patterns: Sequence[Pattern]) -> str | None:
    small = [name for name in expected.engine.dtypes if name not in LARGE_BUFFERS]
    for trial, pattern in enumerate(patterns):
        for step, _ in zip(got.stepwise(pattern), expected.stepwise(pattern), strict=True):
            written = expected.engine.program.buffers_written_by(step.stage.name)
            if found := state_difference(got, expected, dict.fromkeys([*written, *small])):
                cycle = trial * TRIAL_CYCLES + step.cycle
                return f"first difference in cycle {cycle} (trial {trial}), stage {step.stage.name}: {found}"
    return None


def state_difference(got: Simulation, expected: Simulation, buffers: Iterable[str]) -> str | None:
    """Describe the first of these buffers in which two simulations differ, if any."""
    for name in (name for name in buffers if name not in UNORDERED):
        if not _same_words(got.engine, expected.engine, name):
            found = buffer_difference(name, got.engine.read(name), expected.engine.read(name))
            return found or f"{name} differed, and agreed when it was read again"
    return None


def buffer_difference(name: str, got: Buffer, expected: Buffer) -> str | None:
    """Describe the first word in which two buffers differ, if any."""
    differing = np.flatnonzero(got.view(np.int32) != expected.view(np.int32))
    if not len(differing):
        return None
    fields = got.dtype.names or ()
    index, position = divmod(int(differing[0]), len(fields) or 1)
    pair = [values[index][fields[position]] if fields else values[index] for values in (got, expected)]
    shown = [f"{value!s} (0x{value.view(np.uint32):08x})" for value in pair]
    return (
        f"field {name}{f'.{fields[position]}' if fields else ''}, index {index}: got {shown[0]}, "
        f"reference {shown[1]}; {len(differing):,} values of {name} differ"
    )


def _same_words(got: Engine, expected: Engine, name: str) -> bool:
    """Compare one buffer of two engines, without copies if the engines hold tensors."""
    words = [
        engine.words[name] if isinstance(engine, TorchEngine) else torch.from_numpy(engine.read(name).view(np.int32))
        for engine in (got, expected)
    ]
    return torch.equal(words[0], words[1].to(words[0].device))


def fires_and_learns(simulation: Simulation, start: State) -> Finding:
    """Check that a comparison was worth making: two silent networks would agree too, as would two full of NaN."""
    if not_finite := _not_finite(simulation.engine.read_many(FLOAT_BUFFERS)):
        return Finding("fires and learns", failure=f"NaN or infinity in {', '.join(not_finite)}")
    rates = simulation.rates_hz()
    hidden = [rates[layer.name] for layer in simulation.network.layers if layer.kind == HIDDEN]
    learned = (simulation.engine.read("w") != start["w"]).any()
    problems = {
        "a layer is silent": min(rates.values()) == 0,
        "a hidden layer runs away": max(hidden) >= RUNAWAY_HZ,
        "no weight changed": not learned,
    }
    found = " and ".join(problem for problem, present in problems.items() if present)
    shown = ", ".join(f"{name} {rate:.1f} Hz" for name, rate in rates.items())
    return Finding("fires and learns", failure=f"{found}: {shown}" if found else None)


def _not_finite(state: State) -> list[str]:
    """List the fields that hold NaN or infinity."""
    return [
        f"{name}.{field}" if field else name
        for name, values in state.items()
        for field in values.dtype.names or ("",)
        if not np.isfinite(values[field] if field else values).all()
    ]
