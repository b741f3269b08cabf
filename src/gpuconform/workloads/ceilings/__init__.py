"""The rates that a device can reach: memory, transfers and matrix products."""
