"""Measure how much the controls have changed, since what they lose too is no fault of a part."""

from __future__ import annotations

import numpy as np

from sb.verdict.load.fleet import Rows, Values
from sb.verdict.noise.runs import Runs
from sb.verdict.noise.stats import median_of_rows


def drift_of_runs(runs: Runs, gaps: Values, margin: float, periods: Rows) -> Values:
    """Return how much the nodes that began well had slowed by each run, or else by their last before it.

    `periods` numbers the runs by recheck. Only the nodes of the first period can tell what has changed since.
    """
    (nodes, slots), first_gaps, drift = runs.counts.shape, gaps[runs.firsts], np.full(len(gaps), np.nan)
    is_old, rows = periods[runs.firsts] == periods.min(), runs.cells // slots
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
            drift[these] = np.median(of_nodes[controls]) if len(controls) else np.nan
            for row in controls if len(controls) <= 2 else ():  # A node is no control for itself.
                drift[these & (rows == row)] = next(iter(of_nodes[controls[controls != row]]), np.nan)
    # If most nodes have changed, as in a burn-in, the reference has too, and is off from the first runs.
    is_later, level = periods > periods.min(), np.median(first_gaps[is_control]) if is_control.any() else 0
    later = np.nan_to_num(drift + np.median(first_gaps[is_old]))
    # A gain counts only after a recheck, where it could hide that a part was not repaired.
    return np.where(is_later, later, np.maximum(np.nan_to_num(drift) + min(0, level), 0))


def drift_of_pairs(ends: Rows, gaps: Values) -> float | None:
    """Return the loss that three quarters of these controls have, or None if they are too few to tell."""
    busiest = np.bincount(ends.ravel(), minlength=1).argmax()  # It may have a new fault of its own.
    others = gaps[(ends != busiest).all(axis=1)]
    return float(np.quantile(others, 0.25)) if len(others) > 1 else None
