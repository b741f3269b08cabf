import re
from pathlib import Path

import click

from gpuconform.cli import options
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict, escaped
from gpuconform.runner.suite import ROOT, baseline_folders


@click.group("known-fault")
def known_fault() -> None:
    """Record faults of a library, or of your own kernel, that should not fail later runs."""


@known_fault.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("-k", "keyword", metavar="EXPR", help="The failed tests to take, as in pytest. By default all.")
@click.option("--reason", metavar="TEXT", required=True, help="What is wrong; stored with the entry.")
@click.option("--name", help="The entry's name, which verdicts list. By default it is made from the subject.")
@click.option("--library", metavar="NAME", help="The faulty library, as the run's stack names it: torch, cudnn, ...")
@click.option("--dry-run", is_flag=True, help="List the failures that would be recorded, and write nothing.")
@options.baselines
def add(
    run: Path,
    keyword: str | None,
    reason: str,
    name: str | None,
    library: str | None,
    dry_run: bool,
    baselines: Path | None,
) -> None:
    """Record failures of RUN, a results.json or the folder that holds one, as one known fault. Needs no GPU."""
    from gpuconform.results.known_faults.recording import add_entry, entry_for, why_not_recordable
    from gpuconform.results.record import read_run
    from gpuconform.runner.refresh import matching

    options.require_reason(reason)
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise FatalError(f"--name={escaped(name)}: use up to 64 letters, digits and '_.-'")
    record, folder = read_run(run), baseline_folders(baselines, must_exist=False)[-1]
    chosen = record.tests if keyword is None else matching(record, keyword)
    if not (failed := [test for test in chosen if test.verdict is Verdict.FAILED]):
        which = "" if keyword is None else f" that matches -k {keyword!r}"
        raise FatalError(f"nothing was written: {run} has no failed test{which}", ExitCode.NOTHING_CHECKED)
    for test in failed:
        if why := why_not_recordable(record, test):
            raise FatalError(f"nothing was written: {escaped(test.id)} cannot be a known fault, since {why}")
    entry = entry_for(record, failed, reason, library and library.lower())
    for key, failures in entry["failures"].items():
        click.echo(escaped(f"{key}: {len(failures)}, such as {next(iter(failures))}"))
    count = sum(map(len, entry["failures"].values()))
    if dry_run:
        click.echo(f"Dry run: {count} failures would be recorded, nothing written.")
    else:
        path, name = add_entry(folder, ROOT / "baselines", name, entry)
        click.echo(f"{count} failures recorded as {name} in {path}")
