"""The operators of language models, each with the faults that authors of such kernels make."""
