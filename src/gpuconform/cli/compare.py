import sys
from pathlib import Path

import click


@click.command()
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option("--markdown", is_flag=True, help="Print Markdown, as for a job summary or a pull request.")
@click.option("--all", "everything", is_flag=True, help="Print every row of long tables, and reasons in full.")
def compare(old: Path, new: Path, markdown: bool, everything: bool) -> None:
    """Show what changed from one run to another, and what got worse.

    OLD and NEW are each a results.json, or a folder that holds one.

    \b
    Exit codes: 0 nothing got worse, 1 something did, 2 or 3 NEW was cut short,
    4 bad input, 5 nothing in common, 6 something could not be compared,
    7 NEW's runner was unfit.
    """
    from gpuconform.report.terminal.comparison import as_markdown, print_comparison
    from gpuconform.results.comparison.changes import compare_runs
    from gpuconform.results.record import read_run

    comparison = compare_runs(read_run(old), read_run(new))
    if markdown:
        click.echo(as_markdown(comparison, everything))
    else:
        print_comparison(comparison, everything)
    sys.exit(comparison.exit_code)
