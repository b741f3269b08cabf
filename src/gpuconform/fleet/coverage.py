"""Whether the runs of a fleet are of the same tests and the same time, so that they make one screening."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.members import Member
from gpuconform.fleet.summary import unpack_names
from gpuconform.results.record import short_id


def missing_tests(members: Sequence[Member]) -> Iterator[FleetFinding]:
    """A run with `-k` conforms on its own, and must not pass for a whole one among the others of its kind."""
    for member, count, first, total in _gaps(members, lambda m: (m.summary.passed, m.summary.other_tests)):
        # Those that it left unjudged have a finding of their own.
        if count > sum(tests for verdict, tests in member.summary.verdicts.counts.items() if verdict.unjudged):
            message = f"lacks {count:,} of the {total:,} tests that its kind ran, as {short_id(first)}"
            narrowed = f"; it ran with {shlex.join(member.run.selection)}" if member.run.selection else ""
            yield member.finding("peers", ExitCode.NOT_JUDGED, message + narrowed)


def missing_figures(members: Sequence[Member]) -> Iterator[FleetFinding]:
    """A figure that a member of a kind lacks is compared with none. Pass only members with no other finding."""
    for member, count, first, total in _gaps(members, lambda m: (m.summary.digests.names, m.summary.times_us.names)):
        message = f"lacks {count:,} of the {total:,} outputs and times of its kind, as {short_id(first)}"
        yield member.finding("peers", ExitCode.NOT_JUDGED, message)


def narrowed_kind(members: Sequence[Member], kind: str, selections: int) -> Iterator[FleetFinding]:
    """A kind with no whole run lacks the same tests on every card, which only the fleet's other `selections` show."""
    own = {member.run.selection or () for member in members}
    if () not in own and len(own) < selections:
        message = f"every card ran with {' or '.join(sorted(map(shlex.join, own)))}, unlike other kinds ({kind})"
        yield FleetFinding("peers", ExitCode.NOT_JUDGED, None, message)


def stale_runs(members: Sequence[Member], max_age_days: int) -> Iterator[FleetFinding]:
    """An old result says nothing of a card today. One that a later run of the card replaced is not needed."""
    latest = {member.path: member for member in members if member.votes}
    newest = max(filter(None, (member.run.start_time for member in members)), default=datetime.now(UTC))
    for path, member in latest.items():
        if member.run.start_time is None:
            message = f"its age is unknown: {member.run.started[:80]!r} is not a date and time in ISO 8601"
        elif (age := newest - member.run.start_time) / timedelta(days=1) > max_age_days:
            message = f"its results of {member.run.start_time:%Y-%m-%d} are {age.days:,} days older than the newest; "
            message += "run it again, or raise --max-age-days"
        else:
            continue
        yield FleetFinding("peers", ExitCode.NOT_JUDGED, member.node, message, path=str(path))


def _gaps(
    members: Sequence[Member], lists_of: Callable[[Member], tuple[bytes, ...]]
) -> Iterator[tuple[Member, int, str, int]]:
    """Yield each member that lacks names which others have, with how many, the first, and the number of all names."""
    distinct = set(map(lists_of, members))
    everything = {name for lists in distinct for packed in lists for name in unpack_names(packed)}
    gaps = {}
    for lists in distinct:
        if lacking := everything.difference(*map(unpack_names, lists)):
            gaps[lists] = (len(lacking), min(lacking), len(everything))
    return ((member, *gaps[lists]) for member in members if (lists := lists_of(member)) in gaps)
