"""Judge what failed jobs say about their nodes. Hardware is blamed only for a fault of the hardware."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from sb.results.findings import FAILED_RAIL, Finding, Severity
from sb.results.parts import NETWORK, Part
from sb.results.records import Attempt
from sb.verdict.blame.fabric_parts import confine, fabric_part, pieces
from sb.verdict.events.failed_fabric import dead_parts
from sb.verdict.events.failed_nodes import blame_nodes_and_paths
from sb.verdict.events.failures import MOST_IN_VAIN, Failures, Known, finding_of_the_fabric, finding_under
from sb.verdict.load.fleet import Fleet
from sb.verdict.messages import listed_groups
from sb.verdict.outcome import RESUME
from sb.verdict.settings.criteria import Criteria, Requirement

Rails = Mapping[int, Mapping[str, str]]  # for the number of each rail that failed, each node's adapter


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
    ended = [one for one in fleet.ended(name) if (one.job, one.attempt) not in known.explained]
    result = Failures()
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
        # A group's job runs in too few pairs for this, and `judge_members` looks for its dead parts.
        if not check or (check.span == "pair" and not check.is_over_nvlink):
            left = _within(known.isolated, left)
            explained = _add_dead_parts(result, left, fleet, criteria, adapters, known.hidden)
            left = [one for one in left if (one.job, one.attempt) not in explained] if explained else left
        if known.hidden and check and check.span == "pair":
            left = [one for one in left if one.cause != "unknown" or known.hidden.isdisjoint(one.nodes)]
        blame_nodes_and_paths(result, left, fleet, check, criteria.thresholds, dead_rail, known)
        _ask_for_other_partners(result, attempts, left, dead, failures, is_accepting=bool(check))

    judge(on(None), {}, set())
    for rail in sorted({rail for rails in of_jobs.values() for rail in rails}):
        adapters = {node: one for rails in of_jobs.values() for node, one in rails.get(rail, {}).items()}
        dead = {node for node, adapter in adapters.items() if (node, adapter) in known.dead}
        first = len(result.findings)
        judge(on(rail), adapters, dead)
        for place, (node, _, finding) in enumerate(result.findings[first:], first):
            result.findings[place] = (
                node,
                Part("nic", (adapters[node],)) if node in adapters else NETWORK,
                finding,
            )
            dead |= {node} if finding.severity == "reject" else set()
        result.dead_rails.update((node, adapters[node], rail) for node in dead)
    return result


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
    result: Failures,
    ended: list[Attempt],
    fleet: Fleet,
    criteria: Criteria,
    adapters: Mapping[str, str],
    hidden: frozenset[str],
) -> set[tuple[str, int]]:
    """Report the dead parts of the fabric, and return the attempts that they explain."""
    explained = set[tuple[str, int]]()
    for one, failed in dead_parts(ended, fleet, criteria, result.doubts):
        nodes, decision = [fleet.nodes[row] for row in one.rows], one.decision
        if one.culprit == "uplinks" and hidden.issuperset(nodes):
            continue
        rail = next((adapters[node] for node in nodes if node in adapters), None)
        part = fabric_part(one.culprit, criteria.place_of(nodes[0]), rail)
        severity: Severity = "reject" if decision.certainty == "sure" else "incomplete"
        finding = finding_of_the_fabric(part, severity, failed[-1], decision.slow, decision.runs)
        result.fabric.append(
            (nodes, replace(finding, evidence=[*finding.evidence, *listed_groups(one.groups, fleet.nodes)]))
        )
        apart = nodes if part.kind in ("uplinks", "spine") else ()
        confine(result.isolated, pieces(apart, one.groups, fleet.nodes, criteria))
        result.cut_off.update(nodes if (part.kind, severity) == ("switch", "reject") else ())
        if part.kind == "switch" and decision.slow < decision.runs:
            result.hidden.update(under := criteria.leaf_mates(nodes[0]))
            result.findings += [(node, NETWORK, finding_under(part, failed[-1])) for node in under]
            result.excluded.update(() if decision.is_open else under)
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
        if failures[node] < MOST_IN_VAIN and node not in result.cut_off:
            result.doubts.nodes[node] = None
