"""Weight-only quantized GEMM: fp16 activations times packed int4 weights. See docs/int4-gemm.md."""
