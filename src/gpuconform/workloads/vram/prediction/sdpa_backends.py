"""Which backend `scaled_dot_product_attention` takes on a GPU, for a prompt: as many queries as keys.

These are the rules of sdp_utils.cpp in torch 2.11 to 2.14. A later torch gets those of 2.14.
"""

from dataclasses import dataclass

from torch import Tensor, bfloat16
from torch.nn.attention import SDPBackend

from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu

CUDNN_FIRST_MAJORS = (9, 10)
"""torch tries cuDNN first on these major compute capabilities. Elsewhere it follows the math backend, so never runs."""

CUDNN_FIRST_AFTER_VERSION, CUDNN_WIDE_HEADS_AFTER_VERSION = 91500, 92200
CUDNN_DROPOUT_STEPS = 16
NARROW_HEAD, WIDE_HEAD, LATENT_HEADS = 128, 256, (192, 128)
LARGE_SHARED_BYTES = 163 * 2**10
"""With less shared memory than this, an A100's, the backward kernels for wide heads use smaller tiles or are absent."""


@dataclass(frozen=True)
class SdpaCall:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    enable_gqa: bool
    trains: bool

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def is_half(self) -> bool:
        return self.query.dtype.itemsize == 2


def sdpa_backend(gpu: TargetGpu, call: SdpaCall) -> SDPBackend:
    if not _is_fusible(gpu, call):
        return SDPBackend.MATH
    if _takes_cudnn(gpu, call):
        return SDPBackend.CUDNN_ATTENTION
    if _takes_flash(gpu, call):
        return SDPBackend.FLASH_ATTENTION
    return SDPBackend.EFFICIENT_ATTENTION if _takes_efficient(gpu, call) else SDPBackend.MATH


def _is_fusible(gpu: TargetGpu, call: SdpaCall) -> bool:
    if not all(operand.dim() == 4 and operand.stride(-1) == 1 for operand in (call.query, call.key, call.value)):
        return False
    broadcast = call.key.shape[1] == 1 and gpu.torch_version >= (2, 14)
    heads_pair_up = call.enable_gqa or broadcast or call.query.shape[1] == call.key.shape[1]
    return heads_pair_up and (call.query.dtype != bfloat16 or gpu.architecture.has_bf16)


def _takes_cudnn(gpu: TargetGpu, call: SdpaCall) -> bool:
    if gpu.architecture.capability[0] not in CUDNN_FIRST_MAJORS or gpu.cudnn_version <= CUDNN_FIRST_AFTER_VERSION:
        return False
    if gpu.torch_version >= (2, 12) and call.dropout * CUDNN_DROPOUT_STEPS % 1:
        return False
    learned_mask = call.mask is not None and call.mask.requires_grad
    return call.is_half and _cudnn_has_head_sizes(gpu, call) and call.key.shape[2] > 1 and not learned_mask


def _cudnn_has_head_sizes(gpu: TargetGpu, call: SdpaCall) -> bool:
    sizes = call.head_sizes
    if any(size % 8 or size > WIDE_HEAD for size in sizes):
        return False
    if max(sizes) <= NARROW_HEAD or sizes == LATENT_HEADS:
        return True
    if gpu.torch_version < (2, 14):
        return gpu.architecture.has_wgmma
    return gpu.cudnn_version > CUDNN_WIDE_HEADS_AFTER_VERSION and (not call.trains or sizes == (WIDE_HEAD, WIDE_HEAD))


def _takes_flash(gpu: TargetGpu, call: SdpaCall) -> bool:
    size, value_size = call.head_sizes
    if call.trains and gpu.architecture.block_shared_bytes < LARGE_SHARED_BYTES:
        largest_has_kernel = size > 224 and not call.dropout
        if size > 192 and not largest_has_kernel:
            return False
    return call.is_half and gpu.architecture.has_mma_k16 and call.mask is None and size == value_size <= WIDE_HEAD


def _takes_efficient(gpu: TargetGpu, call: SdpaCall) -> bool:
    on_tensor_cores = call.is_half or gpu.architecture.has_tf32
    aligned = not on_tensor_cores or all(size * call.query.dtype.itemsize % 16 == 0 for size in call.head_sizes)
    return aligned and (call.query.shape[1] == call.key.shape[1] or gpu.torch_version >= (2, 14))
