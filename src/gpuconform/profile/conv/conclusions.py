"""Common claims about convolution algorithms, each judged on a profile by a stated criterion."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpuconform.core.outcomes import Inconclusive, Verdict
from gpuconform.profile.conv.figures import FAMILIES, FORCED, Contender, ConvResults, Measure

MAX_OVER_PEER, MAX_OVERHEAD_GROWTH = 1.5, 1.5
MIN_BATCH_GROWTH = 4
"""Over a narrower range of batches, an overhead that is partly proportional to the batch would pass for flat."""


@dataclass(frozen=True)
class Conclusion:
    net: str
    claim: str
    criterion: str
    answer: str
    figure: str


class _NamedTime(NamedTuple):
    us: float
    name: str


def conclusions(results: ConvResults) -> list[Conclusion]:
    return [conclusion for net in results.nets for conclusion in _NetJudge(results, net).conclusions()]


@dataclass(frozen=True)
class _NetJudge:
    """At each batch size, a family is represented by its fp32 subject with the least device time for the net."""

    results: ConvResults
    net: str

    def conclusions(self) -> Iterator[Conclusion]:
        every = "at every batch size"
        near = f"at most {MAX_OVER_PEER} times the device time of autotuned cuDNN, or on the CPU of torch, {every}"
        flat = f"at the largest batch, at most {MAX_OVERHEAD_GROWTH} times that at the smallest"
        least, most = partial(self._is_extreme, least=True), partial(self._is_extreme, least=False)
        claims: list[tuple[str, str, Callable[[], tuple[bool, str]]]] = [
            ("im2col is fastest", f"no family has less device time, {every}", partial(least, "im2col", "device_us")),
            ("im2col is near its peer", near, self._is_near_peer),
            ("FFT's overhead is largest", f"no family has more, {every}", partial(most, "fft", "overhead_us")),
            ("FFT's overhead is flat in batch size", flat, self._is_flat),
            ("Winograd is slowest", f"no family has more device time, {every}", partial(most, "winograd", "device_us")),
        ]
        for claim, criterion, judge in claims:
            try:
                holds, figure = judge()
                yield Conclusion(self.net, claim, criterion, "holds" if holds else "does not hold", figure)
            except Inconclusive as reason:
                yield Conclusion(self.net, claim, criterion, "cannot tell", str(reason))

    def _is_extreme(self, family: str, measure: Measure, least: bool) -> tuple[bool, str]:
        unable = [other for other in FAMILIES if other != family and self._declines_a_layer(other)]
        rivals = [other for other in FAMILIES if other not in (family, *unable)]
        if not rivals:
            raise Inconclusive("no other family takes every layer")
        pairs = {}
        for batch in self.results.batches:
            own, *others = (self._time(self._fastest(name, batch).id, batch, measure) for name in (family, *rivals))
            pairs[batch] = (own, min(others)) if least else (max(others), own)
        holds, figure = _at_most(pairs, 1)
        return holds, figure + "".join(f"; without {other}, which cannot do every layer" for other in unable)

    def _is_near_peer(self) -> tuple[bool, str]:
        fastest = {batch: self._fastest("im2col", batch) for batch in self.results.batches}
        pairs = {b: (self._time(one.id, b), self._time(one.peers["over_cudnn"], b)) for b, one in fastest.items()}
        holds, figure = _at_most(pairs, MAX_OVER_PEER)
        over_best = [self.results.ratios(self.net, b)["over_best"].get(one.id) for b, one in fastest.items()]
        if FORCED in (one.id for one in self.results.contenders) and (known := list(filter(None, over_best))):
            figure += f"; it takes up to {max(known):.2f} times as long as cuDNN's best algorithm for each layer"
        return holds, figure

    def _is_flat(self) -> tuple[bool, str]:
        small, large = min(self.results.batches), max(self.results.batches)
        name = self._fastest("fft", large).id
        if large < MIN_BATCH_GROWTH * small:
            raise Inconclusive(f"the largest batch must be at least {MIN_BATCH_GROWTH} times the smallest")
        first, last = (self._time(name, batch, "overhead_us").us for batch in (small, large))
        figure = f"{name} has {first:,.0f} µs at batch {small} and {last:,.0f} µs at batch {large}"
        return last <= MAX_OVERHEAD_GROWTH * first, figure + (f", {last / first:.2f} times as much" if first else "")

    def _members(self, family: str) -> list[Contender]:
        return [s for s in self.results.subjects if s.family == family and s.precision == "fp32"]

    def _declines_a_layer(self, family: str) -> bool:
        """Tell whether the family was tried, and every member declined a layer."""
        layers = [self.results.by_layer(self.net, self.results.batches[0], s.id) for s in self._members(family)]
        return bool(layers) and all(any(row.verdict is Verdict.NOT_APPLICABLE for row in own) for own in layers)

    def _fastest(self, family: str, batch: int) -> Contender:
        members = self._members(family)
        if timed := [subject for subject in members if self.results.total(self.net, batch, subject.id)]:
            return min(timed, key=lambda subject: self._time(subject.id, batch))
        raise Inconclusive(f"{family} was not timed {'on every layer' if members else 'in fp32'}")

    def _time(self, name: str, batch: int, measure: Measure = "device_us") -> _NamedTime:
        if (time_us := self.results.total(self.net, batch, name, measure)) is None:
            raise Inconclusive(f"that time of {name} is unknown")
        return _NamedTime(time_us, name)


def _at_most(pairs: dict[int, tuple[_NamedTime, _NamedTime]], limit: float) -> tuple[bool, str]:
    """Tell whether each first time is within `limit` times its second, and describe the worst pair."""
    met = [batch for batch, (first, second) in pairs.items() if first.us <= limit * second.us]
    worst = max(pairs, key=lambda batch: pairs[batch][0].us / (pairs[batch][1].us or 1e-9))
    first, second = pairs[worst]
    figure = f"at batch {worst}, {first.name} has {first.us:,.0f} µs"
    figure += f", {first.us / second.us:.2f} times the " if second.us else " against the "
    figure += f"{second.us:,.0f} µs of {second.name}"
    if 0 < len(met) < len(pairs):
        figure += f"; it holds only at batch {', '.join(map(str, met))}"
    return len(met) == len(pairs), figure
