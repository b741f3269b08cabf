"""Which devices a run judges."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import runpy
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.device import driver, nvml, vulkan
from gpuconform.device.architectures import architecture_of

if TYPE_CHECKING:
    import torch
    import wgpu

BACKENDS = ("cpu", "cuda", "vulkan")
DEVICE_CHOICES = ("auto", *BACKENDS)
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"
FULL_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# By these words in a job's log, a fleet tells a node that lost its GPUs from an install that can use none.
NO_CARD, ALL_HIDDEN = "this machine has no NVIDIA GPU", "CUDA_VISIBLE_DEVICES hides every GPU"
WRONG_TORCH = "was built without CUDA"


@dataclass(frozen=True)
class Hardware:
    """The key of a device's baselines. It holds no version, or an upgrade would have nothing to be compared with."""

    model: str
    mig_profile: str | None = None
    power_limit_w: int | None = None

    def __str__(self) -> str:
        mig = f" MIG {self.mig_profile}" if self.mig_profile else ""
        return self.model + mig + (f", {self.power_limit_w} W" if self.power_limit_w else "")


@dataclass(frozen=True)
class Device:
    """A device under test, with its backend as `kind`.

    For CUDA, `index` counts within CUDA_VISIBLE_DEVICES. For Vulkan it counts Vulkan's GPUs, and software has none.
    Only CUDA's have an `architecture`, such as "sm_90", and `memory_bytes`, which is all that CUDA can use.
    """

    kind: str
    hardware: Hardware
    index: int | None = None
    uuid: str | None = None
    architecture: str | None = None
    memory_bytes: int | None = None

    @property
    def id(self) -> str:
        if self.index is None:
            return "vulkan-software" if self.kind == "vulkan" else self.kind
        return f"{self.kind}{self.index}"

    @property
    def is_gpu(self) -> bool:
        return self.is_cuda or (self.kind == "vulkan" and self.index is not None)

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def torch(self) -> torch.device:
        """The torch device on which its tests keep their tensors. For Vulkan that is the CPU."""
        import torch

        if not self.is_cuda:
            return torch.device("cpu")
        # A worker that is pinned to this GPU sees no other.
        return torch.device(self.kind, 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == self.uuid else self.index or 0)


@dataclass(frozen=True)
class DeviceRef:
    """Names a device without initializing it, so that a worker can be given it. Only CUDA's have a UUID."""

    index: int | None = None
    uuid: str | None = None
    vulkan: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.index is not None if self.vulkan else bool(self.uuid)


def resolve_backend(choice: str) -> str:
    """Resolve `--device` for a command that can use Vulkan: `auto` means it where no GPU is NVIDIA's."""
    if choice != "auto" or _gpus_are_hidden() or driver.visible_uuids() or _has_nvidia_card():
        return choice
    try:
        return "vulkan" if vulkan.gpu_adapters() else choice
    except vulkan.NoVulkan:
        return choice


def find_devices(choice: str = "auto", gpus: str | None = None) -> list[Device]:
    """Return the devices that `--device` and `--gpus` name. Without `--gpus`, that is the machine's first GPU."""
    _require_consistent(choice, gpus)
    if choice == "vulkan":
        return _vulkan_devices(gpus)
    count = 0 if choice == "cpu" else _usable_gpu_count()
    if count == 0:
        if choice == "cuda" or gpus is not None:
            raise no_gpu_error()
        return [cpu_device()]
    return [cuda_device(index) for index in _indexes(gpus, count)]


def find_device_refs(choice: str, gpus: str | None) -> list[DeviceRef]:
    """Name the devices that `find_devices` would return, importing torch only if there is an error to explain."""
    _require_consistent(choice, gpus)
    if choice == "vulkan":
        return [DeviceRef(device.index, vulkan=True) for device in _vulkan_devices(gpus)]
    if choice != "cpu" and (uuids := _pinnable_uuids()):
        return [DeviceRef(index, uuids[index]) for index in _indexes(gpus, len(uuids))]
    if choice == "cpu" or (choice == "auto" and gpus is None and not _has_nvidia_card() and not _torch_has_rocm()):
        return [DeviceRef()]
    return [DeviceRef(device.index, device.uuid) for device in find_devices(choice, gpus)]


def _pinnable_uuids() -> list[str]:
    """List the GPUs that a worker can be given. Before driver 570, a process sees one MIG instance and no other GPU."""
    seen, allowed = driver.visible_uuids(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not seen or not any(uuid.startswith("MIG-") for uuid in [*seen, *(allowed or "").split(",")]):
        return seen
    others = nvml.compute_uuids() if allowed is None else filter(FULL_UUID.fullmatch, allowed.split(","))
    return list(dict.fromkeys([*seen, *others]))


def device_in_worker(ref: DeviceRef) -> Device:
    """Return the device of a worker, which sees no other GPU, under the index that it has in the whole run."""
    if ref.vulkan:
        return _vulkan_device(ref.index)
    if ref.uuid and _usable_gpu_count() == 0:
        raise FatalError(f"{ref.uuid} is lost: CUDA no longer finds it", ExitCode.UNFIT)
    return replace(cuda_device(0) if ref.uuid else cpu_device(), index=ref.index, uuid=ref.uuid)


def vulkan_device_of(card: Device) -> Device:
    """Find a CUDA card under Vulkan, or raise NoVulkan. wgpu gives no UUID or bus address, so the name must tell."""
    name = card.hardware.model
    if card.hardware.mig_profile:
        raise vulkan.NoVulkan("a MIG instance has no Vulkan adapter of its own")
    named = [index for index, adapter in enumerate(vulkan.gpu_adapters()) if adapter.info["device"] == name]
    if not named:
        raise vulkan.NoVulkan(f"Vulkan lists no {name}; install NVIDIA's Vulkan driver, or pass it into the container")
    # NVML also counts the cards that CUDA_VISIBLE_DEVICES hides, any of which the adapter could be.
    if len(named) > 1 or nvml.gpu_names().count(name) != 1:
        advice = "`--device=vulkan --gpus=all` judges every adapter under Vulkan's own numbers"
        raise vulkan.NoVulkan(f"the name {name} does not tell which card an adapter is; {advice}")
    return _vulkan_device(named[0])


def adapter_of(device: Device) -> wgpu.GPUAdapter:
    """Return the adapter of a Vulkan device, which must still be the same model."""
    adapter = vulkan.adapter_at(device.index)
    if (model := vulkan.model_of(adapter)) != device.hardware.model:
        raise FatalError(f"{device.id} is no longer {device.hardware}, but {model}", ExitCode.UNFIT)
    return adapter


def _vulkan_devices(gpus: str | None) -> list[Device]:
    try:
        if count := len(vulkan.gpu_adapters()):
            return [_vulkan_device(index) for index in _indexes(gpus, count, "Vulkan")]
        if gpus is not None:
            raise vulkan.NoVulkan(f"--gpus={gpus}: Vulkan finds no GPU")
        return [_vulkan_device(None)]
    except vulkan.NoVulkan as missing:
        raise vulkan.NoVulkan(f"nothing was checked: {missing}") from None


def _vulkan_device(index: int | None) -> Device:
    return Device("vulkan", Hardware(vulkan.model_of(vulkan.adapter_at(index))), index)


def _require_consistent(choice: str, gpus: str | None) -> None:
    if gpus is not None and not re.fullmatch(r"all|\d{1,4}(,\d{1,4})*", gpus):
        raise FatalError(f"--gpus={gpus}: expected 'all' or indexes such as 0,2")
    if choice == "cpu" and gpus is not None:
        raise FatalError("--gpus contradicts --device=cpu; drop one of them")


def _indexes(gpus: str | None, count: int, backend: str = "CUDA") -> list[int]:
    indexes = list(range(count)) if gpus == "all" else sorted({int(index) for index in (gpus or "0").split(",")})
    if max(indexes) >= count:
        raise FatalError(f"--gpus={gpus}: there is no GPU {max(indexes)}; {backend} sees {count}, numbered from 0")
    return indexes


def no_gpu_error(choice: str = "auto") -> FatalError:
    """Return the error that ends a run which needs a GPU and has none."""
    if choice == "vulkan":
        return vulkan.NoVulkan("nothing was checked: Vulkan has only a software driver here, which `-m gpu` leaves out")
    where = ALL_HIDDEN if _gpus_are_hidden() else NO_CARD
    return FatalError(f"nothing was checked: {where} (`gpuconform run` judges the CPU forms)", ExitCode.NOTHING_CHECKED)


def cpu_device() -> Device:
    """Describe the host. Its thread count is part of its model, since every CPU time depends on it."""
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return Device("cpu", Hardware(f"{named[1] if named else platform.machine()} ({torch.get_num_threads()} threads)"))


def _usable_gpu_count() -> int:
    """Count CUDA's GPUs. A card that CUDA cannot reach raises, since it must not turn into a green CPU run."""
    import torch

    # ROCm's torch calls AMD's GPUs "cuda" too.
    if torch.version.hip and not _gpus_are_hidden():
        raise FatalError(
            f"nothing was checked: torch {torch.__version__} is for ROCm and {WRONG_TORCH}. "
            "Pass --device=vulkan to judge an AMD GPU, or --device=cpu to judge the CPU forms.",
            ExitCode.UNFIT if _has_nvidia_card() else ExitCode.NOTHING_CHECKED,
        )
    if torch.cuda.is_available() and not torch.version.hip:
        return torch.cuda.device_count()
    if _gpus_are_hidden() or not _has_nvidia_card():
        return 0
    cause = f"torch {torch.__version__} {WRONG_TORCH}"
    if torch.version.cuda:
        try:
            torch.cuda.init()
            cause = "CUDA lists no device"
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
    raise FatalError(
        f"this machine has an NVIDIA card, but it cannot be used: {cause}. "
        "Repair the driver or the install, or pass --device=cpu to judge the CPU forms.",
        ExitCode.UNFIT,
    )


def _torch_has_rocm() -> bool:
    """Tell a ROCm build without importing torch. The version of its package need not say so."""
    if version := sys.modules.get("torch.version"):
        return bool(version.hip)
    spec = importlib.util.find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return bool(path and path.is_file() and runpy.run_path(str(path)).get("hip"))


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_nvidia_card() -> bool:
    return nvml.gpu_count() > 0 or cards_on_pci() > 0


def cards_on_pci() -> int:
    """Count NVIDIA's cards on the PCI bus, with or without a driver."""
    return sum(
        vendor.read_text().strip() == NVIDIA_VENDOR and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def cuda_device(index: int) -> Device:
    import torch

    properties = torch.cuda.get_device_properties(index)
    model, _, mig_profile = properties.name.partition(" MIG ")
    uuid = f"{'MIG' if mig_profile else 'GPU'}-{properties.uuid}"
    hardware = Hardware(model, mig_profile or None, nvml.power_limit_w(uuid))
    architecture = architecture_of((properties.major, properties.minor)).name
    return Device("cuda", hardware, index, uuid, architecture, properties.total_memory)
