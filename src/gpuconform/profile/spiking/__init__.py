"""The spiking networks on each backend, stage by stage."""
