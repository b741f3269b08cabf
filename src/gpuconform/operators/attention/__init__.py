"""Scaled dot-product attention, which both transformer workloads rest on. See docs/reference/workloads/attention.md."""
