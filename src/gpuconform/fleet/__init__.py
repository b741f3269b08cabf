"""Screening many nodes: one Slurm job each, and their results merged. See docs/fleet/slurm.md."""
