"""Measures the ceilings of a device: its top rates for reading memory, transfers and matrix products."""
