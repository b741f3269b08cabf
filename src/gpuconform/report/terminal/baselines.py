"""Prints baselines and their changes."""

from collections.abc import Mapping

from gpuconform.report.terminal.tables import print_table
from gpuconform.report.wording import printable
from gpuconform.results.baselines.storage import Baseline, Entry
from gpuconform.results.formatting import format_value


def print_baseline(baseline: Baseline) -> None:
    print(_title(baseline))
    for started, source in sorted(baseline.provenance.items()):
        stack = ", ".join(f"{name} {version}" for name, version in source.stack.items())
        made = f"{source.processes} processes" if source.processes > 1 else "accepted from a run"
        made += ", shipped," if source.shipped else ""
        print(printable(f"{started}: {made} on {', '.join(source.cards) or 'the CPU'}; {stack}"))
        if source.reason is not None:
            print(f"  reason: {printable(source.reason)}")
    entries = sorted(baseline.entries.items())
    rows = ((key, _value(entry), *_noise(entry), entry.provenance) for key, entry in entries)
    print_table(("entry", "value", "spread", "tolerance", "recorded"), rows)


def print_changes(old: Mapping[str, Entry], new: Baseline) -> None:
    rows = []
    for key, entry in sorted(new.entries.items()):
        before = old.get(key)
        change = f"{entry.value / before.value - 1:+.1%}" if before and before.value else "-"
        rows.append((key, _value(before) if before else "none", _value(entry), change, *_noise(entry)))
    print(_title(new))
    print_table(("entry", "old", "new", "change", "spread", "tolerance"), rows)


def print_entries(title: str, entries: Mapping[str, Entry]) -> None:
    if entries:
        print(title)
        rows = ((key, _value(entry), entry.provenance) for key, entry in entries.items())
        print_table(("entry", "value", "recorded"), rows)


def print_problems(title: str, problems: Mapping[str, str]) -> None:
    if problems:
        print(title)
        print_table(("entry", "seen"), problems.items(), left=2)


def _title(baseline: Baseline) -> str:
    return printable(str(baseline.hardware) + (f", pinned to {baseline.card}" if baseline.card else ""))


def _value(entry: Entry) -> str:
    return format_value(entry.value, entry.unit)


def _noise(entry: Entry) -> tuple[str, str]:
    tolerance = f"{entry.tolerance / entry.value:.1%}" if entry.unit == "us" else format_value(entry.tolerance, "bytes")
    return format_value(entry.spread, entry.unit), tolerance
