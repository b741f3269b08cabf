"""Operators that are defined by named axes and a formula, through `gpuconform.operator`."""
