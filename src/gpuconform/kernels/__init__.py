"""The project's own CUDA kernels, each with a CPU implementation in torch. They register as a user's do."""
