"""Single instructions, held bit for bit against results worked out on the host. See docs/hardware.md."""
