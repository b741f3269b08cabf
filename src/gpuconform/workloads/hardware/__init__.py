"""Single instructions, held bit for bit against results worked out on the host.

See docs/reference/workloads/hardware.md.
"""
