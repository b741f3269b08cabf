"""A GPU's clocks, power limit and link to the host, from which its peak rates follow. None means unknown."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuconform.device import nvml
from gpuconform.device.discovery import PCI_DEVICES, Device
from gpuconform.device.driver import checked
from gpuconform.device.nvml import pynvml

CPU_INFO = Path("/proc/cpuinfo")
POWER_CAP = 0x04
"""The bit of nvmlClocksEventReasons for the software power cap."""

GT_PER_S = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
"""The gigatransfers per second of one lane, by PCIe generation."""


@dataclass(frozen=True)
class ClockState:
    """The state of a busy GPU at one moment. `slowdown` names what holds its clock down, other than the power cap."""

    clock_mhz: int | None = None
    power_capped: bool | None = None
    slowdown: str | None = None
    lanes: int | None = None


@dataclass(frozen=True)
class Link:
    """A link to the host, with its rate in one direction."""

    name: str
    gb_per_s: float


def clock_state_of(device: Device) -> ClockState:
    uuid = device.uuid or ""
    reasons = nvml.board_value("CurrentClocksEventReasons", uuid)
    return ClockState(
        nvml.board_value("ClockInfo", uuid, pynvml.NVML_CLOCK_SM),
        None if reasons is None else bool(reasons & POWER_CAP),
        nvml.slowdown(uuid),
        nvml.board_value("CurrPcieLinkWidth", uuid),
    )


def rated_clock_mhz(device: Device) -> float:
    """Return the boost clock. NVML's highest clock will not do: on a GeForce it is far above any real one."""
    return _attribute("CLOCK_RATE", device) / 1e3


def is_integrated(device: Device) -> bool:
    """Whether the GPU shares the host's memory."""
    return bool(_attribute("INTEGRATED", device))


def default_power_w(device: Device) -> float | None:
    limit_mw = nvml.board_value("PowerManagementDefaultLimit", device.uuid or "")
    return limit_mw / 1e3 if limit_mw else None


def power_limit_fraction(device: Device) -> float:
    """Return the power limit as a fraction of the default one: 1 if it was not lowered, or if NVML cannot tell."""
    limit, default = nvml.power_limit_w(device.uuid or ""), default_power_w(device)
    return min(1, limit / default) if limit and default else 1


def host_link(device: Device, lanes_in_use: int | None, reached_gb_per_s: float) -> Link | None:
    """Return NVLink-C2C where there is one, and otherwise the narrowest PCIe link on the way to the host.

    A virtual machine may show ports that do not exist, so a port slower than the measured `reached_gb_per_s` is
    ignored. It also hides the width of the card's slot, and then `lanes_in_use`, read under load, stands in for it.
    """
    uuid = device.uuid or ""
    if c2c := nvml.c2c_links(uuid):
        count, mb_per_s = c2c
        return Link(f"{count} NVLink-C2C links", count * mb_per_s / 1e3)
    gt_per_s = GT_PER_S.get(nvml.board_value("MaxPcieLinkGeneration", uuid) or 0)
    if not gt_per_s:
        return None
    ports = [port for port in _ports_above(device, gt_per_s) if port.gb_per_s >= reached_gb_per_s]
    max_lanes = nvml.board_value("MaxPcieLinkWidth", uuid)
    sees_the_slot = ports and "hypervisor" not in CPU_INFO.read_text()
    if not (lanes := max_lanes if sees_the_slot else lanes_in_use or max_lanes):
        return None
    return min([pcie_link(gt_per_s, lanes), *ports], key=lambda link: link.gb_per_s)


def slot_link(uuid: str) -> Link | None:
    """Return the PCIe link that a GPU should have. Where a virtual machine hides the slot, its present lanes count."""
    gt_per_s, address = GT_PER_S.get(nvml.board_value("MaxPcieLinkGeneration", uuid) or 0), nvml.pci_address(uuid)
    ports = _ports_at(address, gt_per_s) if gt_per_s and address and "hypervisor" not in CPU_INFO.read_text() else []
    lanes = nvml.board_value("MaxPcieLinkWidth" if ports else "CurrPcieLinkWidth", uuid)
    return min([pcie_link(gt_per_s, lanes), *ports], key=lambda link: link.gb_per_s) if gt_per_s and lanes else None


def pcie_link(gt_per_s: float, lanes: int) -> Link:
    """Describe a PCIe link. Its line code takes 2 bits of 10 up to generation 2, then 2 of 130, and none in 6."""
    efficiency = 8 / 10 if gt_per_s < 8 else 128 / 130 if gt_per_s < 64 else 1
    return Link(f"PCIe x{lanes} at {gt_per_s:g} GT/s", gt_per_s * efficiency * lanes / 8)


def _ports_above(device: Device, gt_per_s: float) -> list[Link]:
    parts = (_attribute(f"PCI_{part}_ID", device) for part in ("DOMAIN", "BUS", "DEVICE"))
    return _ports_at("{:04x}:{:02x}:{:02x}.0".format(*parts), gt_per_s)


def _ports_at(address: str, gt_per_s: float) -> list[Link]:
    """List the fastest link of each port between the card and the host, as far as sysfs shows them."""
    links = []
    for port in (PCI_DEVICES / address).resolve().parents:
        # Folders that are no port lack the files, and a port without a link reads "Unknown".
        with suppress(OSError, ValueError):
            speed, lanes = ((port / f"max_link_{name}").read_text().partition(" ")[0] for name in ("speed", "width"))
            if 1 <= int(lanes) <= 32:
                links.append(pcie_link(min(gt_per_s, float(speed)), int(lanes)))
    return links


def _attribute(name: str, device: Device) -> int:
    from cuda.bindings import driver

    (handle,) = checked(driver.cuDeviceGet(device.torch.index))
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(attribute, handle))[0])
