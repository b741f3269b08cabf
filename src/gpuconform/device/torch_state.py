"""Confining the changes that a user's code makes to torch's global settings to that code alone."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Changes = dict[str, Any]
"""The values of settings, by their names."""

INFERENCE_MODE = "inference mode"
BACKEND_FLAGS = (
    # A more general precision comes first, since the others follow it unless they are set.
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.deterministic",
)


@dataclass(frozen=True)
class Setting:
    """How to read and write one global setting. `read` gives None where torch cannot tell the value."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


@contextmanager
def applied(changes: Changes) -> Iterator[None]:
    """Apply `changes` to a block and add those that it makes. Afterwards all settings are as they were before."""
    before = _read()
    # Inference mode has no setter. Leaving this block also ends one that was entered inside and never left.
    was_inferring = torch.is_inference_mode_enabled()
    with torch.inference_mode(changes.get(INFERENCE_MODE, was_inferring)):
        start = before | changes
        if changes or torch.is_grad_enabled() != before["grad mode"]:
            _write(start)
        try:
            yield
        finally:
            after = _read()
            changes.update({name: value for name, value in after.items() if value != start[name]})
            if torch.is_inference_mode_enabled() != changes.get(INFERENCE_MODE, was_inferring):
                changes[INFERENCE_MODE] = torch.is_inference_mode_enabled()
            if after != before:
                _write(before)


def _read() -> Changes:
    return {name: setting.read() for name, setting in SETTINGS.items()}


def _write(values: Changes) -> None:
    for name, setting in SETTINGS.items():
        if values[name] is not None and values[name] != setting.read():
            setting.write(values[name])


def _attribute(owner: object, path: str) -> Setting:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, owner)
    return Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _older_precision(setting: Setting) -> Setting:
    """Wrap one of torch's older precision switches, which it refuses to read once a newer one contradicts it."""

    def read() -> Any:
        try:
            return setting.read()
        except RuntimeError:
            return None

    return Setting(read, setting.write)


def _autocast(kind: str) -> dict[str, Setting]:
    pairs: dict[str, tuple[Callable[..., Any], ...]] = {
        f"autocast on {kind}": (torch.is_autocast_enabled, torch.set_autocast_enabled),
        f"autocast dtype on {kind}": (torch.get_autocast_dtype, torch.set_autocast_dtype),
    }
    return {name: Setting(*(functools.partial(f, kind) for f in pair)) for name, pair in pairs.items()}


def _is_in_autocast() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _set_in_autocast(inside: bool) -> None:
    """Until its last block is left, autocast keeps a copy of every weight that it has converted."""
    while _is_in_autocast():
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
    if inside:
        torch.autocast_increment_nesting()


def _set_default_device(device: torch.device) -> None:
    # Naming the CPU would leave a hook on every call of torch.
    torch.set_default_device(None if device.type == "cpu" else device)


_cuda = torch.backends.cuda
SETTINGS: dict[str, Setting] = {
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(torch.get_default_device, _set_default_device),
    "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **_autocast("cpu"),
    **_autocast("cuda"),
    "inside autocast": Setting(_is_in_autocast, _set_in_autocast),
    "deterministic algorithms": Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "fill_uninitialized_memory": _attribute(torch.utils, "deterministic.fill_uninitialized_memory"),
    "threads": Setting(torch.get_num_threads, torch.set_num_threads),
    # Loading a library that was built with -ffast-math can set this too.
    "flushing of subnormals": Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "sync debug mode": Setting(
        lambda: torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0, torch.cuda.set_sync_debug_mode
    ),
    "flash attention": Setting(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient attention": Setting(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "cuDNN attention": Setting(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "math attention": Setting(_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "16-bit math attention": Setting(
        _cuda.fp16_bf16_reduction_math_sdp_allowed, _cuda.allow_fp16_bf16_reduction_math_sdp
    ),
    "BLAS library": Setting(_cuda.preferred_blas_library, _cuda.preferred_blas_library),
    # The older switches write the newer ones as well, so they come before them.
    "float32_matmul_precision": _older_precision(
        Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    ),
    "backends.cudnn.allow_tf32": _older_precision(_attribute(torch.backends, "cudnn.allow_tf32")),
    **{f"backends.{path}": _attribute(torch.backends, path) for path in BACKEND_FLAGS},
}
