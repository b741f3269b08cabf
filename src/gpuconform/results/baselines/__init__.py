"""Stored times and memory: how they are recorded, and the gate that holds a run to them."""
