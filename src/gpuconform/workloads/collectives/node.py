"""The devices that take part in the collectives, and the route between each pair of them."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpuconform.core.outcomes import NotApplicable, NotRun
from gpuconform.device import attributes, nvml
from gpuconform.device.discovery import DeviceRef

Pair = tuple[int, int]
"""A sender's rank and a receiver's."""

NVLINK, PCIE, LOOPBACK = "NVLink", "PCIe", "loopback"
CPU_RANKS, MAX_CPU_RANKS = 3, 16

ANCESTORS = {0: "one board", 10: "one switch", 20: "switches", 30: "a host bridge", 40: "one CPU", 50: "two CPUs"}
"""What lies between two GPUs, by nvmlGpuTopologyLevel_t."""


@dataclass(frozen=True)
class Route:
    """What joins two ranks. Pairs with equal routes should be equally fast."""

    kind: str
    through: str | None = None
    ends: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind} through {self.through}" if self.through else self.kind


@dataclass(frozen=True)
class Node:
    """A number of ranks: one on each of `gpus`, or all on the CPU. Unless `asked` for, a single rank is not tested."""

    count: int
    gpus: tuple[DeviceRef, ...] = ()
    asked: bool = False

    @classmethod
    def of(cls, devices: Sequence[DeviceRef], ranks: int | None) -> "Node":
        gpus = tuple(device for device in devices if device.uuid)
        return cls(len(gpus) or ranks or CPU_RANKS, gpus, ranks is not None)

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid or "" for gpu in self.gpus]

    @property
    def pairs(self) -> list[Pair]:
        """Every ordered pair. A single rank copies to itself, which only NCCL can."""
        return list(itertools.permutations(range(self.count), 2)) or [(0, 0)]

    @cached_property
    def slots(self) -> str:
        """A digest of the GPUs' PCI addresses, which a broken link does not change."""
        return hashlib.sha256(repr(list(map(nvml.pci_address, self.uuids))).encode()).hexdigest()[:6]

    @cached_property
    def nvlinked(self) -> tuple[Pair, ...]:
        """The pairs that NVLink joins or should join: a switch joins all GPUs of a model, even one that has lost it."""
        uuids, models = self.uuids, list(map(nvml.model, self.uuids))
        switched = {model for uuid, model in zip(uuids, models, strict=True) if nvml.has_nvswitch(uuid)}
        return tuple(
            (a, b)
            for a, b in itertools.permutations(range(len(uuids)), 2)
            if (models[a] == models[b] and models[a] in switched) or nvml.are_nvlinked(uuids[a], uuids[b])
        )

    def route(self, pair: Pair) -> Route:
        if not self.gpus:
            return Route(LOOPBACK)
        ends = [self.uuids[rank] for rank in pair]
        models = tuple(sorted(str(nvml.model(uuid)) for uuid in ends))
        if pair in self.nvlinked:
            return Route(NVLINK, ends=models)
        slots = sorted(link.name if (link := attributes.slot_link(uuid)) else "unknown" for uuid in ends)
        ancestor = nvml.common_ancestor(*ends)
        return Route(PCIE, None if ancestor is None else ANCESTORS.get(ancestor), (*models, *slots))

    def name(self, rank: int) -> str:
        return f"rank {rank}" + (f" (cuda{self.gpus[rank].index})" if self.gpus else "")

    def require_links(self) -> None:
        """End a test whose ranks cannot be started."""
        if any(uuid.startswith("MIG-") for uuid in self.uuids):
            raise NotApplicable("NCCL does not join MIG instances")
        if self.count == 1 and not self.asked:
            raise NotApplicable("one GPU has no links to test; --gpus=all chooses every GPU")
        if any(nvml.board_value("ComputeMode", uuid) for uuid in self.uuids):
            raise NotRun("a rank needs a process of its own, which the GPUs' compute mode does not allow")
