"""Tables of baselines and profiles for the terminal and as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gpuconform.core.files import write_bytes
from gpuconform.core.outcomes import escaped
from gpuconform.results.baselines.storage import Baseline, Entry
from gpuconform.results.formatting import format_value

UNWRAPPED = 10_000


def printable(text: str) -> str:
    """One line, in which escape codes and other control characters are spelled out."""
    return escaped(" ".join(text.splitlines()))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Cells are plain text, and a row is one line however narrow the terminal, so that it can be searched.

    The first `left` columns are aligned to the left.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="left" if column < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False, width=UNWRAPPED)
    with console.capture() as drawn:
        console.print(table)
    # Padding up to the longest cell of the last column would make every row wrap.
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    csv.writer(text := io.StringIO()).writerows(rows)
    write_bytes(path, text.getvalue().encode())


def print_baseline(baseline: Baseline) -> None:
    print(_title(baseline))
    for started, source in sorted(baseline.provenance.items()):
        stack = ", ".join(f"{name} {version}" for name, version in source.stack.items())
        made = f"{source.processes} processes" if source.processes > 1 else "accepted from a run"
        made += ", shipped," if source.shipped else ""
        print(printable(f"{started}: {made} on {', '.join(source.cards) or 'the CPU'}; {stack}"))
        if source.reason is not None:
            print(f"  reason: {printable(source.reason)}")
    print_table(
        ("entry", "value", "spread", "tolerance", "recorded"),
        (
            (key, format_value(e.value, e.unit), format_value(e.spread, e.unit), _tolerance(e), e.provenance)
            for key, e in sorted(baseline.entries.items())
        ),
    )


def print_changes(old: Mapping[str, Entry], new: Baseline) -> None:
    def row(key: str, entry: Entry) -> tuple[str, ...]:
        before = old.get(key)
        change = f"{entry.value / before.value - 1:+.1%}" if before and before.value else "-"
        shown = format_value(before.value, before.unit) if before else "none"
        return (
            key,
            shown,
            format_value(entry.value, entry.unit),
            change,
            format_value(entry.spread, entry.unit),
            _tolerance(entry),
        )

    print(_title(new))
    print_table(
        ("entry", "old", "new", "change", "spread", "tolerance"), (row(*e) for e in sorted(new.entries.items()))
    )


def print_entries(title: str, entries: Mapping[str, Entry]) -> None:
    if entries:
        print(title)
        rows = ((key, format_value(entry.value, entry.unit), entry.provenance) for key, entry in entries.items())
        print_table(("entry", "value", "recorded"), rows)


def print_problems(title: str, problems: Mapping[str, str]) -> None:
    if problems:
        print(title)
        print_table(("entry", "seen"), problems.items(), left=2)


def _title(baseline: Baseline) -> str:
    return printable(str(baseline.hardware) + (f", pinned to {baseline.card}" if baseline.card else ""))


def _tolerance(entry: Entry) -> str:
    return f"{entry.tolerance / entry.value:.1%}" if entry.unit == "us" else format_value(entry.tolerance, entry.unit)
