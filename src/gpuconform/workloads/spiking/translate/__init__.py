"""The translator from a typed subset of Python to CUDA, WGSL and Numba source."""
