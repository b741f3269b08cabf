"""The options of a run, and what follows from them before any test starts."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpuconform.device.discovery import DEVICE_CHOICES, Device, find_devices, no_gpu
from gpuconform.device.stack import stack_versions
from gpuconform.levels import Level
from gpuconform.results.baseline import Entry, stored_entries
from gpuconform.results.files import make_folder
from gpuconform.results.known import KnownFault, read_known_faults
from gpuconform.results.record import FILE_NAME
from gpuconform.runner.kernels import absolute, load_subjects
from gpuconform.runner.suite import ROOT, baseline_folders, command


@dataclass(frozen=True)
class Settings:
    """`recording` is set by a refresh: "all" checks numerics and measures, "measurements" only measures."""

    devices: tuple[Device, ...]
    level: Level
    seed: int
    baselines: Path | None
    entries: dict[str, dict[str, Entry]]
    results_path: Path | None
    recording: str | None
    kernels: tuple[str, ...]
    known_faults: dict[str, dict[str, KnownFault]]

    def replay_command(self, test_id: str, device: Device, *more: str) -> str:
        return command("run", test_id, *self._options(device), f"--level={self.level}", f"--seed={self.seed}", *more)

    def refresh_command(self, *devices: Device, keyword: str | None = None) -> str:
        return command("baseline", "refresh", *self._options(*devices), *(["-k", keyword] if keyword else []))

    def _options(self, *devices: Device) -> list[str]:
        indexes = ",".join(str(device.index) for device in devices)
        options = ["--device=cpu"] if not devices[0].is_gpu else [f"--gpus={indexes}"] if indexes != "0" else []
        options += [f"--kernels={source}" for source in self.kernels]
        return options + ([f"--baselines={self.baselines}"] if self.baselines else [])


SETTINGS = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpuconform").addoption
    add("--device", choices=DEVICE_CHOICES, default="auto", help="auto: the GPU, or the CPU where there is none")
    add("--gpus", metavar="all|LIST", help="which GPUs to judge, within CUDA_VISIBLE_DEVICES (default: the first)")
    add("--level", choices=[str(level) for level in Level], default=str(Level.STANDARD), help="how much to run")
    add("--out", metavar="DIR", type=Path, help=f"write {FILE_NAME} here")
    add("--baselines", metavar="DIR", type=Path, help="read baselines from here alone")
    add("--seed", metavar="N", type=_seed, default=0, help="of all random inputs (default: 0)")
    add("--kernels", metavar="FILE_OR_MODULE", action="append", default=[], help="judge the subjects it registers too")
    add("--example", metavar="JSON", help="replay one drawn case, as a failure prints it")
    add("--recording", choices=("all", "measurements"), help=argparse.SUPPRESS)


def read_settings(config: pytest.Config) -> Settings:
    """Raises Stop if the run cannot start."""
    option, results_path = config.option, None
    if option.out is not None and not option.collectonly and not hasattr(config, "workerinput"):
        make_folder(option.out)
        results_path = option.out.resolve() / FILE_NAME
        # However this run ends, nobody may take an earlier run's results for its own.
        results_path.unlink(missing_ok=True)
    devices = find_devices(option.device, option.gpus)
    if devices[0].is_gpu:
        from gpuconform.device.cuda import require_toolchain

        require_toolchain()
    elif option.markexpr.strip() == "gpu" and option.device != "cpu":
        raise no_gpu()
    baselines = option.baselines and option.baselines.resolve()
    folders = baseline_folders(baselines, must_exist=not option.recording)
    entries = {device.id: stored_entries(folders, device.hardware) for device in devices}
    kernels, level = tuple(map(absolute, option.kernels)), Level[option.level.upper()]
    load_subjects(kernels, devices[0], level)
    faults, stack = read_known_faults([ROOT / "baselines", *folders]), stack_versions(devices[0].is_gpu)
    known = {d.id: {name: fault for name, fault in faults.items() if fault.holds_on(d, stack)} for d in devices}
    return Settings(
        tuple(devices), level, option.seed, baselines, entries, results_path, option.recording, kernels, known
    )


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 18 digits")
    return int(text)
