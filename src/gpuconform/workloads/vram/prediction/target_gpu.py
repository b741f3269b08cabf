"""What torch's use of memory depends on: the GPU, and the versions of torch and cuDNN that drive it."""

from dataclasses import dataclass

import torch

from gpuconform.device.architectures import Architecture, architecture_of

MAJOR, MINOR = map(int, torch.__version__.split(".")[:2])
NEWEST_CUDNN = 92400
"""This version of cuDNN is assumed for a GPU that is not present. No rule of the prediction tells later ones apart."""


@dataclass(frozen=True)
class TargetGpu:
    """The GPU that a prediction is made for. The version of torch is by default the installed one."""

    architecture: Architecture
    multiprocessors: int
    threads_per_multiprocessor: int
    torch_version: tuple[int, int] = (MAJOR, MINOR)
    cudnn_version: int = NEWEST_CUDNN


H100 = TargetGpu(architecture_of((9, 0)), 132, 2048)


def target_gpu_of(device: torch.device) -> TargetGpu | None:
    """Returns None for the CPU."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return TargetGpu(
        architecture_of((properties.major, properties.minor)),
        properties.multi_processor_count,
        properties.max_threads_per_multi_processor,
        cudnn_version=torch.backends.cudnn.version() or 0,
    )
