"""Judge what failed jobs say about their nodes. Hardware is blamed only for a fault of the hardware."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sb.results.findings import FAILED_RAIL, Finding, Severity
from sb.results.parts import NETWORK, NODE, NVLINK, Part
from sb.results.records import Attempt, passing_nodes
from sb.text import counted, natural_key, some
from sb.verdict.blame.clusters import common_ends
from sb.verdict.blame.fabric_parts import confine, fabric_part, pieces
from sb.verdict.events.failed_fabric import dead_parts, without_lone_failures
from sb.verdict.load.fleet import Fleet, Span
from sb.verdict.messages import BETWEEN, listed_groups
from sb.verdict.noise.failures import FEWEST_TO_BLAME, failures_to_blame
from sb.verdict.outcome import RECHECK, RESUME, Doubts
from sb.verdict.settings.criteria import Criteria, Requirement
from sb.verdict.settings.thresholds import Thresholds

_MOST_IN_VAIN = 8  # failures of a node that prove nothing, before it gets no further partner
_COMES_AND_GOES = "Read the failed run's log; an intermittent fault is still a fault."
READ_THE_LOGS = "Read that job's log on this node, and its kernel log; the same job passes on other nodes."
_REPLACE = "Replace the part that it names, or have its supplier test it."


@dataclass
class Failures:
    """This holds the findings and doubts that follow from the failures of one check."""

    findings: list[tuple[str, Part, Finding]] = field(default_factory=list)
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    doubts: Doubts = field(default_factory=Doubts)
    excluded: set[str] = field(default_factory=set)  # These would fail other nodes' jobs.
    isolated: dict[str, Part] = field(default_factory=dict)  # These fail with others than their piece's.
    cut_off: set[str] = field(default_factory=set)  # by a dead switch, so that no partner would help
    left_out: str | None = None  # why an optional check could not start
    dead_rails: set[tuple[str, str, int]] = field(default_factory=set)  # each node, adapter and rail's number


@dataclass(frozen=True)
class Known:
    """This holds the faults that were found before a check's failures are judged."""

    rejected: frozenset[str]
    dead: frozenset[tuple[str, str]]  # nodes, each with an adapter that carries nothing
    blamed: frozenset[str] = frozenset()  # These explain the failure of any group that they were in.
    isolated: Mapping[str, Part] = field(default_factory=dict)  # by a dead part of the fabric
    on_trial: frozenset[str] = frozenset()  # These may yet turn out to fail now and then.


Rails = Mapping[int, Mapping[str, str]]  # for the number of each rail that failed, each node's adapter


def has_failures(fleet: Fleet, name: str) -> bool:
    return any(one.failed for one in fleet.ended(name))


def judge_failures(
    fleet: Fleet,
    name: str,
    check: Requirement | None,
    criteria: Criteria,
    dead_rail: Callable[[str], Part | None],
    known: Known,
) -> Failures:
    """Judge one check's failed jobs. Each failed rail is judged apart, since the others have passed.

    `dead_rail` returns the rail on which a node's pair tests gave no value, if there is just one.
    """
    ended, result = fleet.ended(name), Failures()
    of_jobs = _failed_rails(fleet, name, known)
    failures = Counter(node for one in ended if one.failed for node in one.nodes)

    def on(rail: int | None) -> list[Attempt]:
        """Return the attempts as one rail saw them, or with None as they were apart from single rails."""
        return [
            one if rails is None or rail in rails else replace(one, status="ok")
            for one in ended
            if (rails := of_jobs.get((one.job, one.attempt))) or rail is None or not one.failed
        ]

    def judge(attempts: list[Attempt], adapters: Mapping[str, str], dead: set[str]) -> None:
        left = [one for one in attempts if dead.isdisjoint(one.nodes) or not one.failed] if dead else attempts
        if _can_show_the_fabric(check, criteria):
            left, is_of_groups = _within(known.isolated, left), check and check.span == "group"
            telling = without_lone_failures(left, criteria) if is_of_groups else left
            explained = _add_dead_parts(result, telling, fleet, criteria, adapters)
            left = [one for one in left if (one.job, one.attempt) not in explained] if explained else left
            left = _within(result.isolated, left) if is_of_groups else left
        _judge_attempts(result, left, fleet, check, criteria.thresholds, dead_rail, known)
        _ask_for_other_partners(result, attempts, left, dead, failures, is_accepting=bool(check))

    judge(on(None), {}, set())
    for rail in sorted({rail for rails in of_jobs.values() for rail in rails}):
        adapters = {node: one for rails in of_jobs.values() for node, one in rails.get(rail, {}).items()}
        dead = {node for node, adapter in adapters.items() if (node, adapter) in known.dead}
        first = len(result.findings)
        judge(on(rail), adapters, dead)
        for place, (node, _, finding) in enumerate(result.findings[first:], first):
            result.findings[place] = node, Part("nic", (adapters[node],)), finding
            dead |= {node} if finding.severity == "reject" else set()
        result.dead_rails.update((node, adapters[node], rail) for node in dead)
    return result


def _can_show_the_fabric(check: Requirement | None, criteria: Criteria) -> bool:
    """A group's job runs in too few pairs to show a split that no topology names."""
    if not check:
        return True
    return not check.is_over_nvlink and (
        check.span == "pair" or (check.span == "group" and bool(criteria.leaves_from))
    )


def _within(piece: Mapping[str, Part], ended: list[Attempt]) -> list[Attempt]:
    """Leave out the attempts that failed across the pieces of a split fabric."""
    return (
        [one for one in ended if not one.failed or len({*map(piece.get, one.nodes)}) == 1] if piece else ended
    )


def _failed_rails(fleet: Fleet, name: str, known: Known) -> dict[tuple[str, int], Rails]:
    """Return the attempts of nodes and pairs in which nothing failed but the rails that they name."""
    named = defaultdict[tuple[str, int], dict[int, dict[str, str]]](lambda: defaultdict(dict))
    for event in fleet.events:
        if event.finding.check == FAILED_RAIL and isinstance(event.finding.value, int):
            named[event.job, event.attempt][event.finding.value][event.node] = event.finding.part
    found: dict[tuple[str, int], Rails] = {}
    for place in fleet.of_checks[name] if named else ():
        one = fleet.attempts[place]
        rails = named.get((one.job, one.attempt))
        if not rails or (one.status, one.cause) != ("failed", "unknown") or len(one.nodes) > 2:
            continue
        are_all_named = all(ends.keys() == set(one.nodes) for ends in rails.values()) and all(
            sum(map(bool, codes)) <= len(rails) for codes in one.return_codes.values()
        )
        are_known = all(not known.dead.isdisjoint(ends.items()) for ends in rails.values())
        if are_all_named and (are_known or place in fleet.with_values):  # Else all rails share one fault.
            found[one.job, one.attempt] = rails
    return found


def _add_dead_parts(
    result: Failures, ended: list[Attempt], fleet: Fleet, criteria: Criteria, adapters: Mapping[str, str]
) -> set[tuple[str, int]]:
    """Report the dead parts of the fabric, and return the attempts that they explain."""
    explained = set[tuple[str, int]]()
    for one, failed in dead_parts(ended, fleet, criteria, result.doubts):
        nodes, decision = [fleet.nodes[row] for row in one.rows], one.decision
        rail = next((adapters[node] for node in nodes if node in adapters), None)
        part = fabric_part(one.culprit, criteria.place_of(nodes[0]), rail)
        severity: Severity = "reject" if decision.certainty == "sure" else "incomplete"
        how = f" in {decision.slow:,} of the {counted(decision.runs, 'test')} through it"
        action = BETWEEN["groups" if part.kind == "spine" else part.kind][1]  # No spine is dead by design.
        finding = finding_of(part, severity, failed[-1], how, action)
        result.fabric.append(
            (nodes, replace(finding, evidence=[*finding.evidence, *listed_groups(one.groups, fleet.nodes)]))
        )
        apart = nodes if part.kind in ("uplinks", "spine") else ()
        confine(result.isolated, pieces(apart, one.groups, fleet.nodes, criteria))
        result.cut_off.update(nodes if (part.kind, severity) == ("switch", "reject") else ())
        explained.update((attempt.job, attempt.attempt) for attempt in failed)
    return explained


def _ask_for_other_partners(
    result: Failures,
    attempts: Sequence[Attempt],
    healthy: Sequence[Attempt],
    dead: Collection[str],
    failures: Counter[str],
    *,
    is_accepting: bool,
) -> None:
    """Ask for new partners for each rail that has met only dead parts. It is neither faulty nor proven."""
    failed = [one for one in attempts if one.status != "ok"]
    result.doubts.suspects.update(
        node for one in failed if one.nodes[1:] for node in one.nodes if node in dead
    )
    tested = set[str](dead).union(*(one.nodes for one in healthy))
    for node in dict.fromkeys(node for one in failed for node in one.nodes if node not in tested):
        reason = (
            f"{attempts[0].label} could not test it, since each of its tests met a dead adapter or switch"
        )
        action = RESUME if is_accepting else "Measure it with another partner."
        result.findings.append(
            (node, NETWORK, Finding(str(NETWORK), "incomplete", "left-out", reason, action))
        )
        result.excluded.update([] if dead else [node])
        if failures[node] < _MOST_IN_VAIN and node not in result.cut_off:
            result.doubts.nodes[node] = None


def _judge_attempts(
    result: Failures,
    ended: Sequence[Attempt],
    fleet: Fleet,
    check: Requirement | None,
    thresholds: Thresholds,
    dead_rail: Callable[[str], Part | None],
    known: Known,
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
        links=NVLINK if check and check.is_over_nvlink else NETWORK,
        rejected=known.rejected,
        on_trial=known.on_trial,
        to_blame=failures_to_blame(ended, check, thresholds),
    )
    if not passing and len({node for one in failed for node in one.nodes}) >= thresholds.shares.nodes:
        for node, attempt in {node: one for one in failed for node in one.nodes}.items():
            case.add(node, NODE, "incomplete", attempt, " on every node", case.fix, log=False)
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
    links: Part  # what joins the nodes of its jobs
    rejected: Collection[str]  # for other faults
    on_trial: frozenset[str]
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
            if fault := next((one for one in own if one.is_fault), None):
                self.add(node, NODE, "reject", fault, "", _REPLACE)
            elif not last[node].failed:
                if unexplained:
                    self.add(node, NODE, "warn", unexplained[-1], ", and then passed", _COMES_AND_GOES)
            elif len(unexplained) >= self.to_blame and others_pass:
                self.add(node, NODE, "reject", unexplained[-1], f" {len(unexplained)} times", READ_THE_LOGS)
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
            most = self.to_blame + _MOST_IN_VAIN if self.passing else FEWEST_TO_BLAME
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
            last = next(one for one in reversed(self.ended) if one is failed[-1] or _repeats(one, failed[-1]))
            unexplained = [one for one in failed if one.cause != "setup"]
            if any(severity == "reject" and known < nodes for known, (severity, _) in paths.items()):
                continue
            if fault := next((one for one in failed if one.is_fault), None):
                paths[nodes] = "reject", fault
            elif not last.failed:
                paths |= {nodes: ("warn", unexplained[-1])} if unexplained else {}
            elif len(unexplained) >= self.to_blame:
                is_early = self.span == "group" and not self.on_trial.isdisjoint(nodes)
                paths[nodes] = "incomplete" if is_early else "reject", last
            else:
                paths[nodes] = "incomplete", last
                tries = self.to_blame if unexplained else FEWEST_TO_BLAME  # A setup is tried twice.
                if len(failed) < tries:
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
            if self.span == "pair" and (bad := nodes.intersection(self.rejected)):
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


def finding_of(
    part: Part, severity: Severity, attempt: Attempt, how: str, action: str, *, log: bool = True
) -> Finding:
    return Finding(
        str(part),
        severity,
        "job",
        f"{attempt.label} {'hung' if attempt.status == 'timeout' else 'failed'}{how}: {attempt.reason}",
        action,
        attempt.failure_code,
        0,
        f"{attempt.benchmark}/return_code",
        evidence=[f"log: {attempt.log}"] if attempt.log and log else [],
    )
