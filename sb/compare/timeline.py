"""Put runs in order of time, and follow each part's values through them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import numpy as np

from sb.errors import UsageError, collecting
from sb.health.peers import Hardware
from sb.results.folder import JOBS, SUMMARY
from sb.results.parts import Part
from sb.text import some, user_path
from sb.verdict.load.fleet import Fleet, Rows, Series, Values
from sb.verdict.load.source import find_runs, load, run_folder_of, when_it_ran
from sb.verdict.references.history import unused_history
from sb.verdict.references.same_parts import ABSENT, Match, PartIds, differ, layout_of, part_ids_of
from sb.verdict.references.workloads import other_workloads
from sb.verdict.settings.criteria import stored_criteria
from sb.verdict.settings.thresholds import Thresholds


@dataclass(frozen=True)
class DatedRun:
    path: Path
    started: datetime
    fleet: Fleet
    part_ids: PartIds
    series: dict[str, Series]


@dataclass(frozen=True)
class PartLocation:
    """This is where a part was when it was last measured."""

    run: int
    node: str
    part: Part
    serial: str | None


@dataclass(frozen=True)
class PartScores:
    """These are one metric's scores on one kind of hardware, in rows of parts and columns of runs."""

    series: Series  # of the latest run that has it
    hardware: Hardware
    scores: Values
    places: list[PartLocation]

    def nodes(self, which: Rows) -> list[str]:
        return list(dict.fromkeys(self.places[row].node for row in which.tolist()))


@dataclass
class Timeline:
    runs: list[DatedRun]
    notes: list[str] = field(default_factory=list)
    _matches: dict[tuple[int, int], Match] = field(default_factory=dict)

    @property
    def days(self) -> Values:
        return np.array([(run.started - self.runs[0].started).total_seconds() / 86_400 for run in self.runs])

    def match(self, now: int, then: int) -> Match:
        return self._matches.setdefault((now, then), Match(self.runs[now].part_ids, self.runs[then].part_ids))

    def was_replaced(self, place: PartLocation) -> bool:
        """Tell whether a later run has another part in its place, and has not found it elsewhere."""
        run, name = self.runs[place.run], str(place.part)
        row = run.fleet.rows[place.node]
        ids = run.part_ids.ids(row, name)
        for later in reversed(range(place.run + 1, len(self.runs))):
            part_ids, now = self.runs[later].part_ids, self.match(place.run, later).node(row)
            if part_ids.find(ids):
                return False
            if now != ABSENT or place.node in part_ids.nodes:
                return now == ABSENT or differ(ids, part_ids.ids(now, name))
        return False

    def follow(self) -> list[PartScores]:
        unlike: list[tuple[str, str]] = []
        names = dict.fromkeys(name for run in reversed(self.runs) for name in run.series)
        found = [tracks for name in names for tracks in self._follow(name, unlike)]
        self.notes += unused_history(unlike)
        return found

    def _follow(self, name: str, unlike: list[tuple[str, str]]) -> Iterator[PartScores]:
        """Go back in time. A value that no later one has claimed is the last of its part."""
        series = {number: run.series[name] for number, run in enumerate(self.runs) if name in run.series}
        latest = series[max(series)]
        for number, one in list(series.items()):
            if one.better != latest.better or (one.unit and latest.unit and one.unit != latest.unit):
                unlike.append((name, "its unit or its direction was different"))
                del series[number]
        layouts = {number: layout_of(one, self.runs[number].part_ids) for number, one in series.items()}
        scores = {number: one.scores(one.values) for number, one in series.items()}
        unclaimed = {number: ~np.isnan(table) for number, table in scores.items()}
        found: dict[Hardware, list[tuple[PartLocation, Values]]] = defaultdict(list)
        for now in reversed(series):
            run, own = self.runs[now], unclaimed.pop(now)
            rows = np.flatnonzero(own.any(axis=1)).tolist()
            table = np.full((*own.shape, len(self.runs)), np.nan)
            table[..., now] = scores[now]
            for then in unclaimed if rows else ():
                earlier, cells = self.runs[then], np.full(own.shape, ABSENT)
                cells[rows] = self.match(now, then).cells(layouts[now], layouts[then], rows)
                is_same = own & (cells != ABSENT) & unclaimed[then].flat[cells]
                unclaimed[then].flat[cells[is_same]] = False
                sources = np.where(is_same, cells // len(series[then].slots), ABSENT)
                is_other, reasons = other_workloads(
                    earlier.fleet.recipes, earlier.fleet.setup, earlier.part_ids, run.fleet, name, sources
                )
                unlike += [(name, reason) for reason in reasons]
                table[..., then] = np.where(is_same & ~is_other, scores[then].flat[cells], np.nan)
            for row, column in np.argwhere(own).tolist():
                part = series[now].part(row, column)
                serial, uuid = run.part_ids.ids(row, str(part))
                place = PartLocation(now, run.fleet.nodes[row], part, serial or uuid)
                found[run.fleet.hardware[row]].append((place, table[row, column]))
        for hardware, parts in found.items():
            yield PartScores(
                latest, hardware, np.array([own for _, own in parts]), [place for place, _ in parts]
            )


def read_timeline(given: Sequence[Path], thresholds: Thresholds) -> Timeline:
    with collecting() as attempt:
        held = [attempt(partial(find_runs, user_path(path))) for path in given]
    paths = {path.resolve(): path for own in held for path in own}.values()
    with collecting() as attempt:
        read = [attempt(partial(_read, path, thresholds)) for path in paths]
    runs = sorted((run for run in read if run.series), key=lambda run: run.started)
    if not runs:
        raise UsageError(
            f"{some(map(str, given))}: no speed that sb knows was measured, or only with --smoke"
        )
    notes = [f"{run.path}: {note}" for run in runs for note in run.fleet.notes]
    if empty := [str(run.path) for run in read if not run.series]:
        notes.append(f"Left out, since they measured no speed or were smoke runs: {some(empty)}.")
    if undated := [str(run.path) for run in runs if not when_it_ran(run.path, run.fleet.attempts)]:
        notes.append(f"These do not say when they ran, so their files' times were used: {some(undated)}.")
    return Timeline(runs, notes)


def _read(path: Path, thresholds: Thresholds) -> DatedRun:
    stored = stored_criteria(path)
    fleet = load(path, thresholds, stored.checks if stored else ())
    # A group's value is no part's, and its members change from run to run.
    series = {one.name: one for one in fleet.series() if one.has_ratios and one.span != "group"}
    if not (started := when_it_ran(path, fleet.attempts)):
        file = path if path.is_file() else path / (JOBS if run_folder_of(path) else SUMMARY)
        started = datetime.fromtimestamp(file.stat().st_mtime, timezone.utc)
    return DatedRun(path, started, fleet, part_ids_of(fleet), series)
