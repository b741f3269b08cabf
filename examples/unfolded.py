"""A convolution that mishandles views. Try: gpuconform run --kernels=examples/unfolded.py -k unfolded"""

import torch

import gpuconform


@gpuconform.conv2d(
    "unfolded",
    dtypes=[torch.float32],
    devices=["cpu", "cuda"],
    supports=lambda case: None if case.groups == 1 else "one group only",
)
def unfolded(x, weight, bias, stride, padding, dilation, groups):
    """Views every window in place, with no copy, and contracts the views with the filters."""
    if any(padding):
        x = torch.nn.functional.pad(x, (padding[1], padding[1], padding[0], padding[0])).contiguous()
    (batch, channels, height, width), taps = x.shape, weight.shape[2:]
    rows, columns = ((x.shape[2 + a] - dilation[a] * (taps[a] - 1) - 1) // stride[a] + 1 for a in (0, 1))
    steps = (width * dilation[0], dilation[1], width * stride[0], stride[1])
    windows = x.as_strided((batch, channels, *taps, rows, columns), (channels * height * width, height * width, *steps))
    y = torch.einsum("ncijpq,kcij->nkpq", windows, weight)
    return y if bias is None else y + bias[:, None, None]
