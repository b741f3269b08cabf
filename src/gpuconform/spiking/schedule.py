"""The order of stages in a trial, and the program that they make up."""

import functools
from dataclasses import dataclass

from gpuconform.spiking.model import inhibition, learning, neuron, phases, spikes
from gpuconform.spiking.translate.parse import parse
from gpuconform.spiking.translate.program import Program
from gpuconform.spiking.translate.subset import Stage

TRIAL_CYCLES = neuron.TRIAL_CYCLES
MINUS_CYCLES = 150


@dataclass(frozen=True)
class Step:
    """A stage, which finishes for the whole network before the next starts, and the trial's cycles before it."""

    stage: Stage
    cycle: int


@functools.cache
def trial_steps(learn: bool) -> tuple[Step, ...]:
    """The network gives its own answer in the minus phase; in the plus phase its targets are clamped."""
    each_cycle = (
        spikes.gather_spikes,
        inhibition.lay_gi,
        inhibition.between_gi,
        inhibition.pool_gi,
        neuron.cycle,
        spikes.send_spike,
        *((learning.syn_ca_send, learning.syn_ca_recv) if learn else ()),
        phases.tick,
    )
    before = {
        0: (phases.apply_exts, phases.new_state_pools, phases.new_state),
        MINUS_CYCLES: (phases.minus_phase_pools, phases.minus_phase),
    }
    ending = (phases.plus_phase_pools, phases.plus_phase, *((learning.dwt, learning.wt_from_dwt) if learn else ()))
    steps = [Step(stage, cycle) for cycle in range(TRIAL_CYCLES) for stage in (*before.get(cycle, ()), *each_cycle)]
    return (*steps, *(Step(stage, TRIAL_CYCLES) for stage in ending))


@functools.cache
def model_program() -> Program:
    return parse(list(dict.fromkeys(step.stage for step in trial_steps(learn=True))))
