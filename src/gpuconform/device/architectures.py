"""The one table of what depends on the kind of card. docs/reference/cards.md says where its figures come from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpuconform.core.outcomes import ExitCode, FatalError

KIB, MIB = 2**10, 2**20

Rates = Mapping[str, int]
"""Operations per clock of one multiprocessor, by format: dense, with sums in fp32 or wider, and two to an FMA."""


@dataclass(frozen=True)
class Architecture:
    """What the cards of one compute capability have in common."""

    capability: tuple[int, int]
    family: str
    block_shared_bytes: int
    """The most shared memory that one block can ask for."""
    threads_per_multiprocessor: int
    rates: Rates = field(default_factory=dict, compare=False)
    """The rates of a full card. They are empty where no source gives them."""
    reduced_rates: Mapping[str, Rates] = field(default_factory=dict, compare=False)
    """The rates that are lower on some models, by a pattern in the model's name. 0 means no tensor cores."""
    large_workspace_from: tuple[int, int] | None = None
    """The first version of torch that gives cuBLAS a workspace of 32 MiB on this architecture."""

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_tf32(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_mma_k16(self) -> bool:
        """Whether it has mma.m16n8k16. Turing's longest is m16n8k8."""
        return self.capability >= (8, 0)

    @property
    def has_cp_async(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        """Whether it runs code for sm_90a. Later architectures dropped the instruction."""
        return self.capability == (9, 0)

    def operations_per_clock(self, precision: str, model: str) -> int | None:
        """Return one multiprocessor's peak in a matrix product on this model, or None if the table lacks it."""
        cuts = (
            rates for pattern, rates in self.reduced_rates.items() if precision in rates and re.search(pattern, model)
        )
        return next(cuts, self.rates).get(precision)

    def cublas_workspace_bytes(self, torch_version: tuple[int, int]) -> int:
        """Return the default cuBLAS workspace that this (major, minor) of torch takes for each thread and stream."""
        large = self.large_workspace_from is not None and torch_version >= self.large_workspace_from
        return 32 * MIB if large else 8 * MIB + 128 * KIB


def _rates(fp64: int, fp32: int, fp16: int) -> Rates:
    """From Ampere on, bf16 is as fast as fp16, and TF32 half as fast."""
    return {"fp64": fp64, "fp32": fp32, "tf32": fp16 // 2, "fp16": fp16, "bf16": fp16}


_FULL, _HALVED = _rates(4, 256, 1024), _rates(4, 256, 512)
_TURING_CUTS = {r"GTX 16|\bMX\d|\bT\d{3,4}\b": {"fp16": 0}, "GeForce": {"fp16": 512}}
_HOPPER_CUTS = {r"\bH20\b": _rates(4, 256, 1024), r"\bH800\b": {"fp64": 4}}

ARCHITECTURES = (
    Architecture((7, 5), "Turing", 64 * KIB, 1024, {"fp64": 4, "fp32": 128, "fp16": 1024}, _TURING_CUTS),
    Architecture((8, 0), "Ampere", 163 * KIB, 2048, _rates(128, 128, 2048)),
    Architecture((8, 6), "Ampere", 99 * KIB, 1536, _FULL, {r"GeForce|\bA10G\b": _HALVED}),
    Architecture((8, 7), "Ampere", 163 * KIB, 1536),
    Architecture((8, 9), "Ada", 99 * KIB, 1536, _FULL, {r"GeForce|\bL(2|20|40)\b": _HALVED}),
    Architecture((9, 0), "Hopper", 227 * KIB, 2048, _rates(256, 256, 4096), _HOPPER_CUTS, (2, 0)),
    Architecture((10, 0), "Blackwell", 227 * KIB, 2048, _rates(128, 256, 8192), {}, (2, 12)),
    Architecture((10, 3), "Blackwell", 227 * KIB, 2048, _rates(4, 256, 8192), {}, (2, 12)),
    Architecture((11, 0), "Blackwell", 227 * KIB, 1536, {}, {}, (2, 14)),
    Architecture((12, 0), "Blackwell", 99 * KIB, 1536, _FULL, {"GeForce": _HALVED}, (2, 12)),
    Architecture((12, 1), "Blackwell", 99 * KIB, 1536, {}, {}, (2, 12)),
)
OLDEST = ARCHITECTURES[0]


def architecture_of(capability: tuple[int, int]) -> Architecture:
    """Return the table's row. An unknown architecture gets no rates, and the limits that all after Turing meet."""
    if capability < OLDEST.capability:
        found, oldest = replace(OLDEST, capability=capability).name, f"{OLDEST.name} ({OLDEST.family})"
        message = f"this GPU is {found}, and the oldest architecture that can be judged is {oldest}"
        raise FatalError(message, ExitCode.NOT_JUDGED)
    if known := next((row for row in ARCHITECTURES if row.capability == capability), None):
        return known
    # torch chooses its workspace by the major version alone.
    large_from = next((row.large_workspace_from for row in ARCHITECTURES if row.capability[0] == capability[0]), None)
    return Architecture(capability, "unknown", 99 * KIB, 1536, large_workspace_from=large_from)


def architecture_named(name: str) -> Architecture:
    """Return the architecture of a name such as "sm_90" or "sm_90a"."""
    return architecture_of(divmod(int(name.removeprefix("sm_").rstrip("af")), 10))
