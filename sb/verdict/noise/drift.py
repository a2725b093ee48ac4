"""Measure how much the controls have changed, since what they lose too is no fault of a part."""

from __future__ import annotations

from datetime import datetime

import numpy as np

from sb.errors import UsageError
from sb.results.folder import JOBS
from sb.verdict.load.fleet import Fleet, Rows, Values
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


def drift_of_runs(runs: Runs, gaps: Values, margin: float, fleet: Fleet) -> Values:
    """Return how much the nodes that began well had slowed by each run, or else by their last before it.

    `gaps` are without the drift of rechecks, and are NaN for the nodes that are no peers.
    """
    (nodes, slots), first_gaps, drift = runs.counts.shape, gaps[runs.firsts], np.zeros(len(gaps))
    periods = fleet.periods_of(runs.attempts)
    own_periods, rows = np.unique(periods[~np.isnan(gaps)]).tolist(), runs.cells // slots
    is_control = np.isin(periods[runs.firsts], own_periods[:1]) & (first_gaps <= margin)
    for period in own_periods:
        numbers = np.where(
            periods == period, runs.numbers - runs.count(periods < period).flat[runs.cells], -1
        )
        numbers[numbers > 0] = 1 + _rounds_of(runs.attempts[numbers > 0], fleet)
        changes, latest = np.full((nodes, slots), np.nan), np.full(nodes, -1)  # each control's last round
        for number in range(numbers.max() + 1):
            these = numbers == number
            repeats = these & is_control & (runs.numbers > 0)
            changes.flat[runs.cells[repeats]], latest[rows[repeats]] = (gaps - first_gaps)[repeats], number
            of_nodes, controls = median_of_rows(changes), _last_to_run(latest)
            drift[these] = _agreed(of_nodes[controls], needs_two=period > own_periods[0])
            for row in controls if len(controls) <= 2 else ():  # A node is no control for itself.
                others = _last_to_run(np.where(np.arange(nodes) == row, -1, latest))
                # It began well, so it cannot have drifted by more than it has lost.
                drift[these & (rows == row)] = min(_agreed(of_nodes[others], needs_two=False), of_nodes[row])
    # If most nodes have changed, as in a burn-in, the reference has moved with them.
    moved = min(0, np.median(first_gaps[is_control])) if is_control.any() else 0
    return np.maximum(drift + moved, 0)


def _last_to_run(rounds: Rows) -> Rows:
    """Return the controls of the last round that had any, since an earlier slowdown may have passed."""
    return np.flatnonzero(rounds == max(rounds.max(), 0))


def _rounds_of(places: Rows, fleet: Fleet) -> Rows:
    """Number these attempts by when they ran, since a control may join after the suspect's first repeats."""
    distinct, inverse = np.unique(places, return_inverse=True)
    attempts = [fleet.attempts[place] for place in distinct.tolist()]
    try:
        starts = np.array([datetime.fromisoformat(one.started).timestamp() for one in attempts])
    except ValueError as error:
        raise UsageError(f"{fleet.folder}/{JOBS}: `started` is damaged ({error}); fix that line") from None
    order, rounds, in_round = np.argsort(starts, kind="stable"), [0], set[str]()
    for nodes in (attempts[index].nodes for index in order.tolist()):
        if is_new := not in_round.isdisjoint(nodes):
            in_round.clear()
        in_round.update(nodes)
        rounds.append(rounds[-1] + is_new)
    # Jobs that run at once start in any order, so each counts by its middle.
    middles = starts + np.array([one.seconds / 2 for one in attempts])
    return np.asarray(np.array(rounds)[np.searchsorted(starts[order], middles, side="right")][inverse])


def _agreed(changes: Values, *, needs_two: bool) -> float:
    """Return the change that most controls have. Over days, a single one may well have changed by itself."""
    if len(changes) <= needs_two:
        return 0
    return float(np.median(np.append(changes, 0) if len(changes) % 2 == 0 else changes))


def drift_of_pairs(ends: Rows, gaps: Values, thresholds: Thresholds) -> float | None:
    """Return the change that most of these controls have, or None if a few of them could explain it."""
    apart = set[int]()
    for pair in ends.tolist():
        apart.update(pair if apart.isdisjoint(pair) else ())
    if len(apart) < 2 * thresholds.shares.nodes:
        return None
    # A node counts by its best test, since the suspects among them are tested most.
    best = np.full(ends.max() + 1, np.nan)
    np.fmin.at(best, ends.ravel(), np.repeat(gaps, 2))
    loss = np.nanquantile(best, 1 - thresholds.shares.of_a_leaf, method="lower")
    gain = np.nanquantile(-best, 1 - thresholds.shares.of_a_leaf, method="lower")
    return float(max(loss, 0) - max(gain, 0))
