"""Showing runs and baselines to people."""
