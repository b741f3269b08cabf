"""Our weight-only int4 and int8 GEMM kernels. linear.py is their entry point."""
