"""`gpuconform profile`. Each command turns its options into a plan, and `_run` does the rest."""

from __future__ import annotations

import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.cli import options
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device, cpu_device, find_devices, resolve_backend, vulkan_device_of
from gpuconform.device.vulkan import NoVulkan
from gpuconform.kernels.decode.switches import SWITCHES
from gpuconform.operators.quantized_gemm.models import MODELS

if TYPE_CHECKING:
    from gpuconform.profile.plan import F, Plan, S

MAX_CONV_BATCH, MAX_RUNS, MAX_SUBJECTS, MAX_QGEMM_ROWS, MAX_DECODE_BATCH, MAX_TRIALS = 32, 100, 40, 16_384, 1024, 1000

out_option = click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write profile.json, tables and plots here."
)
list_option = partial(click.option, metavar="LIST", default="all")


@click.group(context_settings={"show_default": True})
def profile() -> None:
    """Benchmark a workload beside its peers, in one run.

    Exits with 1 if something gave a wrong answer, raised or crashed; the rest is timed all the same.
    """


@profile.command()
@options.device
@out_option
@list_option("--nets", help="Of vgg19, alexnet.")
@list_option("--algorithms", help="Families (direct, im2col, fft, winograd), or the names or ids of subjects.")
@list_option("--batches", default="1,2,4,8", help=f"Each up to {MAX_CONV_BATCH}.")
@click.option(
    "--runs",
    type=click.IntRange(1, MAX_RUNS),
    default=1,
    help="Measure each time this often, and take the median. One run is already a median of several samples.",
)
@click.option("--kernels", multiple=True, metavar="FILE_OR_MODULE", help="Time the subjects that it registers too.")
def conv(
    device: str, out: Path | None, nets: str, algorithms: str, batches: str, runs: int, kernels: tuple[str, ...]
) -> None:
    """Time the convolution algorithms beside cuDNN, on every layer of VGG-19 and AlexNet."""
    sizes, found = _integers("--batches", batches, MAX_CONV_BATCH), _find_device(device)

    from gpuconform.profile.conv.plan import ConvPlan, layers_by_net, subjects_by_word
    from gpuconform.runner.kernels import load_subjects

    load = partial(load_subjects, kernels, found, Level.STANDARD)
    load()
    choices = subjects_by_word(found)
    subjects = list({s.id: s for word in _names("--algorithms", algorithms, choices) for s in choices[word]}.values())
    if kernels and all(subject.built_in for subject in subjects):
        raise FatalError("no subject of --kernels would be timed: register one with gpuconform.conv2d, and select it")
    if len(subjects) > MAX_SUBJECTS:
        raise FatalError(f"{len(subjects)} subjects exceed the limit of {MAX_SUBJECTS}; choose some with --algorithms")
    _run(ConvPlan(found, subjects, _names("--nets", nets, layers_by_net(found)), sizes, runs, load), out)


@profile.command()
@options.device
@out_option
@list_option("--rows", default=None, help="The values of M. By default from 1 to 2048, and to 128 on the CPU.")
def qgemm(device: str, out: Path | None, rows: str | None) -> None:
    """Time the int4 kernels beside their peers and the read floors, on Vicuna 7B's projections."""
    row_counts, found = None if rows is None else _integers("--rows", rows, MAX_QGEMM_ROWS), _find_device(device)

    from gpuconform.profile.qgemm.plan import QgemmPlan

    _run(QgemmPlan(found, row_counts), out)


@profile.command()
@options.device
@out_option
@list_option("--models", help=f"Of {', '.join(MODELS)}.")
@list_option("--kernels", help="Of auto, gemv, gemm, wgmma, dequant.")
@list_option("--batches", default="1,16", help="Sequences decoded together.")
@list_option("--switches", help=f"Time the first model and kernel without each of {', '.join(SWITCHES)}; or none.")
@click.option("--bits", type=click.Choice([4, 8]), default=4, help="The width of a weight.")
@click.option("--group-size", type=click.Choice(["32", "64", "128", "row"]), default="128", help="Weights per scale.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Generations behind a median.")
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
    names, sizes = _names("--models", models, MODELS), _integers("--batches", batches, MAX_DECODE_BATCH)
    off = [] if switches == "none" else _names("--switches", switches, SWITCHES)

    from gpuconform.kernels.qgemm.linear import KERNELS
    from gpuconform.profile.decode import DecodePlan, settings

    chosen = settings(names, _names("--kernels", kernels, KERNELS), sizes, off)
    _run(DecodePlan(_find_device(device), chosen, bits, None if group_size == "row" else int(group_size), repeats), out)


@profile.command()
@options.device
@out_option
@list_option(
    "--networks",
    default=None,
    help="Of small, medium, medium-x16, large, huge, ginormous, lvis; or all. "
    "By default medium and medium-x16, and on a GPU the last three too.",
)
@click.option(
    "--trials",
    type=click.IntRange(1, MAX_TRIALS),
    default=10,
    help="Timed trials of each network. Beside another backend, the CPU runs fewer if they are slow.",
)
def spiking(device: str, out: Path | None, networks: str | None, trials: int) -> None:
    """Time spiking networks as they learn, on each backend of the GPU and on the threaded CPU.

    Exits with 6 if a network was silent or ran away.
    """
    from gpuconform.profile.spiking.plan import NETWORKS, SpikingPlan

    names = [] if networks is None else _names("--networks", networks, NETWORKS)
    devices, left_out = [_find_device(resolve_backend(device), runs_on_vulkan=True)], []
    if device == "auto" and devices[0].is_cuda:
        try:
            devices.append(vulkan_device_of(devices[0]))
        except NoVulkan as error:
            left_out.append(f"Vulkan: {error}")
    _run(SpikingPlan(devices + ([] if devices[0].kind == "cpu" else [cpu_device()]), names, trials, left_out), out)


def _run(plan: Plan[S, F], out: Path | None) -> None:
    from gpuconform.core.files import clear_path
    from gpuconform.profile.runner import pending_rows, require_complete, run_steps
    from gpuconform.profile.section import FILE_NAME
    from gpuconform.report.export.profile import write_profile, write_profile_json
    from gpuconform.report.terminal.profile import print_profile

    if out:
        for name in (FILE_NAME, *plan.optional_files):
            clear_path(out / name)
    rows, start = pending_rows(plan), time.monotonic()
    unannounced = {text: number for number, text in enumerate(dict.fromkeys(map(plan.progress, rows)), 1)}
    count = len(unannounced)

    def announce(step: S) -> None:
        if number := unannounced.pop(text := plan.progress(step), None):
            click.echo(f"{time.monotonic() - start:3.0f} s: timing {number} of {count}: {text}", err=True)

    try:
        for device in plan.devices:
            run_steps(plan, device, rows, announce)
            if out and device != plan.devices[-1]:
                write_profile_json(plan.profile(rows), plan.devices, out)
    finally:
        # Minutes of timing outlast an interruption.
        result = plan.profile(rows)
        if out:
            write_profile(result, plan.devices, out)
        print_profile(result)
    require_complete(plan, rows)


def _find_device(choice: str, runs_on_vulkan: bool = False) -> Device:
    from gpuconform.device.cuda import require_toolchain

    if choice == "vulkan" and not runs_on_vulkan:
        raise FatalError("--device=vulkan: this workload has no Vulkan form; use auto, cuda or cpu")
    (found,) = find_devices(choice)
    if found.is_cuda:
        require_toolchain()
    return found


def _integers(option: str, text: str, largest: int) -> list[int]:
    """Parse a list such as "1,16", and drop repeats."""
    try:
        return list(dict.fromkeys(map(click.IntRange(1, largest), text.split(","))))
    except click.BadParameter as error:
        raise click.BadParameter(error.message, param_hint=option) from error


def _names(option: str, text: str, known: Collection[str]) -> list[str]:
    """Parse "all" or a list such as "a,b", and drop repeats."""
    names = list(known if text == "all" else dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=option)
    return names
