"""Whether the drawn probe raises an alarm on sound subjects that sum in different orders. See docs/methods/bounds.md.

It needs no GPU. A seed takes about 35 s of one core, so 200 seeds take about 8 minutes on 16 cores.
"""

import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import click
import torch

from gpuconform.core.finding import Finding
from gpuconform.device.discovery import cpu_device
from gpuconform.mutants.summation_orders import ORDERS, sound_subject
from gpuconform.operators.catalogue import OPERATORS
from gpuconform.operators.subjects import DTYPE_NAMES
from gpuconform.probes import drawn
from gpuconform.probes.runner import ProbeRunner

DTYPES = (torch.float32, torch.float16, torch.float32, torch.bfloat16)
"""The seeds take these in turn. fp32 comes twice, since no coarse last rounding hides the errors of its sums."""


@dataclass(frozen=True)
class Result:
    """What the drawn cases of one seed found in one subject."""

    operator: str
    dtype: str
    cases: int
    findings: list[Finding]


def probe_all(seed: int) -> list[Result]:
    return [result for operator in OPERATORS for result in probe_orders(operator, seed)]


def probe_orders(operator: str, seed: int) -> list[Result]:
    """The probe would draw the same cases for every order, so they are drawn once."""
    dtype = DTYPES[seed % len(DTYPES)]
    subjects = [sound_subject(operator, order, dtype, differentiable=True) for order in ORDERS]
    runners = [ProbeRunner(subject, OPERATORS[operator], cpu_device(), seed) for subject in subjects]
    examples = {str(example): example for _, example in drawn.examples(runners[0])}

    def replay(runner: ProbeRunner) -> None:
        for example in examples.values():
            drawn.replay(runner, example)

    return [Result(operator, DTYPE_NAMES[str(dtype)], len(examples), runner.run(replay)) for runner in runners]


def largest_share(results: list[Result], check: str) -> float:
    return max(f.share or 0 for result in results for f in result.findings if f.check.startswith(check))


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(1), default=200, show_default=True, help="How many seeds to try.")
@click.option("--first-seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--workers", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), help="[default: one a core]")
def main(seeds: int, first_seed: int, workers: int) -> None:
    chosen, alarms = range(first_seed, first_seed + seeds), 0
    rows: dict[tuple[str, str], list[Result]] = defaultdict(list)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for seed, results in zip(chosen, pool.map(probe_all, chosen), strict=True):
            for result in results:
                rows[result.operator, result.dtype].append(result)
                for finding in (finding for finding in result.findings if finding.failure):
                    alarms += 1
                    click.echo(f"seed {seed}, {result.operator}, {finding.check}: {finding.failure}")
            click.echo(f"seed {seed} done, {alarms} alarms so far", err=True)
    click.echo("| Operator | dtype | Cases | Element-wise | RMS |\n|---|---|---|---|---|")
    for (operator, dtype), results in sorted(rows.items()):
        shares = " | ".join(f"{largest_share(results, check):.2f}" for check in ("element-wise", "RMS"))
        click.echo(f"| {operator} | {dtype} | {sum(result.cases for result in results):,} | {shares} |")
    cases = sum(result.cases for results in rows.values() for result in results)
    click.echo(f"{alarms} alarms in {cases:,} cases: {seeds} seeds, {len(ORDERS)} orders, torch {torch.__version__}")
    sys.exit(1 if alarms else 0)


if __name__ == "__main__":
    main()
