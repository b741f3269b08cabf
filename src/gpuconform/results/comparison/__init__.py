"""The comparison of two runs, behind `gpuconform compare`."""
