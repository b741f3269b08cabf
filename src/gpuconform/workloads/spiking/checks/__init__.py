"""What the suite asks of a spiking network on a device."""
