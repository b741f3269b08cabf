"""`gpuconform profile spiking`."""

from __future__ import annotations

import functools
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.cli import options, profiling
from gpuconform.core.outcomes import FatalError, Verdict
from gpuconform.device.discovery import Device, cpu_device, vulkan_device_of
from gpuconform.device.vulkan import NoVulkan

if TYPE_CHECKING:
    from gpuconform.profile.spiking.figures import Profile

MAX_TRIALS = 1000


@click.command()
@options.device
@profiling.out
@click.option(
    "--networks",
    metavar="LIST",
    help="Of small, medium, medium-x16, large, huge, ginormous, lvis; or all. "
    "By default medium and medium-x16, and on a GPU the last three too.",
)
@click.option(
    "--trials",
    type=click.IntRange(1, MAX_TRIALS),
    default=10,
    show_default=True,
    help="Timed trials of each network. Beside another back end, the CPU runs fewer if they are slow.",
)
def spiking(device: str, out: Path | None, networks: str | None, trials: int) -> None:
    """Time spiking networks as they learn, on each back end of the GPU and on the threaded CPU.

    Exits with 1 if a back end failed, and with 6 if a network was silent or ran away; the rest is timed all the same.
    """
    from gpuconform.core.files import clear_path
    from gpuconform.profile.spiking import plan as benchmark
    from gpuconform.profile.spiking.figures import BackEnd, Failure, Profile
    from gpuconform.profile.spiking.process import time_back_ends
    from gpuconform.report.html.profile_exhibit import FILE_NAME
    from gpuconform.report.terminal import spiking_profile
    from gpuconform.results.record import exit_code_of

    names = None if networks is None else profiling.chosen("--networks", networks, benchmark.NETWORKS)
    devices, missing = _back_ends(device, out)
    names = names or list(benchmark.ON_A_GPU if devices[0].is_gpu else benchmark.ON_THE_CPU)
    if out:
        images = ("speed", "stages", *(f"raster-{name}" for name in benchmark.NETWORKS))
        for name in (FILE_NAME, *(f"{stem}.png" for stem in images)):
            clear_path(out / name)

    unfinished = dict.fromkeys(names, Failure(Verdict.NOT_RUN, "the command ended first"))
    profile = Profile(names, [BackEnd(one, str(one.hardware), failures=unfinished) for one in devices], missing)
    announce = functools.partial(_announce, time.monotonic())
    for number, timed in enumerate(time_back_ends(devices, names, trials, announce)):
        profile.back_ends[number] = timed
        if out:
            _save(profile, out)
    if out:
        _write_tables_and_plots(profile, out)
    spiking_profile.print_profile(profile)
    if problems := profile.problems():
        exit_code = exit_code_of(problem.verdict for problem in problems)
        raise FatalError("not every network gave a figure; the last lines of the output say why", exit_code)


def _back_ends(choice: str, out: Path | None) -> tuple[list[Device], list[str]]:
    """With the CPU last, and why any that `auto` would take is left out."""
    first, beside, missing = profiling.prepare(choice, out, on_vulkan=True), [], []
    if choice == "auto" and first.is_cuda:
        try:
            beside.append(vulkan_device_of(first))
        except NoVulkan as error:
            missing.append(f"Vulkan: {error}")
    return [first, *beside, *([] if first.kind == "cpu" else [cpu_device()])], missing


def _announce(start: float, step: str) -> None:
    click.echo(f"{time.monotonic() - start:3.0f} s: timing {step}", err=True)


def _save(profile: Profile, out: Path) -> None:
    from gpuconform.report.html import spiking_exhibit

    back_ends = list(map(asdict, profile.back_ends))
    for back_end, one in zip(back_ends, profile.back_ends, strict=True):
        back_end["times_real_time"] = one.times_real_time
        for run in back_end["runs"].values():
            del run["spikes"]
    content = {
        "summary": profile.summary(),
        "problems": list(map(asdict, profile.problems())),
        "back_ends": back_ends,
        "left_out": profile.left_out,
        "exhibit": asdict(spiking_exhibit.exhibit(profile)),
    }
    first, *others = (one.device for one in profile.back_ends)
    profiling.write_profile(out, first, content, others)


def _write_tables_and_plots(profile: Profile, out: Path) -> None:
    from gpuconform.core.files import write_bytes
    from gpuconform.report.html import profile_raster, spiking_exhibit
    from gpuconform.report.terminal import spiking_profile

    spiking_profile.write_tables(profile, out)
    profiling.write_plots(out, spiking_exhibit.plots(profile))
    for stem, raster in spiking_exhibit.rasters(profile).items():
        write_bytes(out / f"{stem}.png", profile_raster.png(raster))
