"""The checks of the links: exact answers, bus bandwidth, and each pair's speed among its peers."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import NotApplicable, Suspect
from gpuconform.measure.readings import Timing
from gpuconform.workloads.collectives.blame import describe_corruption
from gpuconform.workloads.collectives.cases import Operation, Sizes
from gpuconform.workloads.collectives.group import Group, GroupFailed
from gpuconform.workloads.collectives.node import LOOPBACK, NVLINK, PCIE, Pair, Route
from gpuconform.workloads.collectives.words import Exchange

EXACT, AMONG_PEERS = "exact answer", "speed among its peers"
SAMPLES, SAMPLES_OF_A_PAIR = 7, 3
CALLS_PER_SAMPLE = 5
REPEATS = 3
"""A slow pair is timed again so many times, in turn with the pair that it is compared with."""

MAX_PAIRS_NAMED = 4


@dataclass(frozen=True)
class PeerRule:
    """Among at least `min_pairs`, a pair is slow if it takes `max_ratio` times as long as the one at `quantile`."""

    min_pairs: int
    quantile: float
    max_ratio: float


PEER_RULES = {
    # One bad GPU of three slows four pairs of six, so the standard is one of the fastest.
    NVLINK: PeerRule(2, 0.25, 1.25),
    # A virtual machine hides which pairs cross between CPUs. Those are the most, so the standard is the median.
    PCIE: PeerRule(4, 0.5, 1.75),
    # On the CPU, the scheduler alone makes times differ severalfold.
    LOOPBACK: PeerRule(4, 0.5, 10.0),
}


@dataclass(frozen=True)
class Links:
    """Judges a group's links for one test. `check` ends it at a failure, whose suspect `blame` has been told before."""

    group: Group
    check: Callable[[list[Finding]], None]
    blame: Callable[[Suspect], None]
    note: Callable[[str], None]

    def exact_answers(self, operation: Operation, sizes: Sizes) -> Finding:
        for pair in self._pairs(operation):
            for words in sizes.words:
                self._exchange(operation, words, pair)
        return Finding(EXACT)

    def timed_case(self, operation: Operation, sizes: Sizes) -> object:
        """Return all that a time depends on, beside the slots in its id."""
        return str(operation), sizes, CALLS_PER_SAMPLE, self.group.node.nvlinked

    def time(self, operation: Operation, sizes: Sizes) -> Timing:
        """Time the operation by its slowest rank. A copy's time is that of the slowest pair."""
        (words,), node = sizes.words, self.group.node
        timings = {pair: self._time(operation, words, pair) for pair in self._pairs(operation)}
        timing = max(timings.values(), key=lambda one: one.median_us)
        rate = operation.bus_gb_per_s(words, node.count, timing.median_us)
        self.check([Finding("GB/s of bus bandwidth", amount=rate, remark=True)])
        self.note(f"{operation}: {rate:,.2f} GB/s of bus bandwidth on {node.count} ranks, {timing.median_us:,.0f} µs")
        return timing

    def pairs_among_peers(self, sizes: Sizes) -> list[Finding]:
        (words,), node = sizes.words, self.group.node
        peers: dict[Route, list[Pair]] = defaultdict(list)
        for pair in node.pairs:
            peers[node.route(pair)].append(pair)
        judged = {route: pairs for route, pairs in peers.items() if len(pairs) >= PEER_RULES[route.kind].min_pairs}
        if not judged:
            raise NotApplicable("too few pairs are joined in the same way to compare their speed")
        findings = [finding for route, pairs in judged.items() for finding in self._among_peers(route, pairs, words)]
        if left := len(node.pairs) - sum(map(len, judged.values())):
            findings.append(Finding("pairs with too few peers to compare", amount=left, remark=True))
            self.note(f"peers: {left} of {len(node.pairs)} pairs have too few to be compared")
        return findings

    def _among_peers(self, route: Route, pairs: list[Pair], words: int) -> list[Finding]:
        node, rule = self.group.node, PEER_RULES[route.kind]

        def best_us(pair: Pair) -> float:
            return min(self._time(Operation.COPY, words, pair).samples_us)

        def rate(pair: Pair) -> float:
            return Operation.COPY.bus_gb_per_s(words, node.count, times_us[pair])

        def between(pair: Pair) -> str:
            return " to ".join(map(node.name, pair))

        times_us = {pair: best_us(pair) for pair in pairs}
        for _ in range(REPEATS):
            standard, slow = slow_pairs(times_us, rule)
            # A disturbance only adds time, so each pair keeps its best.
            for pair in [*slow, standard] if slow else []:
                times_us[pair] = min(times_us[pair], best_us(pair))
        standard, slow = slow_pairs(times_us, rule)
        rates = [Finding(f"GB/s from {between(pair)}", amount=rate(pair), remark=True) for pair in pairs]
        self.note(f"{len(pairs)} pairs by {route}: {min(map(rate, pairs)):,.2f} to {max(map(rate, pairs)):,.2f} GB/s")
        if not slow:
            return [*rates, Finding(AMONG_PEERS)]
        named = ", ".join(f"{between(pair)} at {rate(pair):,.2f} GB/s" for pair in slow[:MAX_PAIRS_NAMED])
        failure = f"{len(slow)} of {len(pairs)} pairs by {route} are slow, where their peers reach "
        failure += f"{rate(standard):,.2f} GB/s: {named}"
        if len(common := set.intersection(*map(set, slow))) == 1:
            failure += f". All of them include {node.name(*common)}"
        return [*rates, Finding(AMONG_PEERS, failure=failure)]

    def _pairs(self, operation: Operation) -> list[Pair] | list[None]:
        return self.group.node.pairs if operation is Operation.COPY else [None]

    def _time(self, operation: Operation, words: int, pair: Pair | None) -> Timing:
        count = SAMPLES_OF_A_PAIR if pair else SAMPLES
        return Timing(tuple(self._exchange(operation, words, pair, CALLS_PER_SAMPLE) for _ in range(count)))

    def _exchange(self, operation: Operation, words: int, pair: Pair | None, calls: int = 1) -> float:
        """Make one exchange, check every word of it, and return the time of its slowest rank."""
        try:
            exchange, results = self.group.exchange(
                Exchange(operation, self.group.node.count, words, pair=pair, calls=calls)
            )
            if corruption := describe_corruption(self.group, exchange, results):
                self.check([Finding(EXACT, failure=corruption)])
            return max(result.time_us for result in results.values())
        except GroupFailed as error:
            self.blame(error.suspect)
            failure = Finding(error.check, failure=str(error))
        self.check([failure])
        # Only a known fault gets here. The next exchange ends the test as not run.
        return math.nan


def slow_pairs(times_us: Mapping[Pair, float], rule: PeerRule) -> tuple[Pair, list[Pair]]:
    """Return the pair that sets the standard, and those that are slow beside it, the slowest first."""
    ordered = sorted(times_us, key=times_us.__getitem__)
    standard = ordered[int(rule.quantile * (len(ordered) - 1))]
    return standard, [pair for pair in reversed(ordered) if not times_us[pair] <= rule.max_ratio * times_us[standard]]
