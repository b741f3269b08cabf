"""Everything that the doctor finds, and the exit code that follows."""

import platform
import shutil
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import platformdirs
import pydantic

import gpuconform
from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device.cache import cache_dir
from gpuconform.device.discovery import Device
from gpuconform.device.stack import GPU_PACKAGES, HOST_PACKAGES
from gpuconform.doctor import install
from gpuconform.doctor.machine import Machine, describe_machine
from gpuconform.doctor.questions import ask
from gpuconform.health.advice import Symptom
from gpuconform.health.judgement import REPORT_BUG, SENSORS_TOPIC, findings_of
from gpuconform.health.recording import Recording
from gpuconform.health.sampler import Sampler
from gpuconform.results.baselines.lookup import DeviceBaselines, MissingBaseline
from gpuconform.results.record import HealthFinding, by_severity, critical
from gpuconform.runner.suite import baseline_folders, command

MACHINE = "machine"
"""The `device` of a finding that concerns no one GPU."""

WATCHED_S, PERIOD_S = 1.0, 0.4
FOR_CUDA = ("cupy", "cuda.bindings", "cuda.core", "nvrtc", "cudnn")


@dataclass(frozen=True)
class Examination:
    """The doctor's result. `gpus` holds raw readings, under a GPU's id in a run or else under NVML's index."""

    suite_version: str
    host: str
    exit_code: ExitCode
    stack: dict[str, str]
    gpus: dict[str, Recording]
    vulkan: tuple[str, ...]
    findings: tuple[HealthFinding, ...]
    format_version: int = 1


def examine() -> Examination:
    machine = describe_machine(ask(["nvml", "driver"]))
    # Before any library is loaded, so that none of our processes is on a GPU.
    gpus = _read_gpus(machine)
    for_cuda = [*FOR_CUDA, *(["devices"] if machine.uuids else [])] if machine.has_nvidia else []
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(ask, ["numba", "wgpu", "vulkan"])
        answers = {**machine.answers, **ask(["torch", "stack", *for_cuda]), **others.result()}
    return conclude(replace(machine, answers=answers), gpus)


def conclude(machine: Machine, gpus: dict[str, Recording]) -> Examination:
    if not machine.torch_cuda:
        # Which of these fit depends on the torch that is yet to come.
        kept = {name: answer for name, answer in machine.answers.items() if name not in FOR_CUDA}
        machine = replace(machine, answers=kept)
    found = [finding for name, gpu in gpus.items() for finding in findings_of(name, gpu, by_index=True)]
    for topic, rule in RULES.items():
        try:
            found += [HealthFinding(MACHINE, topic, *symptom) for symptom in rule(machine)]
        except Exception as error:
            found.append(HealthFinding(MACHINE, topic, "unknown", f"could not be judged: {error!r}", REPORT_BUG))
    if critical(found):
        code = ExitCode.UNFIT
    elif not machine.uuids and (machine.has_nvidia or not machine.value_of("vulkan").get("gpus")):
        code = ExitCode.NOTHING_CHECKED
    elif not gpus or any(one.topic == SENSORS_TOPIC or one.next_step == REPORT_BUG for one in found):
        code = ExitCode.NOT_JUDGED
    else:
        code = ExitCode.CONFORMS
    adapters, host = tuple(machine.value_of("vulkan").get("adapters", ())), socket.gethostname()
    return Examination(gpuconform.__version__, host, code, _stack(machine), gpus, adapters, by_severity(found))


def _read_gpus(machine: Machine) -> dict[str, Recording]:
    if not (count := machine.value_of("nvml").get("count")):
        return {}
    watch = Sampler(PERIOD_S)
    watch.add(range(count))
    time.sleep(WATCHED_S)
    watch.end()
    ids: dict[str | None, str] = {uuid: f"cuda{index}" for index, uuid in enumerate(machine.uuids)}
    return {ids.get(gpu.uuid, f"nvml{index}"): gpu for index, gpu in watch.recordings().items()}


def _stack(machine: Machine) -> dict[str, str]:
    """Collect the stack's versions. The packages' metadata stands in where torch does not answer."""
    packages = {"torch": ["torch"], **HOST_PACKAGES, **GPU_PACKAGES, "wgpu": ["wgpu"]}
    versions = {
        name: machine.installed[one] for name, some in packages.items() for one in some if one in machine.installed
    }
    driver = {"driver": machine.value_of("nvml")["driver"]} if machine.value_of("nvml") else {}
    return driver | dict(machine.value_of("stack")) | {"python": platform.python_version()} | versions


def _baselines(machine: Machine) -> Iterator[Symptom]:
    described = machine.answers["devices"].value if "devices" in machine.answers else None
    lacking: dict[MissingBaseline, list[str]] = {}
    for device in pydantic.TypeAdapter(list[Device]).validate_python(described or []):
        try:
            baselines = DeviceBaselines(baseline_folders(None), device, machine.value_of("stack"))
            if not baselines.expected:
                lacking.setdefault(baselines.why_missing("any test"), []).append(str(device.index))
        except FatalError as stop:
            yield Symptom("critical", str(stop), "Restore that file, or move it away and record it anew.")
    for absence, indexes in lacking.items():
        refresh = command("baseline", "refresh", f"--gpus={','.join(indexes)}")
        if absence.required:
            yield Symptom("warning", f"{absence.reason}, so a run ends with exit code 6", f"`{refresh}`")
        else:
            yield Symptom("note", f"{absence.reason}; with one, a run also finds small slowdowns", f"`{refresh}`")


def _cache(machine: Machine) -> Iterator[Symptom]:
    if cache_dir().parent != (home := platformdirs.user_cache_path()):
        message = f"{home} cannot be written, so `--lf` cannot remember what failed"
        yield Symptom("warning", message, "Set `XDG_CACHE_HOME` to a folder that can be.")


def _slurm(machine: Machine) -> Iterator[Symptom]:
    if not shutil.which("sbatch"):
        step = "Run that on a login node. On Debian or Ubuntu: `sudo apt install slurm-client`."
        yield Symptom("note", "sbatch is not on PATH; only `gpuconform fleet run` needs it", step)


RULES = {
    "driver": install.driver,
    "torch": install.torch,
    "CuPy": install.cupy,
    "compiler": install.compiler,
    "packages": install.packages,
    "Vulkan": install.vulkan,
    "baseline": _baselines,
    "cache": _cache,
    "Slurm": _slurm,
}
