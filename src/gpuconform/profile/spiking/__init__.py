"""The profile of spiking."""
