"""Convolutions that multiply transformed tiles: FFT and Winograd."""
