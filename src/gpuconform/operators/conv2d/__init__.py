"""Convolution: its reference, its cases, and the vendors' subjects."""
