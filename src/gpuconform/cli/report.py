from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)


@click.command(context_settings={"show_default": True})
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=PATH)
@click.option("--out", type=PATH, default="report.html", metavar="FILE.html", help="Write the page here.")
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    type=PATH,
    metavar="DIR",
    help="Add the tables, plots and conclusions that `gpuconform profile` wrote here. May be repeated.",
)
def report(runs: tuple[Path, ...], out: Path, profiles: tuple[Path, ...]) -> None:
    """Write one self-contained HTML page: the verdict of the newest run, and trends over all of them.

    Each RUN is a results.json, or a folder that holds one, in any order. Exits with 0 once the page is written,
    whatever the verdict on it.
    """
    from gpuconform.report.html.page import write_page
    from gpuconform.report.wording import headline

    click.echo(headline(write_page(runs, out, profiles)))
    click.echo(f"Wrote {click.format_filename(out)}")
