"""Turns the command's options and a model's configuration into a job. Importing this needs no torch."""

import json
from dataclasses import dataclass

from gpuconform.core.outcomes import FatalError
from gpuconform.workloads.vram.command.user_config import UserConfig, refusal
from gpuconform.workloads.vram.job import Attention, Job, Lora, Optimizer, Precision, quantization_named
from gpuconform.workloads.vram.techniques.formats import format_of

NEW_TOKENS = 256
UNQUANTIZED = "none"


@dataclass(frozen=True)
class JobOptions:
    """None is an option that was not given."""

    batch: int
    length: int
    new_tokens: int | None
    dtype: str | None
    optimizer: str | None
    quantization: str | None
    lora: int | None
    lora_targets: str | None
    checkpointing: bool | None
    fsdp: int
    tensor_parallel: int


def job_of(options: JobOptions, config: UserConfig) -> Job:
    """The job has eager attention, since only transformers knows the model's default."""
    is_quantized = options.quantization != UNQUANTIZED and bool(options.quantization or config.quantization)
    optimizer = _optimizer(options, is_quantized)
    trains = optimizer is not Optimizer.NONE
    precision = Precision(options.dtype or (Precision.MIXED_BF16 if trains else Precision.BF16))
    if options.lora_targets is not None and not options.lora:
        raise FatalError("--lora-targets says where --lora puts adapters; add --lora=RANK")
    targets = tuple((options.lora_targets or "").replace(",", " ").split())
    return Job(
        config.name,
        json.dumps(config.settings, sort_keys=True),
        options.batch,
        options.length,
        precision,
        optimizer,
        Attention.EAGER,
        new_tokens=0 if trains else NEW_TOKENS if options.new_tokens is None else options.new_tokens,
        quantization=_quantization(options, config, precision) if is_quantized else "",
        lora=Lora(options.lora, () if targets == ("all-linear",) else targets) if options.lora else None,
        checkpointing=trains and (config.checkpointing if options.checkpointing is None else options.checkpointing),
        fsdp=options.fsdp,
        tensor_parallel=options.tensor_parallel,
    )


def _optimizer(options: JobOptions, is_quantized: bool) -> Optimizer:
    """The default is AdamW, unless the other options or quantized weights call for inference."""
    of_training = {"--lora": options.lora, "--checkpointing": options.checkpointing, "--fsdp": options.fsdp > 1}
    training = next((name for name, given in of_training.items() if given), None)
    infers = options.new_tokens is not None or (is_quantized and not training)
    optimizer = Optimizer(options.optimizer or (Optimizer.NONE if infers else Optimizer.ADAMW))
    if optimizer is Optimizer.NONE:
        if training:
            other = "--optimizer=none" if options.optimizer else "--new-tokens"
            raise FatalError(f"{training} is for training, and {other} for inference; drop one of them")
    elif options.new_tokens is not None:
        raise FatalError(f"--optimizer={optimizer} is for training, and --new-tokens for inference; drop one of them")
    elif is_quantized and not options.lora:
        advice = "add --lora=RANK to train adapters, or --quantization=none to train the weights unquantized"
        raise FatalError(f"quantized weights cannot be trained; {advice}")
    return optimizer


def _quantization(options: JobOptions, config: UserConfig, precision: Precision) -> str:
    if options.quantization:
        return quantization_named(options.quantization, precision)
    assert config.quantization
    field, settings = config.quantization
    try:
        format_of(settings)
    except ValueError as error:
        advice = "pass --quantization with another format, or with none"
        raise refusal(config.origin, f"field {field}: {error}; {advice}") from None
    return json.dumps(settings, sort_keys=True)
