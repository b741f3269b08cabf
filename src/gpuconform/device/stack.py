"""The versions of everything between the tests and the hardware."""

import platform
from collections.abc import Sequence
from importlib import metadata

from gpuconform.device import nvml
from gpuconform.device.discovery import Device, adapter_of

# The name in reports, and the distributions that may provide it.
HOST_PACKAGES = {"numba": ["numba"], "numpy": ["numpy"], "transformers": ["transformers"]}
GPU_PACKAGES = {
    "cublas": ["nvidia-cublas", "nvidia-cublas-cu12"],
    "cufft": ["nvidia-cufft", "nvidia-cufft-cu12"],
    "cupy": ["cupy-cuda13x", "cupy-cuda12x", "cupy"],
    "triton": ["triton"],
    "nvrtc": ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"],
}
STACK_NAMES = ("driver", "cuda", "cudnn", "torch", "python", *GPU_PACKAGES, *HOST_PACKAGES, "wgpu")


def stack_of(devices: Sequence[Device]) -> dict[str, str]:
    """Return the versions that a run on these devices depends on, with the drivers of their backends."""
    stack = stack_versions(any(device.is_cuda for device in devices))
    infos = [adapter_of(device).info for device in devices if device.kind == "vulkan"]
    if drivers := sorted({info["description"] or "unknown" for info in infos}):
        stack |= {"vulkan": " and ".join(drivers), "wgpu": _installed("wgpu") or "unknown"}
    return stack


def stack_versions(gpu: bool) -> dict[str, str]:
    """Map each component's name to its version, or to "unknown"."""
    import torch

    versions: dict[str, object] = {}
    if gpu:
        versions |= {"driver": nvml.driver_version(), "cuda": torch.version.cuda, "cudnn": _cudnn()}
    versions |= {"torch": torch.__version__, "python": platform.python_version()}
    for name, distributions in ((GPU_PACKAGES if gpu else {}) | HOST_PACKAGES).items():
        versions[name] = next(filter(None, map(_installed, distributions)), None)
    return {name: str(version or "unknown") for name, version in versions.items()}


def _cudnn() -> str | None:
    import torch

    number = torch.backends.cudnn.version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}" if number else None


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
