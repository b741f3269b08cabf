"""`gpuconform doctor`: what is wrong with this machine or this install, and how to repair it."""
