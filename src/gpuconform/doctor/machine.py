"""The facts about a machine on which the doctor's rules rest."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.utils import canonicalize_name

from gpuconform.device.discovery import cards_on_pci
from gpuconform.doctor.questions import Answer
from gpuconform.runner.suite import INSTALLED, ROOT

DISTRIBUTION = "gpuconform"


@dataclass(frozen=True)
class Machine:
    """What is known of a machine.

    `answers` lacks any question that was not asked. `installed` maps each distribution's canonical name to its version.
    """

    answers: Mapping[str, Answer]
    installed: Mapping[str, str]
    requirements: tuple[str, ...]
    cards_on_pci: int
    visible_devices: str | None

    def error(self, question: str) -> str | None:
        return self.answers.get(question, Answer()).error

    def value_of(self, question: str) -> Mapping[str, Any]:
        return self.answers.get(question, Answer()).value or {}

    @property
    def has_nvidia(self) -> bool:
        """Whether there is an NVIDIA GPU. A mismatched driver counts, since a container may hide the PCI bus."""
        mismatched = "LibRmVersionMismatch" in (self.error("nvml") or "")
        return bool(self.cards_on_pci or self.value_of("nvml").get("count") or self.uuids or mismatched)

    @property
    def uuids(self) -> list[str]:
        return list(self.value_of("driver").get("uuids", ()))

    @property
    def torch_cuda(self) -> int | None:
        version = self.value_of("torch").get("cuda")
        return int(version.partition(".")[0]) if version else None


def describe_machine(answers: Mapping[str, Answer]) -> Machine:
    # The first on the path is the one that gets imported.
    found = reversed(list(metadata.distributions()))
    installed = {str(canonicalize_name(name)): one.version for one in found if (name := one.metadata["Name"])}
    return Machine(answers, installed, requirements(), cards_on_pci(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def requirements() -> tuple[str, ...]:
    """List the suite's requirements. A checkout may be on the path with no metadata, or with an earlier commit's."""
    if INSTALLED:
        return tuple(metadata.requires(DISTRIBUTION) or ())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [f"{one}; extra == '{extra}'" for extra, some in project["optional-dependencies"].items() for one in some]
    return (*project["dependencies"], *extras)
