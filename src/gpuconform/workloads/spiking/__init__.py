"""A spiking model of cortex, written once and run bit for bit alike on every device.

See docs/reference/workloads/spiking.md.
"""
