"""The convolution algorithms beside cuDNN, layer by layer."""
