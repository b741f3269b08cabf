"""`gpuconform profile conv`."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.cli import options, profiling
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError

if TYPE_CHECKING:
    from gpuconform.device.discovery import Device
    from gpuconform.profile.conv.figures import Profile

MAX_BATCH, MAX_RUNS, MAX_SUBJECTS = 32, 100, 40


@click.command()
@options.device
@profiling.out
@click.option("--nets", default="all", metavar="LIST", help="Of vgg19, alexnet. By default both.")
@click.option(
    "--algorithms",
    default="all",
    metavar="LIST",
    help="Families (direct, im2col, fft, winograd), or the names or ids of subjects. By default all.",
)
@click.option("--batches", default="1,2,4,8", metavar="LIST", show_default=True, help=f"Each up to {MAX_BATCH}.")
@click.option(
    "--runs",
    type=click.IntRange(1, MAX_RUNS),
    default=1,
    show_default=True,
    help="Measure each time this often, and take the median. One run is already a median of several samples.",
)
@click.option("--kernels", multiple=True, metavar="FILE_OR_MODULE", help="Time the subjects that it registers too.")
def conv(
    device: str, out: Path | None, nets: str, algorithms: str, batches: str, runs: int, kernels: tuple[str, ...]
) -> None:
    """Time the convolution algorithms beside cuDNN, on every layer of VGG-19 and AlexNet.

    Exits with 1 if a subject gave a wrong answer, raised or crashed; the others are timed all the same.
    """
    sizes = profiling.whole_numbers("--batches", batches, MAX_BATCH)
    found = profiling.prepare(device, out)

    from gpuconform.core.files import clear_path
    from gpuconform.profile.conv import plan as benchmark
    from gpuconform.profile.conv.worker import Worker
    from gpuconform.report.html.profile_exhibit import FILE_NAME
    from gpuconform.runner.kernels import load_subjects

    load = partial(load_subjects, kernels, found, Level.STANDARD)
    load()
    choices = benchmark.choices(found)
    subjects = {s.id: s for word in profiling.chosen("--algorithms", algorithms, choices) for s in choices[word]}
    if kernels and all(subject.built_in for subject in subjects.values()):
        raise FatalError("no subject of --kernels would be timed: register one with gpuconform.conv2d, and select it")
    if len(subjects) > MAX_SUBJECTS:
        raise FatalError(
            f"{len(subjects)} subjects are more than the limit of {MAX_SUBJECTS}; choose some with --algorithms"
        )
    chosen_nets = profiling.chosen("--nets", nets, benchmark.nets(found))
    profile = benchmark.planned(list(subjects.values()), chosen_nets, sizes, found)

    if out:
        clear_path(out / FILE_NAME)
    start = time.monotonic()
    with closing(Worker(load, found, runs)) as worker:
        for step in benchmark.time_layers(profile, found, worker.figures):
            click.echo(f"{time.monotonic() - start:3.0f} s: timing {step}", err=True)
    _report(profile, found, runs, out)
    _require_complete(profile)


def _report(profile: Profile, device: Device, runs: int, out: Path | None) -> None:
    from gpuconform.profile.conv.conclusions import conclusions
    from gpuconform.report.html import conv_exhibit
    from gpuconform.report.terminal import conv_profile

    where = str(device.hardware) + ("" if device.is_gpu else ", shrunken layers")
    judged = conclusions(profile)
    if out:
        plots = conv_exhibit.plots(profile, where)
        content = {
            "runs": runs,
            "shrunken": not device.is_gpu,
            "rows": conv_profile.rows(profile),
            "summary": profile.summary(),
            "conclusions": list(map(asdict, judged)),
            "exhibit": asdict(conv_exhibit.exhibit(profile, judged, plots.values())),
        }
        profiling.write_profile(out, device, content)
        conv_profile.write_tables(profile, out)
        profiling.write_plots(out, plots)
    conv_profile.print_profile(f"{device.id}: {where}", profile, judged)


def _require_complete(profile: Profile) -> None:
    from gpuconform.results.record import exit_code_of

    figures = profile.figures
    if exit_code := exit_code_of(found.verdict for found in figures.values()):
        raise FatalError("not everything could be timed; the last lines of the output say why", exit_code)
    subjects = {subject.id for subject in profile.subjects}
    if not any(found.timed for (*_, name), found in figures.items() if name in subjects):
        raise FatalError(
            "no subject takes any of these layers; choose other nets or algorithms", ExitCode.NOTHING_CHECKED
        )
