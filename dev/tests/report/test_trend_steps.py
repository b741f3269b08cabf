"""The search for steps, on made-up logarithms of times."""

import numpy as np
import pytest

from gpuconform.report.html.trend_steps import find_levels

SERIES, NIGHTS, MIN_STEP = 260, 30, 0.02


def steps(signals):
    levels = find_levels(list(signals), [MIN_STEP] * len(signals))
    return [[level.start for level in found[1:]] for found in levels]


def noise(kind, seed, scale):
    random = np.random.default_rng(seed)
    signals = random.normal(0, scale, (SERIES, NIGHTS))
    if kind == "heavy tails":
        return scale * random.standard_t(3, signals.shape)
    return signals + 0.2 * (random.random(signals.shape) < 0.03) if kind == "stray nights" else signals


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "stray nights"])
@pytest.mark.parametrize("scale", [0.005, 0.02])
def test_noise_makes_no_step(kind, scale):
    assert not any(any(steps(noise(kind, seed, scale))) for seed in range(3))


@pytest.mark.parametrize(("size", "night"), [(0.03, 20), (-0.05, 10), (0.05, 27)])
def test_a_step_is_found_on_its_night(size, night):
    signals = noise("normal", 0, 0.005)
    signals[:20, night:] += size
    found = steps(signals)
    assert found[:20].count([night]) >= 18
    assert not any(found[20:])


def test_what_is_too_small_or_too_short_is_no_step():
    small, fresh, short = [0] * 15 + [0.015] * 15, [0] * 28 + [1] * 2, [0, 0, 1, 1, 1]
    assert steps([np.array(signal, float) for signal in (small, fresh, short)]) == [[], [], []]
