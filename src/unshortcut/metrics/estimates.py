"""Numbers that carry their interval. An undefined one is None, never 0."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def percentage(hits: Any) -> Estimate | None:
    """The mean of values from 0 to 1, with Wilson's interval at the nearest whole number of hits."""
    if not len(hits):
        return None
    share, (low, high) = float(hits.sum()) / len(hits), _wilson(round(float(hits.sum())), len(hits))
    return Estimate(100 * share, 100 * min(low, share), 100 * max(high, share))


@lru_cache(maxsize=4096)
def _wilson(hits: int, count: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return float(low), float(high)


def absolute_difference(a: Estimate | None, b: Estimate | None) -> Estimate | None:
    """|a - b| for independent percentages, with Newcombe's interval."""
    if a is None or b is None:
        return None
    b, a = sorted((a, b))
    gap = a.value - b.value
    below, above = (
        math.hypot(a.value - a.low, b.high - b.value),
        math.hypot(a.high - a.value, b.value - b.low),
    )
    return Estimate(gap, max(gap - below, 0), gap + above)


def bootstrapped(value: float, resampled: np.ndarray) -> Estimate | None:
    if math.isnan(value):
        return None
    low, high = np.nanpercentile(np.append(resampled, value), [2.5, 97.5])
    return Estimate(value, min(float(low), value), max(float(high), value))


def with_intervals(**estimates: Estimate | None) -> dict[str, Any]:
    """The JSON form: each value under its name, and its bounds under `intervals`."""
    values = {name: each and round(each.value, 3) for name, each in estimates.items()}
    bounds = {name: each and [round(each.low, 3), round(each.high, 3)] for name, each in estimates.items()}
    return values | {"intervals": bounds}
