from __future__ import annotations

import atexit
import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.discovery import Device, cpu_device, find_devices
from gpuconform.workloads.vram.job import (
    BUILT_IN,
    MAX_BATCH,
    MAX_LENGTH,
    MAX_TOKENS,
    QUANTIZATIONS,
    Attention,
    Job,
    Optimizer,
    Precision,
)

if TYPE_CHECKING:
    from gpuconform.workloads.vram.command.card import Card
    from gpuconform.workloads.vram.command.estimate import Estimate
    from gpuconform.workloads.vram.command.user_config import UserConfig
    from gpuconform.workloads.vram.prediction.predict import Prediction

MAX_RANKS, MAX_LORA_RANK = 2**14, 2**12


@click.command(context_settings={"show_default": True}, epilog=f"\b\nBuilt in: {', '.join(BUILT_IN)}")
@click.argument("model")
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), default=1, metavar="N", help="Sequences at once.")
@click.option(
    "--length", type=click.IntRange(1, MAX_LENGTH), default=512, metavar="N", help="Tokens in each, or in its prompt."
)
@click.option(
    "--new-tokens",
    type=click.IntRange(0, MAX_LENGTH),
    metavar="N",
    show_default="256, in inference",
    help="Generate so many. 0 is one pass that returns the logits of every position.",
)
@click.option(
    "--dtype",
    type=click.Choice([precision.value for precision in Precision]),
    show_default="mixed-bf16, or bf16 for inference",
    help="The mixed ones keep fp32 weights and compute under autocast.",
)
@click.option(
    "--optimizer",
    type=click.Choice([optimizer.value for optimizer in Optimizer]),
    show_default="adamw, or none for quantized weights without --lora",
    help="none is inference. momentum is SGD with it.",
)
@click.option(
    "--quantization",
    type=click.Choice([*QUANTIZATIONS, "none"]),
    show_default="the model's quantization_config",
    help="The format of the weights. nf4 and int8 are those of bitsandbytes.",
)
@click.option(
    "--lora",
    type=click.IntRange(1, MAX_LORA_RANK),
    metavar="RANK",
    help="Train adapters on frozen weights. With --quantization=nf4, this is QLoRA.",
)
@click.option(
    "--lora-targets", metavar="NAMES", show_default="all-linear", help="The layers to adapt, such as q_proj,v_proj."
)
@click.option(
    "--checkpointing/--no-checkpointing",
    default=None,
    show_default="the model's gradient_checkpointing",
    help="Recompute each layer in the backward pass.",
)
@click.option("--fsdp", type=click.IntRange(1, MAX_RANKS), default=1, metavar="N", help="Train as one of N FSDP ranks.")
@click.option(
    "--tensor-parallel", type=click.IntRange(1, MAX_RANKS), default=1, metavar="N", help="Split each layer over N GPUs."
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
    help="The memory to fit in, such as 24GiB, 80GB or 23034MiB.",
)
@click.option("--measure", is_flag=True, help="Also run it, and put the readings beside the prediction.")
@click.option("--device", type=click.Choice(("cuda", "cpu")), show_default="cuda", help="Where --measure runs it.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in bytes.")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write profile.json and timeline.png here.")
def vram(
    model: str,
    attention: str | None,
    card: str | None,
    measure: bool,
    device: str | None,
    as_json: bool,
    out: Path | None,
    **job_options: Any,
) -> None:
    """Predict a model's GPU memory, in training or inference, without a GPU.

    MODEL is a causal language model's Hugging Face id, its config.json or its folder, or a built-in name. Only a
    config.json is downloaded, and no code that it names is run. For generation, pass --optimizer=none.
    """
    from gpuconform.core.files import make_folder
    from gpuconform.workloads.vram.command.architecture import (
        attention_of,
        causal_config,
        errors_blamed_on,
        offline_and_quiet,
    )
    from gpuconform.workloads.vram.command.card import card_of
    from gpuconform.workloads.vram.command.options import JobOptions, job_of
    from gpuconform.workloads.vram.command.user_config import read_config

    options = JobOptions(**job_options)
    if options.batch * options.length > MAX_TOKENS:
        sizes = f"--batch={options.batch} times --length={options.length}"
        raise FatalError(f"{sizes} is past the limit of {MAX_TOKENS:,} tokens")
    if device == "cpu" and options.fsdp > 1:
        raise FatalError("--fsdp is measured only on a GPU; drop it, or --device=cpu")
    if device and not measure:
        raise FatalError("--device says where --measure runs the job; add --measure, or drop --device")
    if device == "cpu" and card is not None:
        raise FatalError("--card contradicts --device=cpu; drop one of them")
    config, chosen_card = read_config(model), None if card is None else card_of(card)
    job = job_of(options, config)
    if out:
        make_folder(out)
    with offline_and_quiet(), _gc_paused():
        measured_on = _measuring_device(device) if measure else None
        with errors_blamed_on(config):
            config = causal_config(config)
            settings = json.dumps(config.settings, sort_keys=True)
            job = replace(job, config=settings, attention=attention_of(config, attention))
        if job.checkpointing and options.checkpointing is None:
            note = "The model's gradient_checkpointing is on, as transformers would have it; see --no-checkpointing."
            config = replace(config, notes=(*config.notes, note))
        estimate, prediction = _estimate(config, job, chosen_card, measured_on, options.new_tokens is None)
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


def _estimate(
    config: UserConfig, job: Job, card: Card | None, device: Device | None, may_stop_early: bool
) -> tuple[Estimate, Prediction]:
    from gpuconform.cli.vram_context import outside_bytes
    from gpuconform.workloads.vram.command.architecture import errors_blamed_on, facts_of, within_positions
    from gpuconform.workloads.vram.command.card import H100_CARD, card_in
    from gpuconform.workloads.vram.command.description import caveats_of
    from gpuconform.workloads.vram.command.estimate import estimate_of, with_measurement
    from gpuconform.workloads.vram.command.fit import fit_of
    from gpuconform.workloads.vram.prediction.predict import predict
    from gpuconform.workloads.vram.prediction.target_gpu import H100, target_gpu_of

    gpu, target = (target_gpu_of(device.torch), device.hardware.model) if device else (H100, "an H100")
    outside = outside_bytes() if gpu else 0
    with errors_blamed_on(config):
        facts = facts_of(config, job)
        job = within_positions(config, job, facts, may_stop_early)
        gc.freeze()
        prediction = predict(job, gpu)
    target = target if gpu else "the CPU"
    notes = (*config.notes, *caveats_of(job, facts.has_experts))
    estimate = estimate_of(job, prediction, facts.parameters, target, notes, outside if gpu else None)
    if device:
        estimate = with_measurement(estimate, job, prediction, device)
    if gpu:
        card = card or (card_in(device) if device else H100_CARD)
        estimate = replace(estimate, fit=fit_of(job, prediction, gpu, card, outside, facts.positions))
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
