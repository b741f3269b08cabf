"""Finding GPUs, reading NVML, compiling and launching CUDA, and starting processes."""
