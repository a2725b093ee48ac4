"""Find the nodes that make jobs across nodes fail now and then.

A pass does not clear such a node. So the members of a failed group run its job in pairs, with changing
partners, until the failures gather on one node or chance explains them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sb.results.findings import Finding, Severity
from sb.results.parts import NODE
from sb.results.records import Attempt
from sb.text import counted
from sb.verdict.events.failed_jobs import READ_THE_LOGS, finding_of
from sb.verdict.load.fleet import Fleet
from sb.verdict.noise.failures import FEWEST_TO_BLAME, chance_of_failures
from sb.verdict.outcome import RECHECK, RESUME
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds


@dataclass
class Intermittent:
    findings: dict[str, Finding] = field(default_factory=dict)
    blamed: set[str] = field(default_factory=set)
    to_test: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by check


def judge_members(
    fleet: Fleet, checks: Sequence[str], blamed: Collection[str], criteria: Criteria
) -> Intermittent:
    """Judge the nodes by these checks together. Those that are already `blamed` explain their failures."""
    result, attempts = Intermittent(), [one for name in checks for one in _telling(fleet.ended(name))]
    thresholds = criteria.thresholds
    leaves = Counter(place.leaf for place in criteria.places.values())
    leaf_of = {
        node: place.leaf for node, place in criteria.places.items() if place.leaf and leaves[place.leaf] > 1
    }
    while True:
        gone = result.blamed.union(blamed)
        runs = _Runs([one for one in attempts if gone.isdisjoint(one.nodes)], thresholds)
        chances = {node: runs.chance(node) for node in runs.suspects(leaf_of)}
        worst = min(chances, key=chances.__getitem__, default=None)
        if worst is None or chances[worst] >= thresholds.false_alarms / len(fleet.nodes):
            break
        result.blamed.add(worst)
        result.findings[worst] = runs.finding(worst, "reject", READ_THE_LOGS)
    for name in checks:
        result.to_test[name].update(runs.to_test(name))
    for node in (node for node, chance in chances.items() if chance < thresholds.false_alarms):
        is_open = any(node in nodes for nodes in result.to_test.values())
        result.findings[node] = runs.finding(node, "incomplete", RESUME if is_open else RECHECK)
    return result


def _telling(ended: Sequence[Attempt]) -> Iterator[Attempt]:
    """Yield the runs across nodes, without the failures that a cause or a node that never passes explains."""
    passing = set[str]().union(*(one.nodes for one in ended if one.status == "ok"))
    for one in (one for one in ended if one.nodes[1:]):
        if one.status == "ok" or (one.failed and one.cause == "unknown" and passing.issuperset(one.nodes)):
            yield one


class _Runs:
    def __init__(self, attempts: Sequence[Attempt], thresholds: Thresholds) -> None:
        self._thresholds, self._attempts = thresholds, attempts
        self._failed = [one for one in attempts if one.failed]
        self._runs = Counter(node for one in attempts for node in one.nodes)
        self._failures = Counter(node for one in self._failed for node in one.nodes)
        self._pairs = defaultdict[str, list[Attempt]](list)
        for one in (one for one in attempts if len(one.nodes) == 2):
            for node in one.nodes:
                self._pairs[node].append(one)

    def _failed_with(self, node: str) -> Counter[str]:
        failed = (one for one in self._pairs[node] if one.failed)
        return Counter(other for one in failed for other in one.nodes if other != node)

    def suspects(self, leaf_of: Mapping[str, str]) -> Iterator[str]:
        """Yield the nodes that have failed with several partners, where no uplinks can be the cause."""
        for node in self._failures:
            partners = self._failed_with(node)
            if len(partners) >= FEWEST_TO_BLAME and (
                node not in leaf_of or leaf_of[node] in map(leaf_of.get, partners)
            ):
                yield node

    def chance(self, node: str) -> float:
        """Return the chance that a healthy node fails so often, given the runs that it had no part in."""
        # One bad path must not convict its end, so the worst counts as one failure. So does a larger group.
        failed = self._failed_with(node)
        extra = max(failed.values(), default=0) - 1
        others = len(self._failed) - self._failures[node], len(self._attempts) - self._runs[node]
        return chance_of_failures(
            failed.total() - extra, len(self._pairs[node]) - extra, *others, self._thresholds
        )

    def to_test(self, check: str) -> Iterator[str]:
        """Yield the members of the check's smallest failed groups that have not passed often enough since."""
        repeats, ended = self._thresholds.repeats, [one for one in self._attempts if one.label == check]
        failed = {frozenset(one.nodes) for one in ended if one.failed}
        smallest = {group for group in failed if not any(other < group for other in failed)}
        passes, in_pairs = dict[str, int](), Counter[str]()
        for one in ended:
            if len(one.nodes) == 2:
                in_pairs.update(one.nodes)
                passes |= {node: passes[node] + 1 for node in one.nodes if node in passes}
            if one.failed and frozenset(one.nodes) in smallest:
                passes |= dict.fromkeys(one.nodes, 0)
        for node, since in passes.items():
            is_due = since < repeats.most and in_pairs[node] < 2 * repeats.most_pair_tests
            if is_due and self.chance(node) < self._thresholds.shares.worth_more_runs:
                yield node

    def finding(self, node: str, severity: Severity, action: str) -> Finding:
        pairs, failed = self._pairs[node], self._failed_with(node)
        partners = counted(len(failed), "partner")
        how = f" in {failed.total()} of its {len(pairs)} runs in pairs, with {partners}"
        return finding_of(NODE, severity, next(one for one in reversed(pairs) if one.failed), how, action)
