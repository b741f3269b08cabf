"""How much memory a process takes outside torch's allocator, which a prediction borrows from the shipped baseline."""

import math

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Hardware
from gpuconform.results.baselines.storage import file_name, read_baseline
from gpuconform.runner.suite import ROOT

SEGMENT_GRAIN_BYTES = 2 * 2**20
BASELINE = ROOT / "baselines" / file_name(Hardware("NVIDIA H100 80GB HBM3", None, 700))


def outside_bytes() -> int:
    """The context and what libraries take for themselves, as measured on an H100."""
    entries = read_baseline(BASELINE).entries
    try:
        context, libraries, workspaces = (
            int(entries[f"vram/memory/phi-1_5-{part}"].value)
            for part in ("context-nvml", "workspaces-nvml", "workspaces-allocator")
        )
    except KeyError as missing:
        raise FatalError(f"{BASELINE}: entry {missing} is missing, which gives the memory of a context") from missing
    return context + libraries - math.ceil(workspaces / SEGMENT_GRAIN_BYTES) * SEGMENT_GRAIN_BYTES
