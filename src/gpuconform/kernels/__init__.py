"""The project's own CUDA kernels, each with a CPU form. They register as subjects, as a user's do."""
