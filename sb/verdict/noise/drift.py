"""Measure how much the controls have changed, since what they lose too is no fault of a part."""

from __future__ import annotations

import numpy as np

from sb.verdict.load.fleet import Rows, Values
from sb.verdict.noise.runs import Runs
from sb.verdict.noise.stats import median_of_rows
from sb.verdict.settings.thresholds import Thresholds


def drift_of_rechecks(runs: Runs, rows: Rows, periods: Rows, thresholds: Thresholds) -> Values:
    """Return how much slower these peers were at each run's recheck than at their first visit.

    `periods` numbers the runs by recheck. Only the nodes that have earlier runs can tell what has changed.
    """
    drift, is_peer = np.zeros(len(runs.cells)), np.isin(runs.cells // runs.counts.shape[1], rows)
    for period in np.unique(periods[is_peer])[1:]:
        these, earlier = is_peer & (periods == period), is_peer & (periods < period)
        # Equally many runs are compared, since a burn-in's first slice is the fastest.
        counts = runs.count(these).flat[runs.cells]
        before = runs.medians(runs.scores + drift, earlier & (runs.numbers < np.maximum(counts, 1)))
        after = runs.medians(runs.scores, these)
        changes, others = median_of_rows(before - after), median_of_rows(after[np.isnan(before).all(axis=1)])
        changes, others = changes[~np.isnan(changes)], others[~np.isnan(others)]
        if len(changes) == 1 and len(others) >= thresholds.shares.nodes:  # They can be its second witness.
            changes = np.append(changes, np.nanmedian(before) - np.median(others))
        drift[these] = _agreed(changes, needs_two=True)
    return drift


def drift_of_runs(runs: Runs, gaps: Values, margin: float, periods: Rows) -> Values:
    """Return how much the nodes that began well had slowed by each run, or else by their last before it.

    `gaps` are without the drift of rechecks, and are NaN for the nodes that are no peers.
    """
    (nodes, slots), first_gaps, drift = runs.counts.shape, gaps[runs.firsts], np.zeros(len(gaps))
    own_periods, rows = np.unique(periods[~np.isnan(gaps)]).tolist(), runs.cells // slots
    is_control = np.isin(periods[runs.firsts], own_periods[:1]) & (first_gaps <= margin)
    for period in own_periods:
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
            drift[these] = _agreed(of_nodes[controls], needs_two=period > own_periods[0])
            for row in controls if len(controls) <= 2 else ():  # A node is no control for itself.
                drift[these & (rows == row)] = of_nodes[controls[controls != row]].sum()
    # If most nodes have changed, as in a burn-in, the reference has moved with them.
    moved = min(0, np.median(first_gaps[is_control])) if is_control.any() else 0
    return np.maximum(drift + moved, 0)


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
