"""A language model's decoder on quantized weights: kernels, reference and benchmark.

See docs/reference/workloads/decoding.md.
"""
