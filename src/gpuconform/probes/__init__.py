"""Generic probes: each exposes one kind of fault, in any subject of any operator. See docs/methods/probes.md."""
