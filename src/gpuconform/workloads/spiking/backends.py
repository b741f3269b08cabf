"""Choosing the engine that runs on a device."""

import functools

from gpuconform.device.discovery import Device, adapter_of
from gpuconform.workloads.spiking.engines import CudaEngine, EngineFactory, HostEngine


def engine_on(device: Device) -> EngineFactory:
    if device.kind == "vulkan":
        # wgpu is an optional dependency, which only this backend needs.
        from gpuconform.workloads.spiking.vulkan import VulkanEngine

        return functools.partial(VulkanEngine, adapter=adapter_of(device))
    return functools.partial(CudaEngine, device=device.torch) if device.is_cuda else HostEngine
