"""The one judge makes a verdict from the measurements and the criteria alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sb.results.findings import Finding, state_of
from sb.verdict.cache import Cache
from sb.verdict.contract.clauses import Clauses
from sb.verdict.contract.measured import FloorSpeeds, speeds_of, with_floors
from sb.verdict.coverage.values import ValueCoverage
from sb.verdict.draft import Draft
from sb.verdict.load.fleet import Fleet, Series
from sb.verdict.messages import slowest_that_passed
from sb.verdict.outcome import Acceptance, Verdict
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.series import Evidence, judge_series


def judge(fleet: Fleet, criteria: Criteria, cache: Cache | None = None) -> Verdict:
    """Return the verdict on the fleet. A `cache` must serve only one fleet and one set of criteria."""
    contract = criteria.contract
    of_series = [
        cache.get(
            (one.name, one.span), _version(one, fleet), partial(_judge_with_floors, one, fleet, criteria)
        )
        if cache
        else _judge_with_floors(one, fleet, criteria)
        for one in _series_to_judge(fleet, criteria)
    ]
    evidence = [one for one, _ in of_series]
    draft = Draft(fleet, criteria, cache or Cache())
    values = ValueCoverage(fleet, criteria, evidence, draft.cache)
    clauses = (
        Clauses(contract, draft, [one for _, speeds in of_series for one in speeds]) if contract else None
    )
    if clauses:
        clauses.add_hardware()
    for node, topology in fleet.topologies.items() if criteria.waivers else ():
        draft.findings[node] = draft.waivers.without_counts_of_waived_ports(
            node, topology, draft.findings[node]
        )
    draft.add_facts(evidence)
    shortfalls = [shortfall for one in evidence for shortfall in one.comparison.shortfalls]
    explained = draft.nodes_with("incomplete")  # A job that failed or never ran accounts for its values.
    draft.add_shortfalls(shortfalls, evidence)
    acceptance = None
    if fleet.record:
        draft.add_held(fleet.record)
        explained |= draft.add_coverage(fleet.record, acceptance := Acceptance())
    draft.add_gaps(values, evidence, explained | draft.nodes_with("reject") | draft.busy)
    if clauses:
        clauses.add_floors()
    if fleet.record and acceptance:
        draft.sum_up(fleet.record, acceptance)
    findings, fabric = draft.waived()
    passed = [
        one
        for each in evidence
        for one in each.comparison.slowest
        if state_of(findings[fleet.nodes[one.rows[0]]]) == "accept"
    ]
    notes = [
        *draft.notes,
        *draft.waivers.notes(),
        *fleet.notes,
        *fleet.notes_on_health,
        *values.notes(),
        *slowest_that_passed(passed, fleet.nodes),
    ]
    verdict = Verdict(
        findings,
        fabric,
        notes,
        acceptance,
        draft.doubts,
        draft.findings,
        frozenset(draft.busy),
        frozenset(draft.excluded),
        draft.isolated,
        draft.waiting,
        draft.apart,
        waived=draft.waivers.used,
        slow_entries=dict(draft.slow_entries),
    )
    return replace(verdict, contract=clauses.decide(verdict, values.unmeasured())) if clauses else verdict


def _version(series: Series, fleet: Fleet) -> tuple[Series, int]:
    """A job that fails adds no value to its series, but changes what is worth asking for."""
    return series, len(fleet.of_checks.get(fleet.check_of(series), ()))


def _series_to_judge(fleet: Fleet, criteria: Criteria) -> Iterator[Series]:
    """Leave out a group's metrics from its check's runs on single nodes, which only serve as a reference."""
    of_groups = {check.name for check in criteria.checks if check.span == "group"}
    joint = {one.name for one in fleet.series() if one.span == "group"} if of_groups else set()
    return (
        one
        for one in fleet.series()
        if one.shared or one.name not in joint or fleet.check_of(one) not in of_groups
    )


def _judge_with_floors(
    series: Series, fleet: Fleet, criteria: Criteria
) -> tuple[Evidence, list[FloorSpeeds]]:
    speeds = list(speeds_of(series, fleet, criteria))
    evidence = judge_series(series, fleet, with_floors(criteria, series, speeds, fleet))
    for one in speeds if series.span == "pair" else ():
        one.add_slow_links(evidence.comparison.shortfalls, fleet.nodes)
    return evidence, speeds


def faults_of(fleet: Fleet, criteria: Criteria) -> dict[str, list[Finding]]:
    """Return the findings that do not depend on any speed."""
    draft = Draft(fleet, criteria, Cache())
    draft.add_facts(())
    return draft.findings
