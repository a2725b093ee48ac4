"""Collect the runs of each part in a series, and measure their noise."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sb.verdict.load.fleet import Fleet, Rows, Samples, Series, Values, samples_that_count
from sb.verdict.settings.thresholds import Thresholds

_STEP_TO_SIGMA = 0.954  # the median distance between two draws of a normal distribution


@dataclass(frozen=True)
class Runs:
    """This holds the valid runs, cell by cell, and within a cell in the order of measuring."""

    cells: Rows
    scores: Values
    counts: Rows  # laid out as the series
    attempts: Rows  # places in `Fleet.attempts`, or 0 in a summary

    @cached_property
    def _starts(self) -> Rows:
        return np.cumsum(self.counts) - self.counts.ravel()

    @cached_property
    def numbers(self) -> Rows:
        """Return each run's place among those of its cell."""
        return np.arange(len(self.cells)) - self.firsts

    @cached_property
    def _steps(self) -> Values:
        return np.abs(np.diff(self.scores))[self.cells[1:] == self.cells[:-1]]

    @cached_property
    def sigma(self) -> float:
        return sigma_of(self._steps)

    @property
    def freedom(self) -> int:
        return len(self._steps)

    def of(self, row: int, column: int) -> slice:
        start = self._starts[row * self.counts.shape[1] + column]
        return slice(start, start + self.counts[row, column])

    def count(self, chosen: NDArray[np.bool_]) -> Rows:
        """Return how many of each cell's runs are chosen."""
        return np.bincount(self.cells[chosen], minlength=self.counts.size).reshape(self.counts.shape)

    def are_repeated(self, series: Series, thresholds: Thresholds, *, can_repeat: bool) -> NDArray[np.bool_]:
        """Select the cells whose value is no slip. Where no more runs can be had, two that agree will do."""
        agrees = (self.numbers == 1) & (abs(self.scores - self.scores[self.firsts]) <= series.tolerance)
        return (self.counts >= thresholds.repeats.least) | (self.count(agrees & (not can_repeat)) > 0)

    def medians(self, scores: Values, chosen: NDArray[np.bool_] | slice = slice(None)) -> Values:
        """Return each cell's better median of these scores of its chosen runs, or NaN if it has none."""
        table, cells, values = np.full(self.counts.shape, np.nan), self.cells[chosen], scores[chosen]
        standing = samples_that_count(cells, values, "higher", shared=False)
        table.flat[cells[standing]] = values[standing]
        return table

    @property
    def firsts(self) -> Rows:
        """Return, for each run, the first run of its cell."""
        return self._starts[self.cells]


def sigma_of(steps: Values) -> float:
    """Return the scatter of one run, from the distances between runs of the same part."""
    return float(np.median(steps)) / _STEP_TO_SIGMA if len(steps) else 0


def runs_of(series: Series, *, independent: bool) -> Runs:
    """Return the series' runs. If they must be `independent`, the repeats within one process count as one."""
    samples = series.samples
    # In a summary, a node's best group stands for the node.
    if samples is None or (series.shared and samples.attempts is None):
        samples = Samples(np.arange(series.values.size), series.values.ravel())
    scores = series.scores(samples.values)
    valid = np.flatnonzero(~np.isnan(scores))
    cells, scores = samples.cells[valid], scores[valid]
    if independent and samples.attempts is not None:
        keys = cells * (samples.attempts.max() + 1) + samples.attempts[valid]
        order = np.lexsort((scores, keys))
        _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        order = order[starts + counts // 2]
    else:
        order = np.argsort(cells, kind="stable")
    counts = np.bincount(cells[order], minlength=series.values.size).reshape(series.values.shape)
    attempts = np.zeros_like(order) if samples.attempts is None else samples.attempts[valid][order]
    return Runs(cells[order], scores[order], counts, attempts)


def of_largest_groups(series: Series, fleet: Fleet) -> tuple[Series, list[Rows]]:
    """Keep each node's values from its largest groups, since the smaller ones ran to look for a fault.

    Also return the rows that are peers: those whose groups are of one size, if that size has several groups.
    """
    samples = series.samples
    if samples is None or samples.attempts is None:
        return series, [np.arange(len(series.values))]
    rows = samples.cells // len(series.slots)
    sizes = np.array([len(fleet.attempts[place].nodes) for place in samples.attempts.tolist()])
    largest = np.zeros(len(series.values), np.intp)
    np.maximum.at(largest, rows, sizes)
    kept = sizes == largest[rows]
    samples = Samples(samples.cells[kept], samples.values[kept], samples.attempts[kept])
    assert samples.attempts is not None
    values = np.full(series.values.shape, np.nan)
    # An acceptance repeats the same group, and the best of those runs would be a lucky one.
    standing = samples_that_count(samples.cells, samples.values, series.better, shared=not fleet.record)
    values.flat[samples.cells[standing]] = samples.values[standing]
    groups = defaultdict(set)
    for place in set(samples.attempts.tolist()):
        groups[len(fleet.attempts[place].nodes)].add(frozenset(fleet.attempts[place].nodes))
    peers = [np.flatnonzero(largest == size) for size, of_size in groups.items() if len(of_size) > 1]
    return replace(series, values=values, samples=samples), peers
