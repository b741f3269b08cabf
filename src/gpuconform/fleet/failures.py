"""Telling whether a failure of a library, a user's kernel or the suite points to that software or to a card."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuconform.core.outcomes import SUSPECTS, ExitCode, Suspect
from gpuconform.fleet.device_results import DeviceResult
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.summary import unpack_names
from gpuconform.results.record import short_id


def software_failures(results: Sequence[DeviceResult], kind: str) -> Iterator[FleetFinding]:
    """Blame a card only where at least as many of its kind pass the test as fail it, and never for the suite's error.

    A race in a library can spare a few healthy cards, and that must not put the blame on all the others.
    """
    failed = _cards_by_name(results, lambda result: result.summary.software_failures)
    passed = _passing_cards(results, failed)
    shared: dict[Suspect, dict[str, str]] = defaultdict(dict)
    for result in results:
        failures, own = result.summary.software_failures, []
        for test, failure in failures.items():
            if failure.suspect != "suite" and passed[test] >= len(failed[test]):
                own.append(test)
            else:
                shared[failure.suspect].setdefault(test, failure.reason)
        if own:
            message = f"failed: {len(own):,} tests that other cards of its kind pass, as {short_id(own[0])}"
            message += f", which {passed[own[0]]:,} pass: {failures[own[0]].reason}"
            yield result.finding("run", ExitCode.FAILED, message, drain=True)
    for suspect, reasons in shared.items():
        test, reason = next(iter(reasons.items()))
        node = next(result.node for result in results if result.card in failed[test])
        message = f"{len(reasons):,} failed tests point to {SUSPECTS[suspect]}, as {short_id(test)}, which fails on "
        message += f"{len(failed[test]):,} cards (the first on {node}) and passes on {passed[test]:,}"
        yield FleetFinding("software", ExitCode.FAILED, None, f"{message}: {reason} ({kind})")


def known_fault_outliers(results: Sequence[DeviceResult]) -> Iterator[FleetFinding]:
    """Find cards whose known faults differ from their kind's. A fault of software must not excuse a few odd cards."""
    showing = _cards_by_name(results, lambda r: (test for tests in r.summary.known_faults.values() for test in tests))
    passed = _passing_cards(results, showing)
    cards_with = _cards_by_name(results, lambda result: result.summary.known_faults)
    usual = {test for test in showing if 0 < passed[test] < len(showing[test])}
    lists = {result.summary.passed for result in results}
    usual_passed = {packed: sorted(usual.intersection(unpack_names(packed))) for packed in lists}
    for result in results:
        for fault, tests in result.summary.known_faults.items():
            if rare := [test for test in tests if passed[test] >= len(showing[test])]:
                worst = max(rare, key=passed.__getitem__)
                # A fault that depends on timing or on stale memory may show on some healthy cards and not on others.
                blamed = len(cards_with[fault]) == 1 and passed[worst] > 1
                message = f"has the known fault {fault} in {len(rare):,} tests that other cards of its kind pass, "
                message += f"as {short_id(worst)}, which {passed[worst]:,} pass"
                yield result.finding("run", ExitCode.FAILED if blamed else ExitCode.NOT_JUDGED, message, blamed)
        if lacking := [test for test in usual_passed[result.summary.passed] if result.card not in showing[test]]:
            message = f"passes {len(lacking):,} tests in which most of its kind have a known fault"
            yield result.finding("peers", ExitCode.NOT_JUDGED, f"{message}, as {short_id(lacking[0])}")


def _cards_by_name(
    results: Iterable[DeviceResult], names_of: Callable[[DeviceResult], Iterable[str]]
) -> dict[str, set[object]]:
    cards: dict[str, set[object]] = defaultdict(set)
    for result in results:
        for test in names_of(result):
            cards[test].add(result.card)
    return cards


def _passing_cards(results: Iterable[DeviceResult], faulty: dict[str, set[object]]) -> Counter[str]:
    """Count the other cards that passed each test in `faulty`. Most cards pass the same list of tests."""
    by_list: dict[bytes, set[object]] = defaultdict(set)
    for result in results:
        by_list[result.summary.passed].add(result.card)
    passing: dict[str, set[object]] = defaultdict(set)
    for packed, cards in by_list.items() if faulty else ():
        for test in faulty.keys() & unpack_names(packed):
            passing[test] |= cards - faulty[test]
    return Counter({test: len(cards) for test, cards in passing.items()})
