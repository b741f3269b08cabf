"""Tables of baselines and profiles for the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from gpuconform.results.baseline import Baseline, Entry
from gpuconform.results.gate import figure

UNWRAPPED = 10_000


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, and a row is one line however narrow the terminal, so that it can be searched."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column else "left")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=UNWRAPPED).print(table)


def print_baseline(baseline: Baseline) -> None:
    print(baseline.hardware)
    for started, source in sorted(baseline.provenance.items()):
        stack = ", ".join(f"{name} {version}" for name, version in source.stack.items())
        print(f"{started}: {source.processes} processes on {', '.join(source.cards) or 'the CPU'}; {stack}")
    print_table(
        ("entry", "value", "spread", "tolerance", "recorded"),
        (
            (key, figure(e.value, e.unit), figure(e.spread, e.unit), _tolerance(e), e.provenance)
            for key, e in sorted(baseline.entries.items())
        ),
    )


def print_changes(old: Mapping[str, Entry], new: Baseline) -> None:
    def row(key: str, entry: Entry) -> tuple[str, ...]:
        before = old.get(key)
        change = f"{entry.value / before.value - 1:+.1%}" if before and before.value else "-"
        shown = figure(before.value, before.unit) if before else "none"
        return key, shown, figure(entry.value, entry.unit), change, figure(entry.spread, entry.unit), _tolerance(entry)

    print(new.hardware)
    print_table(
        ("entry", "old", "new", "change", "spread", "tolerance"), (row(*e) for e in sorted(new.entries.items()))
    )


def _tolerance(entry: Entry) -> str:
    return f"{entry.tolerance / entry.value:.1%}" if entry.unit == "us" else figure(entry.tolerance, entry.unit)
