"""A language model's decoder on quantized weights, and its kernels. See docs/reference/workloads/decoding.md."""
