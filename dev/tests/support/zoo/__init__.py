"""Operators that the suite does not have, each with sound implementations and with mutants that `allclose` passes."""

from zoo import indexing, normalizing, quantizing, summing  # noqa: F401
from zoo.listing import MUTANTS, SOUND, failures_of, passes_allclose

__all__ = ["MUTANTS", "SOUND", "failures_of", "passes_allclose"]
