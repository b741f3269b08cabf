"""Adapters that force one of a library's convolution algorithms."""
