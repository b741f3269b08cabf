"""What a profile of convolutions holds, and the sums and ratios that follow from it."""

from dataclasses import dataclass, field
from typing import Literal

from gpuconform.core.outcomes import Verdict

Measure = Literal["convolution_us", "overhead_us", "device_us", "total_us", "workspace_bytes"]

FAMILIES = ("direct", "im2col", "fft", "winograd")
HEADLINE_NET, HEADLINE_BATCH = "vgg19", 8


@dataclass(frozen=True)
class Contender:
    """A subject, with the ids of what it is held against, or a peer, which has none. Only our own have a family."""

    id: str
    precision: str
    family: str | None = None
    peer: str | None = None
    forced: str | None = None


@dataclass(frozen=True)
class Figures:
    """Of one contender on one layer. Only one that conforms has any, and None among those means unknown."""

    verdict: Verdict
    reason: str | None = None
    convolution_us: float | None = None
    overhead_us: float | None = None
    device_us: float | None = None
    total_us: float | None = None
    workspace_bytes: int | None = None
    algorithm: str | None = None
    kernels: tuple[str, ...] = ()

    @property
    def timed(self) -> bool:
        return self.verdict is Verdict.CONFORMS

    def of(self, measure: Measure) -> float | None:
        value: float | None = getattr(self, measure)
        return value


@dataclass(frozen=True)
class Profile:
    """`nets` gives each layer of a net the first layer of its shape. `figures` are by net, layer, batch and id."""

    contenders: list[Contender]
    nets: dict[str, dict[str, str]]
    batches: list[int]
    figures: dict[tuple[str, str, int, str], Figures] = field(default_factory=dict)

    @property
    def subjects(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.peer]

    @property
    def end_batches(self) -> list[int]:
        return sorted({min(self.batches), max(self.batches)})

    def by_layer(self, net: str, batch: int, contender: str) -> dict[str, Figures]:
        return {layer: self.figures[net, layer, batch, contender] for layer in self.nets[net]}

    def whole(self, net: str, batch: int, contender: str, measure: Measure) -> float | None:
        """The sum over the layers, or the largest workspace. None if one layer lacks the figure."""
        values = [figures.of(measure) for figures in self.by_layer(net, batch, contender).values()]
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return None
        return max(known) if measure == "workspace_bytes" else sum(known)

    def over(self, net: str, batch: int, contender: str, other: str | None) -> float | None:
        """The device's time for a whole net, over that of another."""
        if other is None:
            return None
        ours, theirs = (self.whole(net, batch, name, "device_us") for name in (contender, other))
        return ours / theirs if ours and theirs else None

    def ratios(self, net: str, batch: int) -> dict[str, dict[str, float]]:
        """By subject. One that lacks a layer is left out, and so is all that was not asked for."""
        subjects = self.subjects if net in self.nets and batch in self.batches else []
        return {
            "over_cudnn": {s.id: ratio for s in subjects if (ratio := self.over(net, batch, s.id, s.peer))},
            "over_forced": {s.id: ratio for s in subjects if (ratio := self.over(net, batch, s.id, s.forced))},
        }

    def summary(self) -> dict[str, object]:
        by_net = {net: {batch: self.ratios(net, batch) for batch in self.batches} for net in self.nets}
        peers = {subject.id: subject.peer for subject in self.subjects}
        return {**self.ratios(HEADLINE_NET, HEADLINE_BATCH), "by_net": by_net, "peers": peers}
