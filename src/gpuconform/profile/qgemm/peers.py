"""The peers of the int4 kernels: other projects' kernels, and a kernel that only reads the weights."""

import importlib
import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from gpuconform.device.cuda import Source, multiprocessors_of, read_source
from gpuconform.device.discovery import Device
from gpuconform.kernels.qgemm.packing import VECTOR_BYTES
from gpuconform.measure.timer import cold_copies, time_calls
from gpuconform.operators.quantized_gemm import vendor
from gpuconform.operators.quantized_gemm.case import Weights
from gpuconform.operators.quantized_gemm.codes import pack_codes
from gpuconform.operators.quantized_gemm.timing import Pack, Product

CUBLAS, TORCH, HUMMING = "dense-fp16", "torch-bf16", "humming-fp16"
FLOOR_THREADS, FLOOR_BLOCKS_PER_SM = 512, (1, 2, 4, 8)


def peers(device: Device) -> dict[str, Pack]:
    """Return the peers, which take symmetric int4 weights in full groups. A name ends in the activations' dtype."""
    found: dict[str, Pack] = {CUBLAS: _dense}
    if device.is_gpu:
        found[TORCH] = lambda weights: vendor.int4(replace(weights, scales=weights.scales.bfloat16()))
        if importlib.util.find_spec("humming"):
            found[HUMMING] = _humming
    return found


def floor_source() -> Source:
    return read_source(Path(__file__).with_name("floor.cu"))


def read_floor_us(size_bytes: int, device: Device, overlap: bool) -> float:
    """Return the best time, over several grid sizes, to read so many bytes that are not in the cache."""
    shape = (size_bytes // VECTOR_BYTES, VECTOR_BYTES // 4)
    copies = cold_copies(size_bytes, device)
    buffers = [torch.randint(2**31, shape, dtype=torch.int32, device=device.torch) for _ in range(copies)]
    if not device.is_gpu:
        return time_calls([buffer.max for buffer in buffers], device).median_us
    sink = buffers[0].new_empty(1)
    multiprocessors = multiprocessors_of(device.torch)

    def time_grid(blocks: int) -> float:
        launch = partial(floor_source().launch, "read_floor", blocks, FLOOR_THREADS, overlap=overlap)
        return time_calls([partial(launch, buffer, len(buffer), sink) for buffer in buffers], device).median_us

    return min(time_grid(per_sm * multiprocessors) for per_sm in FLOOR_BLOCKS_PER_SM)


def _dense(weights: Weights) -> Product:
    return partial(functional.linear, weight=weights.dequantized(torch.float16))


def _humming(weights: Weights) -> Product:
    (n, k), groups = weights.codes.shape, weights.scales.shape[1]
    config = {"dtype": "int4", "group_size": k // groups}
    with torch.cuda.device(weights.codes.device), weights.codes.device:
        layer = importlib.import_module("humming.layer").HummingLayer(n, k, config, torch_dtype=torch.float16)
        words = pack_codes(weights.codes, weights.bits).view(torch.int32).view(n, -1)
        layer.load_from_tensors({"weight": words, "weight_scale": weights.scales})
        layer.transform()
    product: Product = layer
    return product
