"""Writing a failure out as a script that needs no gpuconform."""
