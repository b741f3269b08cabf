"""Weight-only int4 and int8 GEMM kernels."""
