"""A workload's file in fixtures/ brings its own option, cases, notes and spare processes to a run."""

import runpy
from types import SimpleNamespace

import pytest

from gpuconform.device import processes
from gpuconform.runner import collection
from gpuconform.runner.collection import Claim
from gpuconform.runner.settings import SETTINGS
from gpuconform.workloads.vram.prediction.target_gpu import H100
from gpuconform.workloads.vram.validation import runs

FIXTURE = """
def pytest_addoption(parser): parser.addoption("--sizes")
def pytest_gpuconform_inputs(config): return {"sizes": config.option.sizes.split(",")}
def pytest_gpuconform_selected(items): items.reverse()
def pytest_gpuconform_replay_option(item): return f"--sizes={item.callspec.params.get('size')}"
"""
TESTS = """
from gpuconform.runner.notes import add_note

@pytest.mark.over(size=lambda device, level, sizes: sizes)
def test_size(size, check, request):
    if size == "crash":
        os._exit(1)
    add_note(request.node, "toy sizes", f"the last size was {size}", key="last")
    check(Finding("size", failure="wrong" if size == "bad" else None))
"""


def test_a_workloads_option_reaches_its_cases_its_notes_and_every_replay(small_suite, tmp_path):
    (tmp_path / "fixtures").mkdir()
    (tmp_path / "fixtures" / "toy.py").write_text(FIXTURE)
    output = small_suite(TESTS, "--sizes=good,crash,bad").stdout
    assert "2 failed, 2 passed" in output
    for size in ("crash", "bad"):
        assert f"test_size[cpu-{size}]' --device=cpu --sizes={size} --level=standard" in output
    assert ("= toy sizes =" in output, output.count("the last size was")) == (True, 1)


@pytest.mark.parametrize(
    ("on", "workload", "is_primary", "spares"),
    [("h100", "vram", True, 4), ("h100", "vram", False, 0), ("h100", "conv", True, 0), ("cpu", "vram", True, 0)],
)
def test_spares_and_predictions_start_only_where_a_gpus_memory_is_measured(
    root, request, monkeypatch, on, workload, is_primary, spares
):
    started, cleanups, device = [], [], request.getfixturevalue(on)
    monkeypatch.setattr(processes, "start_spares", lambda variables, modules: started.extend(variables))
    monkeypatch.setattr(runs, "target_gpu_of", lambda device: H100)
    monkeypatch.setattr(runs, "_predicted", {})
    monkeypatch.setattr(collection, "arguments_of", lambda item: {"device": device, "job": "a job"})
    hook = runpy.run_path(root / "fixtures" / "vram.py")["pytest_gpuconform_selected"]
    marker = SimpleNamespace(args=[Claim(device, workload, {})])
    config = SimpleNamespace(stash={SETTINGS: SimpleNamespace(is_primary=is_primary)}, add_cleanup=cleanups.append)
    hook(config, [SimpleNamespace(get_closest_marker=lambda name: marker)] * 2)
    for cleanup in cleanups:
        cleanup()
    assert (len(started), [one.done() for one in runs._predicted.values()]) == (spares, [True] * bool(spares))
