"""The record of a run, and what is judged from it: baselines, known faults and comparisons of two runs."""
