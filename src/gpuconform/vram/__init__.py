"""The memory of a transformer in inference and training. See docs/vram.md."""

SLOW_IMPORTS = (
    "gpuconform.vram.protocol",
    "transformers.models.auto.modeling_auto",
    "transformers.models.phi.modeling_phi",
)
"""What a fresh process needs before it can measure."""

FRESH_PROCESSES = 3
"""For each device: one measures phi-1.5's memory, one its time, and one the jobs."""
