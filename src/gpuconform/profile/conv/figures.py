"""The figures of a convolution profile, and the sums and ratios that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuconform.core.outcomes import Verdict
from gpuconform.profile.plan import Row

Measure = Literal["convolution_us", "overhead_us", "device_us", "total_us", "workspace_bytes"]

FAMILIES = ("direct", "im2col", "fft", "winograd")

FORCED, BEST = "cudnn.forced-fp32", "cudnn.best-fp32"
"""On each layer, FORCED is the fastest algorithm that cuDNN can be forced to. BEST is that or the autotuned one,
whichever is faster: neither always wins."""


class LayerStep(NamedTuple):
    net: str
    layer: str
    batch: int
    subject: str

    def __str__(self) -> str:
        return f"{self.subject} on {self.net}.{self.layer}-batch={self.batch}"


@dataclass(frozen=True)
class Contender:
    """A contender is a subject or a peer. A subject's `peers` are keyed by the name of the ratio, strongest first."""

    id: str
    precision: str
    family: str | None = None
    peers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Figures:
    """These describe one contender on one layer. None means unknown."""

    convolution_us: float | None = None
    overhead_us: float | None = None
    device_us: float | None = None
    total_us: float | None = None
    workspace_bytes: int | None = None
    algorithm: str | None = None
    kernels: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConvResults:
    """`nets` maps each layer of a net to the first layer of the same shape, which is the one that `rows` has."""

    contenders: Sequence[Contender]
    nets: Mapping[str, Mapping[str, str]]
    batches: Sequence[int]
    rows: Mapping[LayerStep, Row[Figures]]

    @property
    def subjects(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.peers]

    def row(self, net: str, layer: str, batch: int, name: str) -> Row[Figures]:
        if name != BEST:
            return self.rows[LayerStep(net, self.nets[net][layer], batch, name)]
        peers = next(subject.peers for subject in self.subjects if BEST in subject.peers.values())
        rows = [self.row(net, layer, batch, peers[ratio]) for ratio in ("over_cudnn", "over_forced")]
        # A peer that failed might have been the faster, so its row, which has no time, wins.
        usable = [row for row in rows if row.verdict is not Verdict.NOT_APPLICABLE] or rows
        return min(usable, key=lambda row: (row.figures and row.figures.device_us) or 0)

    def by_layer(self, net: str, batch: int, name: str) -> list[Row[Figures]]:
        return [self.row(net, layer, batch, name) for layer in self.nets[net]]

    def total(self, net: str, batch: int, name: str, measure: Measure = "device_us") -> float | None:
        """Return the sum over the layers, or the largest workspace. It is None if one layer lacks the figure."""
        known = [value for row in self.by_layer(net, batch, name) if (value := value_of(row, measure)) is not None]
        if len(known) < len(self.nets[net]):
            return None
        return max(known) if measure == "workspace_bytes" else sum(known)

    def over(self, net: str, batch: int, name: str, peer: str) -> float | None:
        ours, theirs = self.total(net, batch, name), self.total(net, batch, peer)
        return ours / theirs if ours and theirs else None

    def ratios(self, net: str, batch: int) -> dict[str, dict[str, float]]:
        """Return each ratio by subject. A subject that lacks a layer is left out, as is all that was not asked for."""
        found: dict[str, dict[str, float]] = {"over_cudnn": {}, "over_forced": {}, "over_best": {}}
        for subject in self.subjects if net in self.nets and batch in self.batches else ():
            for name, peer in subject.peers.items():
                if ratio := self.over(net, batch, subject.id, peer):
                    found[name][subject.id] = ratio
        return found


def value_of(row: Row[Figures], measure: Measure = "device_us") -> float | None:
    value: float | None = getattr(row.figures or Figures(), measure)
    return value
