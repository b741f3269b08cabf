"""Operators, their cases and their subjects. The built-in ones that a formula defines are attributes of this package.

They are imported on first use, since they need torch.
"""

import importlib
from typing import Any

_MODULES = {
    "rms_norm": "norms",
    "layer_norm": "norms",
    "softmax": "softmax",
    "cross_entropy": "softmax",
    "rope": "elementwise",
    "swiglu": "elementwise",
    "matmul": "products",
    "scaled_gemm": "scaled_products",
    "scaled_gemm_mxfp4": "scaled_products",
    "scaled_gemm_nvfp4": "scaled_products",
    "grouped_gemm": "products",
    "varlen_attention": "ragged_attention",
    "paged_attention": "ragged_attention",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"gpuconform.operators has no {name!r}; it has {', '.join(_MODULES)}")
    return getattr(importlib.import_module(f"{__name__}.language.{_MODULES[name]}"), name)
