"""The options of a run, and what follows from them before any test starts."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import DEVICE_CHOICES, Device, DeviceRef, vulkan_device_of
from gpuconform.device.stack import stack_of
from gpuconform.device.vulkan import NoVulkan
from gpuconform.results.baselines.lookup import DeviceBaselines
from gpuconform.results.known_faults.matching import KnownFault, describe_run, faults_on, read_known_faults
from gpuconform.results.record import FILE_NAME
from gpuconform.runner.kernels import absolute, load_subjects
from gpuconform.runner.suite import ROOT, baseline_folders, command

COLLECTION_SETTINGS = ("testpaths", "python_files", "python_functions", "python_classes", "norecursedirs")


@dataclass(frozen=True)
class Settings:
    """The options of a run. The fields from `devices` on are set only in a process that collects tests."""

    level: Level
    seed: int
    baselines: Path | None
    results_path: Path | None
    recording: str | None
    """Set by `baseline refresh`: "all" checks numerics and measures, and "measurements" only measures."""
    kernels: tuple[str, ...]
    all_backends: bool = False
    """Whether a CUDA card is also judged under Vulkan. The same worker does that, so never during a measurement."""
    require_baseline: bool = False
    selection: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    left_out: tuple[str, ...] = ()
    """Why a card could not be judged under Vulkan."""
    kernel_files: tuple[str, ...] = ()
    """The files that the user's subjects may come from."""
    baselines_of: dict[str, DeviceBaselines] = field(default_factory=dict)
    known_faults: dict[str, dict[str, KnownFault]] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the workloads have read from their own options, by name."""
    all_devices: tuple[DeviceRef, ...] = ()
    """The devices of the whole run. A worker collects the tests of only one."""
    is_primary: bool = False
    """Whether this process makes its devices' measurements."""

    def replay_command(
        self, test_id: str, device: Device, input_options: Sequence[str] = (), more: Sequence[str] = ()
    ) -> str:
        options = [*self._options(device), *(["--require-baseline"] if self.require_baseline else []), *input_options]
        return command(
            "run", test_id, *_with_one_gpus_option(options), f"--level={self.level}", f"--seed={self.seed}", *more
        )

    def refresh_command(self, *devices: Device, keyword: str | None = None, input_options: Sequence[str] = ()) -> str:
        """Join one command for each backend. CUDA's is last, since `--pin` may be appended."""
        kinds, which = sorted({device.kind for device in devices}, reverse=True), ["-k", keyword] if keyword else []
        which += [f"--level={self.level}"] if self.level > Level.STANDARD else []
        options = (
            [
                *self._options(*(one for one in devices if one.kind == kind)),
                *(input_options if kind != "vulkan" else ()),
            ]
            for kind in kinds
        )
        return " && ".join(command("baseline", "refresh", *_with_one_gpus_option(given), *which) for given in options)

    def _options(self, *devices: Device) -> list[str]:
        indexes = ",".join(str(device.index) for device in devices)
        options = [] if devices[0].is_cuda else [f"--device={devices[0].kind}"]
        options += [f"--gpus={indexes}"] if devices[0].is_gpu and indexes != "0" else []
        # No subject runs on Vulkan, so the option would be refused there.
        options += [f"--kernels={source}" for source in self.kernels if devices[0].kind != "vulkan"]
        return options + ([f"--baselines={self.baselines}"] if self.baselines else [])


def _with_one_gpus_option(options: Sequence[str]) -> list[str]:
    """Keep the last `--gpus`, which a test of all devices brings along."""
    overridden = [position for position, option in enumerate(options) if option.startswith("--gpus=")][:-1]
    return [option for position, option in enumerate(options) if position not in overridden]


SETTINGS = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpuconform").addoption
    add("--device", choices=DEVICE_CHOICES, default="auto", help="auto: the GPU's back ends, or else the CPU")
    add("--gpus", metavar="all|LIST", help="which GPUs to judge, as CUDA or Vulkan counts (default: the first)")
    add("--level", choices=[str(level) for level in Level], default=str(Level.STANDARD), help="how much to run")
    add("--out", metavar="DIR", type=Path, help=f"write {FILE_NAME} here")
    add("--resume", action="store_true", help="finish the stopped run that --out holds, if there is one")
    add("--baselines", metavar="DIR", type=Path, help="read baselines from here alone")
    add("--require-baseline", action="store_true", help="a time or memory with no baseline is exit code 6")
    add("--seed", metavar="N", type=_seed, default=0, help="of all random inputs (default: 0)")
    add("--kernels", metavar="FILE_OR_MODULE", action="append", default=[], help="judge the subjects it registers too")
    add("--example", metavar="JSON", help="replay one drawn case, as a failure prints it")
    add("--reproducers", metavar="DIR", type=path_argument, help="write each probe's failure here as a script")
    # Stand-ins for several GPUs, with which the runner's own tests need none.
    add("--cpu-devices", type=int, default=0, help=argparse.SUPPRESS)
    add("--recording", choices=("all", "measurements"), help=argparse.SUPPRESS)


def read_settings(config: pytest.Config, writes_results: bool) -> Settings:
    """Read the options, or raise FatalError if the run cannot start."""
    option = config.option
    if option.resume and option.out is None:
        raise FatalError("--resume needs --out=DIR, the folder of the run that was stopped")
    results_path = option.out.resolve() / FILE_NAME if option.out is not None and writes_results else None
    baselines, kernels = option.baselines and option.baselines.resolve(), tuple(map(absolute, option.kernels))
    baseline_folders(baselines, must_exist=not option.recording)
    level = Level[option.level.upper()]
    all_backends = option.device == "auto" and level > Level.SMOKE and not option.recording
    settings = Settings(level, option.seed, baselines, results_path, option.recording, kernels)
    return replace(settings, all_backends=all_backends, require_baseline=option.require_baseline)


def on_devices(settings: Settings, devices: Sequence[Device], root: Path = ROOT) -> Settings:
    """Load the subjects, and these devices' baselines and known faults. `root` holds the tests that run."""
    if devices[0].is_cuda:
        from gpuconform.device.cuda import require_toolchain

        require_toolchain()
        if settings.all_backends:
            devices, left_out = _with_vulkan(devices)
            settings = replace(settings, left_out=left_out)
    folders = baseline_folders(settings.baselines, must_exist=False)
    settings = replace(settings, kernel_files=load_subjects(settings.kernels, devices[0], settings.level))
    faults = read_known_faults([ROOT / "baselines", *folders], {ROOT / "tests", root / "tests"})
    stack, run = stack_of(devices), (settings.level, settings.seed)
    asked = (settings.baselines is not None, settings.require_baseline)
    baselines = {device.id: DeviceBaselines(folders, device, stack, *asked) for device in devices}
    known = {device.id: faults_on(faults, device, describe_run(device, stack, *run)) for device in devices}
    return replace(settings, devices=tuple(devices), baselines_of=baselines, known_faults=known)


def _with_vulkan(cards: Sequence[Device]) -> tuple[list[Device], tuple[str, ...]]:
    devices, left_out = list(cards), []
    for card in cards:
        try:
            devices.append(vulkan_device_of(card))
        except NoVulkan as reason:
            left_out.append(f"Vulkan on {card.id}: {reason}")
    return devices, tuple(left_out)


def path_argument(text: str) -> Path:
    """Parse an option's path. Links are not followed: in a hub's cache, a file's target has no config beside it."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return (Path(text).expanduser() if text.startswith("~/") else Path(text)).absolute()


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 18 digits")
    return int(text)


def selection_of(config: pytest.Config) -> tuple[str, ...]:
    """List the arguments that narrow a run to less than its level's tests.

    Paths are relative to the suite, so that the same selection reads the same on every machine.
    """

    def in_suite(argument: str) -> str:
        path, mark, test = argument.partition("::")
        return (
            os.path.relpath(Path(config.invocation_params.dir, path).resolve(), config.rootpath.resolve()) + mark + test
        )

    option, paths = config.option, sorted(set(map(in_suite, config.args)))
    selection = [] if {".", "tests"} & set(paths) else paths
    if keyword := option.keyword.strip():
        selection += ["-k", keyword]
    if (marks := option.markexpr.strip()) not in ("", "gpu"):
        selection += ["-m", marks]
    selection += [f"--deselect={test}" for test in option.deselect or ()]
    selection += [f"--ignore={in_suite(path)}" for path in option.ignore or ()]
    selection += [f"--ignore-glob={pattern}" for pattern in option.ignore_glob or ()]
    selection += [f"--{name}" for name in ("lf", "stepwise") if config.getoption(name, False)]
    selection += [f"--example={option.example}"] if option.example else []
    overrides = option.override_ini or ()
    selection += [f"--override-ini={text}" for text in overrides if text.partition("=")[0] in COLLECTION_SETTINGS]
    return tuple(selection)
