"""`gpuconform baseline`."""

from pathlib import Path

import click

from gpuconform.cli import options
from gpuconform.levels import Level
from gpuconform.outcomes import ExitCode, Stop
from gpuconform.runner.suite import baseline_folders, command


@click.group()
def baseline() -> None:
    """Record and inspect expected times and memory."""


@baseline.command()
@click.option("-k", "keyword", metavar="EXPR", help="Measure only the tests that match, as in pytest.")
@click.option("--dry-run", is_flag=True, help="Show the old and new values, and write nothing.")
@options.device
@click.option("--gpus", metavar="all|LIST", help="Which GPUs to measure; cards of one model are pooled.")
@click.option("--level", type=click.Choice([str(level) for level in Level]), default=str(Level.STANDARD))
@options.baselines
@click.option("--kernels", metavar="FILE_OR_MODULE", multiple=True, help="Measure the subjects it registers too.")
@click.option("--processes", type=click.IntRange(2, 100), default=3, show_default=True, help="How many measure.")
def refresh(
    keyword: str | None,
    dry_run: bool,
    device: str,
    gpus: str | None,
    level: str,
    baselines: Path | None,
    kernels: tuple[str, ...],
    processes: int,
) -> None:
    """Measure in fresh processes, and merge the figures into this hardware's file."""
    from gpuconform.report.tables import print_changes
    from gpuconform.results.baseline import merge_into, stored_entries
    from gpuconform.results.files import make_folder
    from gpuconform.results.pooling import pool
    from gpuconform.runner.refresh import measure

    # An unusable folder should show before the measuring. So does an unreadable file, when the first process starts.
    folders = baseline_folders(baselines, must_exist=False)
    if not dry_run:
        make_folder(folders[-1])
    given = {"--device": device, "--gpus": gpus, "--level": level, "--baselines": baselines, "-k": keyword}
    options = [*given.items(), *(("--kernels", source) for source in kernels)]
    for new in pool(measure([f"{option}={value}" for option, value in options if value], processes)):
        print_changes(stored_entries(folders, new.hardware), new)
        if dry_run:
            click.echo(f"Dry run: {len(new.entries)} entries measured, nothing written.")
        else:
            click.echo(f"{len(new.entries)} entries merged into {merge_into(folders[-1], new)}")


@baseline.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@options.baselines
def show(files: tuple[Path, ...], baselines: Path | None) -> None:
    """Print baseline FILES as tables; by default, all that a run could use."""
    from gpuconform.report.tables import print_baseline
    from gpuconform.results.baseline import read_baseline

    paths = files or [path for folder in baseline_folders(baselines) for path in sorted(folder.glob("*.json"))]
    if not paths:
        raise Stop(
            f"there is no baseline yet; `{command('baseline', 'refresh')}` records one", ExitCode.NOTHING_CHECKED
        )
    for path in paths:
        stored = read_baseline(path)
        click.echo(path)
        print_baseline(stored)
