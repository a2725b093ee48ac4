"""Judge the switches and uplinks that make jobs across nodes fail, and the nodes that do so now and then."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from sb.results.findings import Finding, Severity
from sb.results.parts import NODE, Part
from sb.text import counted, natural_key
from sb.verdict.blame.fabric_parts import fabric_part, pieces
from sb.verdict.blame.likeliest import Cause, Run, likeliest_causes
from sb.verdict.blame.members import Bounds, Runs, members_to_test, runs_wanted, unexplained
from sb.verdict.events.failures import READ_THE_LOGS, finding_of, finding_of_the_fabric, finding_under
from sb.verdict.load.fleet import Fleet
from sb.verdict.noise.stats import ENOUGH
from sb.verdict.outcome import RECHECK, RESUME, Doubts
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds


@dataclass
class Intermittent:
    findings: dict[str, Finding] = field(default_factory=dict)
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    blamed: set[str] = field(default_factory=set)  # or under a switch that is
    hidden: set[str] = field(default_factory=set)  # by a switch that fails now and then
    isolated: dict[str, Part] = field(default_factory=dict)  # by their uplinks
    explained: set[tuple[str, int]] = field(default_factory=set)  # failed attempts
    doubts: dict[str, Doubts] = field(default_factory=dict)  # by check


def judge_members(
    fleet: Fleet, checks: Sequence[str], blamed: Collection[str], criteria: Criteria
) -> Intermittent:
    """Judge the nodes by these checks together. Those that are already `blamed` explain their failures."""
    guess, result = criteria.thresholds.repeats.slow_runs, Intermittent()
    of_checks = {name: _telling(fleet, name, set(blamed)) for name in checks}
    runs = sorted((one for own in of_checks.values() for one in own), key=lambda one: one.place)
    causes = likeliest_causes(runs, guess, criteria.leaf_of, criteria.thresholds)
    rest = unexplained(_among_passing(runs), causes)
    worth = criteria.thresholds.odds.worth_more_runs
    members = set(members_to_test(rest, guess, Bounds(worth, 1 / worth), criteria.thresholds))
    for name, own in of_checks.items():
        result.doubts[name] = runs_wanted(own, members, causes, criteria)
    on_trial = set[str]().union(*(one.intermittent for one in result.doubts.values()))
    for cause in (one for one in causes if one.is_likely):
        _add_cause(result, cause, fleet, RECHECK if on_trial.isdisjoint(cause.nodes) else RESUME, criteria)
    result.fabric += _unexplained_failures(rest, fleet, criteria.thresholds)
    return result


def ends_at_fault(
    fleet: Fleet, checks: Sequence[str], ends: Collection[str], criteria: Criteria
) -> Intermittent:
    """Return the `ends` of failing paths that explain the checks' failures better than those paths."""
    runs, result = [one for name in checks for one in _telling(fleet, name, set())], Intermittent()
    guess = criteria.thresholds.repeats.slow_runs
    for cause in likeliest_causes(runs, guess, criteria.leaf_of, criteria.thresholds):
        if cause.culprit == "end" and cause.is_likely and not cause.nodes.isdisjoint(ends):
            _add_cause(result, cause, fleet, RECHECK, criteria)
    return result


def _unexplained_failures(
    runs: Runs, fleet: Fleet, thresholds: Thresholds
) -> Iterator[tuple[list[str], Finding]]:
    """Yield a finding if pairs fail too often to accept, though no part stands out."""
    # A pair that never passes is a dead path, and a larger group may hold one.
    passed = {one.nodes for one in runs if not one.is_bad and len(one.nodes) == 2}
    pairs = [one for one in runs if one.nodes in passed]
    failed = [fleet.attempts[one.place] for one in pairs if one.is_bad]
    if len(failed) >= max(ENOUGH, thresholds.shares.congested * len(pairs)):
        how = f" in {len(failed):,} of {len(pairs):,} runs in pairs, and no part explains it"
        nodes = sorted({node for one in failed for node in one.nodes}, key=natural_key)
        yield nodes, finding_of(Part("group"), "incomplete", failed[-1], how, RECHECK)


def _telling(fleet: Fleet, check: str, blamed: set[str]) -> list[Run[str]]:
    """Return the runs across nodes that passed, or failed for no known cause. If all failed, none tells."""
    runs = [
        Run(frozenset(one.nodes), one.failed, place, check)
        for place in fleet.of_checks[check]
        if (one := fleet.attempts[place]).nodes[1:] and blamed.isdisjoint(one.nodes)
        if one.status == "ok" or (one.failed and one.cause == "unknown")
    ]
    return [] if all(one.is_bad for one in runs) else runs


def _among_passing(runs: Runs) -> list[Run[str]]:
    """Leave out the failures of each node that has never passed that check. It gets its own partners."""
    passed = {(node, one.check) for one in runs if not one.is_bad for node in one.nodes}
    return [one for one in runs if all((node, one.check) in passed for node in one.nodes)]


def _add_cause(
    result: Intermittent, cause: Cause[str], fleet: Fleet, to_settle: str, criteria: Criteria
) -> None:
    nodes = sorted(cause.nodes, key=natural_key)
    failed = [fleet.attempts[one.place] for one in cause.runs if one.is_bad]
    severity: Severity = "reject" if cause.is_sure else "incomplete"
    result.explained.update((one.job, one.attempt) for one in failed)
    if cause.culprit == "end":
        pairs = [fleet.attempts[one.place] for one in cause.runs if len(one.nodes) == 2]
        bad = [one for one in pairs if one.failed]
        partners = counted(len({frozenset(one.nodes) for one in bad}), "partner")
        how = f" in {len(bad)} of its {len(pairs)} runs in pairs, with {partners}"
        action = READ_THE_LOGS if cause.is_sure else to_settle
        result.findings[nodes[0]] = finding_of(NODE, severity, (bad or failed)[-1], how, action)
        result.blamed.update(nodes if cause.is_sure else ())
        return
    part = fabric_part(cause.culprit, criteria.place_of(nodes[0]), None)
    finding = finding_of_the_fabric(part, severity, failed[0], len(failed), len(cause.runs))
    result.fabric.append((nodes, finding if cause.is_sure else replace(finding, action=to_settle)))
    if cause.culprit == "switch":
        under = criteria.leaf_mates(nodes[0])
        result.findings = dict.fromkeys(under, finding_under(part, failed[0])) | result.findings
        result.blamed.update(nodes if cause.is_sure else ())
        result.hidden.update(under if not cause.is_steady else ())
    elif cause.is_sure:
        result.isolated |= pieces(nodes, (), (), criteria)
