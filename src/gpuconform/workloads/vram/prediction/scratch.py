"""Memory that torch's CUDA kernels take for themselves, which no tensor outside them shows."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gpuconform.device.cuda import blocks_for
from gpuconform.workloads.vram.prediction.sdpa_backends import LARGE_SHARED_BYTES
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu

MIB = 2**20
FP32_BYTES, INDEX_BYTES = 4, 8
MATMULS = ("mm", "addmm", "bmm", "baddbmm")
CONTIGUOUS_OPERANDS = {
    "_softmax": (0,),
    "_log_softmax": (0,),
    "_log_softmax_backward_data": (0, 1),
    "native_layer_norm": (0,),
    "native_layer_norm_backward": (0, 1),
    "nll_loss_forward": (0, 1),
    "nll_loss2d_forward": (0, 1),
    "nll_loss2d_backward": (2,),
}
"""These kernels first copy an operand that is not contiguous."""

UNSORTED_EMBEDDING_INDEXES = 3072
EMBEDDING_ROWS_PER_THREAD = 10
CUDNN_SPARE_BYTES, LOCK_BYTES = 256, 16


def workspaces(gpu: TargetGpu, operation: str, arguments: tuple[Any, ...]) -> dict[str, int]:
    """Returns each library's workspace, which a thread allocates at its first matrix product and keeps."""
    if operation not in MATMULS:
        return {}
    sizes = {"cuBLAS": gpu.architecture.cublas_workspace_bytes(gpu.torch_version)}
    # From torch 2.12 on, cuBLASLt works in cuBLAS's.
    fused_bias = operation == "addmm" and arguments[0].dim() == 1
    return sizes | ({"cuBLASLt": MIB} if fused_bias and gpu.torch_version < (2, 12) else {})


def allocated(operation: str, arguments: tuple[Any, ...], results: list[Tensor]) -> list[Tensor]:
    """Returns the results that the operation's CUDA kernel allocates, in the order in which it does."""
    if operation == "native_dropout":
        return results[::-1]
    if operation == "_scaled_dot_product_cudnn_attention" and not arguments[4]:
        # The meta kernel returns the rows' statistics even if they are not asked for.
        return [results[0], *results[2:]]
    return results


def scratch_bytes(gpu: TargetGpu, operation: str, arguments: tuple[Any, ...]) -> Iterable[int]:
    """Returns the sizes of the temporary blocks that an operation holds at once, beside its results."""
    if operation in CONTIGUOUS_OPERANDS:
        return [_contiguous_copy_bytes(arguments[position]) for position in CONTIGUOUS_OPERANDS[operation]]
    if operation in MATMULS:
        return [matrix.nbytes for matrix in arguments[-2:] if not _suits_cublas(matrix)]
    return _RULES[operation](gpu, *arguments) if operation in _RULES else ()


def _contiguous_copy_bytes(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else tensor.nbytes


def _suits_cublas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return matrix.is_contiguous() or (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _softmax_backward(gpu: TargetGpu, gradient: Tensor, output: Tensor, *_: Any) -> list[int]:
    """torch first multiplies the operands in a separate kernel, and the product has the gradient's layout."""
    return [output.nbytes, _contiguous_copy_bytes(gradient)]


def _sum(gpu: TargetGpu, x: Tensor, dims: list[int] | None = None, *_: Any) -> list[int]:
    """Many rows, as in a bias's gradient, are split among blocks, whose partial sums lie far apart in a buffer."""
    if not dims or sorted(dim % x.dim() for dim in dims) != list(range(len(dims))) or not x.is_contiguous():
        return []
    rows, columns = math.prod(x.shape[: len(dims)]), math.prod(x.shape[len(dims) :])
    vector = math.gcd(columns, 4)
    threads, width = 512 // vector, 32
    rows_per_thread, blocks = blocks_for(rows, threads // width), blocks_for(columns // vector, width)
    resident = gpu.multiprocessors * (gpu.threads_per_multiprocessor // threads)
    if columns // vector < width or rows_per_thread < 256 or blocks > resident:
        return []
    splits = max(min(blocks_for(resident, blocks), blocks_for(rows_per_thread, 16)), blocks_for(rows_per_thread, 256))
    return [FP32_BYTES * columns * splits * width * vector, FP32_BYTES * blocks] if splits > 1 else []


def _embedding_backward(gpu: TargetGpu, gradient: Tensor, indexes: Tensor, vocabulary: int, *_: Any) -> list[int]:
    """Many indexes are sorted, and the rows of each token are summed in parts."""
    if (count := indexes.numel()) <= UNSORTED_EMBEDDING_INDEXES:
        return [_contiguous_copy_bytes(gradient)]
    parts = count // EMBEDDING_ROWS_PER_THREAD + min(count, vocabulary)
    lists = [
        INDEX_BYTES * length for length in (count, count, count, min(count, vocabulary), min(count, vocabulary), parts)
    ]
    return [_contiguous_copy_bytes(gradient), *lists, FP32_BYTES * parts * gradient.shape[-1]]


def _safe_softmax(gpu: TargetGpu, x: Tensor, *_: Any) -> list[int]:
    """torch marks the scores that are masked, and then the rows that have no other."""
    return [x.numel(), x.numel() // x.shape[-1]]


def _cudnn_attention_backward(gpu: TargetGpu, *arguments: Any) -> list[int]:
    return [sum(_attention_backward(gpu, *arguments)) + CUDNN_SPARE_BYTES]


def _efficient_attention_backward(gpu: TargetGpu, gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> list[int]:
    """In fp32 the query's gradient is summed in whole tiles, each with a lock."""
    if query.dtype.itemsize != FP32_BYTES:
        return _attention_backward(gpu, gradient, query, key)
    batch, heads, length, head = query.shape
    rows = 128 if head > 64 and gpu.architecture.block_shared_bytes >= LARGE_SHARED_BYTES else 64
    tiles = batch * heads * blocks_for(length, rows) * blocks_for(head, 64)
    sums = [FP32_BYTES * batch * heads * length, tiles * (FP32_BYTES * rows * 64 + LOCK_BYTES)]
    return [*_shared_heads(query, key), *sums]


def _attention_backward(gpu: TargetGpu, gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> list[int]:
    """The fused backends sum the query's gradient in fp32."""
    return [FP32_BYTES * query.numel() // query.shape[-1], FP32_BYTES * query.numel(), *_shared_heads(query, key)]


def _shared_heads(query: Tensor, key: Tensor) -> list[int]:
    """The gradients of shared keys and values are worked out for each head of the query, and then summed."""
    repeats = query.shape[1] // key.shape[1]
    return [repeats * key.nbytes] * 2 if repeats > 1 else []


_RULES: dict[str, Callable[..., list[int]]] = {
    "_softmax_backward_data": _softmax_backward,
    "_safe_softmax": _safe_softmax,
    "sum": _sum,
    "embedding_dense_backward": _embedding_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_backward,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
}
