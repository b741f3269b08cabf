"""The translator: a typed subset of Python in, CUDA and Numba source out."""
