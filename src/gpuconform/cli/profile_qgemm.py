"""`gpuconform profile qgemm`."""

from dataclasses import asdict
from pathlib import Path

import click

from gpuconform.cli import options, profiling

ROWS = [2**power for power in range(12)]
CPU_ROWS = [1, 4, 16, 64, 128]
MAX_ROWS = 16_384


@click.command()
@options.device
@profiling.out
@click.option("--rows", metavar="LIST", help="The values of M. By default from 1 to 2048, and to 128 on the CPU.")
def qgemm(device: str, out: Path | None, rows: str | None) -> None:
    """Time the int4 kernels beside their peers and the read floor, on Vicuna 7B's projections."""
    chosen = None if rows is None else sorted(profiling.whole_numbers("--rows", rows, MAX_ROWS))
    found = profiling.prepare(device, out)

    from gpuconform.profile.qgemm import plan as benchmark
    from gpuconform.report.terminal import qgemm_profile as report

    timed: list[benchmark.Row] = []
    for step in benchmark.time_projections(chosen or (ROWS if found.is_gpu else CPU_ROWS), found, timed):
        click.echo(f"Timing {step}", err=True)
    title = f"{found.id}: {found.hardware}; int4 in groups of {benchmark.GROUP_SIZE}"
    title += ", cold weights" if found.is_gpu else "; the CPU forms, on shrunken projections"
    if out:
        totals = benchmark.totals_us(timed)
        summary = {**benchmark.ratios(totals), "gemm_wins_from": benchmark.gemm_wins_from(totals)}
        profiling.write_profile(out, found, {"rows": list(map(asdict, timed)), "summary": summary})
        report.write_table_and_plots(title, timed, out)
    report.print_profile(title, timed)
