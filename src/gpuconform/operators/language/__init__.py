"""The operators that language models run, each defined by `gpuconform.operator` alone."""
