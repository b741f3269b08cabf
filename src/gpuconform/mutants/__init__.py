"""The mutants, faulty and sound, behind `gpuconform selftest`."""
