"""The timer and the memory meters."""
