"""Arrange a series of pair tests by rail."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from sb.verdict.load.fleet import Rows, Series, Values, pair_keys, samples_that_count
from sb.verdict.noise.runs import sigma_of

_FEWEST_STEPS = 3  # between tests, for a scatter; four nodes give no more


@dataclass(frozen=True)
class Rail:
    """A rail holds the valid tests of one column. Each counts by the worse of the values of its two ends."""

    column: int
    ends: Rows
    scores: Values
    attempts: Rows  # places in `Fleet.attempts`
    drift: Values  # what the controls had lost at each test; the comparison with peers fills it in
    over_nvlink: bool = False  # Tests within an NVLink domain are no peers of those on the network.

    @property
    def has_both_directions(self) -> bool:
        ordered = set(map(tuple, self.ends.tolist()))
        return any((second, first) in ordered for first, second in ordered)

    def by_path(self) -> Rail:
        """Return one test for each pair and direction, that of its median."""
        paths = pair_keys(self.ends, directed=True)
        return self.only(samples_that_count(paths, self.scores, "higher", shared=False))

    @cached_property
    def scatter(self) -> float:
        """Return how much pairs scatter for other reasons than their ends, or else infinity.

        A pair is as fast as its slower end, so nodes with losses of many sizes also make a wide spread.
        """
        either_way = replace(self, ends=np.sort(self.ends, axis=1))
        one_way = replace(self, ends=2 * self.ends + np.arange(2))  # Each end is a part of its own.
        scatter = min(_scatter_at_slower_ends(one.by_path()) for one in (either_way, one_way))
        resolution = np.diff(np.unique(self.scores)).min(initial=math.inf)  # Rounded values often tie.
        return max(scatter, float(resolution) / 2)

    def among(self, rows: Rows) -> Rail:
        return self.only(np.isin(self.ends, rows).all(axis=1))

    def only(self, kept: NDArray[np.bool_] | Rows) -> Rail:
        return Rail(
            self.column,
            self.ends[kept],
            self.scores[kept],
            self.attempts[kept],
            self.drift[kept],
            self.over_nvlink,
        )


def _scatter_at_slower_ends(rail: Rail) -> float:
    """Return the scatter among tests that have the same slower end. Each end counts by its best test."""
    ends, scores = np.concatenate([rail.ends, rail.ends[:, ::-1]]), np.tile(rail.scores, 2)
    best = np.full(ends.max() + 1, -math.inf)
    np.maximum.at(best, ends[:, 0], scores)
    own = np.flatnonzero(best[ends[:, 0]] <= best[ends[:, 1]])
    own = own[np.lexsort((best[ends[own, 1]], ends[own, 0]))]
    steps = np.abs(np.diff(scores[own]))[np.diff(ends[own, 0]) == 0]
    return sigma_of(steps) if len(steps) >= _FEWEST_STEPS else math.inf


def rails_of(series: Series) -> list[Rail]:
    samples = series.samples
    if samples is None or samples.runs is None or samples.partners is None or samples.is_first is None:
        return []
    assert samples.attempts is not None
    (rows, columns), scores = np.divmod(samples.cells, len(series.slots)), series.scores(samples.values)
    ends = np.column_stack([rows, samples.partners])
    ends = np.where(samples.is_first[:, None], ends, ends[:, ::-1])
    keys, rails = samples.runs * len(series.values) + ends[:, 0], []
    media = np.zeros(len(scores), bool) if samples.over_nvlink is None else samples.over_nvlink
    for column, over_nvlink in product(range(len(series.slots)), np.unique(media).tolist()):
        own = np.flatnonzero((columns == column) & (media == over_nvlink) & ~np.isnan(scores))
        own = own[np.lexsort((scores[own], keys[own]))]
        own = own[np.unique(keys[own], return_index=True)[1]]
        rails.append(
            Rail(column, ends[own], scores[own], samples.attempts[own], np.zeros(len(own)), over_nvlink)
        )
    return rails
