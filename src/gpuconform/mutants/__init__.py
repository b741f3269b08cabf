"""The planted faults and sound variants behind `gpuconform selftest`."""
