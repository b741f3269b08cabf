"""Convolutions that multiply the operands as they are: direct, im2col and implicit GEMM."""
