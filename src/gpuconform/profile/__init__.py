"""`gpuconform profile`: timing kernels beside their peers."""
