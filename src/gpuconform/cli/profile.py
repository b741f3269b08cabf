"""`gpuconform profile`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from gpuconform.cli import options


@click.group()
def profile() -> None:
    """Benchmark a workload beside its peer, in one run."""


@profile.command()
@options.device
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write profile.json here.")
def qgemm(device: str, out: Path | None) -> None:
    """Time the int4 kernels and dense fp16 (cuBLAS on a GPU) on Vicuna 7B's projections."""
    from gpuconform.device.cuda import require_toolchain
    from gpuconform.device.discovery import find_devices
    from gpuconform.device.stack import stack_versions
    from gpuconform.qgemm import profile as benchmark
    from gpuconform.report.tables import print_table
    from gpuconform.results.files import make_folder, write_file

    (found,) = find_devices(device)
    if found.is_gpu:
        require_toolchain()
    if out:
        make_folder(out)
    with click.progressbar(benchmark.profiled_cases(found), label="Timing", file=sys.stderr) as cases:
        rows = [benchmark.time_beside_peer(case, found) for case in cases]
    ratios = benchmark.over_peer(rows)

    click.echo(f"{found.id}: {found.hardware}; int4 in groups of {benchmark.GROUP_SIZE}, cold weights, median µs")
    print_table(
        ("projection", "M", "K", "N", *rows[0].median_us, "speed-up"),
        (
            (
                r.projection,
                *map(str, (r.m, r.k, r.n)),
                *(f"{us:.1f}" for us in r.median_us.values()),
                f"{r.speed_up:.2f}",
            )
            for r in rows
        ),
    )
    for m, ratio in ratios.items():
        click.echo(f"M = {m}: the better kernel is {1 / ratio:.2f} × as fast as {benchmark.PEER}, over all projections")
    if out:
        about = {"format_version": 1, "device": asdict(found), "stack": stack_versions(found.is_gpu)}
        write_file(out / "profile.json", about | {"rows": list(map(asdict, rows)), "summary": {"over_cublas": ratios}})
