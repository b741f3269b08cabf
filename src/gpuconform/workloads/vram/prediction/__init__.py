"""The memory of a job on a GPU, worked out on the host. See docs/methods/memory.md."""
