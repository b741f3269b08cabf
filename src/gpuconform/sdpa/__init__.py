"""Scaled dot-product attention, which both transformer workloads rest on. See docs/attention.md."""
