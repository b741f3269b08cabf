"""A pytest plugin that slows the built-in direct convolution by a fifth on one layer. See docs/methods/timing.md."""

import pytest
import torch

from dev.benchmarks.delayed import LAYER, cycles_per_us
from gpuconform.kernels.conv.spatial import direct
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.results.baselines.storage import expected_entries
from gpuconform.runner.suite import ROOT

TEST = f"direct-fp32-{LAYER}-batch=1"
SLOWDOWN = 0.2


@pytest.fixture(autouse=True)
def slowed(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, current_device: None) -> None:
    """Only the code changes: the test keeps its usual baseline."""
    if request.node.name.endswith(f"-{TEST}]"):
        original, device = direct.on_cuda, request.getfixturevalue("device")
        shipped = expected_entries([ROOT / "baselines"], device)[f"conv/latency/{TEST}"]
        cycles = round(SLOWDOWN * shipped.entry.value * cycles_per_us())

        def on_cuda(inputs: ConvInputs) -> torch.Tensor:
            y = original(inputs)
            torch.cuda._sleep(cycles)
            return y

        monkeypatch.setattr(direct, "on_cuda", on_cuda)
