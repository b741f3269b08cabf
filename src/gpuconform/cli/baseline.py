from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.cli import options
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.runner.suite import baseline_folders, command

if TYPE_CHECKING:
    from gpuconform.results.baselines.storage import Baseline
    from gpuconform.results.record import RunRecord

PROCESSES, PINNED_PROCESSES = 3, 8
TOO_NOISY = "Refused, as too noisy to gate:"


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
@click.option("--model", "models", metavar="PATH", multiple=True, help="Measure the shapes of this config.json too.")
@click.option("--ranks", metavar="N", help="How many ranks measure the collectives, as in a run.")
@click.option(
    "--processes", type=click.IntRange(2, 100), help=f"How many measure: {PROCESSES}, or {PINNED_PROCESSES} with --pin."
)
@click.option("--pin", is_flag=True, help="Record times for each card alone, with a tighter tolerance.")
@click.option("--pool", "add_cards", is_flag=True, help="Pool these cards with those that were measured before.")
@click.option("--reason", metavar="TEXT", help="Why values may be worse than the stored ones; stored with them.")
@click.option("--prune", is_flag=True, help="Remove the entries that no test of any level measures any more.")
@click.option("--prune-unloaded", is_flag=True, help="As --prune, and also those of users' kernels not loaded now.")
def refresh(
    keyword: str | None,
    dry_run: bool,
    device: str,
    gpus: str | None,
    level: str,
    baselines: Path | None,
    kernels: tuple[str, ...],
    models: tuple[str, ...],
    ranks: str | None,
    processes: int | None,
    pin: bool,
    add_cards: bool,
    reason: str | None,
    prune: bool,
    prune_unloaded: bool,
) -> None:
    """Measure in fresh processes, and merge the figures into this hardware's file."""
    from gpuconform.core.files import make_folder
    from gpuconform.device.discovery import find_device_refs
    from gpuconform.device.processes import interrupted_by_termination
    from gpuconform.report.terminal.baselines import print_changes, print_entries, print_problems
    from gpuconform.results.baselines.entries import with_earlier_cards
    from gpuconform.results.baselines.pooling import orphaned_entries, pool
    from gpuconform.results.baselines.storage import merge_into, stored_baseline, stored_entries
    from gpuconform.results.baselines.vetting import noisy_entries
    from gpuconform.runner.refresh import list_measuring_tests, measure

    click.get_current_context().with_resource(interrupted_by_termination())
    if reason is not None:
        options.require_reason(reason)
    if pin and add_cards:
        raise FatalError("--pin contradicts --pool; drop one of them")
    if (pin or add_cards) and not find_device_refs(device, gpus)[0].uuid:
        raise FatalError(f"--{'pin' if pin else 'pool'} needs a GPU: cards are told apart by their UUIDs")
    # Fail on an unusable folder before measuring. An unreadable file stops the first process as it starts.
    folders = baseline_folders(baselines, must_exist=False)
    if not dry_run:
        make_folder(folders[-1])
    suite = _as_arguments(("--device", device), ("--gpus", gpus), *(("--kernels", source) for source in kernels))
    suite += [f"--model={path}" for path in models] + _as_arguments(("--ranks", ranks))
    selection = _as_arguments(("--level", level), ("--baselines", baselines), ("-k", keyword))
    runs = measure(suite + selection, processes or (PINNED_PROCESSES if pin else PROCESSES))
    click.echo("Listing the tests of every level, to find orphaned entries")
    # Minutes of measuring are kept even if the tests cannot be listed.
    try:
        listed, listing_error = list_measuring_tests(suite), None
    except FatalError as error:
        listed, listing_error = [], error

    prune = prune or prune_unloaded
    revise = partial(with_earlier_cards, folders) if add_cards else None
    built_in_only = bool(listed) and not (kernels or models) and all(test.built_in for test in listed)
    steady, refused, worse = [], 0, 0
    for pooled in pool(runs, built_in_only, pin, reason and reason.strip()):
        noisy = noisy_entries(pooled, runs)
        new = replace(pooled, entries={key: entry for key, entry in pooled.entries.items() if key not in noisy})
        revised = revise(new) if revise else new
        print_changes(stored_entries(folders, new.hardware, new.card), revised)
        print_problems(TOO_NOISY, noisy)
        regressions = _worse_than_stored(revised, runs[0], folders, named=baselines is not None)
        print_problems("Worse than the stored value by more than its tolerance:", regressions)
        steady += [new] if new.entries else []
        refused, worse = refused + len(noisy), worse + len(regressions)
    if worse and reason is None:
        problem = f"{worse} values got worse; look for a busy host or a sick card, or pass --reason=TEXT if it is meant"
        if not dry_run:
            raise FatalError(f"nothing was written: {problem}", ExitCode.FAILED)
        click.echo(f"Note: {problem}.")

    for new in steady:
        devices = {found.id for found in runs[0].devices if found.hardware == new.hardware}
        tests = [test for test in listed if test.device in devices]
        stored = stored_baseline(folders[-1], new.hardware, new.card)
        orphaned, unloaded = orphaned_entries(stored, tests) if tests else ({}, {})
        print_entries(f"Orphaned, since no test measures them{'' if prune else '; --prune removes them'}:", orphaned)
        advice = "" if prune_unloaded else "; they stay unless you pass --prune-unloaded"
        print_entries(
            f"Of subjects that are not loaded, such as those of --kernels, or of other --gpus{advice}:", unloaded
        )
        removed = (orphaned if prune else {}) | (unloaded if prune_unloaded else {})
        if dry_run:
            click.echo(f"Dry run: {len(new.entries)} entries measured, nothing written.")
        else:
            path = merge_into(folders[-1], new, removed, revise)
            click.echo(f"{len(new.entries)} entries merged into {path}" + (f"; {len(removed)} pruned" if prune else ""))
            _name_backup(stored, new, bool(removed), path)
    for found in runs[0].devices:
        if not pin and found.uuid and (pinned := stored_entries(folders, found.hardware, found.uuid)):
            click.echo(f"Note: {len(pinned)} times stay pinned to {found.uuid}; refresh those with --pin.")
    if listing_error and prune:
        raise listing_error
    if listing_error:
        click.echo(f"gpuconform: {listing_error}", err=True)
    if refused and not dry_run:
        advice = "measure them again with -k on a quiet machine, or with more --processes"
        raise FatalError(f"{refused} entries were too noisy and were not written; {advice}", ExitCode.NOT_JUDGED)


def _worse_than_stored(new: "Baseline", run: "RunRecord", folders: Sequence[Path], named: bool) -> dict[str, str]:
    """Find values that got worse. A card's first pinned times meet its model's, or pinning would hide a slow card."""
    from gpuconform.results.baselines.lookup import DeviceBaselines
    from gpuconform.results.baselines.vetting import devices_of, worse_entries

    problems: dict[str, str] = {}
    for device in devices_of(run, new):
        expected = DeviceBaselines(folders, replace(device, uuid=new.card), run.stack, named).expected
        problems |= worse_entries(new, device, expected)
    return problems


def _name_backup(old: "Baseline", new: "Baseline", pruned: bool, path: Path) -> None:
    from gpuconform.results.baselines.storage import PREVIOUS_FOLDER

    if pruned or old.entries.keys() & new.entries.keys():
        click.echo(f"The file as it was is in the newest folder of {path.parent / PREVIOUS_FOLDER}")


@baseline.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "-k", "keyword", metavar="EXPR", help="The tests to take, as in pytest. By default all that differ from a baseline."
)
@click.option("--reason", metavar="TEXT", required=True, help="Why the new figures are right; stored with them.")
@click.option("--dry-run", is_flag=True, help="Show the old and new values, and write nothing.")
@options.baselines
def accept(run: Path, keyword: str | None, reason: str, dry_run: bool, baselines: Path | None) -> None:
    """Take a reviewed change in from RUN, a results.json or the folder that holds one. Needs no GPU."""
    from gpuconform.report.terminal.baselines import print_changes, print_problems
    from gpuconform.results.baselines.acceptance import accepted_baselines, differing_tests, is_noisy
    from gpuconform.results.baselines.storage import merge_into, stored_baseline, stored_entries
    from gpuconform.results.record import read_run
    from gpuconform.runner.refresh import matching

    options.require_reason(reason)
    record, folders = read_run(run), baseline_folders(baselines, must_exist=False)
    selected = differing_tests(record) if keyword is None else matching(record, keyword)
    if not selected:
        wanted = "differs from its baseline" if keyword is None else f"matches -k {keyword!r}"
        raise FatalError(f"nothing was written: no test of {run} {wanted}", ExitCode.NOTHING_CHECKED)
    for new in accepted_baselines(record, selected, reason, lambda baseline_id: stored_entries(folders, *baseline_id)):
        print_changes(stored_entries(folders, new.hardware, new.card), new)
        if dry_run:
            click.echo(f"Dry run: {len(new.entries)} entries would be accepted, nothing written.")
        else:
            stored, path = stored_baseline(folders[-1], new.hardware, new.card), merge_into(folders[-1], new)
            click.echo(f"{len(new.entries)} entries accepted into {path}")
            _name_backup(stored, new, False, path)
    noisy = {test.id: "its samples scatter by more than the tolerance" for test in selected if is_noisy(test)}
    print_problems(TOO_NOISY, noisy)
    if noisy and not dry_run:
        problem = f"{len(noisy)} times were too noisy and were not written; run those tests again on a quiet machine"
        raise FatalError(problem, ExitCode.NOT_JUDGED)


@baseline.command()
@click.argument("file", type=click.Path(path_type=Path))
def ship(file: Path) -> None:
    """For maintainers: mark the entries of FILE as ones that come with gpuconform, and are no user's own."""
    from gpuconform.core.files import write_json
    from gpuconform.report.terminal.baselines import print_entries
    from gpuconform.results.baselines.storage import back_up, read_baseline
    from gpuconform.results.baselines.vetting import shippable

    stored = read_baseline(file)
    shipped = shippable(stored)
    left_out = {key: entry for key, entry in stored.entries.items() if key not in shipped.entries}
    print_entries("Left out, since other cards need a steadier figure:", left_out)
    if left_out:
        back_up(file)
    write_json(file, shipped)
    click.echo(f"{len(shipped.entries)} entries of {file} are marked as shipped")


@baseline.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@options.baselines
def show(files: tuple[Path, ...], baselines: Path | None) -> None:
    """Print baseline FILES as tables; by default, all that a run could use."""
    from gpuconform.report.terminal.baselines import print_baseline
    from gpuconform.results.baselines.storage import read_baseline

    paths = files or [path for folder in baseline_folders(baselines) for path in sorted(folder.glob("*.json"))]
    if not paths:
        raise FatalError(
            f"there is no baseline yet; `{command('baseline', 'refresh')}` records one", ExitCode.NOTHING_CHECKED
        )
    for path in paths:
        stored = read_baseline(path)
        click.echo(path)
        print_baseline(stored)


def _as_arguments(*given: tuple[str, object]) -> list[str]:
    return [f"{option}={value}" for option, value in given if value]
