"""Judge the failed jobs of all checks, since a fault that one check finds explains failures in the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from sb.verdict.blame.fabric_parts import confine
from sb.verdict.cache import Cache
from sb.verdict.events.failed_jobs import judge_failures
from sb.verdict.events.failures import Failures, Known
from sb.verdict.events.intermittent import Intermittent, ends_at_fault, judge_members
from sb.verdict.load.fleet import Fleet
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.series import Evidence


def judge_failed_checks(
    fleet: Fleet, criteria: Criteria, evidence: Sequence[Evidence], known: Known, cache: Cache
) -> tuple[Intermittent, Mapping[str, Failures]]:
    """Return the parts that fail groups now and then, and what the other failures of each check show."""
    checks = {check.name: check for check in criteria.checks}
    counts = {
        name: len(places)
        for name, places in fleet.of_checks.items()
        if cache.get(("has failed", name), len(places), partial(_has_failures, fleet, name))
    }
    of_groups = [name for name in counts if name in checks and checks[name].span == "group"]
    compute = partial(judge_members, fleet, of_groups, known.blamed, criteria)
    members = cache.get("intermittent", [counts[name] for name in of_groups], compute)
    known = replace(
        known,
        blamed=known.blamed | members.blamed,
        isolated=members.isolated,
        explained=frozenset(members.explained),
        on_trial=frozenset[str]().union(*(one.intermittent for one in members.doubts.values()))
        - known.rejected,
    )

    def in_order(known: Known, turn: int) -> dict[str, Failures]:
        judged = {}
        for name, count in counts.items():
            rails = (one.dead_rails for one in evidence if one.check == name)
            dead = {fleet.nodes[row]: part for own in rails for row, part in own.items()}
            compute = partial(judge_failures, fleet, name, checks.get(name), criteria, dead.get, known)
            judged[name] = found = cache.get(("failures", name, turn), (count, known), compute)
            confine(isolated := dict(known.isolated), found.isolated)
            known = replace(known, dead=known.dead | {one[:2] for one in found.dead_rails}, isolated=isolated)
        return judged

    judged = in_order(known, 1)
    if not (members.hidden or any(one.fabric for one in judged.values())):
        return members, judged
    # A later check may have found the switch, node or path for which an earlier one blamed another part.
    rejections = (nodes for own in judged.values() for nodes, one in own.fabric if one.severity == "reject")
    broken = frozenset(frozenset(nodes) for nodes in rejections if len(nodes) == 2)
    findings = [
        *members.findings.items(),
        *((node, one) for own in judged.values() for node, _, one in own.findings),
    ]
    rejected = known.rejected.union(node for node, one in findings if one.severity == "reject")
    hidden = frozenset(members.hidden).union(*(one.hidden for one in judged.values()))
    if ends := set[str]().union(*broken) - rejected - hidden:
        of_pairs = [name for name in counts if name in checks and checks[name].span == "pair"]
        compute = partial(ends_at_fault, fleet, of_pairs, ends, criteria)
        found = cache.get("failing ends", (ends, [counts[name] for name in of_pairs]), compute)
        members = replace(
            members, findings=members.findings | found.findings, blamed=members.blamed | found.blamed
        )
        rejected = rejected.union(found.findings)
    return members, in_order(replace(known, rejected=rejected, hidden=hidden, broken=broken), 2)


def _has_failures(fleet: Fleet, name: str) -> bool:
    return any(one.failed for one in fleet.ended(name))
