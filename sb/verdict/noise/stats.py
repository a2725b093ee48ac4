"""The judge and `compare` share these statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from sb.verdict.load.fleet import Values

ENOUGH = 8  # values for a spread, or nodes for a slot's offset
MEDIAN_ERROR = 1.253  # the standard error of a median, against that of a mean
_IQR_TO_SIGMA = 1.349
_SPREAD_OF_FEW = 0.01  # assumed at the least, where there are too few values to tell


@dataclass(frozen=True)
class Norm:
    centre: float
    spread: float
    count: int  # of the values that it rests on


def norm_of(scores: Values, tolerance: float, start: float | None = None, widest: float = math.inf) -> Norm:
    """Return the centre and the spread of the healthy values.

    A plain median and MAD are distorted once a third of the values are bad, and are blind at a half. So this
    starts among the better values, and takes in all those that its spread so far can explain. The spread
    is at most `widest`.
    """
    ordered = np.sort(scores[~np.isnan(scores)])
    centre, spread = float(ordered[int(0.7 * (len(ordered) - 1))]) if start is None else start, 0.0
    kept = ordered
    for _ in range(6 if len(ordered) >= ENOUGH else 1):  # Among a few, the faults would set the spread.
        kept = ordered[np.searchsorted(ordered, centre - max(tolerance, 3.5 * spread)) :]
        low, centre, high = (_quantile(kept, share) for share in (0.25, 0.5, 0.75))
        # Values far above the rest are no fault, and must not hide those below.
        spread = min(min(high - low, 3 * (centre - low)) / _IQR_TO_SIGMA, widest)
    return Norm(centre, max(spread, _SPREAD_OF_FEW) if len(kept) < 2 * ENOUGH else spread, len(kept))


def slot_offsets(
    scores: Values, is_repeated: NDArray[np.bool_], tolerance: float, gross_gap: float
) -> Values:
    """Return how far each column lies from the others on every node, as slots do by airflow or PCIe path."""
    nodes, slots = scores.shape
    if nodes == 1 or slots == 1:
        return np.zeros(slots)
    counts = np.count_nonzero(~np.isnan(scores), axis=0)
    places = np.ceil(0.6 * np.maximum(counts - 1, 0)).astype(np.intp)
    ordered, columns = np.sort(scores, axis=0), np.arange(slots)  # NaN sorts last
    usual, second_best = ordered[places, columns], ordered[np.maximum(counts - 2, 0), columns]
    # A slot is not slow by design if two nodes, or one again and again, have it as fast as the other slots.
    second_best = np.fmax(second_best, np.fmax.reduce(np.where(is_repeated, scores, np.nan)))
    is_fault = (second_best - usual >= gross_gap) & (
        second_best < _level_near(second_best, usual) + tolerance
    )
    # A smaller lead counts if a tenth of the nodes have it, and it is beyond the scatter within a slot.
    sample = (leads := scores - usual)[:256].ravel()
    spread = 0 if np.isnan(sample).all() else norm_of(sample, tolerance).spread
    # A node that is faster in the fastest slots too shows nothing about the others.
    leads -= np.fmax(median_of_rows(leads[:, ~(usual < np.nanmax(usual) - tolerance)]), 0)[:, None]
    lead = np.sort(leads, axis=0)[np.maximum(counts - np.maximum(2, counts // 10), 0), columns]
    level = _level_near(np.where(is_fault, second_best, usual + lead), usual)
    is_fault |= (lead > max(tolerance, 4 * spread)) & (abs(usual + lead - level) < tolerance)
    usual = np.where(is_fault, level, usual)
    offsets: Values = np.nan_to_num(usual - np.nanmedian(usual))
    # One fast part among a few must not raise the target for the others in its slot.
    lower = ordered[(0.4 * np.maximum(counts - 1, 0)).astype(np.intp), columns] - np.nanmedian(usual)
    offsets = np.where((offsets > 0) & (counts < ENOUGH), np.fmax(lower, 0), offsets)
    # On few nodes a small offset is mostly noise, and on one it may be the very fault.
    offsets[((counts < ENOUGH) & (np.abs(offsets) < tolerance / 2)) | (counts < 2)] = 0
    error = MEDIAN_ERROR * spread / np.sqrt(np.maximum(counts, 1))
    offsets[np.abs(offsets) < np.minimum(3 * error, tolerance)] = 0
    return offsets


def _level_near(reached: Values, usual: Values) -> Values:
    """Return the level of the slot that is nearest to each value. Most slots may be the slow ones."""
    distances = np.nan_to_num(abs(reached[:, None] - usual), nan=math.inf)
    return np.fmax(usual[distances.argmin(axis=1)], np.nanmedian(usual))


def median_of_rows(table: Values) -> Values:
    """Return each row's median without its NaNs. This is many times faster than numpy's `nanmedian`."""
    ordered, rows = np.sort(table, axis=1), np.arange(len(table))
    counts = np.maximum(np.count_nonzero(~np.isnan(table), axis=1), 1)
    return np.asarray((ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2)


def log_beta(one: float, other: float) -> float:
    return math.lgamma(one) + math.lgamma(other) - math.lgamma(one + other)


def with_prior(slow: int, runs: int, guess: float, weight: float) -> tuple[float, float]:
    """Return the slow and the fast runs, with `weight` further ones of which the share `guess` is slow."""
    return guess * weight + slow, (1 - guess) * weight + runs - slow


def log_by_chance(bad: int, runs: int, slow: float, fast: float) -> float:
    """Return the logarithm of the likelihood of these runs, where others were `slow` and `fast` so often."""
    return log_beta(slow + bad, fast + runs - bad) - log_beta(slow, fast)


def log_by_a_fault(bad: int, runs: int) -> float:
    """Return the same for a faulty part. Half of all faults spoil every run, and the rest any share."""
    any_share = log_by_chance(bad, runs, 1, 1)
    return math.log(0.5) + (math.log1p(math.exp(any_share)) if bad == runs else any_share)


@lru_cache(maxsize=1 << 14)
def chance_of_at_least(times: int, runs: int, slow: float, fast: float) -> float:
    """Return the chance of so many slow runs, where others were `slow` and `fast` so often.

    This is the beta-binomial distribution, which allows for how little a few other runs tell.
    """
    if slow <= 0:
        return 0.0

    log_chances = (
        log_by_chance(count, runs, slow, fast) - log_beta(count + 1, runs - count + 1)
        for count in range(times, runs + 1)
    )
    return sum(map(math.exp, log_chances)) / (runs + 1)


@cache
def critical_t(freedom: int, chance: float) -> float:
    """Return what Student's t exceeds, either way, with that chance."""
    # In the angle atan(t / √freedom), its density is a power of the cosine.
    angles = np.linspace(math.pi / 2, 0, 20_001)
    tail = np.cumsum(np.cos(angles) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(chance, tail / tail[-1], angles))


def _quantile(ordered: Values, share: float) -> float:
    place = share * (len(ordered) - 1)
    below = int(place)
    return float(
        ordered[below] + (place - below) * (ordered[min(below + 1, len(ordered) - 1)] - ordered[below])
    )
