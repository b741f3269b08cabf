"""Generic probes: each exposes one kind of fault, in any subject of any operator. See docs/probes.md."""
