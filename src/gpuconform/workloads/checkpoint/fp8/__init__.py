"""The e4m3 layers of a checkpoint, as cases of `scaled_gemm`."""
