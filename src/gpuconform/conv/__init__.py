"""Convolution: four algorithms of our own and cuDNN. See docs/convolution.md."""
