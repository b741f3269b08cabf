"""Checks single instructions, bit for bit, against results computed on the host.

See docs/reference/workloads/hardware.md.
"""
