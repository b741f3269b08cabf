"""Probes that call a subject more than once."""

from dataclasses import replace
from typing import Any

from gpuconform.operators.definition import OUTPUT, Trial
from gpuconform.probes.runner import ProbeRunner, same_bits

REPEATS_WHEN_SMALL, REPEATS_WHEN_FULL = 200, 30


def repeats(bench: ProbeRunner) -> None:
    """A race shows as a change of bits. Gradients, often summed by atomics, need only stay within their bounds."""
    runs = [(case, REPEATS_WHEN_SMALL) for case in bench.fitted(bench.cases.typical[:2])]
    full = bench.cases.filling_a_gpu if bench.device.is_gpu else bench.cases.long_sums[0]
    for case, count in [*runs, *((case, REPEATS_WHEN_FULL) for case in bench.fitted([full]))]:
        trial = replace(bench.random(case), label=f"{count} equal calls")
        for _ in bench.attempt(trial):
            with bench.blame():
                _repeat(bench, trial, count)


def state_across_calls(bench: ProbeRunner) -> None:
    """Nothing of one call may reach the next: no cached operand, no stale plan, no reused output."""
    for case in bench.fitted(bench.cases.typical[:3]):
        trial = replace(bench.random(case), label="operands changed in place between calls")
        for _ in bench.attempt(trial):
            with bench.blame():
                _change_in_place(bench, trial)
    siblings = [replace(bench.random(case), label="after a like case") for case in bench.fitted(bench.cases.siblings)]
    for trial in siblings + siblings[::-1]:
        bench.put(trial)


def _repeat(bench: ProbeRunner, trial: Trial[Any], count: int) -> None:
    placed, references = bench.place(trial.operands), bench.references(trial)
    prepared = bench.prepare(trial, placed)
    first = bench.call(trial, placed, prepared)
    if not bench.judge(trial, first, references):
        return
    first = {name: output.detach().clone() for name, output in first.items()}
    unequal = 0
    for _ in range(count - 1):
        outputs = bench.call(trial, placed, prepared)
        changed = [name for name in first if not same_bits(outputs.get(name), first[name])]
        unequal += OUTPUT in changed
        if changed and not bench.judge(trial, outputs, {name: references[name] for name in changed}):
            return
    if bench.subject.arithmetic.repeats_bitwise:
        advice = "a race, or else declare Arithmetic(repeats_bitwise=False)"
        bench.require("repeats bitwise", not unequal, f"gave other bits in {unequal} calls: {advice}")


def _change_in_place(bench: ProbeRunner, trial: Trial[Any]) -> None:
    """A second set of packed operands is in use all the while. Then calls interleave, and the batch changes."""
    other, placed = bench.random(trial.case, "other"), bench.place(trial.operands)
    other_placed = bench.place(other.operands)
    prepared, other_prepared = bench.prepare(trial, placed), bench.prepare(other, other_placed)
    first, earlier = trial, []
    for name in [None, *trial.operands]:
        if name:
            # Through `data`, as a kernel would: the tensor's version counter does not move.
            placed[name].data.copy_(other.operands[name])
            trial = replace(trial, operands=trial.operands | {name: other.operands[name]})
        if name in bench.operator.packed:
            prepared = bench.prepare(trial, placed)
        outputs = bench.call(trial, placed, prepared)
        if not bench.judge(trial, outputs):
            return
        earlier.append((outputs[OUTPUT], outputs[OUTPUT].detach().clone()))
    bench.judge(
        other, bench.call(other, other_placed, other_prepared, lambda: bench.call(first, bench.place(first.operands)))
    )
    for part in bench.operator.parts(other):
        if bench.fit(part.case) == part.case:
            bench.judge(part, bench.call(part, bench.place(part.operands), other_prepared))
    intact = all(same_bits(output, copy) for output, copy in earlier)
    bench.require("earlier outputs kept", intact, "overwrote the output of an earlier call")
