"""The core cortical model of emer/axon v1.7.9 (R. C. O'Reilly and others), in the translatable subset of Python.

The equations and constants are axon's. Their order of evaluation is part of the model: moving a
parenthesis changes a last bit, and within a few hundred cycles the spikes.
"""
