"""Declared arithmetic, the error bounds that follow from it, and the checks. See docs/methods/bounds.md."""
