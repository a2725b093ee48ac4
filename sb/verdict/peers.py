"""What like nodes reach, as a reference for each of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sb.text import counted
from sb.verdict.load.fleet import Rows, Series, Values
from sb.verdict.settings import Thresholds
from sb.verdict.shortfalls import Reference
from sb.verdict.stats import ENOUGH, Norm, median_of_rows, norm_of, slot_offsets


@dataclass(frozen=True)
class Peers:
    reference: Reference  # Where the nodes are divided, each is held against its own side.
    offsets: Values  # of the slots
    leaders: Rows  # the nodes that are far ahead, which counts only if they repeat it
    behind: Reference | None = None  # the faster side, for the nodes of the slower one


def peers_of(series: Series, rows: Rows, runs: Rows, thresholds: Thresholds) -> Peers | None:
    """`rows` are like nodes that did the same work, and `runs` counts the runs of each cell."""
    scores = series.scores(series.values[rows])
    has_values = ~np.isnan(scores).all(axis=1)
    rows, scores, tolerance = rows[has_values], scores[has_values], series.tolerance
    if np.count_nonzero(~np.isnan(scores)) < 2 or not series.has_ratios:
        return None
    offsets = slot_offsets(scores, tolerance, thresholds.gross_gap)
    scores -= offsets

    def reference(members: Rows, norm: Norm, name: str) -> Reference:
        expected = np.full(series.values.shape, np.nan)
        expected[members] = norm.centre + offsets
        return Reference("peers", name, expected, tolerance, norm.spread, norm.count)

    norm = norm_of(scores.ravel(), tolerance)
    if len(rows) == 1:
        return Peers(reference(rows, norm, "the node's others"), offsets, rows[:0])
    levels, repeated = median_of_rows(scores), runs[rows].max(axis=1) >= thresholds.repeats.least
    leads = levels - norm.centre >= thresholds.gross_lead
    fast = None if series.kind.only_warns else _faster_side(series, levels, norm, leads, repeated, thresholds)
    if fast is None:
        # The one healthy node among slow ones may have had a slow run itself.
        leads[levels.argmax()] |= levels.max() - np.sort(levels)[-2] > tolerance / 3
        return Peers(reference(rows, norm, counted(norm.count, "peer")), offsets, rows[leads])
    ahead, slower = norm_of(scores[fast].ravel(), tolerance), scores[~fast]
    own = reference(rows[fast], ahead, counted(ahead.count, "peer"))
    lead = ahead.centre - np.median(levels[~fast])
    # One node may read high by a slip of its timer, or be a little faster by luck.
    is_repeated = lead >= thresholds.gross_lead and repeated[fast].all()
    is_trusted = (fast.sum() > 1 or is_repeated) and 2 * fast.sum() <= len(fast)
    if np.count_nonzero(~np.isnan(slower)) >= ENOUGH and not (is_trusted and lead > tolerance):
        own.expected[rows[~fast]] = norm_of(slower.ravel(), tolerance).centre + offsets
    else:  # Their loss is one finding, which does not excuse a value that is far below even them.
        own.expected[rows[~fast]] = np.nanmedian(slower) + offsets - thresholds.gross_gap + tolerance
    behind = reference(rows[~fast], ahead, counted(int(fast.sum()), "faster node"))
    return Peers(own, offsets, rows[fast], replace(behind, doubt=None if is_trusted else "divided"))


def _faster_side(
    series: Series,
    levels: Values,
    norm: Norm,
    leads: NDArray[np.bool_],
    repeated: NDArray[np.bool_],
    thresholds: Thresholds,
) -> NDArray[np.bool_] | None:
    """Return the faster nodes, if the others are too many to be each at fault."""
    witnesses = leads & repeated if thresholds.is_noisy(series.bare_name) else leads
    if witnesses.sum() > 1 or (witnesses & repeated).any() or (leads.any() and len(levels) <= 3):
        return leads
    best = norm.centre if len(levels) > 3 else levels.max()
    keeps_up = best - levels <= series.tolerance
    if 0 < keeps_up.sum() <= (1 - thresholds.shares.shared) * len(levels):
        return keeps_up
    return _faster_peak(levels, series.tolerance, thresholds)


def _faster_peak(levels: Values, tolerance: float, thresholds: Thresholds) -> NDArray[np.bool_] | None:
    """Split the nodes at the point that leaves the least variance within the two sides."""
    ordered, count, peaks = np.sort(levels - np.median(levels)), len(levels), thresholds.peaks
    least = max(thresholds.shares.nodes, math.ceil(peaks.faster * count))
    if count < max(ENOUGH, 2 * least):
        return None
    sizes, sums = np.arange(least, count - least + 1), np.cumsum(ordered)
    size = sizes[
        (sums[sizes - 1] ** 2 / sizes + (sums[-1] - sums[sizes - 1]) ** 2 / (count - sizes)).argmax()
    ]
    slow, fast = ordered[:size], ordered[size:]
    lead = float(np.median(fast) - np.median(slow))
    scatter = np.concatenate([side - np.median(side) for side in (slow, fast)])
    # A minority that is well beyond the tolerance is at fault, node by node.
    is_minor = 2 * size < count and lead > tolerance / peaks.tolerances
    if is_minor or lead < max(peaks.tolerances * tolerance, peaks.sigmas * norm_of(scatter, math.inf).spread):
        return None
    return np.asarray(levels - np.median(levels) >= fast[0])
