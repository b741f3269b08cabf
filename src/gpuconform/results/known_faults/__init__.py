"""Recorded faults of a library or of a user's kernel, which do not fail later runs."""
