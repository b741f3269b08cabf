"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from gpuconform.report.wording import printable

UNWRAPPED_WIDTH = 10_000


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Cells are plain text, and a row is one line however narrow the terminal, so that it can be searched.

    The first `left` columns are aligned to the left.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="left" if column < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False, width=UNWRAPPED_WIDTH)
    with console.capture() as drawn:
        console.print(table)
    # Padding up to the longest cell of the last column would make every row wrap.
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")
