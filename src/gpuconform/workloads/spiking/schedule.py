"""The order of stages in a trial, and the program that they make up."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from gpuconform.workloads.spiking.model import inhibition, learning, neuron, phases, spikes
from gpuconform.workloads.spiking.translate.parse import parse
from gpuconform.workloads.spiking.translate.program import Program
from gpuconform.workloads.spiking.translate.subset import Fusion, Order, Stage

TRIAL_CYCLES = neuron.TRIAL_CYCLES
MINUS_CYCLES = 150

INHIBITING = (inhibition.lay_gi, inhibition.between_gi, inhibition.pool_gi, spikes.clear_volley)
FIRING = (neuron.cycle, spikes.list_spikes)
SYNAPTIC_CALCIUM = (learning.syn_ca_send, learning.syn_ca_recv)
FUSIONS = (
    Fusion("inhibiting", Order.ONE_BLOCK, INHIBITING),
    Fusion("firing", Order.BY_INDEX, FIRING),
    Fusion("sending", Order.ANY, (spikes.send_spike, phases.tick)),
    Fusion("learning_and_gathering", Order.ANY, (*SYNAPTIC_CALCIUM, spikes.gather_spikes)),
)
"""These fusions make a cycle four launches. No neuron waits for its synapses' calcium, so that runs into the next."""


@dataclass(frozen=True)
class TrialStep:
    """One run of a stage over the whole network, after `cycle` cycles of the trial."""

    stage: Stage
    cycle: int


@functools.cache
def trial_steps(learn: bool) -> tuple[TrialStep, ...]:
    """List a trial's steps. The network gives its own answer in the minus phase; the plus phase clamps its targets."""
    calcium = SYNAPTIC_CALCIUM if learn else ()
    each_cycle = (spikes.gather_spikes, *INHIBITING, *FIRING, spikes.send_spike, phases.tick, *calcium)
    before = {
        0: (phases.apply_exts, phases.new_state_pools, phases.new_state),
        MINUS_CYCLES: (phases.minus_phase_pools, phases.minus_phase),
    }
    ending = (phases.plus_phase_pools, phases.plus_phase, *((learning.dwt, learning.wt_from_dwt) if learn else ()))
    steps = [
        TrialStep(stage, cycle) for cycle in range(TRIAL_CYCLES) for stage in (*before.get(cycle, ()), *each_cycle)
    ]
    return (*steps, *(TrialStep(stage, TRIAL_CYCLES) for stage in ending))


@functools.cache
def submissions(learn: bool, cycles: int = TRIAL_CYCLES) -> tuple[tuple[str, ...], ...]:
    """Return the names of a trial's fused launches, in batches of `cycles` ticks of the clock."""
    if not 1 <= cycles <= TRIAL_CYCLES:
        raise ValueError(f"a submission holds 1 to {TRIAL_CYCLES} cycles, not {cycles}")
    stages = tuple(step.stage for step in trial_steps(learn))
    ticks = [place + 1 for place, stage in enumerate(stages) if stage is phases.tick]
    bounds = [0, *ticks[cycles - 1 : -1 : cycles], len(stages)]
    return tuple(tuple(_fused(stages[start:end])) for start, end in itertools.pairwise(bounds))


@functools.cache
def model_program() -> Program:
    return parse(list(dict.fromkeys(step.stage for step in trial_steps(learn=True))), FUSIONS)


def _fused(stages: tuple[Stage, ...]) -> Iterator[str]:
    done = 0
    while done < len(stages):
        fusion = next((one for one in FUSIONS if stages[done : done + len(one.stages)] == one.stages), None)
        yield (fusion or stages[done]).name
        done += len(fusion.stages) if fusion else 1
