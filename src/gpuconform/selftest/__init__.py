"""Planted faults and sound variants, which show what the suite catches and what it lets pass. See docs/selftest.md."""
