"""torch's MemTracker on a job's program, for vram_errors.py."""

import warnings
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.overrides import TorchFunctionMode

from gpuconform.workloads.vram.job import Job
from gpuconform.workloads.vram.program import LIBRARIES, LOAD, UPDATE, JobProgram

CPU = torch.device("cpu")


class WideAsOnCuda(TorchFunctionMode):
    """CUDA's autocast does these in fp32 and the CPU's does not, which alone would put the tracker 18% low."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.is_autocast_enabled("cpu") and name == "softmax":
            kwargs = kwargs | {"dtype": kwargs.get("dtype") or torch.float32}
        elif torch.is_autocast_enabled("cpu") and name in ("pow", "__pow__", "layer_norm"):
            args = (args[0].float(), *args[1:])
        return func(*args, **kwargs)


class TotalsTracker(MemTracker):
    """Keeps no peak for each module, whose cost grows with the square of the depth. The totals are the same."""

    def _update_peak_stats(self, peak_state: Any) -> None:
        by_module, self.memory_tracking = self.memory_tracking, {}
        super()._update_peak_stats(peak_state)
        self.memory_tracking = by_module


def tracked(job: Job) -> tuple[dict[str, int], int]:
    """The bytes at each phase's end, and the peak. Fake CUDA tensors need a GPU, so these are the CPU's."""
    program, tracker, ends = JobProgram(job, CPU), TotalsTracker(), {}
    # A scaler reads a value, which fake tensors lack. Its own tensors take a few bytes.
    no_scaler = torch.GradScaler("cpu", enabled=False)
    with FakeTensorMode(), WideAsOnCuda(), patch.object(torch, "GradScaler", lambda *_, **__: no_scaler):
        phases = program.phases()
        assert (next(phases), next(phases)) == (LIBRARIES, LOAD)
        tracker.track_external(program.model, program.tokens)
        ends[LOAD] = tracker.get_tracker_snapshot()[CPU]["Total"]
        with tracker, warnings.catch_warnings(action="ignore"):
            for phase in phases:
                ends[phase] = tracker.get_tracker_snapshot()[CPU]["Total"]
                if phase.startswith(UPDATE):
                    tracker.reset_mod_stats()
    return ends, tracker.get_tracker_snapshot("peak")[CPU]["Total"]
