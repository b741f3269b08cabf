"""The memory that a process takes outside torch's allocator. A prediction borrows it from the shipped baseline."""

import math

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Hardware
from gpuconform.results.baselines.storage import file_name, read_baseline
from gpuconform.runner.suite import ROOT

SEGMENT_BYTES = 2 * 2**20
BASELINE = ROOT / "baselines" / file_name(Hardware("NVIDIA H100 80GB HBM3", None, 700))


def outside_bytes() -> int:
    """Return the memory of the CUDA context and of the libraries themselves, as measured on an H100."""
    entries = read_baseline(BASELINE).entries
    try:
        context, libraries, workspaces = (
            int(entries[f"vram/memory/phi-1_5-{part}"].value)
            for part in ("context-nvml", "workspaces-nvml", "workspaces-allocator")
        )
    except KeyError as missing:
        raise FatalError(f"{BASELINE}: entry {missing} is missing, which gives the memory of a context") from missing
    return context + libraries - math.ceil(workspaces / SEGMENT_BYTES) * SEGMENT_BYTES
