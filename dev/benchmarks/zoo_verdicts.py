"""Puts every subject of dev/tests/support/zoo through the standard level's probes, on the CPU.

Each mutant must pass `allclose` at 1e-2 and fail a probe. No sound subject may fail one, at any seed.
A seed takes about three minutes of one core, or one minute with --sampled.
"""

import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import zoo


def alarms_at(seed, sampled):
    sound = [replace(subject, case_stride=4, strength=2) for subject in zoo.SOUND] if sampled else zoo.SOUND
    by_operator = (list(subjects) for _, subjects in itertools.groupby(sound, lambda subject: subject.operator))
    failures = (failure for subjects in by_operator for failure in zoo.failures_of(subjects, seed))
    return [f"seed {seed}, {subject.operator} {subject.id}, {probe}: {text}" for subject, probe, text in failures]


def is_caught(position):
    mutant = zoo.MUTANTS[position]
    return zoo.passes_allclose(mutant) and any(zoo.failures_of([mutant], seed=0))


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(1), default=50, show_default=True, help="How many seeds to try.")
@click.option("--first-seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--workers", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), help="[default: one a core]")
@click.option("--sampled", is_flag=True, help="Give sound subjects the sample of cases that built-in ones get.")
def main(seeds, first_seed, workers, sampled):
    chosen, alarms, context = range(first_seed, first_seed + seeds), 0, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for seed, found in zip(chosen, pool.map(alarms_at, chosen, itertools.repeat(sampled)), strict=True):
            alarms += len(found)
            click.echo("\n".join([*found, f"seed {seed} done, {alarms} alarms so far"]))
        caught = sum(pool.map(is_caught, range(len(zoo.MUTANTS))))
    operators = len({subject.operator for subject in zoo.SOUND})
    click.echo(f"{operators} operators, torch {torch.__version__}: {caught} of {len(zoo.MUTANTS)} mutants caught")
    click.echo(f"{alarms} alarms on {len(zoo.SOUND)} sound subjects over {seeds} seeds")
    sys.exit(1 if alarms or caught < len(zoo.MUTANTS) else 0)


if __name__ == "__main__":
    main()
