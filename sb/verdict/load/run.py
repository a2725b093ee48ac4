"""Read one of sb's own run folders. A campaign keeps reading its folder as that grows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from sb.errors import UsageError
from sb.health.annotate import stored_topology
from sb.health.of_runs import health_of_a_run
from sb.health.peers import hardware_of, with_the_commonest
from sb.node.topology import Topology
from sb.results.findings import Finding
from sb.results.folder import (
    CAMPAIGN,
    FINDINGS,
    JOBS,
    PLAN,
    RESULTS,
    SYS_INFO,
    RunFolder,
    read_json,
)
from sb.results.records import Attempt
from sb.results.typed import sharing
from sb.text import natural_key
from sb.verdict.load.fleet import Fleet, Series, Span, deciding, hardware_told
from sb.verdict.load.lines import Results, read_lines
from sb.verdict.load.record import Record, load_record
from sb.verdict.noise.runs import of_largest_groups
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.group_runs import rating_of_groups, with_largest_groups

# These parameters leave a benchmark's figures comparable with published ones.
_HARMLESS = {
    *("device", "precision", "mem_type", "ngpus", "operation", "minbytes", "maxbytes", "run_count"),
    *("bin_dir", "stepfactor", "soak", "duration", "require_rdma"),
}


class _Job(msgspec.Struct):
    job: str
    benchmark: str
    nodes: list[str]
    parameters: dict[str, Any] = {}
    env: dict[str, str] = {}


class _Host(msgspec.Struct):
    name: str


class _Plan(msgspec.Struct):
    hosts: list[_Host] = []
    jobs: list[_Job] = []


def is_standard(parameters: Mapping[str, Any], env: Iterable[str]) -> bool:
    """Tell whether published floors hold for a benchmark that is run so."""
    steers_collectives = any(name.startswith(("NCCL_P2P", "NCCL_SHM", "NCCL_ALGO")) for name in env)
    return not steers_collectives and _HARMLESS.issuperset(parameters) and parameters.get("ngpus", 8) == 8


def read_run(path: Path, thresholds: Thresholds, checks: Sequence[Requirement] = ()) -> Fleet:
    folder = RunFolder(path)
    return RunReader(
        folder, thresholds, checks, read_record(folder) if (path / CAMPAIGN).is_file() else None
    ).fleet


def read_record(folder: RunFolder) -> Record:
    return load_record(folder, (host.name for host in _read_plan(folder).hosts))


class RunReader:
    def __init__(
        self, folder: RunFolder, thresholds: Thresholds, checks: Sequence[Requirement], record: Record | None
    ) -> None:
        self._folder, self._thresholds = folder, thresholds
        self._sizes = dict.fromkeys((JOBS, RESULTS, FINDINGS), 0)
        self._jobs_read = self._events_read = 0
        self._lines_in_jobs: dict[tuple[str, int], int] = {}
        self._beginnings = record.beginnings() if record else set()
        self._series: dict[tuple[str, Span], tuple[int, Series]] = {}  # each with its number of values
        self._nodes_with: dict[tuple[str, Span], tuple[int, int]] = {}

        attempts, plan = folder.attempts(self._unread(JOBS)), _read_plan(folder)
        listed = (
            *(one.nodes for one in attempts),
            *(job.nodes for job in plan.jobs),
            record.visits if record else (),
        )
        nodes = sorted({host.name for host in plan.hosts}.union(*listed), key=natural_key)
        if not nodes:
            raise UsageError(f"{folder.path}: this run has no jobs, so there is nothing to judge")
        topologies, findings = _topologies(folder, nodes)
        hardware = (
            hardware_of(nodes, topologies)
            if topologies
            else with_the_commonest(nodes, hardware_told(attempts))
        )
        fleet = self.fleet = Fleet(nodes, self._all_series, hardware, findings, list(_cut_off(folder.path)))
        fleet.folder, fleet.topologies, fleet.record = folder.path, topologies, record
        if not (record and record.invocation):  # An acceptance stores the health that it read.
            health, fleet.notes_on_health = health_of_a_run(folder, topologies)
            for node, found in health.items():
                findings[node] += found
        fleet.planned = {} if record else {job.job: job.nodes for job in plan.jobs}

        self._unusual = {job.benchmark for job in plan.jobs if not is_standard(job.parameters, job.env)}
        self._unusual |= {check.entry for check in checks if not check.standard} | _on_fewer_gpus(attempts)
        self._in_tables = {one.benchmark for one in attempts if one.from_table}
        self._is_of_groups = cache(partial(rating_of_groups, thresholds=thresholds))
        spans = {check.name: check.span for check in checks}
        results = self._results = Results(fleet.rows, spans, self._is_of_groups)
        fleet.with_values, fleet.loads, fleet.votes = results.with_values, results.loads, results.votes
        fleet.recipes, fleet.cases = results.recipes, results.cases
        self._read(attempts)

    def update(self) -> None:
        """Read what the folder has gained. Call it between batches, when no job is writing."""
        self._read(self._folder.attempts(self._unread(JOBS)))

    def _unread(self, name: str) -> int:
        path = self._folder.path / name
        start, self._sizes[name] = self._sizes[name], path.stat().st_size if path.exists() else 0
        return start

    def _read(self, attempts: Sequence[Attempt]) -> None:
        fleet, first, record = self.fleet, len(self.fleet.attempts), self.fleet.record
        for line, attempt in enumerate(attempts, self._jobs_read):
            self._lines_in_jobs[attempt.job, attempt.attempt] = line
            if line in self._beginnings:
                fleet.new_visits.append(len(fleet.attempts))
            if not record or record.counts(attempt, line):
                fleet.of_checks.setdefault(attempt.label, []).append(len(fleet.attempts))
                fleet.attempts.append(attempt)
            elif attempt.is_fault:
                fleet.earlier_faults[line] = attempt
        self._jobs_read += len(attempts)
        try:
            self._results.add(read_lines(self._folder, self._unread(RESULTS)), fleet.attempts, first)
        except (LookupError, OverflowError) as error:
            path = self._folder.path / RESULTS
            raise UsageError(f"{path}: a line does not fit its job in {JOBS} ({error})") from None
        for place, attempt in enumerate(fleet.attempts[first:], first):
            if attempt.status == "ok" and attempt.has_lost_values(self._results.lines[place]):
                reason = f"some of its values are gone from {RESULTS}, which is damaged"
                fleet.attempts[place] = replace(attempt, status="interrupted", reason=reason)
                fleet.damaged.add(place)
        for event in self._folder.events(self._unread(FINDINGS)):
            job = self._lines_in_jobs.get((event.job, event.attempt))
            if event.node in fleet.rows and (not record or record.has_event(event, self._events_read, job)):
                fleet.events.append(event)
            self._events_read += 1

    def _all_series(self) -> Iterator[Series]:
        """Yield the judged series. One that has gained no value is the same object, so it stays cached."""
        columns, nodes_with = self._results.columns, defaultdict[Span, dict[str, int]](dict)
        for key, found in columns.items():
            if self._nodes_with.get(key, (0, 0))[0] != len(found.values):
                self._nodes_with[key] = len(found.values), found.nodes
            nodes_with[key[1]][key[0]] = self._nodes_with[key][1]
        for span, counts in nodes_with.items():
            times = {name for name in counts if span == "pair" and columns[name, span].better == "lower"}
            for name, kind in deciding(counts, self._thresholds, self._in_tables, times).items():
                size, series = self._series.get((name, span), (0, None))
                if series is None or size != len(columns[name, span].values):
                    standard = name.partition("/")[0] not in self._unusual
                    series = self._results.series(name, span, kind, standard=standard)
                    if span == "group" and self.fleet.record:
                        series = self._as_judged(series)
                if self.fleet.record:
                    self._series[name, span] = len(columns[name, span].values), series
                yield series

    def _as_judged(self, series: Series) -> Series:
        """Give each node the value by which its groups are judged, which is then its history too."""
        if self._is_of_groups(series.name):
            return with_largest_groups(series, self.fleet)
        return replace(series, values=of_largest_groups(series, self.fleet)[0].values)


def _cut_off(folder: Path) -> Iterator[str]:
    for path in (path for path in (folder / JOBS, folder / RESULTS) if path.exists()):
        with path.open("rb") as handle:
            handle.seek(max(0, path.stat().st_size - 64))
            ending = handle.read().rstrip()
        if ending and not ending.endswith(b"}"):
            yield f"The last line of {path.name} is cut off, and was left out."


def _topologies(
    folder: RunFolder, nodes: Sequence[str]
) -> tuple[dict[str, Topology], dict[str, list[Finding]]]:
    """Return the nodes' topologies, and a finding for each node whose file is damaged."""
    topologies, damaged = dict[str, Topology](), defaultdict[str, list[Finding]](list)
    for node in nodes:
        try:
            if topology := stored_topology(folder, node):
                topologies[node] = sharing(topology, next(iter(topologies.values()), None))
        except UsageError:
            reason = f"its {SYS_INFO} is damaged, so its health is not known"
            action = "Restore that file, or run 'sb node check' on it."
            damaged[node].append(Finding("node", "incomplete", "missing", reason, action))
    return topologies, damaged


def _read_plan(folder: RunFolder) -> _Plan:
    path = folder.path / PLAN
    fix = "restore it, since without it jobs that never ran would go unnoticed"
    return read_json(path, _Plan, fix) if path.exists() else _Plan()


def _on_fewer_gpus(attempts: Sequence[Attempt]) -> set[str]:
    """Return the imported benchmarks that left out some GPUs, as other runs on the same nodes show."""
    told = [
        (one.benchmark, node, gpus["count"] or 0)
        for one in attempts
        for node, gpus in (one.gpus or {}).items()
    ]
    most = {node: count for _, node, count in sorted(told, key=lambda item: item[2])}
    return {name for name, _, _ in told} - {name for name, node, count in told if count == most[node]}
