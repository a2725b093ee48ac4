"""Place each value among its peers, by the references that the verdict uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb.health.peers import Hardware
from sb.results.findings import Finding
from sb.text import natural_key
from sb.verdict.load.fleet import Fleet, Rows, Series, Values
from sb.verdict.noise.runs import runs_of
from sb.verdict.noise.stats import ENOUGH
from sb.verdict.references.pair_peers import PairPeers
from sb.verdict.references.peers import peers_of
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.rails import rails_of
from sb.verdict.speeds.series import judge_series
from sb.verdict.speeds.shortfalls import Comparison, Shortfall, margin_of_one_run

Levels: TypeAlias = NDArray[np.int8]

ABSENT, ALONE, USUAL, LOW, BAD, GROSS, FAILED = range(-2, 5)  # so that the worse of two is the greater
_TOLERANCES = (0.8, 1, 2)  # the gaps at which LOW, BAD and GROSS begin
_BINS = 60
# A comparison with peers would not show the findings of these checks, so each has a level and a word.
_FLAGS = {
    "job": (FAILED, "✕ failed"),
    "missing": (ABSENT, "missing"),
    "support": (ABSENT, "case missing"),
    "workload": (ALONE, "other workload"),
    "limits": (BAD, "▼ limit"),
    "rating": (BAD, "▼ rating"),
    "peers": (BAD, "▼ slow"),
    "shared": (BAD, "▼ shared"),
    "history": (BAD, "▼ history"),
    "repeats": (BAD, "▼ at times"),
    "intermittent": (BAD, "▼ at times"),
    "fabric": (BAD, "▼ link"),
    "corruption": (FAILED, "✕ wrong"),
    "wrong-data": (FAILED, "✕ wrong"),
    "hardware": (FAILED, "✕ failed"),
}


@dataclass(frozen=True)
class Column:
    """A column of the heat map has each node's worst value in one benchmark."""

    gap_ratio: Values  # its gap, in tolerances; -inf where there is nothing to compare
    change: Values  # of speed: -0.2 is a fifth slower
    measured: NDArray[np.bool_]
    flags: dict[int, tuple[int, str]] = field(default_factory=dict)  # by row; these replace the comparison

    @property
    def levels(self) -> Levels:
        levels = np.where(
            np.isfinite(self.gap_ratio), _levels(self.gap_ratio), np.where(self.measured, ALONE, ABSENT)
        )
        for row, (level, _) in self.flags.items():
            levels[row] = level
        return levels


@dataclass(frozen=True)
class Distribution:
    """This is one metric in one cohort."""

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
    """This is the worst value that each node measured with each other node."""

    name: str
    unit: str
    typical: float
    ends: Rows  # a pair of rows for each value, the worst first
    values: Values
    changes: Values
    levels: Levels


@dataclass
class AgainstPeers:
    columns: dict[str, Column] = field(default_factory=dict)
    distributions: list[Distribution] = field(default_factory=list)
    pairs: list[Pairs] = field(default_factory=list)


def against_peers(
    fleet: Fleet, thresholds: Thresholds, findings: Mapping[str, Sequence[Finding]]
) -> AgainstPeers:
    compared, cohorts, nodes = AgainstPeers(), named_cohorts(fleet), len(fleet.nodes)
    is_latency = {}
    for series in fleet.series():
        is_latency[series.name] = series.kind.only_warns
        series.values[np.isinf(series.values)] = np.nan
        comparison = judge_series(series, fleet, Criteria(thresholds)).comparison
        column = compared.columns.setdefault(entry_of(series.name), _blank(nodes, measured=False))
        for cohort, members in cohorts:
            for index, rows in enumerate(fleet.by_recipe(series.name, members)):
                label = ", ".join(filter(None, (cohort, "set up differently" if index else "")))
                if len(rows := rows[np.isfinite(series.values[rows]).any(axis=1)]):
                    compared.distributions.append(_place(series, label, rows, column, comparison, thresholds))
        if pairs := _pairs(series, thresholds, can_repeat=bool(fleet.record)):
            compared.pairs.append(pairs)
    # Of two charts without outliers the first is drawn, and a bandwidth is more useful than a latency.
    compared.distributions.sort(key=lambda one: is_latency[one.name])
    compared.pairs.sort(key=lambda one: is_latency[one.name])
    for row, node in enumerate(fleet.nodes):
        for finding in findings[node]:
            _flag(compared.columns, nodes, row, finding)
    compared.columns = dict(sorted(compared.columns.items(), key=lambda item: natural_key(item[0])))
    return compared


def named_cohorts(fleet: Fleet) -> list[tuple[str, Rows]]:
    """Return each cohort's name and rows. The name is empty if there is only one cohort."""
    cohorts = fleet.cohorts
    return [(hardware_name(kind) if len(cohorts) > 1 else "", rows) for kind, rows in cohorts.items()]


def hardware_name(hardware: Hardware) -> str:
    return ", ".join(filter(None, (hardware.gpu, hardware.rest))) or "unknown hardware"


def entry_of(metric: str) -> str:
    return metric.partition("/")[0]


def _blank(nodes: int, *, measured: bool) -> Column:
    return Column(np.full(nodes, -np.inf), np.zeros(nodes), np.full(nodes, measured))


def _flag(columns: dict[str, Column], nodes: int, row: int, finding: Finding) -> None:
    """Mark a finding's cells, so that the heat map never shows as healthy what the verdict does not."""
    if not finding.metric or finding.check not in _FLAGS or finding.severity == "info":
        return
    level, word = _FLAGS[finding.check]
    if level == FAILED:  # A burn-in has no speed to compare, and so no column yet.
        columns.setdefault(entry_of(finding.metric), _blank(nodes, measured=True))
    # A finding about a part may span benchmarks, and each line of its evidence begins with a metric.
    for name in columns.keys() & map(entry_of, [finding.metric, *finding.evidence]):
        column = columns[name]
        shown = column.flags[row][0] if row in column.flags else _levels(column.gap_ratio[row : row + 1])[0]
        if shown < max(level, BAD):
            column.flags[row] = level, word


def _outliers(comparison: Comparison, rows: set[int]) -> list[Shortfall]:
    """Return what the judge holds against each node by its peers, the worst first."""
    found = (one for one in comparison.shortfalls if one.basis == "peers")
    of_nodes = (
        replace(one, rows=(row,))
        for one in found
        if one.scope != "between"
        for row in rows.intersection(one.rows)
    )
    return sorted((one for one in of_nodes if one.doubt != "intermittent"), key=lambda one: -one.loss)


def _place(
    series: Series, cohort: str, rows: Rows, column: Column, comparison: Comparison, thresholds: Thresholds
) -> Distribution:
    """Return these nodes' distribution, and enter them in their benchmark's column."""
    is_repeated = runs_of(series, independent=False).are_repeated(series, thresholds, can_repeat=False)
    values, peers = series.values[rows], peers_of(series, rows, is_repeated, thresholds)
    present = np.isfinite(values)
    low, median, high = np.quantile(values[present], (0, 0.5, 1)).tolist()
    worst, best = (low, high) if series.better == "higher" else (high, low)
    summary = series.name, cohort, series.unit, int(present.sum()), worst, median, best
    column.measured[rows] = True
    if not peers or (series.shared and not comparison.compared):
        return Distribution(*summary, [])
    expected = np.fmax(peers.reference.expected, (peers.behind or peers.reference).expected)
    tolerance, gaps = (
        margin_of_one_run(series, peers.reference, thresholds),
        expected[rows] - series.scores(values),
    )
    widest, outliers = np.fmax.reduce(gaps, axis=1), _outliers(comparison, set(rows.tolist()))
    # The verdict decides, and it excuses a latency that grew by only a microsecond or so.
    excused = (widest > tolerance) & ~np.isin(rows, [outlier.rows[0] for outlier in outliers])
    gap_ratio = np.where(excused, 0, widest / tolerance)
    worse = gap_ratio > column.gap_ratio[rows]
    column.gap_ratio[rows[worse]] = gap_ratio[worse]
    column.change[rows[worse]] = _change(widest[worse])

    changes, loss = _change(gaps[~np.isnan(gaps)]), float(-np.expm1(-tolerance))
    span = min(changes.min(), -1.3 * loss), max(changes.max(), loss / 2)
    heights, edges = np.histogram(changes, _BINS, span)
    return Distribution(*summary, outliers, loss, heights.tolist(), edges.tolist())


def _pairs(series: Series, thresholds: Thresholds, *, can_repeat: bool) -> Pairs | None:
    rails = [rail for rail in rails_of(series) if len(rail.scores)] if series.span == "pair" else []
    if not rails:
        return None
    norms = [PairPeers(rail, series, thresholds, can_repeat).norm for rail in rails]
    ends, scores = (
        np.concatenate(each) for each in zip(*((rail.ends, rail.scores) for rail in rails), strict=True)
    )
    gaps = np.concatenate([norm.centre - rail.scores for rail, norm in zip(rails, norms, strict=True)])
    ends, scores, gaps = np.concatenate([ends, ends[:, ::-1]]), np.tile(scores, 2), np.tile(gaps, 2)
    order = np.argsort(-gaps, kind="stable")
    order = order[np.sort(np.unique(ends[order], axis=0, return_index=True)[1])]
    spread = max(norm.spread if norm.count >= ENOUGH else 0 for norm in norms)
    levels = _levels(gaps[order] / max(series.tolerance, thresholds.sigmas * spread))
    values = np.exp(scores[order] if series.better == "higher" else -scores[order])
    typical = series.value_of(float(np.median([norm.centre for norm in norms])))
    return Pairs(series.name, series.unit, typical, ends[order], values, _change(gaps[order]), levels)


def _change(gaps: Values) -> Values:
    """Return changes of speed, capped at double, so that one extreme value cannot flatten a chart."""
    return np.expm1(np.minimum(-gaps, np.log(2)))


def _levels(gap_ratio: Values) -> Levels:
    return np.digitize(gap_ratio, _TOLERANCES).astype(np.int8)
