"""Covering arrays: few settings in which every value of each factor meets every value of one or two others."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Case = TypeVar("Case")
Factors = Mapping[str, Sequence[Any]]
Row = tuple[int, ...]


@dataclass(frozen=True)
class CaseSpace(Generic[Case]):
    """The cases that `build` makes from one value of each factor, given as keywords."""

    factors: Factors
    build: Callable[..., Case]

    def cases(self, strength: int) -> list[Case]:
        return [self.build(**setting) for setting in covering_array(self.factors, strength)]

    def every_case(self) -> Iterator[Case]:
        for setting in itertools.product(*self.factors.values()):
            yield self.build(**dict(zip(self.factors, setting, strict=True)))

    def diagonal(self) -> list[Case]:
        """The fewest cases that hold every value: all first values, then all second ones, and so on."""
        return [
            self.build(**{name: values[turn % len(values)] for name, values in self.factors.items()})
            for turn in range(max(map(len, self.factors.values())))
        ]

    def crossed_with(self, values: Sequence[Any], strength: int) -> Iterator[tuple[Case, Any]]:
        """Pair cases with `values`, which join the covering array as one more factor."""
        for setting in covering_array({"crossed": values, **self.factors}, strength):
            value = setting.pop("crossed")
            yield self.build(**setting), value


def covering_array(factors: Factors, strength: int) -> list[dict[str, Any]]:
    """Settings that hold every combination of values of any `strength` factors. A lower strength's come first."""
    rows = _rows(tuple(map(len, factors.values())), min(strength, len(factors)))
    return [{name: values[level] for (name, values), level in zip(factors.items(), row, strict=True)} for row in rows]


@functools.cache
def _rows(sizes: tuple[int, ...], strength: int) -> tuple[Row, ...]:
    """Build rows greedily: each starts from a missing combination, and adds the levels that cover most others."""
    rows = list(_rows(sizes, strength - 1)) if strength > 2 else []
    missing = dict.fromkeys(
        tuple(zip(factors, levels, strict=True))
        for factors in itertools.combinations(sorted(range(len(sizes)), key=lambda factor: -sizes[factor]), strength)
        for levels in itertools.product(*(range(sizes[factor]) for factor in factors))
    )
    keys = {frozenset(combination): combination for combination in missing}
    ties = random.Random(0)

    def cover(row: Row) -> None:
        for combination in map(frozenset, itertools.combinations(enumerate(row), strength)):
            if combination in keys:
                del missing[keys.pop(combination)]

    for row in rows:
        cover(row)
    while missing:
        chosen = dict(next(iter(missing)))
        for factor in (factor for factor in range(len(sizes)) if factor not in chosen):
            others = list(map(frozenset, itertools.combinations(chosen.items(), strength - 1)))
            gains = [sum(rest | {(factor, level)} in keys for rest in others) for level in range(sizes[factor])]
            best = [level for level, gain in enumerate(gains) if gain == max(gains)]
            chosen[factor] = best[int(ties.random() * len(best))]
        rows.append(tuple(chosen[factor] for factor in range(len(sizes))))
        cover(rows[-1])
    return tuple(rows)
