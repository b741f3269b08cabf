"""Common claims about convolution algorithms, each judged on a profile by a stated criterion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuconform.core.outcomes import Verdict
from gpuconform.profile.conv.figures import FAMILIES, Contender, Measure, Profile

NEAR, FLAT = 1.5, 1.5
MIN_BATCH_GROWTH = 4
"""Over a narrower range, an overhead that is partly proportional to the batch would pass for flat."""


@dataclass(frozen=True)
class Conclusion:
    net: str
    claim: str
    criterion: str
    answer: Literal["holds", "does not hold", "cannot tell"]
    figure: str


class _Time(NamedTuple):
    us: float
    name: str


class _CannotTell(Exception):
    pass


def conclusions(profile: Profile) -> list[Conclusion]:
    return [conclusion for net in profile.nets for conclusion in _Judge(profile, net).conclusions()]


class _Judge:
    """At each batch size, a family is its fp32 subject with the least device time for the whole net."""

    def __init__(self, profile: Profile, net: str) -> None:
        self._profile, self._net = profile, net

    def conclusions(self) -> list[Conclusion]:
        every = "at every batch size"
        claims: list[tuple[str, str, Callable[[], tuple[bool, str]]]] = [
            (
                "im2col is fastest",
                f"no family has less device time, {every}",
                lambda: self._extreme("im2col", "device_us", least=True),
            ),
            (
                "im2col is near its peer",
                f"at most {NEAR} times the device time of cuDNN, or on the CPU of torch, {every}",
                self._near,
            ),
            (
                "FFT's overhead is largest",
                f"no family has more, {every}",
                lambda: self._extreme("fft", "overhead_us", least=False),
            ),
            (
                "FFT's overhead is flat in batch size",
                f"at the largest batch, at most {FLAT} times that at the smallest",
                self._flat,
            ),
            (
                "Winograd is slowest",
                f"no family has more device time, {every}",
                lambda: self._extreme("winograd", "device_us", least=False),
            ),
        ]
        return [self._judged(*claim) for claim in claims]

    def _judged(self, claim: str, criterion: str, judge: Callable[[], tuple[bool, str]]) -> Conclusion:
        try:
            holds, figure = judge()
        except _CannotTell as reason:
            return Conclusion(self._net, claim, criterion, "cannot tell", str(reason))
        return Conclusion(self._net, claim, criterion, "holds" if holds else "does not hold", figure)

    def _extreme(self, family: str, measure: Measure, least: bool) -> tuple[bool, str]:
        unable = [other for other in FAMILIES if other != family and self._unable(other)]
        rivals = [other for other in FAMILIES if other not in (family, *unable)]
        if not rivals:
            raise _CannotTell("no other family takes every layer")
        pairs = {}
        for batch in self._profile.batches:
            own, *others = (self._time(self._best(name, batch).id, batch, measure) for name in (family, *rivals))
            pairs[batch] = (own, min(others)) if least else (max(others), own)
        holds, figure = _at_most(pairs, 1)
        return holds, figure + "".join(f"; without {other}, which cannot do every layer" for other in unable)

    def _near(self) -> tuple[bool, str]:
        pairs = {}
        for batch in self._profile.batches:
            best = self._best("im2col", batch)
            pairs[batch] = self._time(best.id, batch, "device_us"), self._time(str(best.peer), batch, "device_us")
        return _at_most(pairs, NEAR)

    def _flat(self) -> tuple[bool, str]:
        small, large = min(self._profile.batches), max(self._profile.batches)
        name = self._best("fft", large).id
        if large < MIN_BATCH_GROWTH * small:
            raise _CannotTell(f"the largest batch must be at least {MIN_BATCH_GROWTH} times the smallest")
        first, last = (self._time(name, batch, "overhead_us").us for batch in (small, large))
        figure = f"{name} has {first:,.0f} µs at batch {small} and {last:,.0f} µs at batch {large}"
        return last <= FLAT * first, figure + (f", {last / first:.2f} times as much" if first else "")

    def _members(self, family: str) -> list[Contender]:
        return [s for s in self._profile.subjects if s.family == family and s.precision == "fp32"]

    def _unable(self, family: str) -> bool:
        """Whether it was tried, and every member declined a layer."""
        layers = [self._profile.by_layer(self._net, self._profile.batches[0], s.id) for s in self._members(family)]
        return bool(layers) and all(any(f.verdict is Verdict.NOT_APPLICABLE for f in own.values()) for own in layers)

    def _best(self, family: str, batch: int) -> Contender:
        times = {s: self._profile.whole(self._net, batch, s.id, "device_us") for s in self._members(family)}
        if whole := {subject: time_us for subject, time_us in times.items() if time_us is not None}:
            return min(whole, key=whole.__getitem__)
        raise _CannotTell(f"{family} was not timed {'on every layer' if times else 'in fp32'}")

    def _time(self, name: str, batch: int, measure: Measure) -> _Time:
        if (time_us := self._profile.whole(self._net, batch, name, measure)) is None:
            raise _CannotTell(f"that time of {name} is unknown")
        return _Time(time_us, name)


def _at_most(pairs: dict[int, tuple[_Time, _Time]], limit: float) -> tuple[bool, str]:
    """Whether each first time is within `limit` times its second, with the pair that is worst for that claim."""
    met = [batch for batch, (first, second) in pairs.items() if first.us <= limit * second.us]
    worst = max(pairs, key=lambda batch: pairs[batch][0].us / (pairs[batch][1].us or 1e-9))
    first, second = pairs[worst]
    figure = f"at batch {worst}, {first.name} has {first.us:,.0f} µs"
    figure += f", {first.us / second.us:.2f} times the " if second.us else " against the "
    figure += f"{second.us:,.0f} µs of {second.name}"
    if 0 < len(met) < len(pairs):
        figure += f"; it holds only at batch {', '.join(map(str, met))}"
    return len(met) == len(pairs), figure
