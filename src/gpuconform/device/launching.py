"""What CuPy's launch lacks: thread block clusters, programmatic dependent launch, and TMA's tensor maps."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuconform.device.driver import LIBRARY, checked

MAX_SHARED_BYTES_BY_DEFAULT = 32 * 1024
TENSOR_MAP_WORDS = 16
SWIZZLED_COLUMNS = 64
"""A box of this many columns is swizzled as wgmma expects."""


@dataclass(frozen=True)
class LaunchConfig:
    """The shape of one launch. `blocks` counts those of all clusters, and `overlap` asks for a dependent launch."""

    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    overlap: bool


def launch(function: int, shape: LaunchConfig, stream: int, values: Sequence[int | np.ndarray[Any, Any]]) -> None:
    """Queue a kernel through the driver. Each of `values` is a 64-bit argument, or the bytes of a structure."""
    from cuda.bindings import driver

    handle, attributes, names = driver.CUfunction(function), [], driver.CUlaunchAttributeID
    if shape.shared_bytes > MAX_SHARED_BYTES_BY_DEFAULT:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(handle, limit, shape.shared_bytes))
    if shape.cluster > 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
        size.x, size.y, size.z = shape.cluster, 1, 1
    if shape.overlap:
        attributes.append(early := driver.CUlaunchAttribute())
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes, config.hStream = shape.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    arrays = [value if isinstance(value, np.ndarray) else np.array([value], np.int64) for value in values]
    addresses = np.array([array.ctypes.data for array in arrays], np.uint64)
    checked(driver.cuLaunchKernelEx(config, handle, addresses.ctypes.data, 0))


def tensor_map(tensor: torch.Tensor, rows: int, columns: int = SWIZZLED_COLUMNS) -> np.ndarray[Any, Any]:
    """Make the map with which TMA moves boxes of `rows` along the first axis and `columns` along the last.

    The tensor is dense and of 16-bit numbers. A box has zeros past the tensor's edges.
    """
    box = (ctypes.c_uint32 * tensor.dim())(columns, *[1] * (tensor.dim() - 2), rows)
    return _encoded("cuTensorMapEncodeTiled", tensor, columns, box)


def im2col_map(
    images: torch.Tensor, pixels: int, channels: int, start: tuple[int, int], end: tuple[int, int]
) -> np.ndarray[Any, Any]:
    """Make the map with which TMA reads runs of `pixels` from [sample, row, column, channel], across rows and images.

    The runs keep to a bounding box, whose corners are the (row, column) offsets `start` and `end` from the image's.
    """
    corners = [(ctypes.c_int * 2)(column, row) for row, column in (start, end)]
    return _encoded("cuTensorMapEncodeIm2col", images, channels, *corners, channels, pixels)


def _encoded(function: str, tensor: torch.Tensor, columns: int, *box: object) -> np.ndarray[Any, Any]:
    from cuda.bindings import driver

    # Some releases of cuda-bindings hand the driver a map that is not aligned as it demands, so this call is our own.
    padded = np.zeros(2 * TENSOR_MAP_WORDS, np.uint64)
    descriptor = padded[-padded.ctypes.data % padded[:TENSOR_MAP_WORDS].nbytes // 8 :][:TENSOR_MAP_WORDS]
    sizes, wide, narrow = tensor.shape[::-1], ctypes.c_uint64 * tensor.dim(), ctypes.c_uint32 * tensor.dim()
    strides = (2 * elements for elements in itertools.accumulate(sizes, operator.mul))
    swizzles = driver.CUtensorMapSwizzle
    status = getattr(_library(), function)(
        ctypes.c_void_p(descriptor.ctypes.data),
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        tensor.dim(),
        ctypes.c_void_p(tensor.data_ptr()),
        *(wide(*sizes), wide(*strides), *box, narrow(*[1] * tensor.dim())),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if columns == SWIZZLED_COLUMNS else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE
        ),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((driver.CUresult(status),))
    return descriptor


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)
