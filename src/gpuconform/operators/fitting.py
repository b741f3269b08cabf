"""Finding the nearest case that a subject accepts. All that is known of a subject is what its `supports` answers."""

import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpuconform.core.outcomes import NotApplicable
from gpuconform.operators.definition import Operator
from gpuconform.operators.subjects import Subject

MAX_ELEMENTS = 2**24 + 2**20
"""A substitute's largest tensor holds a matrix of 4096 × 4096 at most, or its reference would take too long."""

MAX_GUESSES = 40_000
MAX_REASONS = 64
CHOICES_IN_A_PAIR = 6
ROUND_SIZES = tuple(2**power for power in range(14))
COMMON_SIZES = (*ROUND_SIZES, *(odd << power for odd in (3, 5, 7, 9) for power in range(9)))


def sizes_near(size: int) -> list[int]:
    """List the size itself, rounded up to ever larger tiles, and sizes that kernels are written for."""
    rounded = sorted({size + -size % tile for tile in ROUND_SIZES[:9]})
    return list(dict.fromkeys([*rounded, *sorted(COMMON_SIZES, key=lambda other: abs(math.log(other / size)))]))


class CaseFinder:
    """Finds, for each case of an operator, the nearest one that a subject accepts."""

    def __init__(self, subject: Subject, operator: Operator[Any]) -> None:
        self._subject, self._operator = subject, operator
        self.nearest = functools.cache(self._nearest)

    def why_declined(self, case: Any) -> str | None:
        try:
            self._subject.require_support(case)
        except NotApplicable as reason:
            return str(reason)
        return None

    def _nearest(self, case: Any) -> Any:
        """The case itself, a substitute, or None if the subject accepts no case that could be found."""
        if self.why_declined(case) is None:
            return case
        choices, limit = self._choices(case), max(MAX_ELEMENTS, self._operator.elements(case))

        def accepts(other: Any) -> bool:
            return self._is_usable(other, limit) and self.why_declined(other) is None

        for changes in itertools.zip_longest(*([{name: v} for v in values[1:]] for name, values in choices.items())):
            if near := next(filter(accepts, (replace(case, **change) for change in changes if change)), None):
                return near
        near = self._any_accepted
        while near and (nearer := _step(near, choices, accepts)) != near:
            near = nearer
        return near

    @functools.cached_property
    def _any_accepted(self) -> Any:
        """Search for any accepted case. A new reason for declining is progress, so the search goes on from there."""
        for case in self._operator.cases.in_models.every_case():
            case = self._operator.for_subject(case, self._subject)
            if self._is_usable(case, MAX_ELEMENTS) and self.why_declined(case) is None:
                return case
        start = self._operator.for_subject(self._operator.cases.typical[0], self._subject)
        choices, guess = self._choices(start), random.Random(0)
        by_reason = {"": start}
        for _ in range(MAX_GUESSES):
            favourite = guess.choice(ROUND_SIZES)
            changes = {}
            for name in guess.sample(list(choices), guess.randint(1, guess.randint(1, len(choices)))):
                # Constraints on several sizes are most often met by one round number in all of them.
                liked = [value for value in choices[name] if value in (favourite, (favourite, favourite))]
                changes[name] = guess.choice(liked if liked and guess.random() < 0.5 else choices[name])
            case = replace(guess.choice(list(by_reason.values())), **changes)
            if not self._is_usable(case, MAX_ELEMENTS):
                continue
            if (reason := self.why_declined(case)) is None:
                return case
            if len(by_reason) < MAX_REASONS:
                by_reason.setdefault(re.sub(r"\d+", "", reason), case)
        return None

    def _choices(self, case: Any) -> dict[str, list[Any]]:
        return {
            name: list(dict.fromkeys([getattr(case, name), *values]))
            for name, values in self._operator.substitutes(case).items()
        }

    def _is_usable(self, case: Any, max_elements: int) -> bool:
        return self._operator.is_valid(case) and self._operator.elements(case) <= max_elements


def _step(case: Any, choices: dict[str, list[Any]], accepts: Callable[[Any], bool]) -> Any:
    """Moves each field to the first of its choices that is accepted. Fields that are tied together move in pairs."""

    def nearer(name: str) -> Sequence[Any]:
        return list(itertools.takewhile(lambda value: value != getattr(case, name), choices[name]))

    def in_pairs() -> Iterator[Any]:
        for a, b in itertools.combinations(filter(nearer, choices), 2):
            for x, y in itertools.product(nearer(a)[:CHOICES_IN_A_PAIR], nearer(b)[:CHOICES_IN_A_PAIR]):
                yield replace(case, **{a: x, b: y})
            yield from (replace(case, **{a: x, b: x}) for x in nearer(a) if x in nearer(b))

    start = case
    for name in choices:
        case = next(filter(accepts, (replace(case, **{name: value}) for value in nearer(name))), case)
    return case if case != start else next(filter(accepts, in_pairs()), case)
