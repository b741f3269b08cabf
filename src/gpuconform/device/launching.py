"""What CuPy's launch lacks: clusters, a start before the previous kernel ends, and tensor maps."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuconform.device.driver import LIBRARY, answer

SHARED_BYTES_UNASKED = 32 * 1024
TENSOR_MAP_WORDS = 16
SWIZZLE_BYTES = 128


@dataclass(frozen=True)
class Launch:
    """`blocks` counts those of all clusters."""

    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    overlap: bool


def launch(function: int, how: Launch, stream: int, values: Sequence[int | np.ndarray[Any, Any]]) -> None:
    """Each of `values` is a 64-bit argument, or the bytes of a structure."""
    from cuda.bindings import driver

    handle, attributes, names = driver.CUfunction(function), [], driver.CUlaunchAttributeID
    if how.shared_bytes > SHARED_BYTES_UNASKED:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        answer(driver.cuFuncSetAttribute(handle, limit, how.shared_bytes))
    if how.cluster > 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
        size.x, size.y, size.z = how.cluster, 1, 1
    if how.overlap:
        attributes.append(early := driver.CUlaunchAttribute())
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = how.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = how.threads, 1, 1
    config.sharedMemBytes, config.hStream = how.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    arrays = [value if isinstance(value, np.ndarray) else np.array([value], np.int64) for value in values]
    addresses = np.array([array.ctypes.data for array in arrays], np.uint64)
    answer(driver.cuLaunchKernelEx(config, handle, addresses.ctypes.data, 0))


def tensor_map(matrix: torch.Tensor, rows: int) -> np.ndarray[Any, Any]:
    """Lets the copy engine fetch `rows` × 128 bytes of a 16-bit matrix, swizzled, with zeros past its edges."""
    from cuda.bindings import driver

    # Some releases of cuda-bindings hand the driver a map that is not aligned as it demands, so this call is our own.
    room = np.zeros(2 * TENSOR_MAP_WORDS, np.uint64)
    described = room[-room.ctypes.data % room[:TENSOR_MAP_WORDS].nbytes // 8 :][:TENSOR_MAP_WORDS]
    (height, width), wide, narrow = matrix.shape, ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    status = _library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(described.ctypes.data),
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        matrix.dim(),
        ctypes.c_void_p(matrix.data_ptr()),
        *(wide(width, height), wide(width * 2), narrow(SWIZZLE_BYTES // 2, rows), narrow(1, 1)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    answer((driver.CUresult(status),))
    return described


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)
