"""The implicit GEMM as cards without wgmma run it, so that a Hopper card tests their kernel too."""

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import architecture_on, multiprocessors_of
from gpuconform.kernels.conv.spatial import implicit
from gpuconform.operators.conv2d.case import ConvInputs

on_cpu, workspace_bytes = implicit.on_cpu, implicit.workspace_bytes


def on_cuda(inputs: ConvInputs) -> torch.Tensor:
    if not architecture_on(inputs.x.device).has_wgmma:
        raise NotApplicable("on this GPU, `implicit` is the portable kernel")
    case, multiprocessors = inputs.case, multiprocessors_of(inputs.x.device)
    return implicit.on_cuda(inputs, min(implicit.PORTABLE_TILES, key=lambda tile: tile.clocks(case, multiprocessors)))
