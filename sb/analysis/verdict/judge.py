"""Weighs all the evidence."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sb.analysis.verdict.fleet import Fleet, Hardware, Rows, Series, Values, rows_by_name
from sb.analysis.verdict.from_run import read_run
from sb.analysis.verdict.from_summary import read_summary
from sb.analysis.verdict.settings import Limits, Thresholds
from sb.analysis.verdict.shortfalls import (
    Shortfall,
    against_floor,
    against_history,
    against_peers,
    floors_for,
)
from sb.analysis.verdict.wording import describe, findings_from, lacks
from sb.errors import Exit, UsageError
from sb.results import findings as verdicts
from sb.results.findings import Finding
from sb.results.folder import JOBS, SUMMARY
from sb.text import counted, some

Past = dict[str, list[tuple[dict[str, int], Series]]]  # by name, each earlier run's rows and series


@dataclass(frozen=True)
class Verdict:
    findings: dict[str, list[Finding]]
    fabric: list[tuple[list[str], Finding]]
    notes: list[str]

    @property
    def exit_code(self) -> Exit:
        return verdicts.exit_code(finding for found in self.findings.values() for finding in found)

    def as_json(self) -> dict[str, Any]:
        fabric = [{**asdict(finding), "nodes": nodes} for nodes, finding in self.fabric]
        return {**verdicts.verdict(self.findings), "fabric": fabric, "notes": self.notes}


@dataclass
class _Tally:
    shortfalls: dict[int, list[Shortfall]] = field(default_factory=lambda: defaultdict(list))
    lacking: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    slow_groups: dict[tuple[int, ...], Shortfall] = field(default_factory=dict)
    blind: dict[str, float] = field(default_factory=dict)
    by_peers: set[Hardware] = field(default_factory=set)
    by_limits: set[Hardware] = field(default_factory=set)
    by_history: bool = False

    def add(self, shortfalls: Iterator[Shortfall] | list[Shortfall]) -> None:
        for shortfall in shortfalls:
            self.shortfalls[shortfall.row].append(shortfall)


def read_fleet(path: Path, thresholds: Thresholds) -> Fleet:
    """A run's own summary stands for the run, which knows more."""
    folder = path.parent if path.name == SUMMARY else path
    return read_run(folder, thresholds) if (folder / JOBS).is_file() else read_summary(path, thresholds)


def read_history(folder: Path, current: Path, thresholds: Thresholds) -> list[Fleet]:
    """A folder of earlier runs, or one such run."""
    summaries = (
        [folder] if folder.is_file() else [*folder.glob(SUMMARY), *sorted(folder.glob(f"*/{SUMMARY}"))]
    )
    earlier = [path for path in summaries if current.resolve() not in (path.resolve(), path.parent.resolve())]
    if not earlier:
        raise UsageError(f"--history: {folder} holds no earlier run; name the folder that has their folders")
    return [read_fleet(path, thresholds) for path in earlier]


def judge(fleet: Fleet, thresholds: Thresholds, limits: Limits, history: Sequence[Fleet] = ()) -> Verdict:
    tally, cohorts, past = _Tally(), fleet.cohorts(), _by_name(history)
    measured = np.zeros(len(fleet.nodes), bool)
    for series in fleet.series():
        measured |= ~np.isnan(series.values).all(axis=1)
        for hardware, rows in cohorts.items():
            _weigh(series, hardware, rows, fleet, tally, thresholds, limits)
        if (earlier := _earlier(series, fleet.nodes, past)) is not None:
            tally.by_history = True
            tally.add(against_history(series, earlier, thresholds))
    findings = {}
    for row, node in enumerate(fleet.nodes):
        known = fleet.findings.get(node, [])
        found = (
            [*findings_from(tally.shortfalls[row], known), *known] if row in tally.shortfalls else list(known)
        )
        if not any(finding.severity == "incomplete" for finding in found):
            found += _gaps(tally, row, fleet.hardware[row], bool(measured[row]))
        findings[node] = found
    fabric = [*fleet.fabric, *(_slow_group(fleet, *item) for item in tally.slow_groups.items())]
    return Verdict(findings, fabric, [*fleet.notes, *_notes(tally, cohorts, fleet, bool(history))])


def _weigh(
    series: Series,
    hardware: Hardware,
    rows: Rows,
    fleet: Fleet,
    tally: _Tally,
    thresholds: Thresholds,
    limits: Limits,
) -> None:
    absent = np.isnan(series.values[rows])
    if absent.all():
        return
    if absent.any() and not series.shared:  # A pattern may have had no room for a node.
        for index, column in np.argwhere(absent & (2 * absent.sum(axis=0) <= len(rows))):
            tally.lacking[int(rows[index])].append(series.full_name(column))
    comparison = against_peers(series, rows, thresholds)
    tally.add(comparison.shortfalls)
    tally.slow_groups |= comparison.slow_groups
    if comparison.judged and len(rows) > 1:
        tally.by_peers.add(hardware)
    if comparison.visible_loss:
        tally.blind[series.name] = max(comparison.visible_loss, tally.blind.get(series.name, 0))
    machine = limits.type_of(hardware.gpu)
    for floor in floors_for(series, limits.types[machine].floors) if machine else ():
        tally.by_limits.add(hardware)
        fitting = (
            rows if floor.gpus is None else rows[[fleet.hardware[row].gpus == floor.gpus for row in rows]]
        )
        tally.add(against_floor(series, fitting, floor, str(machine), thresholds.gross))


def _by_name(history: Sequence[Fleet]) -> Past:
    past: Past = defaultdict(list)
    for fleet in history:
        rows = rows_by_name(fleet.nodes)
        for series in fleet.series():
            past[series.name].append((rows, series))
    return past


def _earlier(series: Series, nodes: Sequence[str], past: Past) -> Values | None:
    """The median of each node's earlier values, laid out as the present ones."""
    runs = []
    for rows, earlier in past.get(series.name, ()):
        # Row and column -1 are the padding, for nodes and slots that it did not have.
        padded = np.pad(earlier.values, ((0, 1), (0, 1)), constant_values=np.nan)
        columns = [earlier.slots.index(slot) if slot in earlier.slots else -1 for slot in series.slots]
        runs.append(padded[np.ix_([rows.get(node, -1) for node in nodes], columns)])
    if not runs or np.isnan(runs).all():
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # for nodes without a past
        median: Values = np.nanmedian(runs, axis=0)
    return median


def _gaps(tally: _Tally, row: int, hardware: Hardware, measured: bool) -> Iterator[Finding]:
    """Absence never passes."""
    if not measured:
        yield Finding("node", "incomplete", "missing", "no speed was measured on it", "Run benchmarks on it.")
    elif lacking := tally.lacking.get(row):
        yield lacks(lacking)
    elif hardware not in tally.by_peers | tally.by_limits and not tally.by_history:
        reason = "it has no peers, limits or history, so its overall level could not be judged"
        yield Finding(
            "node", "warn", "unjudged", reason, "Give --limits or --history, or measure it beside like nodes."
        )


def _slow_group(fleet: Fleet, rows: tuple[int, ...], shortfall: Shortfall) -> tuple[list[str], Finding]:
    reason = (
        f"{shortfall.kind.label} {shortfall.loss:.0%} worse than other groups', though each node is sound"
    )
    action = "Measure them again alone; if it stays, check the switches and cables between them."
    finding = Finding(
        "path",
        "warn",
        "peers",
        reason,
        action,
        shortfall.value,
        shortfall.expected,
        shortfall.metric,
        evidence=[describe(shortfall)],
    )
    return [fleet.nodes[row] for row in rows], finding


def _notes(tally: _Tally, cohorts: dict[Hardware, Rows], fleet: Fleet, has_history: bool) -> Iterator[str]:
    for hardware, rows in cohorts.items():
        which = f"{counted(len(rows), 'node')} ({some((fleet.nodes[row] for row in rows), 2)})"
        if len(cohorts) > 1:
            yield f"Judged among themselves, as {hardware.gpu or hardware.rest or 'the rest'}: {which}."
        if hardware in tally.by_peers and hardware not in tally.by_limits:
            yield f"No limits apply to {which}, so a fault that all share would pass; see --limits."
    if has_history and not tally.by_history:
        yield "The earlier runs have none of these nodes' metrics, so history was not weighed."
    for name, loss in sorted(tally.blind.items(), key=lambda item: -item[1]):
        yield f"{name} is noisy: only a loss of {loss:.0%} or more would be seen."
