"""The quantized layers of a safetensors checkpoint, as cases of quantized GEMM.

See docs/reference/workloads/checkpoints.md.
"""
