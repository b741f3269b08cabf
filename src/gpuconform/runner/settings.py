"""The options of a run, and what follows from them before any test starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import DEVICE_CHOICES, Device, vulkan_device_of
from gpuconform.device.stack import stack_of
from gpuconform.device.vulkan import NoVulkan
from gpuconform.operators.subjects import registered
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.known_faults.matching import KnownFault, describe_run, faults_on, read_known_faults
from gpuconform.results.record import FILE_NAME
from gpuconform.runner.durations import duration_s
from gpuconform.runner.kernels import absolute, load_subjects
from gpuconform.runner.suite import ROOT, baseline_folders, command

if TYPE_CHECKING:
    from gpuconform.workloads.checkpoint.layers import Checkpoint
    from gpuconform.workloads.networks.weights_file import WeightsFile

CHECKPOINT_TESTS = "tests/test_checkpoint.py::"
CHECKPOINT_NOTE = "checkpoint"
NETWORK_TESTS = "tests/test_conv_networks.py::"
NETWORK_NOTE = "networks"
CEILING_NOTE = "ceilings"
SOAK_TESTS = "tests/test_soak.py::"
SOAK_NOTE = "soak"
NOTE_TOPICS = (CHECKPOINT_NOTE, NETWORK_NOTE, CEILING_NOTE, SOAK_NOTE)


@dataclass(frozen=True)
class Settings:
    """`recording` is set by a refresh: "all" checks numerics and measures, "measurements" only measures.

    Only a process that runs tests has `devices` and what follows. A worker collects the tests of one device, and
    `workers_apart` tells it how many devices the run has. With `all_backends`, it also collects those of the same
    card under Vulkan, so that they never run during a measurement; `left_out` says why it could not.
    """

    level: Level
    seed: int
    baselines: Path | None
    results_path: Path | None
    recording: str | None
    kernels: tuple[str, ...]
    checkpoint_path: Path | None = None
    weights_paths: tuple[Path, ...] = ()
    all_backends: bool = False
    soak_s: int | None = None
    require_baseline: bool = False
    selection: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    left_out: tuple[str, ...] = ()
    baselines_of: dict[str, DeviceBaselines] = field(default_factory=dict)
    known_faults: dict[str, dict[str, KnownFault]] = field(default_factory=dict)
    checkpoint: "Checkpoint | None" = None
    weights: tuple["WeightsFile", ...] = ()
    workers_apart: int = 1

    def replay_command(self, test_id: str, device: Device, *more: str) -> str:
        options = self._options(device)
        if self.require_baseline:
            options.append("--require-baseline")
        if test_id.startswith(CHECKPOINT_TESTS):
            options.append(f"--checkpoint={self.checkpoint_path}")
        if test_id.startswith(NETWORK_TESTS):
            options += [f"--weights={file.path}" for file in self.weights if f"-{file.case_name}-" in test_id]
        if test_id.startswith(SOAK_TESTS):
            options.append(f"--soak={self.soak_s}s")
        return command("run", test_id, *options, f"--level={self.level}", f"--seed={self.seed}", *more)

    def refresh_command(self, *devices: Device, keyword: str | None = None) -> str:
        """One for each back end. CUDA's is last, since `--pin` may be appended."""
        kinds, which = sorted({device.kind for device in devices}, reverse=True), ["-k", keyword] if keyword else []
        which += [f"--level={self.level}"] if self.level > Level.STANDARD else []
        options = (self._options(*(device for device in devices if device.kind == kind)) for kind in kinds)
        return " && ".join(command("baseline", "refresh", *given, *which) for given in options)

    def _options(self, *devices: Device) -> list[str]:
        indexes = ",".join(str(device.index) for device in devices)
        options = [] if devices[0].is_cuda else [f"--device={devices[0].kind}"]
        options += [f"--gpus={indexes}"] if devices[0].is_gpu and indexes != "0" else []
        # No subject runs on Vulkan, so the option would be refused there.
        options += [f"--kernels={source}" for source in self.kernels if devices[0].kind != "vulkan"]
        return options + ([f"--baselines={self.baselines}"] if self.baselines else [])


SETTINGS = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpuconform").addoption
    add("--device", choices=DEVICE_CHOICES, default="auto", help="auto: the GPU's back ends, or else the CPU")
    add("--gpus", metavar="all|LIST", help="which GPUs to judge, as CUDA or Vulkan counts (default: the first)")
    add("--level", choices=[str(level) for level in Level], default=str(Level.STANDARD), help="how much to run")
    add("--out", metavar="DIR", type=Path, help=f"write {FILE_NAME} here")
    add("--baselines", metavar="DIR", type=Path, help="read baselines from here alone")
    add("--require-baseline", action="store_true", help="a time or memory with no baseline is exit code 6")
    add("--seed", metavar="N", type=_seed, default=0, help="of all random inputs (default: 0)")
    add("--kernels", metavar="FILE_OR_MODULE", action="append", default=[], help="judge the subjects it registers too")
    add("--checkpoint", metavar="PATH", action="append", type=_path, help="judge its quantized layers too")
    add("--weights", metavar="FILE", action="append", type=_path, help="judge VGG-19 or AlexNet with these weights too")
    add("--soak", metavar="DURATION", type=duration_s, help="end with this much full load, such as 90s, 10m or 2h")
    add("--example", metavar="JSON", help="replay one drawn case, as a failure prints it")
    # Stand-ins for several GPUs, with which the runner's own tests need none.
    add("--cpu-devices", type=int, default=0, help=argparse.SUPPRESS)
    add("--recording", choices=("all", "measurements"), help=argparse.SUPPRESS)


def read_settings(config: pytest.Config, controls: bool) -> Settings:
    """This and `on_devices` raise FatalError if the run cannot start."""
    option = config.option
    results_path = option.out.resolve() / FILE_NAME if option.out is not None and controls else None
    baselines, kernels = option.baselines and option.baselines.resolve(), tuple(map(absolute, option.kernels))
    baseline_folders(baselines, must_exist=not option.recording)
    checkpoint, *others = dict.fromkeys(option.checkpoint or [None])
    if others:
        raise FatalError("--checkpoint is given more than once; a run judges one checkpoint")
    level, weights = Level[option.level.upper()], tuple(dict.fromkeys(option.weights or ()))
    every = option.device == "auto" and level > Level.SMOKE and not option.recording
    settings = Settings(level, option.seed, baselines, results_path, option.recording, kernels, checkpoint, weights)
    return replace(settings, all_backends=every, soak_s=option.soak, require_baseline=option.require_baseline)


def on_devices(settings: Settings, devices: Sequence[Device], root: Path = ROOT) -> Settings:
    """Loads the subjects, and what these devices are held against. `root` holds the tests that run."""
    if devices[0].is_cuda:
        from gpuconform.device.cuda import require_toolchain

        require_toolchain()
        if settings.all_backends:
            devices, left_out = _with_vulkan(devices)
            settings = replace(settings, left_out=left_out)
    folders = baseline_folders(settings.baselines, must_exist=False)
    load_subjects(settings.kernels, devices[0], settings.level)
    faults = read_known_faults([ROOT / "baselines", *folders], {ROOT / "tests", root / "tests"})
    stack, run = stack_of(devices), (settings.level, settings.seed)
    asked = (settings.baselines is not None, settings.require_baseline)
    baselines = {device.id: DeviceBaselines(folders, device, stack, *asked) for device in devices}
    known = {device.id: faults_on(faults, device, describe_run(device, stack, *run)) for device in devices}
    checkpoint = _checkpoint(settings.checkpoint_path, devices[0], settings.level) if settings.checkpoint_path else None
    settings = replace(settings, checkpoint=checkpoint, weights=_weights(settings.weights_paths))
    return replace(settings, devices=tuple(devices), baselines_of=baselines, known_faults=known)


def _with_vulkan(cards: Sequence[Device]) -> tuple[list[Device], tuple[str, ...]]:
    devices, left_out = list(cards), []
    for card in cards:
        try:
            devices.append(vulkan_device_of(card))
        except NoVulkan as reason:
            left_out.append(f"Vulkan on {card.id}: {reason}")
    return devices, tuple(left_out)


def _checkpoint(path: Path, device: Device, level: Level) -> "Checkpoint":
    from gpuconform.workloads.checkpoint.cases import require_takers
    from gpuconform.workloads.checkpoint.layers import read_checkpoint

    checkpoint = read_checkpoint(path)
    require_takers(checkpoint, registered("qgemm", device.kind, level), level)
    return checkpoint


def _weights(paths: Sequence[Path]) -> tuple["WeightsFile", ...]:
    from gpuconform.workloads.networks.weights_file import read_weights

    return read_weights(paths)


def _path(text: str) -> Path:
    """Links are not followed: in a hub's cache, a file's target has no config beside it."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return (Path(text).expanduser() if text.startswith("~/") else Path(text)).absolute()


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 18 digits")
    return int(text)
