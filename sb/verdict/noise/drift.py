"""Measure how much the controls have changed, since what they lose too is no fault of a part."""

from __future__ import annotations

import numpy as np

from sb.verdict.load.fleet import Rows, Values
from sb.verdict.noise.runs import Runs
from sb.verdict.noise.stats import median_of_rows
from sb.verdict.settings.thresholds import Thresholds


def drift_of_runs(runs: Runs, gaps: Values, margin: float, periods: Rows) -> Values:
    """Return how much the nodes that began well had slowed by each run, or else by their last before it.

    `periods` numbers the runs by recheck. Only the nodes of the first period can tell what has changed since.
    """
    (nodes, slots), first_gaps, drift = runs.counts.shape, gaps[runs.firsts], np.zeros(len(gaps))
    first, rows = periods.min(), runs.cells // slots
    is_old = periods[runs.firsts] == first
    is_control = is_old & (first_gaps <= margin)
    for period in np.unique(periods).tolist():
        numbers = np.where(
            periods == period, runs.numbers - runs.count(periods < period).flat[runs.cells], -1
        )
        changes = np.full((nodes, slots), np.nan)
        for number in range(numbers.max() + 1):
            these = numbers == number
            repeats = these & is_control & (runs.numbers > 0)
            changes.flat[runs.cells[repeats]] = (gaps - first_gaps)[repeats]
            of_nodes = median_of_rows(changes)
            controls = np.flatnonzero(~np.isnan(of_nodes))
            drift[these] = _agreed(of_nodes[controls], needs_two=period > first)
            for row in controls if len(controls) <= 2 else ():  # A node is no control for itself.
                drift[these & (rows == row)] = of_nodes[controls[controls != row]].sum()
    # If most nodes have changed, as in a burn-in, the reference has moved with them.
    moved = min(0, np.median(first_gaps[is_control])) if is_control.any() else 0
    later = np.clip(drift + np.median(first_gaps[is_old]), np.minimum(drift, 0), np.maximum(drift, 0))
    # A gain counts only after a recheck, where it could hide that a part was not repaired.
    return np.where(periods > first, later, np.maximum(drift + moved, 0))


def _agreed(changes: Values, *, needs_two: bool) -> float:
    """Return the controls' typical change. Over days, a single one may well have changed by itself."""
    if len(changes) <= needs_two:
        return 0
    return float(np.median(np.append(changes, 0) if needs_two and len(changes) % 2 == 0 else changes))


def drift_of_pairs(ends: Rows, gaps: Values, thresholds: Thresholds) -> float | None:
    """Return the loss that most of these controls have, or None if a few new faults could explain it."""
    apart = set[int]()
    for pair in ends.tolist():
        apart.update(pair if apart.isdisjoint(pair) else ())
    if len(apart) < 2 * thresholds.shares.nodes:
        return None
    # A node counts by its best test, since the suspects among them are tested most.
    best = np.full(ends.max() + 1, np.nan)
    np.fmin.at(best, ends.ravel(), np.repeat(gaps, 2))
    return float(np.nanquantile(best, 1 - thresholds.shares.of_a_leaf, method="lower"))
