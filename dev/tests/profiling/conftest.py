"""Fixtures that run a profile's steps in this process, where a test's patches reach them."""

import csv
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
from commands import run_command

from gpuconform.cli import profile as profile_cli
from gpuconform.device.discovery import Device
from gpuconform.measure import timer
from gpuconform.profile import runner
from gpuconform.report import images
from gpuconform.report.export import profile as profile_files
from gpuconform.report.html.profiles import read_profiles


class InlineWorker:
    """Stands in for a worker process. What would cross the pipe is pickled all the same."""

    def __init__(self, setup):
        self.setup, self.started = pickle.dumps(setup), False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def call(self, function, *arguments, limit_s):
        if not self.started:
            pickle.loads(self.setup)()
            self.started = True
        return pickle.loads(pickle.dumps(function(*pickle.loads(pickle.dumps(arguments)))))

    def close(self):
        self.started = False


class HostBackedGpu(Device):
    torch = torch.device("cpu")


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(runner, "Worker", InlineWorker)
    monkeypatch.setattr(timer, "CPU_SAMPLE_US", 1)
    monkeypatch.setattr(timer, "SAMPLES", 3)
    # The conv plan switches this on for good.
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.fixture
def fake_gpu(h100, in_process, monkeypatch):
    """The commands find an H100 whose tensors live on the host."""
    gpu = HostBackedGpu(**vars(h100))
    monkeypatch.setattr(profile_cli, "_find_device", lambda *_, **__: gpu)
    monkeypatch.setattr(profile_files, "stack_of", lambda devices: {})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr("gpuconform.device.nvml.slowdown", lambda uuid: None)
    return gpu


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Runs a command and reads back its files. An image holds only its title, since drawing is slow."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(images, "png", lambda image: image.title.encode())

    def command(workload, *arguments):
        result = run_command("profile", workload, "--device=cpu", "--out=.", *arguments)
        ran = SimpleNamespace(exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr)
        if (path := tmp_path / "profile.json").exists():
            ran.document = json.loads(path.read_bytes())
            (ran.section,) = (one.exhibit for one in read_profiles([path]).values())
            ran.csv = {p.stem: list(csv.DictReader(p.read_text("utf-8").splitlines())) for p in tmp_path.glob("*.csv")}
        return ran

    return command
