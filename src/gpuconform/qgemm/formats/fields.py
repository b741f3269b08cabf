"""Codes of 4 or 8 bits as the fields of a word, the first in the lowest bits."""

import torch
from torch.nn import functional


def words_for(count: int, bits: int) -> int:
    """The 32-bit words that hold this many codes."""
    return -(-count * bits // 32)


def pack_fields(codes: torch.Tensor, bits: int, word: torch.dtype = torch.int32) -> torch.Tensor:
    """Along each row, whose last word is filled with zeros. Every host that runs CUDA is little-endian."""
    fields = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % (8 * word.itemsize // bits)))
    packed = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return packed.flatten().clone().view(word).view(len(codes), -1)


def unpack_fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes of each row, as uint8."""
    packed = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    fields = packed if bits == 8 else torch.stack((packed & 15, packed >> 4), dim=2).flatten(1)
    return fields[:, :count]
