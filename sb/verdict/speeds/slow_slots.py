"""Judge the slots that are slower on every node, which no comparison between nodes can show."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sb.verdict.load.fleet import Series
from sb.verdict.noise.stats import median_of_rows
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.shortfalls import Comparison, Reference, Shortfall, shared_severity


def gaps_of_rails(series: Series) -> dict[int, float]:
    """Return the gap of each rail on which even the best pair is slower than the other rails usually are."""
    scores = series.scores(series.values)
    if len(series.slots) == 1 or np.isnan(scores).all():
        return {}
    gaps = np.nanmax(median_of_rows(scores.T)) - np.fmax.reduce(scores)
    return {int(column): float(gaps[column]) for column in np.flatnonzero(gaps > series.tolerance)}


def add_slow_rails(
    comparison: Comparison, series: Series, fixed: Sequence[Reference], thresholds: Thresholds
) -> None:
    """Turn each grossly slow slot that is an adapter into a shared loss, where the ports' rates are unknown.

    It may have a lower rate by design, as for storage, but only the user's own floor can say so.
    """
    scores = series.scores(series.values)
    for floor in (one for one in fixed if one.basis == "own floor"):
        scores[~np.isnan(floor.expected)] = np.nan
    for column, gap in list(comparison.slow_slots.items()):
        rows = np.flatnonzero(~np.isnan(scores[:, column])).tolist()
        if rows and gap >= thresholds.gross_gap and (part := series.part(rows[0], column)).kind == "nic":
            others = Reference("peers", "the other adapters", scores + gap, series.tolerance)
            score = float(np.median(scores[rows, column]))
            del comparison.slow_slots[column]
            comparison.shortfalls.append(
                Shortfall(
                    tuple(rows),
                    part,
                    shared_severity(gap, series, others, thresholds),
                    others.basis,
                    others.name,
                    series.kind,
                    series.full_name(column),
                    series.unit,
                    series.value_of(score),
                    series.value_of(score + gap),
                    "shared",
                )
            )
