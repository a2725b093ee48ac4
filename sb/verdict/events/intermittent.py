"""Judge the nodes and switches that make jobs across nodes fail now and then."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from sb.results.findings import Finding, Severity
from sb.results.parts import NETWORK, NODE
from sb.results.records import Attempt, passing_nodes
from sb.text import counted, natural_key
from sb.verdict.blame.fabric_parts import fabric_part
from sb.verdict.blame.members import Members, Run
from sb.verdict.events.failures import READ_THE_LOGS, finding_of
from sb.verdict.load.fleet import Fleet
from sb.verdict.messages import BETWEEN
from sb.verdict.outcome import RECHECK, RESUME
from sb.verdict.settings.criteria import Criteria


@dataclass
class Intermittent:
    findings: dict[str, Finding] = field(default_factory=dict)
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    blamed: set[str] = field(default_factory=set)  # or under a switch that is
    to_test: dict[str, set[str]] = field(default_factory=dict)  # by check


def judge_members(
    fleet: Fleet, checks: Sequence[str], blamed: Collection[str], criteria: Criteria
) -> Intermittent:
    """Judge the nodes by these checks together. Those that are already `blamed` explain their failures."""
    result, thresholds = Intermittent(), criteria.thresholds
    runs = [one for name in checks for one in _telling(fleet.ended(name))]
    while True:
        gone = result.blamed.union(blamed)
        left = [one for one in runs if gone.isdisjoint(one.attempt.nodes)]
        suspects = (members := Members(left, thresholds.repeats.slow_runs, criteria)).suspects()
        worst = min(suspects, key=suspects.__getitem__, default=None)
        if worst is None or suspects[worst] >= thresholds.false_alarms / len(fleet.nodes):
            break
        result.blamed.add(worst)
        result.findings[worst] = _finding(worst, members, "reject", READ_THE_LOGS)
    for nodes, own in members.switches():
        _add_switch(result, nodes, own, criteria)
    if result.fabric:
        left = [one for one in left if result.blamed.isdisjoint(one.attempt.nodes)]
        suspects = (members := Members(left, thresholds.repeats.slow_runs, criteria)).suspects()
    result.to_test = {name: set(members.to_test(name)) for name in checks}
    for node in suspects:
        is_open = any(node in nodes for nodes in result.to_test.values())
        result.findings[node] = _finding(node, members, "incomplete", RESUME if is_open else RECHECK)
    return result


def _add_switch(result: Intermittent, nodes: set[str], runs: Sequence[Run], criteria: Criteria) -> None:
    failed = [one.attempt for one in runs if one.is_bad]
    part, action = fabric_part("switch", criteria.place_of(min(nodes)), None), BETWEEN["switch"][1]
    how = f" in {len(failed):,} of the {counted(len(runs), 'test')} through it"
    result.fabric.append((sorted(nodes, key=natural_key), finding_of(part, "reject", failed[0], how, action)))
    of_each = finding_of(NETWORK, "incomplete", failed[0], f" through {part}", RECHECK)
    result.findings |= dict.fromkeys(nodes, of_each)
    result.blamed |= nodes


def _telling(ended: Sequence[Attempt]) -> Iterator[Run]:
    """Yield the runs across nodes, without the failures that a cause or a node that never passes explains."""
    passing = passing_nodes(ended)
    for one in (one for one in ended if one.nodes[1:]):
        if one.status == "ok" or (one.failed and one.cause == "unknown" and passing.issuperset(one.nodes)):
            yield Run(one, one.failed)


def _finding(node: str, members: Members, severity: Severity, action: str) -> Finding:
    runs, failed = members.pairs[node], members.bad_with(node)
    how = f" in {failed.total()} of its {len(runs)} runs in pairs, with {counted(len(failed), 'partner')}"
    return finding_of(NODE, severity, next(one.attempt for one in reversed(runs) if one.is_bad), how, action)
