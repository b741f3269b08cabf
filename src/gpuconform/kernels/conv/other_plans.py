"""Algorithms under plans that the probes' small cases would not get on this GPU, or that only other GPUs get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import architecture_on
from gpuconform.kernels.conv import product
from gpuconform.kernels.conv.product import ProductPlan
from gpuconform.kernels.conv.spatial import direct_tiled, im2col, implicit
from gpuconform.kernels.conv.transforms import fused_fft
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Replanned:
    """An `Implementation` for GPUs alone."""

    on_cuda: Callable[[ConvInputs], torch.Tensor]
    workspace_bytes: Callable[[ConvCase], int]

    def on_cpu(self, inputs: ConvInputs) -> torch.Tensor:
        raise NotApplicable("a plan concerns only a GPU")


def _in_turn(plans: Sequence[Plan], case: ConvCase) -> Plan:
    """Deals the plans out among the cases. A case gets the same plan in every run."""
    return plans[hash((*case.x_shape, *case.out_shape)) % len(plans)]


def _portable_tile(inputs: ConvInputs) -> torch.Tensor:
    if not architecture_on(inputs.x.device).has_wgmma:
        raise NotApplicable("on this GPU, `implicit` is the portable kernel")
    return implicit.on_cuda(inputs, _in_turn(implicit.PORTABLE_TILES, inputs.case))


def why_not_tiled(case: ConvCase) -> str | None:
    return None if direct_tiled.plan_for(case) else "`direct.tiled` leaves this case to `direct`"


def _tiled_for_turing(inputs: ConvInputs) -> torch.Tensor:
    plan = direct_tiled.plan_for(inputs.case)
    return direct_tiled.on_cuda(inputs, plan and replace(plan, for_turing=True))


def implicit_plan(case: ConvCase) -> implicit.ImplicitPlan:
    return _in_turn(implicit.plans(case), case)


def product_plan(case: ConvCase) -> ProductPlan:
    return _in_turn([replace(plan, for_turing=turing) for plan in product.PLANS for turing in (False, True)], case)


def fft_plan(case: ConvCase) -> fused_fft.FftPlan:
    return _in_turn(fused_fft.plans(case), case)


PORTABLE_IMPLICIT = Replanned(_portable_tile, implicit.workspace_bytes)
ROTATING_IMPLICIT = Replanned(
    lambda inputs: implicit.on_cuda(inputs, implicit_plan(inputs.case)), implicit.workspace_bytes
)
PORTABLE_DIRECT = Replanned(_tiled_for_turing, direct_tiled.workspace_bytes)
ROTATING_IM2COL = Replanned(
    lambda inputs: im2col.on_cuda(inputs, product_plan(inputs.case)),
    lambda case: im2col.workspace_bytes(case, product_plan(case)),
)
ROTATING_FFT = Replanned(
    lambda inputs: fused_fft.on_cuda(inputs, fft_plan(inputs.case)),
    lambda case: fused_fft.workspace_bytes(case, fft_plan(case)),
)
