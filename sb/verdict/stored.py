"""Judge results on disk, by the criteria stored with them or by those that the user names."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from pathlib import Path

from sb.errors import UsageError, collecting
from sb.results.findings import Finding
from sb.results.folder import VERDICT, RunFolder, read_json
from sb.results.records import from_line
from sb.text import user_path
from sb.verdict.contract.file import Measurable, load_contract, refuse_unmeasurable
from sb.verdict.judge import judge
from sb.verdict.load.fleet import Fleet
from sb.verdict.load.source import acceptance_folder, find_runs, load, run_folder_of, when_it_ran
from sb.verdict.outcome import Verdict
from sb.verdict.references.history import EarlierRun, earlier_run
from sb.verdict.settings.criteria import Criteria, stored_criteria
from sb.verdict.settings.limits import load_limits
from sb.verdict.settings.thresholds import Thresholds, load_thresholds
from sb.verdict.settings.waivers import load_waivers


@dataclass(frozen=True)
class CriteriaFlags:
    """These are the criteria that a command's flags name."""

    limits: str | None = None
    history: Path | None = None
    thresholds: Path | None = None
    waivers: Path | None = None
    contract: Path | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


def criteria_for(results: Path, named: CriteriaFlags, stored: Criteria | None = None) -> Criteria:
    """Return the criteria that the flags name, or else the stored ones, or else the shipped ones."""
    with collecting() as attempt:
        thresholds = (
            stored.thresholds
            if stored and not named.thresholds
            else attempt(lambda: load_thresholds(named.thresholds))
        )
        limits = stored.limits if stored and not named.limits else attempt(lambda: load_limits(named.limits))
        waivers = attempt(lambda: load_waivers(named.waivers))
        contract = attempt(lambda: load_contract(named.contract) if named.contract else None)
    criteria = replace(stored or Criteria(thresholds), thresholds=thresholds, limits=limits)
    if contract:
        criteria = replace(criteria, contract=contract)
    if named.waivers:
        criteria = replace(criteria, waivers=waivers, day=date.today().isoformat())
    if named.history:
        criteria = replace(criteria, history=read_history(user_path(named.history), results, thresholds))
    return criteria


def read_history(folder: Path, current: Path, thresholds: Thresholds) -> tuple[EarlierRun, ...]:
    """Read a folder of earlier runs, or one such run."""
    own = (run_folder_of(current) or current).resolve()
    runs = find_runs(folder) if folder.exists() else []
    earlier = [path for path in runs if path.resolve() != own]
    # A folder that holds this run too may have gained later ones, which would share its loss.
    if len(earlier) < len(runs) and (began := _began(own)):
        earlier = [path for path in earlier if (_began(path) or began) <= began]
    if not earlier:
        raise UsageError(
            f"--history: {folder} holds no earlier run; name the folder that contains the earlier runs"
        )
    return tuple(earlier_run(load(path, thresholds)) for path in earlier)


def _began(run: Path) -> datetime | None:
    return when_it_ran(run, RunFolder(run).attempts())


def judge_results(results: Path, named: CriteriaFlags) -> tuple[Fleet, Verdict, Thresholds]:
    folder = acceptance_folder(results)
    stored = stored_criteria(folder) if folder else None
    criteria = criteria_for(results, named, stored)
    fleet = (
        load(results, criteria.thresholds, criteria.checks) if not folder or run_folder_of(results) else None
    )
    criteria = replace(criteria, are_new=bool(named))
    resume = shlex.join(["sb", "accept", "--resume", str(folder)])
    invocation = fleet and fleet.record and fleet.record.invocation
    if fleet and (not folder or (stored and invocation and invocation.has_ended)):
        if named.contract and criteria.contract:
            measured = [Measurable(one.name, one.unit, one.span) for one in fleet.series()]
            entries = {one.name.partition("/")[0] for one in measured}
            to_come = [one for one in criteria.measurable if one.name.partition("/")[0] not in entries]
            refuse_unmeasurable(criteria.contract, [*measured, *to_come], named.contract)
        return fleet, judge(fleet, criteria), criteria.thresholds
    assert folder
    if not (fleet and (folder / VERDICT).is_file()):
        raise UsageError(f"{folder}: this acceptance has reached no verdict yet; continue it with: {resume}")
    if named:
        raise UsageError(
            f"{folder}: holds no copy of its checks, so it cannot be judged again; to add one, run: {resume}"
        )
    return fleet, _as_written(folder, fleet, resume), criteria.thresholds


@dataclass(frozen=True)
class _WrittenNode:
    findings: list[Finding]


@dataclass(frozen=True)
class _WrittenBetween(Finding):
    nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _WrittenVerdict:
    nodes: dict[str, _WrittenNode]
    fabric: list[_WrittenBetween]
    notes: list[str]


def _as_written(folder: Path, fleet: Fleet, resume: str) -> Verdict:
    """Read the folder's verdict.json, since 0.1.0 kept neither the criteria nor the nodes' health."""
    written = read_json(folder / VERDICT, _WrittenVerdict, f"to write it again, run: {resume}")
    named = {*written.nodes, *(node for one in written.fabric for node in one.nodes)}
    if named != {*written.nodes} or named != {*fleet.nodes}:
        raise UsageError(
            f"{folder / VERDICT}: damaged (its nodes are not the run's); to write it again, run: {resume}"
        )
    fabric = [(one.nodes, from_line(Finding, vars(one))) for one in written.fabric]
    return Verdict({node: own.findings for node, own in written.nodes.items()}, fabric, written.notes)
