"""Finding GPUs, reading NVML, and compiling and launching CUDA."""
