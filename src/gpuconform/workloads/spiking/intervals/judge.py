"""Running an engine in lock step with the CPU: each launch starts from the CPU's state, and is judged alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gpuconform.core.finding import Finding
from gpuconform.workloads.spiking.checks.lockstep import TRIALS, alive
from gpuconform.workloads.spiking.construction import initial_state
from gpuconform.workloads.spiking.engines import Buffer, Engine, EngineFactory, HostEngine, State
from gpuconform.workloads.spiking.intervals.memory import Stack
from gpuconform.workloads.spiking.intervals.outcomes import outcomes_of
from gpuconform.workloads.spiking.intervals.verdict import Tally, Verdict
from gpuconform.workloads.spiking.network import Network
from gpuconform.workloads.spiking.schedule import TRIAL_CYCLES, trial_steps
from gpuconform.workloads.spiking.simulation import Simulation

BYTES_AT_A_TIME = 2**26
"""Of the states that wait for one launch's judgement. NumPy is quick only on many threads at once."""

MAX_UNDECIDED = 0.01
MAX_LOOSE = 0.5
"""These two admit no value. They fail a run whose ranges have grown too wide to prove anything."""


class Sample(NamedTuple):
    turn: int
    when: str
    before: State
    got: State
    cpu: State


class Judge:
    """Collects launches of one engine, and keeps the earliest failure."""

    def __init__(self, subject: EngineFactory, reference: Engine, state: State) -> None:
        self._program, self._lanes = reference.program, reference.lanes
        self._engines = [_Follower(make(self._program, state, self._lanes), state) for make in (subject, HostEngine)]
        self._waiting: dict[str, list[Sample]] = defaultdict(list)
        self._turn = 0
        self.failures: list[tuple[int, str]] = []
        self.tally = Tally()

    def launch(self, name: str, before: State, when: str) -> None:
        stages = self._program.launches[name].stages
        written = [buffer for stage in stages for buffer in self._program.buffers_written_by(stage)]
        subject, twin = self._engines
        got, cpu = subject.after(name, before, before.keys()), twin.after(name, before, written)
        # A buffer that it should have left alone is judged only if it did not.
        got = {buffer: values for buffer, values in got.items() if buffer in written or values is not before[buffer]}
        waiting = self._waiting[name]
        if waiting and waiting[0].got.keys() != got.keys():
            self._judge(name)
        self._turn += 1
        self._waiting[name].append(Sample(self._turn, when, before, got, cpu))
        if len(self._waiting[name]) * sum(values.nbytes for values in before.values()) >= BYTES_AT_A_TIME:
            self._judge(name)

    def finding(self) -> Finding:
        for name in list(self._waiting):
            self._judge(name)
        failure = min(self.failures)[1] if self.failures else None
        return Finding("within WGSL's bounds", self.tally.share, failure)

    def _judge(self, name: str) -> None:
        turns, whens, *states = zip(*self._waiting.pop(name), strict=True)
        before, got, cpu = map(Stack, states)
        launch = self._program.launches[name]
        verdict = Verdict(outcomes_of(self._program, launch, before, self._lanes), before, got, cpu)
        verdict.add_to(self.tally)
        if miss := min(verdict.misses(), key=lambda miss: miss.launch, default=None):
            what = f"stage {name}" if launch.stages == (name,) else f"fusion {name} ({', '.join(launch.stages)})"
            self.failures.append((turns[miss.launch], f"{whens[miss.launch]}, {what}: {miss.text}"))

    def sharpness(self) -> Iterator[Finding]:
        """Whether what has been judged could have failed."""
        tally = self.tally
        undecided = tally.undecided / tally.thresholds if tally.thresholds else 1.0
        text = f"{tally.undecided:,} of {tally.thresholds:,} thresholds could fall either way"
        yield _at_most("undecided thresholds", undecided, MAX_UNDECIDED, text)
        shares = [(tally.loose[place] / count, str(place)) for place, count in tally.reals.items() if count]
        loose, worst = max(shares, default=(1.0, "any field"))
        text = f"half precision would pass for {loose:.0%} of the values of {worst}"
        yield _at_most("loose ranges", loose, MAX_LOOSE, text)


def check_in_lockstep(network: Network, subject: EngineFactory, seed: int, every: int = 1) -> list[Finding]:
    """Judge every stage and fusion in one of `every` cycles of two learning trials, and at the ends of phases."""
    state = initial_state(network, seed)
    simulation = Simulation(network, HostEngine, seed, state)
    judge = Judge(subject, simulation.engine, state)
    for launch, before, when in sampled_launches(simulation, seed, every):
        judge.launch(launch, before, when)
        if judge.failures:
            break
    finding = judge.finding()
    return [finding] if finding.failure else [finding, *judge.sharpness(), alive(simulation, state)]


def sampled_launches(simulation: Simulation, seed: int, every: int) -> Iterator[tuple[str, State, str]]:
    """Each with the state that it starts from. The seed decides which cycles are taken."""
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


class _Follower:
    """An engine, and what it is known to hold, so that only what differs is sent to it."""

    def __init__(self, engine: Engine, state: State) -> None:
        self._engine, self._held = engine, dict(state)

    def after(self, launch: str, before: State, buffers: Collection[str]) -> State:
        """A buffer that is unchanged comes back as the very array that was given."""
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
