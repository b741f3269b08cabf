"""What `gpuconform vram` shows, as a profile for the one renderer."""
