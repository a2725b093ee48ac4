"""Compute what healthy pairs reach on one rail, as references for its tests."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sb.text import counted
from sb.verdict.load.fleet import Rows, Series, pair_keys
from sb.verdict.noise.runs import sigma_of
from sb.verdict.noise.stats import ENOUGH, Norm, norm_of
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.rails import Rail
from sb.verdict.speeds.shortfalls import Reference, excused_by_spread

Pair = tuple[int, int]


@dataclass(frozen=True)
class PairPeers:
    """Most pairs may be slow, so the norm starts from what most nodes reach with their best partner."""

    rail: Rail
    series: Series
    thresholds: Thresholds
    can_repeat: bool

    @cached_property
    def norm(self) -> Norm:
        rail, tolerance, repeats = self._counted, self.series.tolerance, self.thresholds.repeats
        start, gross = self._usual_best, self.thresholds.gross_lead
        of_leader = rail.among(rail.ends[rail.scores.argmax()]).scores
        if 2 * np.count_nonzero(of_leader - start >= gross) > len(of_leader):
            start = float(np.median(rail.scores[rail.scores - start >= gross]))
        norm = norm_of(rail.scores, tolerance, start)
        if repeats.sigmas * norm.spread <= tolerance:  # A narrow spread excuses nothing.
            return norm
        rail = rail if self.can_repeat else self._among_unimpaired(rail)
        return norm_of(rail.scores, tolerance, start, self._scatter)

    def _among_unimpaired(self, rail: Rail) -> Rail:
        """Leave out the nodes whose many tests show a loss, since a wide spread would take those in."""
        ends, scores = rail.ends.ravel(), np.repeat(rail.scores, 2)
        order = np.lexsort((scores, ends))
        rows, starts, counts = np.unique(ends[order], return_index=True, return_counts=True)
        if counts.min() < ENOUGH:
            return rail
        levels = scores[order][starts + 3 * counts // 4]  # Most of a node's partners may be slow.
        among = rail.among(rows[levels >= np.quantile(levels, 0.75) - self.series.tolerance])
        return among if len(among.scores) >= ENOUGH else rail

    @cached_property
    def usual(self) -> Reference:
        series, thresholds, norm = self.series, self.thresholds, self.norm
        # Without repeats, the spread of the other pairs stands in for the noise.
        sigmas = thresholds.repeats.sigmas if self.can_repeat else thresholds.sure_sigmas
        margin = max(series.tolerance, excused_by_spread(series, sigmas, norm, thresholds))
        expected = np.broadcast_to(norm.centre, series.values.shape)
        return Reference("peers", "other pairs", expected, margin, norm.spread, norm.count)

    @property
    def least(self) -> float:
        """Return the score below which a test is slow."""
        return self.norm.centre - self.usual.margin

    def higher(self) -> list[Reference]:
        """Return what a few pairs reach, where losses have lowered the norm."""
        faster = None if self._unmet else self._faster_side()
        best = self._best_pairs() if not faster or faster.doubt else None
        return [one for one in (faster, best) if one]

    def to_measure(self) -> list[Pair]:
        """Return the pairs whose lead counts only once it is repeated, or kept with other partners."""
        rail, thresholds = self._counted, self.thresholds
        first, second = leader = rail.ends[rail.scores.argmax()]
        lead, is_small = rail.scores.max() - self._usual_best, len(np.unique(rail.ends)) < ENOUGH
        matters = lead >= thresholds.gross_lead or (is_small and lead > self.series.tolerance)
        matters = matters or (self._shows_gross_losses(rail.scores.max()) and self._is_quiet)
        is_new = len(rail.among(leader).scores) < thresholds.repeats.least
        return [(int(first), int(second))] * (matters and is_new) + self._unmet

    @cached_property
    def _counted(self) -> Rail:
        """A table's repeats must not make a few slow pairs look like the spread of many."""
        return self.rail if self.can_repeat else self.rail.by_path()

    @cached_property
    def _usual_best(self) -> float:
        rail = self._counted
        top = rail.scores.argmax() if len(np.unique(rail.ends)) > 3 else -1  # One lucky test blames nobody.
        others, best = np.arange(len(rail.scores)) != top, np.full(rail.ends.max() + 1, np.nan)
        for end in rail.ends[others].T:
            np.fmax.at(best, end, rail.scores[others])
        return float(np.nanquantile(best, 0.5, method="higher"))

    @cached_property
    def _ahead(self) -> Rows:
        """Return the nodes that are too many, and too far ahead of most, to be lucky."""
        rail, shares, peaks = self.rail, self.thresholds.shares, self.thresholds.peaks
        least = self.norm.centre + max(self.usual.margin, peaks.sigmas * self.norm.spread)
        ahead = np.unique(rail.ends[rail.scores > least])
        if self.series.kind.only_warns or len(ahead) < shares.nodes:
            return ahead[:0]
        are_enough = len(ahead) / len(np.unique(rail.ends)) >= peaks.fewest
        return (
            ahead
            if are_enough and (rail.among(ahead).scores > least).mean() >= shares.of_a_leaf
            else ahead[:0]
        )

    @cached_property
    def _unmet(self) -> list[Pair]:
        """A lead may be a pair's own, as within a leaf, so each faster node must keep it with two others."""
        ahead = self._ahead.tolist()
        met = set(map(frozenset, self.rail.among(self._ahead).ends.tolist())) if ahead else set()
        ring = zip(ahead, ahead[1:] + ahead[:1], strict=True)
        return [pair for pair in ring if frozenset(pair) not in met] if len(met) < len(ahead) else []

    def _faster_side(self) -> Reference | None:
        if not (count := len(self._ahead)):
            return None
        is_large = count / len(np.unique(self.rail.ends)) >= self.thresholds.peaks.faster
        return replace(
            self.usual,
            name=f"the pairs of {counted(count, 'faster node')}",
            expected=np.broadcast_to(
                np.median(self.rail.among(self._ahead).scores), self.series.values.shape
            ),
            doubt=None if is_large else "divided",
        )

    def _best_pairs(self) -> Reference | None:
        """Return a reference for gross losses, if losses of many sizes have lowered the norm so far."""
        rail, thresholds = self.rail, self.thresholds
        if not self._shows_gross_losses(rail.scores.max()):
            return None
        scores = np.sort(rail.by_path().scores)
        # A campaign tests its suspects most, so there the nodes are counted and not the pairs.
        count = min(len(scores), len(np.unique(rail.ends))) if self.can_repeat else len(scores)
        tenth = max(thresholds.shares.nodes, math.ceil(thresholds.peaks.fewest * count))
        best = self._best_repeated()
        top = scores[-1 if self._is_quiet else -tenth :] if best is None else np.array([best])
        # Healthy pairs agree closely. The tail of a wide scatter would span over half of its spread.
        do_agree = np.quantile(top, 0.75, method="higher") - top[0] <= self.norm.spread / 8
        if not (do_agree and self._shows_gross_losses(top[0])):
            return None
        expected = np.broadcast_to(top[0], self.series.values.shape)
        return replace(self.usual, name="the best pairs", expected=expected, margin=thresholds.gross_gap)

    def _shows_gross_losses(self, score: float) -> bool:
        """Tell whether a test could pass against the norm, and yet be grossly slower than this."""
        is_strict = not self.series.kind.only_warns and self.series.tolerance < self.thresholds.gross_gap
        return is_strict and bool(score > self.least + self.thresholds.gross_gap)

    @property
    def _is_quiet(self) -> bool:
        """Tell whether pairs scatter so little that no lead is luck."""
        return self.thresholds.repeats.sigmas * self._scatter <= self.series.tolerance

    @property
    def _scatter(self) -> float:
        return self.thresholds.repeats.pair_scatter * self.rail.scatter

    def _best_repeated(self) -> float | None:
        """Return what the best pair reached twice, in a sparse table whose repeats agree closely."""
        if self.can_repeat or self.rail.scatter < math.inf:
            return None
        pairs = pair_keys(self.rail.ends, directed=False)
        order = np.lexsort((self.rail.scores, pairs))
        scores, is_repeat = self.rail.scores[order], np.diff(pairs[order]) == 0
        # A table may list one result under both directions.
        is_repeat &= (np.diff(scores) != 0) | (np.diff(self.rail.ends[order, 0]) == 0)
        sigma = sigma_of(np.diff(scores)[is_repeat]) if is_repeat.any() else math.inf
        is_quiet = self.thresholds.repeats.sigmas * sigma <= self.series.tolerance
        return float(scores[:-1][is_repeat].max()) if is_quiet else None
