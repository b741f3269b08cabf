"""The translator from a typed subset of Python to CUDA, WGSL and LLVM IR."""
