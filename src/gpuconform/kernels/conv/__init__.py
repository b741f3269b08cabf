"""Our convolution kernels. Each algorithm is a module with the functions of `algorithm.Implementation`."""
