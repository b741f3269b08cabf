"""A comparison of two runs, for the terminal and as Markdown."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuconform.core.outcomes import ExitCode
from gpuconform.device.discovery import Device
from gpuconform.report.terminal.tables import print_table
from gpuconform.report.wording import GRAVE, printable
from gpuconform.results.comparison.changes import Change, Direction, RunComparison, Topic
from gpuconform.results.comparison.pairing import pair_devices
from gpuconform.results.record import critical

ROWS_SHOWN = 20
MAX_DETAIL_LENGTH = 200
HEADLINES = {
    ExitCode.CONFORMS: "NOTHING GOT WORSE",
    ExitCode.FAILED: "WORSE",
    ExitCode.INTERRUPTED: "NEW WAS INTERRUPTED",
    ExitCode.INTERNAL_ERROR: "NEW ENDED IN AN INTERNAL ERROR",
    ExitCode.BAD_INPUT: "NEW STOPPED AT BAD INPUT",
    ExitCode.NOTHING_CHECKED: "NOTHING WAS COMPARED",
    ExitCode.NOT_JUDGED: "NOT FULLY COMPARED",
    ExitCode.UNFIT: "NEW'S RUNNER WAS UNFIT",
}
TOPICS: dict[Topic, tuple[str, str]] = {
    "verdict": ("Verdicts", "reason"),
    "health": ("Memory errors", "next step"),
    "error": ("Errors, as shares of their bounds,", "check"),
    "memory": ("Memory", "change"),
    "time": ("Times", "change"),
}
PLAIN_IN_MARKDOWN = re.compile(r"(?!.*www\.)[A-Za-z0-9 ,.;'%+=/()µ×-]*", re.IGNORECASE)

Row = tuple[str, ...]


@dataclass(frozen=True)
class Section:
    title: str
    headings: Row
    rows: Sequence[Row]
    left_out: int = 0


def headline(comparison: RunComparison) -> str:
    failing = len(comparison.having(Direction.STILL_FAILING))
    still = f"; {failing} still failing" if failing else ""
    return f"gpuconform compare: {HEADLINES[comparison.exit_code]} (exit {comparison.exit_code}){still}"


def print_comparison(comparison: RunComparison, everything: bool) -> None:
    """The verdict comes last, where a terminal leaves it in sight."""
    for section in _sections(comparison, everything):
        print(section.title)
        print_table(section.headings, section.rows, left=len(section.headings))
        print(f"{_more(section)}\n" if section.left_out else "")
    print(headline(comparison), *_summary(comparison), sep="\n")


def as_markdown(comparison: RunComparison, everything: bool) -> str:
    lines = [f"## {headline(comparison)}", "", *(f"- {line}" for line in _summary(comparison))]
    for section in _sections(comparison, everything):
        lines += ["", f"### {section.title}", "", _markdown_row(section.headings), "|---" * len(section.headings) + "|"]
        lines += map(_markdown_row, section.rows)
        lines += ["", _more(section)] if section.left_out else []
    return "\n".join(lines)


def _summary(comparison: RunComparison) -> Iterator[str]:
    """These lines hold no text from the runs' files, so they need no escaping."""
    old, new = comparison.old, comparison.new
    worse, better, unjudged = (
        len({change.test for change in comparison.having(direction)})
        for direction in (Direction.WORSE, Direction.BETTER, Direction.NOT_JUDGED)
    )
    yield (
        f"Tests: {comparison.compared} compared, {worse} worse, {better} better, {unjudged} not judged, "
        f"{comparison.added} judged only in NEW."
    )
    if faults := len(critical(new.health)):
        yield f"Critical health findings in NEW: {faults}."
    if old.selection or new.selection:
        yield "A run was narrowed to some of its level's tests."
    if not any(_stack_changes(comparison)):
        yield "The stack and the devices are the same."
    if old.seed != new.seed:
        yield "Output bits were not compared: the seeds differ."
    elif comparison.outputs:
        changed = sum(change.topic == "bits" for change in comparison.changes)
        yield f"Output bits changed in {changed} of {comparison.outputs} outputs."
    else:
        yield "Output bits were not compared: no output has a digest in both runs."
    if (old.seed, old.level) != (new.seed, new.level):
        yield "Errors within their bounds do not count for the exit code: the seeds or levels differ."
    if new.started < old.started:
        yield "NEW started before OLD; check the order of the arguments."


def _sections(comparison: RunComparison, everything: bool) -> Iterator[Section]:
    old, new = comparison.old, comparison.new
    runs = [
        (name, run.started, run.level, str(run.seed), str(len(run.tests)), str(run.exit_code))
        for name, run in (("OLD", old), ("NEW", new))
    ]
    yield Section("Runs", ("run", "started", "level", "seed", "tests", "exit code"), runs)
    if setup := list(_stack_changes(comparison)):
        yield Section("Stack and devices that changed", ("part", "old", "new"), setup)
    if health := list(_health(comparison)):
        first = health if everything else health[:ROWS_SHOWN]
        yield Section("Health", ("run", "device", "severity", "topic", "finding"), first, len(health) - len(first))
    for title, last_heading, changes in _groups(comparison):
        headings = ("test", "old", "new", last_heading) if last_heading else ("test", "old", "new")
        shown = changes if everything else _sample(changes)
        rows = [(c.test, c.old, c.new, c.detail if everything else _brief(c.detail))[: len(headings)] for c in shown]
        if rows:
            yield Section(f"{title} ({len(changes)})", headings, rows, len(changes) - len(shown))


def _groups(comparison: RunComparison) -> Iterator[tuple[str, str | None, list[Change]]]:
    def of(topic: Topic, direction: Direction) -> list[Change]:
        return [change for change in comparison.having(direction) if change.topic == topic]

    for topic, (title, last_heading) in TOPICS.items():
        yield f"{title} that got worse", last_heading, of(topic, Direction.WORSE)
        yield f"{title} that got better", last_heading, of(topic, Direction.BETTER)
        yield f"{title} that differ on other inputs", last_heading, of(topic, Direction.CHANGED)
    yield "Times that held with other kernels", "change", of("kernels", Direction.CHANGED)
    yield "Not judged", "reason", comparison.having(Direction.NOT_JUDGED)
    yield "Failed in both runs", "reason", comparison.having(Direction.STILL_FAILING)
    yield "Outputs whose bits changed", None, of("bits", Direction.CHANGED)


def _sample(changes: Sequence[Change]) -> list[Change]:
    """Each kind of change gets a row before any gets a second, so that a common one cannot crowd out a rare one."""
    seen: Counter[tuple[str, ...]] = Counter()
    ranks = []
    for index, change in enumerate(changes):
        kind = (change.topic, change.old, change.new) if change.topic == "verdict" else (change.topic,)
        seen[kind] += 1
        ranks.append((seen[kind], index))
    return [changes[index] for index in sorted(index for _, index in sorted(ranks)[:ROWS_SHOWN])]


def _stack_changes(comparison: RunComparison) -> Iterator[Row]:
    old, new = comparison.old, comparison.new
    if None not in (old.selection, new.selection) and old.selection != new.selection:
        yield "selection", *(shlex.join(run.selection or ()) or "all tests" for run in (old, new))
    before, after = ({"gpuconform": run.suite_version} | run.stack for run in (old, new))
    for name in after | before:
        if before.get(name) != after.get(name):
            yield name, before.get(name, "absent"), after.get(name, "absent")
    for was, now in pair_devices(old.devices, new.devices):
        if _described(was) != _described(now):
            yield "device", _described(was), _described(now)


def _health(comparison: RunComparison) -> Iterator[Row]:
    """A slowdown in either run may explain a change of times."""
    for name, run in (("NEW", comparison.new), ("OLD", comparison.old)):
        for finding in run.health:
            if finding.severity in GRAVE:
                yield name, finding.device, finding.severity, finding.topic, finding.message


def _described(device: Device | None) -> str:
    return ", ".join(map(str, filter(None, (device.id, device.hardware, device.uuid)))) if device else "absent"


def _brief(detail: str) -> str:
    return detail if len(detail) <= MAX_DETAIL_LENGTH else detail[: MAX_DETAIL_LENGTH - 3] + "..."


def _more(section: Section) -> str:
    return f"and {section.left_out} more, which `--all` lists"


def _markdown_row(cells: Row) -> str:
    return f"| {' | '.join(map(_markdown_cell, cells))} |"


def _markdown_cell(text: str) -> str:
    """A code span, unlike backslashes, also keeps GitHub from making links, mentions and emoji."""
    text = printable(text)
    if PLAIN_IN_MARKDOWN.fullmatch(text):
        return text
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text or text.endswith("\\") else ""
    return padding.join((fence, text.replace("|", r"\|"), fence))
