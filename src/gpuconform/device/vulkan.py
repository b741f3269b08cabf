"""The Vulkan adapters of this machine, through wgpu."""

from __future__ import annotations

import ctypes
import functools
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuconform.core.outcomes import ExitCode, FatalError

if TYPE_CHECKING:
    import wgpu

LOADER = "libvulkan.so.1"
GPU_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU")
"""The kinds of GPU, in order of preference. An adapter of unknown kind must not pass for a GPU."""


class NoVulkan(FatalError):
    """There is no adapter to judge. The message says what is missing."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ExitCode.NOTHING_CHECKED)


def adapter_at(index: int | None) -> wgpu.GPUAdapter:
    """Return the GPU of this index, or the software adapter for None."""
    if index is None:
        return software_adapter()
    if index >= len(adapters := gpu_adapters()):
        raise FatalError(f"vulkan{index} is lost: Vulkan no longer finds it", ExitCode.UNFIT)
    return adapters[index]


def software_adapter() -> wgpu.GPUAdapter:
    for adapter in _adapters():
        if adapter.info["adapter_type"] == "CPU":
            return adapter
    raise NoVulkan("there is no software Vulkan driver; install Mesa's (mesa-vulkan-drivers)")


def gpu_adapters() -> list[wgpu.GPUAdapter]:
    """List the GPUs: cards before integrated ones, and otherwise in the loader's order."""
    adapters = _adapters()
    return [adapter for kind in GPU_TYPES for adapter in adapters if adapter.info["adapter_type"] == kind]


def model_of(adapter: wgpu.GPUAdapter) -> str:
    """Name the adapter's model with its backend, so that no figure is held against CUDA's on the same card."""
    return f"{adapter.info['device']}, {'' if adapter.info['adapter_type'] in GPU_TYPES else 'software '}Vulkan"


def _adapters() -> list[wgpu.GPUAdapter]:
    if adapters := [adapter for adapter in _enumerate() if adapter.info["backend_type"] == "Vulkan"]:
        return adapters
    try:
        ctypes.CDLL(LOADER)
    except OSError:
        raise NoVulkan(f"the Vulkan loader {LOADER} is missing; install libvulkan1 or vulkan-loader") from None
    raise NoVulkan("no Vulkan driver answers; install the GPU maker's, or Mesa's (mesa-vulkan-drivers)")


@functools.cache
def _enumerate() -> list[wgpu.GPUAdapter]:
    # This layer of Mesa's orders the adapters by the display, and complains on stderr where there is none.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError, RuntimeError) as error:
        raise NoVulkan(f"wgpu cannot be loaded ({error}); `pip install wgpu` provides it") from None
    # Refused if a user's code has started wgpu already, with every backend.
    with suppress(RuntimeError):
        set_instance_extras(backends=["Vulkan"])
    return list(wgpu.gpu.enumerate_adapters_sync())
