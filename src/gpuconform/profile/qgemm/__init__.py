"""The int4 kernels beside their peers and the read floors."""
