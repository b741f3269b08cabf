"""`gpuconform profile`: a plan for each workload, and one runner. See docs/kernels/profiling.md."""
