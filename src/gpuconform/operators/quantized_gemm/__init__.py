"""Weight-only quantized GEMM: its reference, its cases, and the vendors' subjects."""
