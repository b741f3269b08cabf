"""Copies arrays to and from a device as bytes, since torch has little support for unsigned words."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray


def upload(words: NDArray[Any], dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(words.astype(dtype, order="C").reshape(-1).view(np.uint8)).to(device)


def download(buffer: torch.Tensor, dtype: DTypeLike) -> NDArray[Any]:
    return buffer.cpu().numpy().view(dtype)
