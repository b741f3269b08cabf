"""`gpuconform selftest`."""

import sys
from collections import Counter

import click

from gpuconform.cli import options
from gpuconform.core.outcomes import ExitCode, FatalError


@click.command()
@options.device
@click.option("-k", "keyword", metavar="TEXT", default="", help="Only the mutants whose id or kind holds this text.")
@click.option("--seed", type=click.IntRange(0, 10**18 - 1), metavar="N", default=0, help="Seeds all random inputs.")
@click.option("--processes", type=click.IntRange(1, 64), help="By default up to 8, as cores and GPU memory allow.")
def selftest(device: str, keyword: str, seed: int, processes: int | None) -> None:
    """Plant faults and sound variants, and run the real tests against each.

    Exits with 1 if a fault survives or a sound variant raises an alarm.
    """
    from gpuconform.device.discovery import find_devices, resolve_backend
    from gpuconform.mutants.catalogue import MUTANTS
    from gpuconform.mutants.running import run_mutants

    (chosen,) = find_devices(resolve_backend(device))
    possible = [mutant for mutant in MUTANTS.values() if mutant.is_run_with(chosen)]
    mutants = [mutant for mutant in possible if keyword in f"{mutant.id} {mutant.kind}"]
    if not mutants:
        raise FatalError(
            f"nothing was checked: no mutant for {chosen.id} matches {keyword!r}", ExitCode.NOTHING_CHECKED
        )
    click.echo(f"{len(mutants)} mutants on {chosen.id}: {chosen.hardware}")
    width, results = max(len(mutant.id) for mutant in mutants), []
    for one in run_mutants(mutants, chosen, seed, processes):
        results.append(one)
        kind = MUTANTS[one.mutant_id].kind
        click.echo(f"{one.outcome:<12}{one.mutant_id:<{width}}  {kind:<22}{one.duration_s:4.0f} s  {one.detail}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(one.outcome for one in results).most_common())
    others = Counter(str(mutant.backend) for mutant in MUTANTS.values() if not mutant.is_run_with(chosen))
    gpu = "another kind of GPU" if chosen.is_cuda else "a GPU"
    needs = {} if chosen.kind == "vulkan" else {"vulkan": "--device=vulkan", "cuda": gpu}
    left_out = "".join(f"; {others[backend]} more need {need}" for backend, need in needs.items() if others[backend])
    sound = all(one.is_expected for one in results)
    click.echo(f"selftest {'passed' if sound else 'FAILED'} on {chosen.id}: {counts}{left_out}")
    sys.exit(ExitCode.CONFORMS if sound else ExitCode.FAILED)
