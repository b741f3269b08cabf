"""`gpuconform profile decode`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.cli import options, profiling
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.kernels.decode.switches import SWITCHES
from gpuconform.operators.quantized_gemm.models import MODELS

if TYPE_CHECKING:
    from gpuconform.device.discovery import Device
    from gpuconform.profile.decode.plan import LeftOut, Row

Table = list[list[str]]
"""The headings, and then the rows."""

MAX_BATCH = 1024
KERNEL_HEADINGS = ["name", "time (µs)", "count", "total (µs)", "share (%)"]


@click.command()
@options.device
@profiling.out
@click.option("--models", default="all", metavar="LIST", help=f"Of {', '.join(MODELS)}. By default all.")
@click.option("--kernels", default="all", metavar="LIST", help="Of auto, gemv, gemm, wgmma, dequant. By default all.")
@click.option("--batches", default="1,16", metavar="LIST", show_default=True, help="Sequences decoded together.")
@click.option(
    "--switches",
    default="all",
    metavar="LIST",
    help=f"Time the first model and kernel without each of these: {', '.join(SWITCHES)}; or none. By default all.",
)
@click.option("--bits", type=click.Choice([4, 8]), default=4, show_default=True, help="Of a weight.")
@click.option(
    "--group-size",
    type=click.Choice(["32", "64", "128", "row"]),
    default="128",
    show_default=True,
    help="Weights that share a scale.",
)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Generations behind a median.")
def decode(
    device: str,
    out: Path | None,
    models: str,
    kernels: str,
    batches: str,
    switches: str,
    bits: int,
    group_size: str,
    repeats: int,
) -> None:
    """Time language models that generate 128 tokens after a prompt of 128."""
    chosen_models = profiling.chosen("--models", models, MODELS)
    chosen_batches = profiling.whole_numbers("--batches", batches, MAX_BATCH)
    off = [] if switches == "none" else profiling.chosen("--switches", switches, SWITCHES)

    from gpuconform.kernels.qgemm.linear import KERNELS
    from gpuconform.profile.decode import plan as benchmark

    runs = benchmark.planned(chosen_models, profiling.chosen("--kernels", kernels, KERNELS), chosen_batches, off)
    found = profiling.prepare(device, out)
    group = None if group_size == "row" else int(group_size)
    timed, results = benchmark.time_runs(runs, found, bits, group, repeats), []
    try:
        for number, run in enumerate(runs, 1):
            click.echo(f"Timing {number} of {len(runs)}: {run}", err=True)
            results.append(next(timed))
    finally:
        # Minutes of timing outlast an interruption or an error.
        results += [benchmark.LeftOut(run, "the command ended early") for run in runs[len(results) :]]
        rows = [result for result in results if isinstance(result, benchmark.Row)]
        left_out = [result for result in results if isinstance(result, benchmark.LeftOut)]
        _report(rows, left_out, found, out, bits, group)
    if throttled := sum(result.throttled for result in left_out):
        raise FatalError(f"the GPU was throttled in {throttled} of {len(runs)} settings", ExitCode.UNFIT)
    if not rows:
        raise FatalError("nothing could be timed; choose other models, kernels or batches", ExitCode.NOTHING_CHECKED)


def _report(
    rows: Sequence[Row], left_out: Sequence[LeftOut], device: Device, out: Path | None, bits: int, group: int | None
) -> None:
    from gpuconform.profile.decode import plan as benchmark

    prompt, generated = benchmark.lengths(device)
    if out and rows:
        setting = {"bits": bits, "group_size": str(group or "row"), "prompt": prompt, "generated": generated}
        measured = {"rows": list(map(asdict, rows)), "left_out": list(map(asdict, left_out))}
        summary = {"summary": {"tokens_per_second": benchmark.headline(rows)}, "shrunken": not device.is_gpu}
        profiling.write_profile(out, device, setting | measured | summary)
        _write(rows, out)
    scales = f"groups of {group}" if group else "one scale a row"
    click.echo(f"{device.id}: {device.hardware}; int{bits}, {scales}; {prompt} prompt tokens, {generated} generated")
    if not device.is_gpu:
        click.echo("On the CPU the models are shrunken, so these figures say nothing about the real ones.")
    _print(rows)
    for result in left_out:
        click.echo(f"Not timed: {result.run}: {result.reason}")


def _print(rows: Sequence[Row]) -> None:
    from gpuconform.report.terminal.tables import print_table

    def show(title: str, table: Table, left: int) -> None:
        if len(table) > 1:
            click.echo(f"\n{title}")
            print_table(table[0], table[1:], left)

    show("Tokens a second, of each sequence", _rates(rows), left=2)
    show("What each optimization is worth", _worth(rows), left=3)
    for row in rows:
        total_us = sum(kernel.total_us for kernel in row.kernels)
        title = f"{row.run}: the kernels take {total_us:.0f} µs apart, and a step {row.step_us:.0f} µs"
        show(title, [KERNEL_HEADINGS, *_kernels(row)], left=1)


def _write(rows: Sequence[Row], out: Path) -> None:
    from gpuconform.report.terminal.tables import write_csv

    kernels = [["model", "kernel", "batch", "without", *KERNEL_HEADINGS]]
    for row in rows:
        run = [row.run.model, row.run.kernel, str(row.run.batch), "+".join(row.run.switches.off)]
        kernels += [run + cells for cells in _kernels(row)]
    for name, table in (("tokens", _rates(rows)), ("switches", _worth(rows)), ("kernels", kernels)):
        write_csv(out / f"{name}.csv", table)


def _rates(rows: Sequence[Row]) -> Table:
    table = [["model", "kernel", "batch", "decoding", "with prompt", "prompt (ms)", "step (µs)"]]
    for row in rows:
        if not row.run.switches.off:
            figures = (row.tokens_per_second, row.with_prompt, row.prompt_us / 1e3, row.step_us)
            table.append([row.run.model, row.run.kernel, str(row.run.batch), *(f"{x:.1f}" for x in figures)])
    return table


def _worth(rows: Sequence[Row]) -> Table:
    table = [["model", "kernel", "optimization", "batch", "tokens/s with", "without", "speed-up"]]
    best = {(r.run.model, r.run.kernel, r.run.batch): r.tokens_per_second for r in rows if not r.run.switches.off}
    for row in rows:
        run, rate = row.run, row.tokens_per_second
        if run.switches.off and (on := best.get((run.model, run.kernel, run.batch))):
            figures = (str(run.batch), f"{on:.1f}", f"{rate:.1f}", f"{on / rate:.2f}")
            table.append([run.model, run.kernel, *run.switches.off, *figures])
    return table


def _kernels(row: Row) -> Table:
    total_us = sum(kernel.total_us for kernel in row.kernels)
    return [
        [k.name, f"{k.median_us:.2f}", str(k.count), f"{k.total_us:.1f}", f"{100 * k.total_us / total_us:.1f}"]
        for k in row.kernels
    ]
