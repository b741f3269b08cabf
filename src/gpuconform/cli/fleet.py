import argparse
import sys
from functools import partial
from pathlib import Path

import click

from gpuconform.fleet.findings import MAX_AGE_DAYS, FleetReport
from gpuconform.workloads.soak.duration import duration_s

EXIT_CODES = """\b
Exit codes: 0 every node conforms, 1 a check failed or a GPU is the odd one
out, 2 interrupted, 4 bad input, 5 no results, 6 something is missing or not
judged, 7 a node is unfit, dead or timed out.
"""

everything = click.option("--all", "everything", is_flag=True, help="Print every row of long tables, in full.")


def _seconds(context: click.Context, option: click.Parameter, text: str) -> float:
    """Parse a duration. Its unit is required, since Slurm's own bare numbers are minutes."""
    try:
        return duration_s(text)
    except argparse.ArgumentTypeError as error:
        raise click.BadParameter(str(error)) from error


@click.group(context_settings={"show_default": True})
def fleet() -> None:
    """Screen many nodes, and find the odd GPU out."""


@fleet.command(epilog=EXIT_CODES)
@click.argument("sources", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--expect", metavar="NODES|FILE", help="Nodes that must have results, as in gpu[01-16], or a file.")
@click.option("--by-folder", is_flag=True, help="Name each node by its folder, and not by the host in its results.")
@click.option("--out", metavar="DIR", type=click.Path(path_type=Path), help="Write fleet.json and drain.txt here.")
@click.option(
    "--max-age-days",
    metavar="N",
    type=click.IntRange(min=1),
    default=MAX_AGE_DAYS,
    help="How much older than the newest a card's latest results may be.",
)
@everything
def merge(
    sources: tuple[Path, ...],
    expect: str | None,
    by_folder: bool,
    out: Path | None,
    max_age_days: int,
    everything: bool,
) -> None:
    """Merge every results.json under these folders, and list the nodes to drain. It drains none."""
    from gpuconform.fleet import merging
    from gpuconform.fleet.hostlist import nodes_in
    from gpuconform.report.export.fleet import clear_outputs

    if out:
        clear_outputs(out)
    nodes = () if expect is None else nodes_in(expect)
    _report_and_exit(merging.merge(sources, nodes, by_folder=by_folder, max_age_days=max_age_days), out, everything)


@fleet.command(epilog=EXIT_CODES)
@click.argument("arguments", metavar="[-- RUN ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
@click.option("--nodes", metavar="NODES|FILE", help="As in gpu[01-16], or a file. By default, all of --partition.")
@click.option("--partition", help="By default, the one that each node is in.")
@click.option("--out", metavar="DIR", required=True, type=click.Path(path_type=Path), help="A folder that all share.")
@click.option("--time-limit", metavar="DURATION", default="30m", callback=_seconds, help="For a job to end.")
@click.option("--queue-limit", metavar="DURATION", default="1h", callback=_seconds, help="For a job to start.")
@click.option("--sbatch", metavar="OPTION", multiple=True, help="For sbatch, as in --sbatch=--account=ops. Repeatable.")
@everything
def run(
    arguments: tuple[str, ...],
    nodes: str | None,
    partition: str | None,
    out: Path,
    time_limit: float,
    queue_limit: float,
    sbatch: tuple[str, ...],
    everything: bool,
) -> None:
    """Run the suite on all GPUs of each node, one Slurm job a node, and merge the results.

    What follows `--` goes to `gpuconform run`. Each node must see this Python and --out at the same paths.
    """
    from gpuconform.device.processes import interrupted_by_termination
    from gpuconform.fleet import merging
    from gpuconform.fleet.hostlist import nodes_in
    from gpuconform.fleet.jobs import Screening, chosen_nodes
    from gpuconform.fleet.request import Request
    from gpuconform.report.export.fleet import clear_outputs

    if nodes is None and not partition:
        raise click.UsageError("Say which nodes to screen, with --nodes or --partition.")
    request = Request(out, time_limit, queue_limit, sbatch, arguments)
    clear_outputs(out)
    chosen = chosen_nodes(() if nodes is None else nodes_in(nodes), partition)
    # A cancelled CI job or a closed terminal must not leave jobs behind. Under nohup, a hang-up stays ignored.
    click.get_current_context().with_resource(interrupted_by_termination())
    screening = Screening(request, partial(click.echo, err=True))
    screening.run(chosen)
    merged = merging.merge(
        [screening.folder],
        [node.name for node in chosen],
        by_folder=True,
        gpus={node.name: node.gpus for node in chosen if node.gpus and request.takes_all_gpus},
        exit_codes=screening.exit_codes,
        job_findings=screening.findings,
    )
    _report_and_exit(merged, out, everything)


def _report_and_exit(merged: FleetReport, out: Path | None, everything: bool) -> None:
    from gpuconform.report.export.fleet import write_fleet
    from gpuconform.report.terminal.fleet import print_fleet

    if out:
        write_fleet(out, merged)
    print_fleet(merged, everything)
    sys.exit(merged.exit_code)
