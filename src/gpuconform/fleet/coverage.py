"""Checking that the runs of a fleet cover the same tests, and date from about the same time."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.device_results import DeviceResult
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.summary import names_of_links, unpack_names
from gpuconform.results.record import OF_ALL_DEVICES, short_id


def missing_tests(results: Sequence[DeviceResult]) -> Iterator[FleetFinding]:
    """Find runs that lack tests of their kind. One with `-k` conforms by itself, but must not pass for a whole run."""
    for result, count, first, total in _lacking_names(results, lambda r: (r.summary.passed, r.summary.other_tests)):
        # Tests that it left unjudged have a finding of their own.
        if count > sum(tests for verdict, tests in result.summary.verdicts.counts.items() if verdict.unjudged):
            message = f"lacks {count:,} of the {total:,} tests that its kind ran, as {short_id(first)}"
            narrowed = f"; it ran with {shlex.join(result.run.selection)}" if result.run.selection else ""
            yield result.finding("peers", ExitCode.NOT_JUDGED, message + narrowed)


def missing_values(results: Sequence[DeviceResult]) -> Iterator[FleetFinding]:
    """Find results that lack digests or times of their kind. Pass only those that have no other finding."""
    lacking = _lacking_names(results, lambda r: (r.summary.digests.names, r.summary.times_us.names))
    for result, count, first, total in lacking:
        message = f"lacks {count:,} of the {total:,} outputs and times of its kind, as {short_id(first)}"
        yield result.finding("peers", ExitCode.NOT_JUDGED, message)


def missing_links(results: Sequence[DeviceResult]) -> Iterator[FleetFinding]:
    """Find runs that lack tests of links which others with as many devices ran. Each run has them under one device."""
    counts, firsts = Counter(result.path for result in results), {result.path: result for result in reversed(results)}
    ran: dict[Path, set[str]] = defaultdict(set)
    by_count: dict[int, set[str]] = defaultdict(set)
    for result in results:
        names = names_of_links(result.summary.passed) + names_of_links(result.summary.other_tests)
        # What follows the number of ranks names the slots, in which servers may differ.
        ran[result.path].update(name.rpartition("ranks")[0] for name in names)
        by_count[counts[result.path]] |= ran[result.path]
    for path, result in firsts.items():
        lacking = by_count[counts[path]] - ran[path]
        if len(lacking) > sum(tests for verdict, tests in result.summary.verdicts.counts.items() if verdict.unjudged):
            message = f"lacks {len(lacking):,} tests of the links between its GPUs that other nodes ran"
            yield result.finding("peers", ExitCode.NOT_JUDGED, message)


def other_links(results: Sequence[DeviceResult]) -> Iterator[FleetFinding]:
    """Find nodes whose GPUs sit in the same slots as their peers', but are linked otherwise, as by a missing bridge."""
    timed = [
        (result, name.partition(" ")) for result in results for name in names_of_links(result.summary.times_us.names)
    ]
    hashes: dict[str, Counter[str]] = defaultdict(Counter)
    for _, (key, _, case_hash) in timed:
        hashes[key][case_hash] += 1
    odd = {
        result.path: result
        for result, (key, _, case_hash) in timed
        if 2 * hashes[key][case_hash] <= hashes[key].total()
    }
    for result in odd.values():
        message = "NVLink joins other pairs of its GPUs than on other nodes; compare `nvidia-smi topo -m`"
        yield result.finding("peers", ExitCode.NOT_JUDGED, message)


def narrowed_kind(results: Sequence[DeviceResult], kind: str, selections: int) -> Iterator[FleetFinding]:
    """Find a kind whose runs were all narrowed, as by `-k`, if the fleet has other `selections` than theirs."""
    own = {result.run.selection or () for result in results}
    if () not in own and len(own) < selections:
        message = f"every card ran with {' or '.join(sorted(map(shlex.join, own)))}, unlike other kinds ({kind})"
        yield FleetFinding("peers", ExitCode.NOT_JUDGED, None, message)


def stale_runs(results: Sequence[DeviceResult], max_age_days: int) -> Iterator[FleetFinding]:
    """Find cards whose latest run is too old to say anything of them today."""
    latest = {result.path: result for result in results if result.votes}
    newest = max(filter(None, (result.run.start_time for result in results)), default=datetime.now(UTC))
    for path, result in latest.items():
        if result.run.start_time is None:
            message = f"its age is unknown: {result.run.started[:80]!r} is not a date and time in ISO 8601"
        elif (age := newest - result.run.start_time) / timedelta(days=1) > max_age_days:
            message = f"its results of {result.run.start_time:%Y-%m-%d} are {age.days:,} days older than the newest; "
            message += "run it again, or raise --max-age-days"
        else:
            continue
        yield FleetFinding("peers", ExitCode.NOT_JUDGED, result.node, message, path=str(path))


def _lacking_names(
    results: Sequence[DeviceResult], lists_of: Callable[[DeviceResult], tuple[bytes, ...]]
) -> Iterator[tuple[DeviceResult, int, str, int]]:
    """Yield each result that lacks names which others have, with how many, the first, and the number of all names."""
    distinct = set(map(lists_of, results))
    everything = {name for lists in distinct for packed in lists for name in unpack_names(packed)}
    everything = {name for name in everything if not OF_ALL_DEVICES.search(name)}
    gaps = {}
    for lists in distinct:
        if lacking := everything.difference(*map(unpack_names, lists)):
            gaps[lists] = (len(lacking), min(lacking), len(everything))
    return ((result, *gaps[lists]) for result in results if (lists := lists_of(result)) in gaps)
