"""Probes that call a subject more than once."""

from dataclasses import replace
from typing import Any

from gpuconform.operators.definition import Trial, is_gradient
from gpuconform.probes.runner import ProbeRunner, forward_of, same_bits

REPEATS_WHEN_SMALL, REPEATS_WHEN_FULL = 200, 30


def repeats(runner: ProbeRunner) -> None:
    """A race shows as a change of bits. Gradients, often summed by atomics, need only stay within their bounds."""
    runs = [(case, REPEATS_WHEN_SMALL) for case in runner.fitted(runner.cases.typical[:2])]
    full = runner.cases.gpu_filling if runner.device.is_gpu else runner.cases.long_sums[0]
    for case, count in [*runs, *((case, REPEATS_WHEN_FULL) for case in runner.fitted([full]))]:
        count //= runner.case_stride if runner.sampled and case != full else 1
        trial = replace(runner.random(case), label=f"{count} equal calls")
        trial = trial.forward_only() if runner.sampled and case == full else trial
        for _ in runner.unless_known_crash(trial):
            with runner.catching():
                _repeat(runner, trial, count)


def state_across_calls(runner: ProbeRunner) -> None:
    """Nothing of one call may reach the next: no cached operand, no stale plan, no reused output."""
    for case in runner.fitted(runner.cases.typical[:3]):
        trial = replace(runner.random(case), label="operands changed in place between calls")
        for _ in runner.unless_known_crash(trial):
            with runner.catching():
                _change_in_place(runner, trial)
    same_shapes = [
        replace(runner.random(case), label="after a like case") for case in runner.fitted(runner.cases.same_shapes)
    ]
    for trial in same_shapes + same_shapes[::-1]:
        runner.check(trial)


def _repeat(runner: ProbeRunner, trial: Trial[Any], count: int) -> None:
    placed, references = runner.place(trial.operands), runner.references(trial)
    prepared = runner.prepare(trial, placed)
    first = runner.call(trial, placed, prepared)
    if not runner.judge(trial, first, references):
        return
    first = {name: output.detach().clone() for name, output in first.items()}
    unequal = 0
    for _ in range(count - 1):
        outputs = runner.call(trial, placed, prepared)
        changed = [name for name in first if not same_bits(outputs.get(name), first[name])]
        unequal += not all(map(is_gradient, changed))
        if changed and not runner.judge(trial, outputs, {name: references[name] for name in changed}):
            return
    if runner.subject.arithmetic.repeats_bitwise:
        advice = "a race, or else declare Arithmetic(repeats_bitwise=False)"
        runner.require("repeats bitwise", not unequal, f"gave other bits in {unequal} calls: {advice}")


def _change_in_place(runner: ProbeRunner, trial: Trial[Any]) -> None:
    """Change each operand in place between calls, while a second set of packed operands is alive.

    Then interleave two calls, and change the batch.
    """
    other, placed = runner.random(trial.case, "other"), runner.place(trial.operands)
    other_placed = runner.place(other.operands)
    prepared, other_prepared = runner.prepare(trial, placed), runner.prepare(other, other_placed)
    first, earlier = trial, []
    for name in [None, *trial.operands]:
        if name:
            # Through `data`, as a kernel would: the tensor's version counter does not move.
            placed[name].data.copy_(other.operands[name])
            trial = replace(trial, operands=trial.operands | {name: other.operands[name]})
        if name in runner.operator.packed:
            prepared = runner.prepare(trial, placed)
        outputs = runner.call(trial, placed, prepared)
        if not runner.judge(trial, outputs):
            return
        earlier += [(output, output.detach().clone()) for output in forward_of(outputs).values()]
    runner.judge(
        other,
        runner.call(other, other_placed, other_prepared, lambda: runner.call(first, runner.place(first.operands))),
    )
    for part in runner.operator.other_batches(other):
        if runner.fit(part.case) == part.case:
            runner.judge(part, runner.call(part, runner.place(part.operands), other_prepared))
    intact = all(same_bits(output, copy) for output, copy in earlier)
    runner.require("earlier outputs kept", intact, "overwrote the output of an earlier call")
