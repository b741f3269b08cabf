"""Codes of 4 or 8 bits as the fields of a word, the first in the lowest bits."""

import torch
from torch.nn import functional

from gpuconform.operators.quantized_gemm.codes import pack_codes, unpack_codes


def words_for(count: int, bits: int) -> int:
    """Counts the 32-bit words that hold this many codes."""
    return -(-count * bits // 32)


def pack_fields(codes: torch.Tensor, bits: int, word: torch.dtype = torch.int32) -> torch.Tensor:
    """Packs each row, and pads its last word with zeros. Every host that runs CUDA is little-endian."""
    fields = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % (8 * word.itemsize // bits)))
    return pack_codes(fields, bits).clone().view(word).view(len(codes), -1)


def unpack_fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Returns the first `count` codes of each row, as uint8."""
    packed = words.flatten().contiguous().view(torch.uint8)
    return unpack_codes(packed, bits).view(len(words), -1)[:, :count]
