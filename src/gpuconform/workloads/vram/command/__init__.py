"""The estimate that `gpuconform vram` prints for a user's model. See docs/reference/vram-command.md."""
