"""Judging an engine that need not give the CPU's bits, by running the translated program in interval arithmetic."""
