"""The quantized layers of a safetensors checkpoint, as cases of quantized GEMM or of `scaled_gemm`.

See docs/reference/workloads/checkpoints.md.
"""
