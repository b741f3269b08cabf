"""The links between GPUs, through torch.distributed. See docs/reference/workloads/collectives.md."""
