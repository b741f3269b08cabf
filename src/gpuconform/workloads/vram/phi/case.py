"""Which model is measured, and the parts of its memory that follow from its configuration alone."""

import json
from dataclasses import dataclass, field
from typing import Any

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.measure.readings import ALLOCATOR, NVML
from gpuconform.workloads.vram.free_memory import CONTEXT_HEADROOM_BYTES, CUT_JOB_BYTES, has_bf16, runs_full_size_models
from gpuconform.workloads.vram.job import built_in_config, cut_config

PARTS = (
    "context",
    "weights",
    "workspaces",
    "inference_output",
    "activations",
    "autocast_copy",
    "gradients",
    "optimizer_state",
    "peak_step1",
    "peak_step2",
)
FP32_BYTES, HALF_BYTES = 4, 2
FP16_SUFFIX = "-fp16"
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 1024,
}


@dataclass(frozen=True)
class VramCase:
    """A model that is trained with fp32 weights, autocast, eager attention and SGD with momentum.

    `config` is JSON text, so that a case is hashable. `needs_bytes` must be free on the GPU. A baseline holds a hash of
    this class's repr, so its name and fields must stay.
    """

    id: str
    config: str
    batch: int
    length: int
    needs_bytes: int = field(default=0, repr=False)

    @property
    def in_bf16(self) -> bool:
        """Whether autocast computes in bf16 or in fp16. The id says it, and so it is part of a baseline's key."""
        return not self.id.endswith(FP16_SUFFIX)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.config))

    def closed_forms(self, buffer_bytes: int) -> dict[str, int]:
        """Returns the bytes of the parts that have a formula. `buffer_bytes` is the size of the rotary tables."""
        settings = self.settings
        layers, hidden = settings["num_hidden_layers"], settings["hidden_size"]
        inner, vocabulary = settings["intermediate_size"], settings["vocab_size"]
        attention, feed_forward = 4 * (hidden + 1) * hidden, (hidden + 1) * inner + (inner + 1) * hidden
        linear = layers * (attention + feed_forward) + (hidden + 1) * vocabulary
        parameters = linear + vocabulary * hidden + (layers + 1) * 2 * hidden
        return {
            "weights": FP32_BYTES * parameters + buffer_bytes,
            "inference_output": FP32_BYTES * self.batch * self.length * vocabulary,
            "autocast_copy": HALF_BYTES * linear,
            "gradients": FP32_BYTES * parameters,
            "optimizer_state": FP32_BYTES * parameters,
        }


def models(device: Device, level: Level) -> list[VramCase]:
    if not device.is_gpu:
        return [VramCase("phi-small", built_in_config("phi-1_5", **SMALL), batch=2, length=64)]
    suffix = "" if has_bf16(device) else FP16_SUFFIX
    if runs_full_size_models(device):
        return [VramCase(f"phi-1_5{suffix}", built_in_config("phi-1_5"), batch=4, length=512, needs_bytes=32 * 2**30)]
    needs_bytes = CUT_JOB_BYTES + CONTEXT_HEADROOM_BYTES
    return [VramCase(f"phi-1_5-cut{suffix}", cut_config("phi-1_5"), batch=2, length=256, needs_bytes=needs_bytes)]


def parts(device: Device, level: Level) -> list[str]:
    return list(PARTS)


def closed_form_parts(device: Device, level: Level) -> list[str]:
    return list(models(device, level)[0].closed_forms(0))


def meters(device: Device, level: Level) -> list[str]:
    return [ALLOCATOR, NVML] if device.is_gpu else [ALLOCATOR]
