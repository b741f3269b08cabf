"""The checks of a spiking network on a device."""
