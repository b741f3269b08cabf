"""The figures of one baseline entry, from the measurements of several processes and cards."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuconform.core.outcomes import ExitCode, FatalError
from gpuconform.results.baselines.gate import SPREADS_IN_TOLERANCE, is_too_loose
from gpuconform.results.baselines.latency import CARD_FLOOR, MODEL_FLOOR
from gpuconform.results.baselines.lookup import KERNEL_LIBRARIES
from gpuconform.results.baselines.storage import Baseline, Entry, Provenance, stored_baseline
from gpuconform.results.formatting import format_value
from gpuconform.results.record import Measurement

MAD_TO_STDEV = 1.4826

ByCard = dict[str, list[Measurement]]


def entry_of(by_card: ByCard, provenance: str, pinned: bool = False, min_spread: float = 0.0) -> Entry:
    """Make an entry from medians, so that one disturbed process can neither move its value nor widen its tolerance."""
    values = {card: round(statistics.median(m.value for m in measured), 3) for card, measured in by_card.items()}
    value = statistics.median(values.values())
    spread = max(min_spread, statistics.median(_spread([m.value for m in ms]) for ms in by_card.values()))
    everything = [m for measured in by_card.values() for m in measured]
    typical = min(everything, key=lambda m: abs(m.value - value))
    floor = typical.floor if typical.unit != "us" else (CARD_FLOOR if pinned else MODEL_FLOOR) * value
    first_calls_us = [m.first_call_us for m in everything if m.first_call_us is not None]
    return Entry(
        round(value, 3),
        round(spread, 3),
        _tolerance(floor, spread),
        typical.unit,
        typical.case_hash,
        provenance,
        values if len(values) > 1 else {},
        typical.kernels,
        round(statistics.median(first_calls_us)) if first_calls_us else None,
    )


def with_earlier_cards(folders: Sequence[Path], new: Baseline) -> Baseline:
    """Pool a refresh with the cards that the stored entries came from. A card that is in both has its new value."""
    ((started, source),) = new.provenance.items()
    stored = [stored_baseline(folder, new.hardware) for folder in folders]
    earlier = {key: (entry, old.provenance[entry.provenance]) for old in stored for key, entry in old.entries.items()}
    entries, all_cards = dict(new.entries), dict.fromkeys(source.cards)
    for key, entry in new.entries.items():
        if key not in earlier or earlier[key][0].case_hash != entry.case_hash or is_too_loose(earlier[key][0]):
            entries[key] = replace(entry, cards=_values_by_card(entry, source))
            continue
        old, old_source = earlier[key]
        if differing := [name for name in KERNEL_LIBRARIES if old_source.stack.get(name) != source.stack.get(name)]:
            problem = f"{key} was measured on another version of {', '.join(differing)}"
            raise FatalError(f"nothing was written: {problem}; refresh one card without --pool first")
        if abs(entry.value - old.value) > old.tolerance and not entry.host_dependent:
            here, others = format_value(entry.value, entry.unit), format_value(old.value, old.unit)
            problem = f"{key} is {here} here, and {others} on the others"
            raise FatalError(
                f"nothing was written: a card that is off must not be pooled, and {problem}", ExitCode.FAILED
            )
        cards = _values_by_card(old, old_source) | _values_by_card(entry, source)
        value, spread = statistics.median(cards.values()), max(old.spread, entry.spread)
        tolerance = (
            _tolerance(MODEL_FLOOR * value, spread) if entry.unit == "us" else max(old.tolerance, entry.tolerance)
        )
        entries[key] = replace(entry, value=round(value, 3), spread=spread, tolerance=tolerance, cards=cards)
        all_cards |= dict.fromkeys(cards)
    return replace(new, entries=entries, provenance={started: replace(source, cards=tuple(sorted(all_cards)))})


def _values_by_card(entry: Entry, source: Provenance) -> dict[str, float]:
    return entry.cards or dict.fromkeys(source.cards, entry.value)


def _spread(values: Sequence[float]) -> float:
    """Estimate a robust standard deviation. The MAD alone would overlook a second mode with a third of the values."""
    median = statistics.median(values)
    nearest = sorted(values, key=lambda value: abs(value - median))[:-1]
    without_outlier = statistics.stdev(nearest) if len(nearest) > 1 else 0.0
    return max(without_outlier, MAD_TO_STDEV * statistics.median(abs(value - median) for value in values))


def _tolerance(floor: float, spread: float) -> float:
    """Add the differences between cards and between processes in quadrature, since they are independent."""
    return round(math.hypot(floor, SPREADS_IN_TOLERANCE * spread), 3)
