"""Packs codes of 4 or 8 bits into bytes, the first code in the lowest bits."""

import torch


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes.reshape(-1)
    pairs = codes.reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return (packed if bits == 8 else torch.stack((packed & 15, packed >> 4), dim=-1)).flatten()
