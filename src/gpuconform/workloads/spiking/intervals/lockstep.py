"""Running an engine in lockstep with the CPU: each launch starts from the CPU's state, and is judged alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.checks.bit_identity import TRIALS, fires_and_learns
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import Buffer, Engine, EngineFactory, HostEngine, State
from gpuconform.workloads.spiking.intervals.matching import OutcomeMatcher, RangeStatistics
from gpuconform.workloads.spiking.intervals.memory import StateBatch
from gpuconform.workloads.spiking.intervals.outcomes import outcomes_of
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, trial_steps
from gpuconform.workloads.spiking.simulation import Simulation

MAX_PENDING_BYTES = 2**26
"""Samples of one launch are judged together once their states reach this size. NumPy is fast only on large arrays."""

MAX_UNDECIDED = 0.01
MAX_LOOSE = 0.5
"""These two fractions are no tolerances. They fail a run whose ranges have grown too wide to prove anything."""


class Sample(NamedTuple):
    """One launch: its place in the run, the state before it, and what the subject and the CPU left."""

    number: int
    when: str
    before: State
    got: State
    cpu: State


class LockstepChecker:
    """Runs launches on an engine, judges them in batches, and keeps the earliest failure."""

    def __init__(self, subject: EngineFactory, reference: Engine, state: State) -> None:
        self._program, self._lanes = reference.program, reference.lanes
        self._engines = [
            _CachingEngine(make(self._program, state, self._lanes), state) for make in (subject, HostEngine)
        ]
        self._pending: dict[str, list[Sample]] = defaultdict(list)
        self._launch_count = 0
        self.failures: list[tuple[int, str]] = []
        self.statistics = RangeStatistics()

    def launch(self, name: str, before: State, when: str) -> None:
        stages = self._program.launches[name].stages
        written = [buffer for stage in stages for buffer in self._program.buffers_written_by(stage)]
        subject, host = self._engines
        got, cpu = subject.after(name, before, before.keys()), host.after(name, before, written)
        # A buffer that the launch must not write is judged only if it changed.
        got = {buffer: values for buffer, values in got.items() if buffer in written or values is not before[buffer]}
        pending = self._pending[name]
        if pending and pending[0].got.keys() != got.keys():
            self._judge(name)
        self._launch_count += 1
        self._pending[name].append(Sample(self._launch_count, when, before, got, cpu))
        if len(self._pending[name]) * sum(values.nbytes for values in before.values()) >= MAX_PENDING_BYTES:
            self._judge(name)

    def finding(self) -> Finding:
        for name in list(self._pending):
            self._judge(name)
        failure = min(self.failures)[1] if self.failures else None
        return Finding("within WGSL's bounds", self.statistics.share, failure)

    def _judge(self, name: str) -> None:
        numbers, whens, *states = zip(*self._pending.pop(name), strict=True)
        before, got, cpu = map(StateBatch, states)
        launch = self._program.launches[name]
        matcher = OutcomeMatcher(outcomes_of(self._program, launch, before, self._lanes), before, got, cpu)
        matcher.add_to(self.statistics)
        if violation := min(matcher.violations(), key=lambda violation: violation.launch, default=None):
            what = f"stage {name}" if launch.stages == (name,) else f"fusion {name} ({', '.join(launch.stages)})"
            self.failures.append((numbers[violation.launch], f"{whens[violation.launch]}, {what}: {violation.text}"))

    def tightness(self) -> Iterator[Finding]:
        """Check that the ranges so far were narrow enough for a fault to fall outside them."""
        statistics = self.statistics
        undecided = statistics.undecided / statistics.thresholds if statistics.thresholds else 1.0
        text = f"{statistics.undecided:,} of {statistics.thresholds:,} thresholds could fall either way"
        yield _at_most("undecided thresholds", undecided, MAX_UNDECIDED, text)
        shares = [(statistics.loose[place] / count, str(place)) for place, count in statistics.reals.items() if count]
        loose, worst = max(shares, default=(1.0, "any field"))
        text = f"half precision would pass for {loose:.0%} of the values of {worst}"
        yield _at_most("loose ranges", loose, MAX_LOOSE, text)


def check_in_lockstep(network: Network, subject: EngineFactory, seed: int, every: int = 1) -> list[Finding]:
    """Judge every stage and fusion in one of `every` cycles of two learning trials, and at the ends of phases."""
    state = initial_state(network, seed)
    simulation = Simulation(network, HostEngine, seed, state)
    checker = LockstepChecker(subject, simulation.engine, state)
    for launch, before, when in sampled_launches(simulation, seed, every):
        checker.launch(launch, before, when)
        if checker.failures:
            break
    finding = checker.finding()
    return [finding] if finding.failure else [finding, *checker.tightness(), fires_and_learns(simulation, state)]


def sampled_launches(simulation: Simulation, seed: int, every: int) -> Iterator[tuple[str, State, str]]:
    """Yield each sampled launch's name, starting state and time. The seed shifts which cycles are taken."""
    if not 1 <= every <= TRIAL_CYCLES:
        raise ValueError(f"one of every 1 to {TRIAL_CYCLES} cycles can be judged, not one of {every}")
    engine, steps, program = simulation.engine, trial_steps(learn=True), simulation.engine.program
    runs = Counter(step.stage.name for step in steps)
    state: State = {}
    for trial, pattern in enumerate(simulation.network.random_patterns(TRIALS, seed)):
        engine.write("pattern", pattern)
        stale, running = set(engine.dtypes), simulation.stepwise(pattern)
        for step in steps:
            cycle, stage = trial * TRIAL_CYCLES + step.cycle, step.stage.name
            if runs[stage] == 1 or (cycle + seed) % every == 0:
                state, stale = state | engine.read_many(stale), set()
                for name, launch in program.launches.items():
                    if launch.stages[0] == stage:
                        yield name, state, f"cycle {cycle} (trial {trial})"
            next(running)
            stale.update(program.buffers_written_by(stage))
        next(running, None)


def _at_most(check: str, share: float, limit: float, text: str) -> Finding:
    failure = f"{text}, so a pass would prove little" if share > limit else None
    return Finding(f"{check}, of {limit:.0%} allowed", share / limit, failure)


class _CachingEngine:
    """An engine with a record of its buffers, so that only those that differ are uploaded."""

    def __init__(self, engine: Engine, state: State) -> None:
        self._engine, self._held = engine, dict(state)

    def after(self, launch: str, before: State, buffers: Collection[str]) -> State:
        """Run a launch from the state `before`. An unchanged buffer comes back as the very array that was given."""
        for name, values in before.items():
            if not _same_bits(values, self._held[name]):
                self._engine.write(name, values)
        self._engine.run(launch)
        after = self._engine.read_many(buffers)
        after = {name: before[name] if _same_bits(values, before[name]) else values for name, values in after.items()}
        self._held = before | after
        return after


def _same_bits(a: Buffer, b: Buffer) -> bool:
    return a is b or np.array_equal(a.view(np.int32), b.view(np.int32))
