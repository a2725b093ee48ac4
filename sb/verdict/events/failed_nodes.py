"""Blame the failed jobs that no dead switch explains on nodes, or on the paths between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from sb.results.findings import Severity
from sb.results.parts import NETWORK, NODE, NVLINK, Part
from sb.results.records import Attempt, passing_nodes
from sb.text import counted, natural_key, some
from sb.verdict.blame.clusters import common_ends
from sb.verdict.events.failures import MOST_IN_VAIN, READ_THE_LOGS, Failures, Known, finding_of
from sb.verdict.load.fleet import Fleet, Span
from sb.verdict.noise.failures import FEWEST_TO_BLAME, failures_to_blame
from sb.verdict.outcome import RECHECK
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.thresholds import Thresholds

_COMES_AND_GOES = "Read the failed run's log; an intermittent fault is still a fault."
_REPLACE = "Replace the part that it names, or have its supplier test it."


def blame_nodes_and_paths(
    result: Failures,
    ended: Sequence[Attempt],
    fleet: Fleet,
    check: Requirement | None,
    thresholds: Thresholds,
    dead_rail: Callable[[str], Part | None],
    known: Known,
) -> None:
    """Add what these attempts of one check show to the `result`."""
    if any(one.failed for one in ended):
        to_blame = failures_to_blame(ended, check, thresholds)  # Chance strikes all kinds of node alike.
        for of_peers in _by_hardware(ended, fleet):
            _among_peers(result, of_peers, fleet, check, thresholds, dead_rail, known, to_blame)


def _by_hardware(ended: Sequence[Attempt], fleet: Fleet) -> Iterable[Sequence[Attempt]]:
    """Split the attempts, unless one joins unlike nodes. A job may fail on all nodes of one kind."""
    if len(fleet.cohorts) == 1 or not fleet.topologies:
        return [ended]
    of_kinds = defaultdict(list)
    for one in ended:
        of_kinds[frozenset(fleet.hardware[fleet.rows[node]] for node in one.nodes)].append(one)
    return of_kinds.values() if all(len(kinds) == 1 for kinds in of_kinds) else [ended]


def _among_peers(
    result: Failures,
    ended: Sequence[Attempt],
    fleet: Fleet,
    check: Requirement | None,
    thresholds: Thresholds,
    dead_rail: Callable[[str], Part | None],
    known: Known,
    to_blame: int,
) -> None:
    failed = [one for one in ended if one.failed]
    if check and check.span == "group":
        failed = [one for one in failed if known.blamed.isdisjoint(one.nodes)]
    if check and not check.required and check.stage != "burn-in":  # A missing tool says nothing of the node.
        result.left_out = next(
            (one.reason or "it could not start" for one in failed if one.cause == "setup"), result.left_out
        )
        failed = [one for one in failed if one.cause != "setup"]
    if not failed:
        return
    fix = "Fix that, and measure it again."
    if check or fleet.planned:
        fix = RECHECK if check else "Fix that, and repeat it with 'sb run --resume . --only-failed'."
    passing = passing_nodes(ended)
    case = _Check(
        result,
        ended,
        passing,
        fix,
        check.span if check else "group",
        is_accepting=bool(check),
        is_burn_in=bool(check and check.stage == "burn-in"),
        links=NVLINK if check and check.is_over_nvlink else NETWORK,
        known=known,
        to_blame=to_blame,
    )
    if not passing and len({node for one in failed for node in one.nodes}) >= thresholds.shares.nodes:
        how = " on every node" if len(fleet.cohorts) == 1 else " on every node with its hardware"
        for node, attempt in {node: one for one in failed for node in one.nodes}.items():
            case.add(node, NODE, "incomplete", attempt, how, case.fix, log=False)
        # A few bad members can fail every group, so other groups are worth a try.
        tries = Counter(node for one in failed if len(one.nodes) > 1 for node in one.nodes)
        result.excluded.update(tries)
        result.doubts.suspects.update(tries)
        result.doubts.nodes |= {
            node: None for node, times in tries.items() if case.span == "group" or times <= FEWEST_TO_BLAME
        }
        return
    case.alone([one for one in failed if len(one.nodes) == 1])
    case.in_groups([one for one in failed if len(one.nodes) > 1], dead_rail)


@dataclass(frozen=True)
class _Check:
    result: Failures
    ended: Sequence[Attempt]
    passing: set[str]  # the nodes that passed it at least once
    fix: str  # the action where the cause may be no fault
    span: Span
    is_accepting: bool
    is_burn_in: bool  # There a later pass does not make up for failures.
    links: Part  # what joins the nodes of its jobs
    known: Known
    to_blame: int  # failures of unknown cause

    def add(
        self,
        node: str,
        part: Part,
        severity: Severity,
        attempt: Attempt,
        how: str,
        action: str,
        *,
        log: bool = True,
    ) -> None:
        finding = finding_of(part, severity, attempt, how, action, log=log)
        if attempt.is_fault and self.is_accepting:  # An acceptance remembers an error by its cause.
            finding = replace(finding, check=str(attempt.cause))
        self.result.findings.append((node, part, finding))

    def alone(self, failed: Sequence[Attempt]) -> None:
        by_node, last = defaultdict(list), {one.nodes[0]: one for one in self.ended if len(one.nodes) == 1}
        for attempt in failed:
            by_node[attempt.nodes[0]].append(attempt)
        # Where every node has begun to fail, their earlier passes say nothing against any one.
        others_pass = any(node not in last or not last[node].failed for node in self.passing)
        for node, own in by_node.items():
            unexplained = [one for one in own if one.cause != "setup"]
            times = f" {len(unexplained)} times" if unexplained[1:] else ""
            if fault := next((one for one in own if one.is_fault), None):
                self.add(node, NODE, "reject", fault, "", _REPLACE)
            elif len(unexplained) >= self.to_blame and others_pass and (last[node].failed or self.is_burn_in):
                self.add(node, NODE, "reject", unexplained[-1], times, READ_THE_LOGS)
            elif not last[node].failed:
                if unexplained:
                    self.add(
                        node, NODE, "warn", unexplained[-1], f"{times}, and then passed", _COMES_AND_GOES
                    )
            else:
                self.add(node, NODE, "incomplete", own[-1], "", self.fix)
                self.result.doubts.suspects.add(node)
                if len(own) == len(unexplained) < self.to_blame:
                    self.result.doubts.groups[node,] = None

    def in_groups(self, failed: Sequence[Attempt], dead_rail: Callable[[str], Part | None]) -> None:
        """Judge the failed jobs across nodes. A group that passes clears all its members."""
        joined, among_passed = defaultdict(list), defaultdict(list)
        for attempt in failed:
            doubted = set(attempt.nodes) - self.passing
            for node in doubted:
                joined[node].append((attempt, len(doubted) == 1))
            if not doubted:
                among_passed[frozenset(attempt.nodes)].append(attempt)
        blamed = {node for node, own in joined.items() if self._never_passed(node, own, dead_rail)}
        for attempt in failed:
            if (
                attempt.is_fault
                and blamed.isdisjoint(attempt.nodes)
                and frozenset(attempt.nodes) not in among_passed
            ):
                finding = finding_of(Part("group"), "incomplete", attempt, " in a group", self.fix)
                self.result.fabric.append((attempt.nodes, finding))
        self._between(among_passed)

    def _never_passed(
        self, node: str, failed: Sequence[tuple[Attempt, bool]], dead_rail: Callable[[str], Part | None]
    ) -> bool:
        """Tell whether it is blamed. Each attempt comes with whether all its other members have passed."""
        result, last = self.result, failed[-1][0]
        with_healthy = {
            frozenset(one.nodes): one for one, is_alone in failed if is_alone and len(one.nodes) == 2
        }
        result.doubts.suspects.add(node)
        is_explained = any(one.cause != "unknown" for one in with_healthy.values())
        is_proven = is_explained or sum(is_alone for _, is_alone in failed) >= self.to_blame
        if len(with_healthy) < FEWEST_TO_BLAME or not is_proven:
            is_divisible = len(last.nodes) > 2 and last.cause != "setup" and not self.is_accepting
            action = "Split the group in two, and run it again." if is_divisible else self.fix
            self.add(node, NODE, "incomplete", last, " in every group that it joined", action)
            result.excluded.add(node)
            most = self.to_blame + MOST_IN_VAIN if self.passing else FEWEST_TO_BLAME
            if self.span == "group" or len(failed) < most:
                result.doubts.nodes[node] = None
            if self.span == "group" and not self.passing and len(failed) < self.to_blame:
                result.doubts.groups[tuple(last.nodes)] = None  # Two nodes have no other partners to try.
            return False
        worst = next((one for one in with_healthy.values() if one.is_fault), last)
        partners = {other for nodes in with_healthy for other in nodes if len(nodes) == 2} - {node}
        how = (
            f" with each of {some(sorted(partners, key=natural_key))}, which pass without it"
            if partners
            else ""
        )
        if worst.cause == "setup":
            self.add(node, NODE, "incomplete", worst, how, self.fix)
        else:
            self.add(
                node,
                (dead_rail(node) or self.links) if self.span == "pair" else NODE,
                "reject",
                worst,
                how,
                READ_THE_LOGS,
            )
        if worst.cause == "setup" or self.span != "pair":
            result.excluded.add(node)
        return True

    def _between(self, among_passed: dict[frozenset[str], list[Attempt]]) -> None:
        """Judge the groups that failed though each member has passed. The smallest explain the others."""
        paths: dict[frozenset[str], tuple[Severity, Attempt]] = {}
        for nodes, failed in sorted(among_passed.items(), key=lambda item: len(item[0])):
            broken = (path for path, (severity, _) in paths.items() if severity == "reject")
            if any(path < nodes for path in (*broken, *self.known.broken)):
                continue
            keys = {(one.job, one.attempt) for one in failed}
            same = [one for one in self.ended if (one.job, one.attempt) in keys or _repeats(one, failed[-1])]
            last, in_a_row = same[-1], list(takewhile(lambda one: one.failed, reversed(same)))
            unexplained = [one for one in failed if one.cause != "setup"]
            if fault := next((one for one in failed if one.is_fault), None):
                paths[nodes] = "reject", fault
            elif not last.failed:
                paths |= {nodes: ("warn", unexplained[-1])} if unexplained else {}
            elif sum(one.cause != "setup" for one in in_a_row) >= self.to_blame:
                is_early = self.span == "group" and not self.known.on_trial.isdisjoint(nodes)
                paths[nodes] = "incomplete" if is_early else "reject", last
            else:
                paths[nodes] = "incomplete", last
                tries = self.to_blame if unexplained else FEWEST_TO_BLAME  # A setup is tried twice.
                if len(in_a_row) < tries:
                    self.result.doubts.groups[tuple(last.nodes)] = None
        for severity in ("reject", "incomplete", "warn"):
            pairs = [
                tuple(sorted(nodes))
                for nodes, (own, _) in paths.items()
                if len(nodes) == 2 and own == severity
            ]
            for node, own in common_ends(pairs).items():
                attempts = [paths.pop(frozenset(pair))[1] for pair in own]
                worst, how = (
                    max(attempts, key=lambda one: one.is_fault),
                    f" with {counted(len(own), 'partner')}",
                )
                self.add(
                    node, self.links, severity, worst, f"{how}, and passed in other tests", READ_THE_LOGS
                )
        for nodes, (grade, attempt) in paths.items():
            if self.span == "pair" and (bad := nodes.intersection(self.known.rejected)):
                for node in bad:  # Its known fault is the likelier cause, and its recheck will tell.
                    self.add(node, self.links, "warn", attempt, " with a partner", _COMES_AND_GOES)
                continue
            if grade == "incomplete":
                for node in attempt.nodes:
                    self.add(node, NODE, grade, attempt, " in a group", self.fix)
                continue
            how = f" across {counted(len(nodes), 'node')}"
            how += ", and then passed" if grade == "warn" else ", though each passes with others"
            action = (
                _COMES_AND_GOES
                if grade == "warn"
                else "No node is at fault: check the switches and cables between them."
            )
            finding = finding_of(
                Part("path" if len(nodes) == 2 or grade == "reject" else "group"), grade, attempt, how, action
            )
            self.result.fabric.append((sorted(nodes, key=natural_key), finding))


def _repeats(later: Attempt, failed: Attempt) -> bool:
    """Tell whether a later attempt passed what this one failed. A pair must pass in the same direction."""
    is_same = later.nodes == failed.nodes if len(later.nodes) == 2 else {*failed.nodes} <= {*later.nodes}
    return is_same and not later.failed
