"""Rules for the driver and the packages. No command named here replaces the user's torch."""

import shlex
import sys
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gpuconform.doctor.machine import Machine
from gpuconform.health.advice import Symptom

DRIVER = "Install NVIDIA's driver (Ubuntu: `sudo ubuntu-drivers install`). Start a container with `--gpus all`."
MISMATCH = "Reboot, so that the kernel module and the libraries are of one version; `nvidia-smi` must then answer."
NO_DEVICE, NOT_READY, SYSTEM_MISMATCH, COMPATIBILITY_REFUSED = 100, 802, 803, 804
CUDA_STATUSES = {
    NOT_READY: ("the system is not ready", "On a machine with NVSwitch: `sudo systemctl start nvidia-fabricmanager`."),
    SYSTEM_MISMATCH: ("libcuda does not match the kernel module", MISMATCH),
    COMPATIBILITY_REFUSED: ("this card refuses the cuda-compat libraries", "Take them off `LD_LIBRARY_PATH`."),
}
CUPY_BUILDS = ("cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def pip(*arguments: str) -> str:
    return f"`{shlex.join([sys.executable, '-m', 'pip', *arguments])}`"


def driver(machine: Machine) -> Iterator[Symptom]:
    if not machine.has_nvidia:
        yield Symptom("note", "this machine has no NVIDIA GPU", "If it should, see whether `lspci -d 10de:` lists one.")
        return
    nvml, status, chosen = machine.error("nvml"), machine.value_of("driver").get("status"), machine.visible_devices
    if nvml and "LibRmVersionMismatch" in nvml:
        yield Symptom("critical", "the driver's libraries do not match its kernel module", MISMATCH)
    elif machine.uuids:
        if nvml:
            step = "In a container, add `utility` to `NVIDIA_DRIVER_CAPABILITIES`. Else see what `nvidia-smi` says."
            yield Symptom("unknown", f"NVML does not answer, so no GPU's health is known: {nvml}", step)
    elif chosen in ("", "-1") or (chosen is not None and status in (0, NO_DEVICE, NO_DEVICE + 1) and not nvml):
        yield Symptom("warning", f"CUDA_VISIBLE_DEVICES={chosen!r} hides every GPU", "`unset CUDA_VISIBLE_DEVICES`")
    elif status in CUDA_STATUSES:
        cause, step = CUDA_STATUSES[status]
        yield Symptom("critical", f"CUDA does not start: {cause} (error {status})", step)
    elif nvml:
        yield Symptom("critical", f"an NVIDIA card is on the PCI bus, but no driver answers: {nvml}", DRIVER)
    else:
        cause = machine.error("driver") or (f"error {status}" if status else "it lists no device")
        step = "In a container, add `compute` to `NVIDIA_DRIVER_CAPABILITIES`. Else: `sudo modprobe nvidia-uvm`."
        yield Symptom("critical", f"NVML lists a GPU, but CUDA cannot use it: {cause}", step)


def torch(machine: Machine) -> Iterator[Symptom]:
    version, needs = machine.value_of("torch").get("version"), machine.torch_cuda
    supported = machine.value_of("driver").get("cuda")
    build = f"a CUDA {supported} build" if supported else "a build"
    use_new_venv = (
        f"Leave this torch as it is: run `{shlex.join([sys.executable, '-m', 'venv', 'gpu-env'])}`, and install "
        f"there {build} of torch, by the command on PyTorch's install page, and then gpuconform."
    )
    if error := machine.error("torch"):
        step = use_new_venv if "torch" in machine.installed else pip("install", _required(machine, "torch"))
        yield Symptom("critical", f"torch cannot be imported: {error}", step)
    elif machine.has_nvidia and not needs:
        yield Symptom(
            "critical", f"torch {version} was built without CUDA, so it cannot use this machine's GPU", use_new_venv
        )
    elif machine.has_nvidia and needs and supported and supported < needs:
        message = f"the driver supports CUDA {supported}, but torch {version} needs {needs}"
        yield Symptom("critical", message, f"Upgrade the driver to one for CUDA {needs}. Or: {use_new_venv}")
    elif (error := machine.error("devices")) and "oldest architecture" in error:
        yield Symptom("critical", error, "Name the newer cards in `CUDA_VISIBLE_DEVICES`. No install mends this one.")
    elif error:
        yield Symptom("critical", f"torch cannot use the GPU: {error}", use_new_venv)
    elif error := machine.error("stack"):
        step = "A library on `LD_LIBRARY_PATH` may stand in for torch's own; try without it."
        yield Symptom("critical", f"torch cannot tell its libraries' versions: {error}", step)
    if version and not _fits(version, wanted := _required(machine, "torch")):
        yield Symptom("critical", f"torch is {version}, and the suite needs {wanted}", use_new_venv)


def cupy(machine: Machine) -> Iterator[Symptom]:
    if "cupy" not in machine.answers:
        return
    right, error = f"cupy-cuda{machine.torch_cuda}x", machine.error("cupy")
    builds = [name for name in CUPY_BUILDS if name in machine.installed]
    if wrong := [name for name in builds if name != right]:
        # They share their files, so all must go.
        step = f"{pip('uninstall', *builds)}, then {pip('install', _required(machine, right))}"
        message = f"{' and '.join(wrong)} does not fit torch's CUDA {machine.torch_cuda}"
        yield Symptom("critical" if error else "warning", message, step)
    elif error:
        yield Symptom("critical", f"CuPy cannot be imported: {error}", _repair(machine, right))


def compiler(machine: Machine) -> Iterator[Symptom]:
    """Check the compiler. NVRTC and the bindings are torch's own and keep their versions, so cuda-core must fit."""
    major, version = machine.torch_cuda, machine.value_of("torch").get("cuda")
    if not (error := machine.error("cuda.bindings") or machine.error("cuda.core") or machine.error("nvrtc")):
        return
    bindings = f"cuda-bindings=={major}.*"
    if not ((present := machine.installed.get("cuda-bindings")) and _fits(present, bindings)):
        state = f"{present} does not fit torch's CUDA {major}" if present else "is not installed"
        yield Symptom("critical", f"cuda-bindings {state}", pip("install", bindings, _required(machine, "cuda-core")))
    elif machine.error("cuda.bindings"):
        yield Symptom("critical", f"cuda-bindings cannot be imported: {error}", _reinstall(machine, "cuda-bindings"))
    elif machine.error("cuda.core"):
        yield Symptom("critical", f"cuda-core cannot be imported: {error}", _repair(machine, "cuda-core"))
    else:
        name = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
        step = _reinstall(machine, name) if name in machine.installed else pip("install", f"{name}=={version}.*")
        yield Symptom("critical", f"NVRTC compiles nothing: {error}", step)


def packages(machine: Machine) -> Iterator[Symptom]:
    if error := machine.error("cudnn"):
        message = f"cuDNN's plans will go unjudged, as its frontend cannot be imported: {error}"
        yield Symptom("warning", message, _repair(machine, "nvidia-cudnn-frontend"))
    if (error := machine.error("numba")) and "numba" in machine.installed:
        step = pip("install", "--upgrade", _required(machine, "numba"))
        yield Symptom("critical", f"numba cannot be imported: {error}", step)
    for requirement in map(Requirement, machine.requirements):
        name = canonicalize_name(requirement.name)
        if name in ("torch", "wgpu") or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        wanted, version = f"{name}{requirement.specifier}", machine.installed.get(name)
        if version is None:
            yield Symptom("critical", f"{name} is not installed", pip("install", wanted))
        elif not _fits(version, wanted):
            yield Symptom("warning", f"{name} is {version}, and the suite needs {wanted}", pip("install", wanted))


def vulkan(machine: Machine) -> Iterator[Symptom]:
    if error := machine.error("wgpu"):
        yield Symptom(
            "warning", f"Vulkan will be left out, as wgpu cannot be imported: {error}", _repair(machine, "wgpu")
        )
    elif error := machine.error("vulkan"):
        package = "libvulkan1" if "loader" in error else "mesa-vulkan-drivers"
        step = f"On Debian or Ubuntu: `sudo apt install {package}`."
        yield Symptom("warning", f"Vulkan will be left out: {error}", step)
    elif machine.value_of("vulkan").get("gpus") and not machine.has_nvidia:
        yield Symptom("unknown", "the suite reads the sensors of NVIDIA's GPUs only", "Use the GPU maker's own tool.")
    if machine.uuids and not machine.error("wgpu") and not machine.value_of("vulkan").get("gpus"):
        step = "Install the driver's Vulkan part. In a container, add `graphics` to `NVIDIA_DRIVER_CAPABILITIES`."
        yield Symptom("note", "Vulkan lists no GPU, so the cards are judged under CUDA alone", step)


def _required(machine: Machine, name: str) -> str:
    """Return the requirement for a package, with the versions that the suite's own metadata allows."""
    named = (one for one in map(Requirement, machine.requirements) if canonicalize_name(one.name) == name)
    first = min(named, key=lambda one: bool(one.marker), default=None)
    return f"{name}{first.specifier if first else ''}"


def _repair(machine: Machine, name: str) -> str:
    """Return the command that repairs a package: an allowed version is reinstalled, and any other replaced."""
    wanted = _required(machine, name)
    if name in machine.installed and _fits(machine.installed[name], wanted):
        return pip("install", "--force-reinstall", "--no-deps", wanted)
    return pip("install", wanted)


def _reinstall(machine: Machine, name: str) -> str:
    return pip("install", "--force-reinstall", "--no-deps", f"{name}=={machine.installed[name]}")


def _fits(version: str, requirement: str) -> bool:
    """Whether a version meets a requirement. A nightly or a vendor's build counts as its release."""
    try:
        return Requirement(requirement).specifier.contains(Version(version).base_version)
    except InvalidVersion:
        return True
