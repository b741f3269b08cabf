"""The memory of a transformer in inference and training. See docs/vram.md."""
