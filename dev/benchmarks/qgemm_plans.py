"""Times other plans of narrow.cu and wgmma.cu beside those that plans.py picks, on Hopper.

See docs/reference/workloads/quantized-gemm.md.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TextIO

import click
import torch

from gpuconform.device.cuda import multiprocessors_of
from gpuconform.device.discovery import find_devices
from gpuconform.kernels.qgemm import plans
from gpuconform.kernels.qgemm.hopper import NarrowOrWgmma
from gpuconform.kernels.qgemm.packing import PackedLayout
from gpuconform.kernels.qgemm.plans import NarrowPlan, WgmmaPlan
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.numerics.draws import RandomSource
from gpuconform.operators.quantized_gemm.case import random_weights
from gpuconform.operators.quantized_gemm.projections import LAYER_OF_VICUNA_7B, projection

NARROW_PLANS = {
    8: [(16, 16, 1, 2), (16, 8, 3, 2), (32, 16, 1, 2), (32, 12, 2, 2), (32, 8, 3, 2), (32, 4, 6, 2)],
    16: [(32, 16, 1, 2), (32, 16, 1, 1), (32, 8, 2, 2), (32, 5, 3, 1), (32, 4, 4, 1), (64, 6, 2, 1), (64, 4, 3, 1)],
}
"""Maps the rows of a plan to the outputs, warps, resident blocks and depth to try."""


def candidates(m: int, layout: PackedLayout, multiprocessors: int) -> Iterator[WgmmaPlan | NarrowPlan]:
    if m > plans.NARROW_ROWS:
        return plans.wgmma_plans(m, layout.n, layout.k, layout.format, multiprocessors)
    rows = 8 if m <= 8 else 16
    return (NarrowPlan(rows, *shape) for shape in NARROW_PLANS[rows])


@click.command()
@click.argument("out", type=click.File("w"))
@click.option("--rows", type=int, multiple=True, default=(1, 16, 32, 64, 128, 512, 2048), show_default=True)
def main(out: TextIO, rows: tuple[int, ...]) -> None:
    """OUT gets a line of JSON for each plan. Each must first give what the picked one gives, but for rounding."""
    (device,) = find_devices("cuda")
    multiprocessors = multiprocessors_of(device.torch)
    for name in LAYER_OF_VICUNA_7B:
        case = projection("vicuna7b", name, 1, 128, device)
        draws = RandomSource(0, case, device.torch)
        weights = random_weights(case, torch.float16, draws)
        copies = [NarrowOrWgmma(weights) for _ in range(cold_copies(weights.packed_bytes, device))]
        for m in rows:
            x, times_us = draws.normal((m, case.k), torch.float16), {}
            picked = copies[0](x).float()
            for plan in candidates(m, copies[0].layout, multiprocessors):
                calls = [partial(copy.launch, plan, x, None, None) for copy in copies]
                if not (calls[0]() - picked).norm() <= torch.finfo(x.dtype).eps * picked.norm():
                    raise click.ClickException(f"{plan} gives another answer on {case.name} at M = {m}")
                times_us[plan] = time_calls(calls, device).median_us
                print(json.dumps({"projection": name, "m": m, "us": times_us[plan], **asdict(plan)}), file=out)
            picked_us = time_calls([partial(copy, x) for copy in copies], device).median_us
            best = min(times_us, key=times_us.__getitem__)
            click.echo(f"{name}, M = {m}: {picked_us:.1f} µs as picked, {times_us[best]:.1f} with {best}")


if __name__ == "__main__":
    main()
