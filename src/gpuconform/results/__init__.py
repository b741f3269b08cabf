"""The record of a run, baselines, and the comparison of the two. See docs/fleet/baselines.md."""
