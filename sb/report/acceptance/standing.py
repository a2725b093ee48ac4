"""Where each value stands among its peers, by the norms that the verdict uses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb.analysis.verdict.fleet import Fleet, Hardware, Rows, Series, Values
from sb.analysis.verdict.norm import ENOUGH, Norm, norm_of, slot_offsets
from sb.analysis.verdict.settings import Thresholds
from sb.analysis.verdict.shortfalls import Shortfall, against_peers
from sb.text import natural_key

Levels: TypeAlias = NDArray[np.int8]

ABSENT, ALONE, USUAL, LOW, BAD, GROSS = range(-2, 4)  # so that the worse of two is the greater
_TOLERANCES = (0.8, 1, 2)  # the gaps at which LOW, BAD and GROSS begin
_BINS = 60


@dataclass(frozen=True)
class Column:
    """Each node's worst value in one benchmark."""

    strain: Values  # its gap, in tolerances; -inf where there is nothing to compare
    change: Values  # of speed: -0.2 is a fifth slower
    measured: NDArray[np.bool_]

    @property
    def levels(self) -> Levels:
        return np.where(
            np.isfinite(self.strain), _levels(self.strain), np.where(self.measured, ALONE, ABSENT)
        )


@dataclass(frozen=True)
class Distribution:
    """One metric in one cohort."""

    name: str
    cohort: str
    unit: str
    count: int
    worst: float
    median: float
    best: float
    outliers: list[Shortfall]  # the worst first
    tolerance: float | None = None  # the smallest loss that counts; None without peers
    heights: list[int] = field(default_factory=list)
    edges: list[float] = field(default_factory=list)  # as changes of speed


@dataclass(frozen=True)
class Pairs:
    """The worst value that each node measured with each other."""

    name: str
    unit: str
    typical: float
    ends: Rows  # a pair of rows for each value, the worst first
    values: Values
    changes: Values
    levels: Levels


@dataclass
class Standing:
    columns: dict[str, Column] = field(default_factory=dict)
    distributions: list[Distribution] = field(default_factory=list)
    pairs: list[Pairs] = field(default_factory=list)


def standing_of(fleet: Fleet, thresholds: Thresholds) -> Standing:
    standing, cohorts, nodes = Standing(), named_cohorts(fleet), len(fleet.nodes)
    for series in fleet.series():
        blank = Column(np.full(nodes, -np.inf), np.zeros(nodes), np.zeros(nodes, bool))
        column = standing.columns.setdefault(benchmark_of(series.name), blank)
        for cohort, rows in cohorts:
            rows = rows[np.isfinite(series.values[rows]).any(axis=1)]
            if len(rows):
                standing.distributions.append(_place(series, cohort, rows, column, thresholds))
        if pairs := _pairs(series, thresholds):
            standing.pairs.append(pairs)
    standing.columns = dict(sorted(standing.columns.items(), key=lambda item: natural_key(item[0])))
    return standing


def named_cohorts(fleet: Fleet) -> list[tuple[str, Rows]]:
    """A fleet of one kind needs no name."""
    cohorts = fleet.cohorts()
    return [(hardware_name(kind) if len(cohorts) > 1 else "", rows) for kind, rows in cohorts.items()]


def hardware_name(hardware: Hardware) -> str:
    return ", ".join(filter(None, (hardware.gpu, hardware.rest))) or "unknown hardware"


def benchmark_of(metric: str) -> str:
    return metric.partition("/")[0]


def _place(series: Series, cohort: str, rows: Rows, column: Column, thresholds: Thresholds) -> Distribution:
    """Enters these nodes in their benchmark's column."""
    values, comparison = series.values[rows], against_peers(series, rows, thresholds)
    present = np.isfinite(values)
    low, median, high = np.quantile(values[present], (0, 0.5, 1)).tolist()
    worst, best = (low, high) if series.better == "higher" else (high, low)
    summary = series.name, cohort, series.unit, int(present.sum()), worst, median, best
    column.measured[rows] = True
    if not comparison.judged:
        return Distribution(*summary, [])

    scores = series.scores(values)
    scores -= slot_offsets(scores, series.least_gap)
    norm = _norm(scores[present], series)
    tolerance, gaps = _tolerance(norm, series, thresholds), norm.centre - scores
    widest = np.fmax.reduce(gaps, axis=1)
    outliers = sorted(
        (one for one in comparison.shortfalls if one.basis == "peers"), key=lambda one: -one.loss
    )
    # In a divided fleet the verdict may take the better side for the norm.
    for outlier in outliers:
        expected, value = series.scores(np.array([outlier.expected, outlier.value]))
        index = np.searchsorted(rows, outlier.row)
        widest[index] = max(widest[index], expected - value)
    worse = widest / tolerance > column.strain[rows]
    column.strain[rows[worse]] = widest[worse] / tolerance
    column.change[rows[worse]] = _change(widest[worse])

    changes, loss = _change(gaps[present]), float(-np.expm1(-tolerance))
    span = min(changes.min(), -1.3 * loss), max(changes.max(), loss / 2)
    heights, edges = np.histogram(changes, _BINS, span)
    return Distribution(*summary, outliers, loss, heights.tolist(), edges.tolist())


def _pairs(series: Series, thresholds: Thresholds) -> Pairs | None:
    # A large group's first member stands for its others, and so is paired with itself.
    if not series.pairings or any(len(one.others) != 1 or one.row in one.others for one in series.pairings):
        return None
    ends = np.array([(one.row, *one.others) for one in series.pairings])
    values = np.array([one.value for one in series.pairings])
    offsets = dict(
        zip(series.slots, slot_offsets(series.scores(series.values), series.least_gap), strict=True)
    )
    scores = series.scores(values) - np.array([offsets[one.slot] for one in series.pairings])
    order = np.argsort(scores)
    order = order[np.sort(np.unique(ends[order], axis=0, return_index=True)[1])]
    norm = _norm(scores, series)
    gaps = norm.centre - scores[order]
    levels = _levels(gaps / _tolerance(norm, series, thresholds))
    return Pairs(
        series.name,
        series.unit,
        series.value_of(norm.centre),
        ends[order],
        values[order],
        _change(gaps),
        levels,
    )


def _norm(scores: Values, series: Series) -> Norm:
    return norm_of(scores, series.least_gap) if len(scores) > 2 else Norm(float(scores.max()), 0, 1)


def _tolerance(norm: Norm, series: Series, thresholds: Thresholds) -> float:
    return max(series.least_gap, thresholds.sigmas * norm.spread if norm.count >= ENOUGH else 0)


def _change(gaps: Values) -> Values:
    """At most double, so that one wild value cannot flatten a chart."""
    return np.expm1(np.minimum(-gaps, np.log(2)))


def _levels(strain: Values) -> Levels:
    return np.digitize(strain, _TOLERANCES).astype(np.int8)
