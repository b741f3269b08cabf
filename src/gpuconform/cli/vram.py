from __future__ import annotations

import atexit
import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device, cpu_device, find_devices
from gpuconform.workloads.vram.job import BUILT_IN, Attention, Job, Optimizer, Precision

if TYPE_CHECKING:
    from gpuconform.workloads.vram.command.card import Card
    from gpuconform.workloads.vram.command.estimate import Estimate
    from gpuconform.workloads.vram.command.user_config import UserConfig
    from gpuconform.workloads.vram.prediction.predict import Prediction

MAX_BATCH, MAX_LENGTH, MAX_TOKENS = 2**16, 2**20, 2**22


@click.command(context_settings={"show_default": True}, epilog=f"\b\nBuilt in: {', '.join(BUILT_IN)}")
@click.argument("model")
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), default=1, metavar="N", help="Sequences at once.")
@click.option("--length", type=click.IntRange(1, MAX_LENGTH), default=512, metavar="N", help="Tokens in each.")
@click.option(
    "--dtype",
    type=click.Choice([precision.value for precision in Precision]),
    show_default="mixed-bf16, or bf16 for inference",
    help="The mixed ones keep fp32 weights and compute under autocast.",
)
@click.option(
    "--optimizer",
    type=click.Choice([optimizer.value for optimizer in Optimizer]),
    default="adamw",
    help="none is inference: one pass over the prompt. momentum is SGD with it.",
)
@click.option(
    "--attention",
    type=click.Choice([attention.value for attention in Attention]),
    show_default="sdpa, where the model has it",
)
@click.option(
    "--card",
    metavar="SIZE",
    show_default="an H100 80GB, or the GPU that is measured",
    help="Find the largest batch for so much memory, such as 24GiB, 80GB or 23034MiB.",
)
@click.option("--measure", is_flag=True, help="Also run it, and put the readings beside the prediction.")
@click.option("--device", type=click.Choice(("cuda", "cpu")), show_default="cuda", help="Where --measure runs it.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in bytes.")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write profile.json and timeline.png here.")
def vram(
    model: str,
    batch: int,
    length: int,
    dtype: str | None,
    optimizer: str,
    attention: str | None,
    card: str | None,
    measure: bool,
    device: str | None,
    as_json: bool,
    out: Path | None,
) -> None:
    """Predict a model's GPU memory, in training or inference, without a GPU.

    MODEL is a built-in name, or a causal language model's config.json or its folder. Nothing is downloaded, and no
    code that the file names is run. For inference, pass --optimizer=none.
    """
    from gpuconform.core.files import make_folder
    from gpuconform.workloads.vram.command.architecture import (
        attention_of,
        causal_config,
        errors_blamed_on,
        offline_and_quiet,
    )
    from gpuconform.workloads.vram.command.card import card_of
    from gpuconform.workloads.vram.command.user_config import read_config

    if batch * length > MAX_TOKENS:
        raise FatalError(f"--batch={batch} times --length={length} is past the limit of {MAX_TOKENS:,} tokens")
    if device and not measure:
        raise FatalError("--device says where --measure runs the job; add --measure, or drop --device")
    if device == "cpu" and card is not None:
        raise FatalError("--card contradicts --device=cpu; drop one of them")
    config, chosen_card = read_config(model), None if card is None else card_of(card)
    if out:
        make_folder(out)
    precision = Precision(dtype or (Precision.BF16 if optimizer == Optimizer.NONE else Precision.MIXED_BF16))
    with offline_and_quiet(), _gc_paused():
        measured_on = _measuring_device(device) if measure else None
        with errors_blamed_on(config):
            config = causal_config(config)
            chosen_attention = attention_of(config, attention)
        settings = json.dumps(config.settings, sort_keys=True)
        job = Job(config.name, settings, batch, length, precision, Optimizer(optimizer), chosen_attention)
        estimate, prediction = _estimate(config, job, chosen_card, measured_on)
    _render(estimate, prediction, measured_on or cpu_device(), as_json, out)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector. Each prediction collects once, and scanning the imports would double its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()
        # Python's own last collections would take another second.
        atexit.register(gc.freeze)


def _measuring_device(choice: str | None) -> Device:
    (found,) = find_devices("cpu" if choice == "cpu" else "auto")
    if choice != "cpu" and not found.is_cuda:
        advice = "drop it for the prediction alone, or add --device=cpu to measure on the CPU"
        raise FatalError(f"--measure needs an NVIDIA GPU, and none is visible; {advice}", ExitCode.NOTHING_CHECKED)
    return found


def _estimate(config: UserConfig, job: Job, card: Card | None, device: Device | None) -> tuple[Estimate, Prediction]:
    from gpuconform.cli.vram_context import outside_bytes
    from gpuconform.workloads.vram.command.architecture import checked_parameters, errors_blamed_on
    from gpuconform.workloads.vram.command.card import H100_CARD, card_in
    from gpuconform.workloads.vram.command.estimate import batch_fit_of, estimate_of, with_measurement
    from gpuconform.workloads.vram.prediction.predict import predict
    from gpuconform.workloads.vram.prediction.target_gpu import H100, target_gpu_of

    gpu, target = (target_gpu_of(device.torch), device.hardware.model) if device else (H100, "an H100")
    outside = outside_bytes() if gpu else 0
    with errors_blamed_on(config):
        parameters = checked_parameters(config, job)
        gc.freeze()
        prediction = predict(job, gpu)
    target = target if gpu else "the CPU"
    estimate = estimate_of(job, prediction, parameters, target, config.notes, outside if gpu else None)
    if device:
        estimate = with_measurement(estimate, job, prediction, device)
    if gpu:
        card = card or (card_in(device) if device else H100_CARD)
        max_batch = min(MAX_BATCH, MAX_TOKENS // job.length)
        estimate = replace(estimate, fit=batch_fit_of(job, prediction, gpu, card, outside, max_batch))
    return estimate, prediction


def _render(estimate: Estimate, prediction: Prediction, device: Device, as_json: bool, out: Path | None) -> None:
    from gpuconform.profile.section import FORMAT_VERSION
    from gpuconform.report.export.profile import write_profile
    from gpuconform.report.terminal.profile import print_profile
    from gpuconform.report.vram import profile_of, with_timeline

    profile = profile_of(estimate)
    if as_json:
        click.echo(json.dumps({"format_version": FORMAT_VERSION, **profile.fields}, indent=1))
    else:
        print_profile(profile)
    if out:
        write_profile(with_timeline(profile, estimate, prediction), [device], out)
        click.echo(f"Wrote {click.format_filename(out)}", err=True)
