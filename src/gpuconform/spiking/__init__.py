"""A spiking model of cortex, written once and run bit for bit alike on every device. See docs/spiking.md."""
