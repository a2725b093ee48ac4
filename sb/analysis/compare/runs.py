"""One side of a comparison: its speeds, and what it was measured on and with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sb.analysis.annotate import stored_topology
from sb.analysis.compare.parameters import Setup, read_setup
from sb.analysis.verdict.fleet import Fleet, Series
from sb.analysis.verdict.from_run import read_run
from sb.analysis.verdict.from_summary import fleet_of
from sb.analysis.verdict.settings import Thresholds
from sb.errors import UsageError
from sb.node.topology import Topology
from sb.results.folder import JOBS, SUMMARY, RunFolder
from sb.results.names import READ_DIFFERENTLY, benchmark_of, modern, names_a_group
from sb.results.records import MONITOR
from sb.results.table import Table, read_table
from sb.text import some

_NOT_MEASURED = -1  # what SuperBench records for a failed measurement


@dataclass(frozen=True)
class Run:
    path: Path  # its folder, or a summary file that stands alone
    by_sb: bool
    fleet: Fleet
    series: dict[str, Series]
    entries: set[str]  # all that gave results, also those that measure no speed
    setup: Setup
    topologies: dict[str, Topology]
    table: Table  # also the metrics that decide nothing


def load_run(given: Path, thresholds: Thresholds) -> Run:
    path = given.expanduser()
    if path.name == SUMMARY and (path.is_file() or path.with_name(JOBS).is_file()):
        path = path.parent
    folder, by_sb = RunFolder(path), (path / JOBS).is_file()
    if by_sb:
        attempts = folder.attempts()
        if any(attempt.smoke for attempt in attempts):
            raise UsageError(
                f"{path}: this was a smoke run, whose figures say nothing about the hardware; "
                "run again without --smoke"
            )
        fleet = read_run(path, thresholds)
        # Each group has names of its own, which for all pairs of a large fleet are millions.
        table = read_table(path, lambda metric: not names_a_group(metric))
        entries = {attempt.benchmark for attempt in attempts if attempt.status == "ok"}
    else:
        table = read_table(path)
        table.values[table.values == _NOT_MEASURED] = np.nan
        fleet = fleet_of(table, thresholds, path if path.is_dir() else None)
        entries = {modern(metric)[0].partition("/")[0] for metric in table.metrics} - {MONITOR}
    topologies = {node: found for node in fleet.nodes if (found := stored_topology(folder, node))}
    series = {series.name: series for series in fleet.series()}
    return Run(path, by_sb, fleet, series, entries, read_setup(path), topologies, table)


def why_incomparable(name: str, first: Run, second: Run) -> str | None:
    """Of a metric that both have."""
    old, new = first.series[name], second.series[name]
    if differences := first.setup.differences(second.setup, name):
        return f"parameters differ: {some(differences)}"
    if old.better != new.better:
        return f"{old.better} is better in one run, and {new.better} in the other"
    if old.unit and new.unit and old.unit != new.unit:
        return f"units differ: {old.unit} -> {new.unit}"
    if (old.values < 0).any() or (new.values < 0).any():
        return "some values are negative, so a ratio means nothing"
    return None


def caveats(runs: Sequence[Run], metrics: Sequence[str]) -> list[str]:
    """What makes the figures of these metrics less alike than their names."""
    notes = [note for run in runs for note in run.fleet.notes]
    differing = [name for name in READ_DIFFERENTLY if name in set(map(benchmark_of, metrics))]
    if differing and len({run.by_sb for run in runs}) > 1:
        foreign = some(str(run.path) for run in runs if not run.by_sb)
        notes.append(
            f"sb and SuperBench measure {', '.join(differing)} differently. If SuperBench wrote {foreign}, "
            "a gap there may come from the instrument."
        )
    if not all(run.setup.planned for run in runs) and not all(run.setup.configured for run in runs):
        notes.append("Parameters were not checked: that needs each run's plan.json or sb.config.yaml.")
    return notes
