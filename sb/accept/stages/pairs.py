"""Run pair tests in rounds. All checks share a round: nodes that have finished one take the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from sb.accept.stages.pairing import Round, next_round
from sb.accept.stages.same_fault import meetings
from sb.accept.state import Campaign, Steps
from sb.accept.suite import Check, JobRequest

_MOST_ROUNDS = 64
_SCREENS = 2  # A node meets one partner in its leaf and one in another, and is each end of a pair once.
_TESTS_OF_A_SMALL_FLEET = 32  # It meets more, or its few healthy nodes might never meet each other.


def run_pairs(campaign: Campaign, checks: Sequence[Check], coming: Sequence[Check]) -> Steps:
    for number in range(1, _MOST_ROUNDS + 1):
        jobs = _next_jobs(campaign, [check for check in checks if campaign.has_time_for(check)], coming)
        if not (yield from campaign.measure_all(jobs, f"round {number}")):
            break


def _next_jobs(campaign: Campaign, checks: Sequence[Check], coming: Sequence[Check]) -> list[JobRequest]:
    eligible = {check.name: campaign.eligible(check) for check in checks}
    untested = {check.name: set(eligible[check.name]) - campaign.tried(check) for check in checks}
    taken, earlier, passed, jobs = set[str](), set[str](), set(campaign.invocation.passed_before), []
    isolated, controls = campaign.verdict.isolated, passed if campaign.record.beginnings() else set()
    for place, check in enumerate(checks):
        doubts, ended = campaign.doubts(check), campaign.ended(check)
        if len(ended) > 2 and all(one.status == "skipped" or one.cause == "setup" for one in ended):
            continue
        awaited = set[str]().union(*(untested[later.name] for later in checks[place + 1 :]))
        # A rejected node is tested, but is nobody's good partner.
        doubts = replace(
            doubts,
            nodes=dict.fromkeys(untested[check.name] & campaign.rejected) | doubts.nodes,
            groups=doubts.groups | dict.fromkeys(meetings(campaign, check)),
            suspects=doubts.suspects | campaign.rejected,
        )
        if doubts.suspects.issuperset(eligible[check.name]):  # A waived rail leaves a node's others healthy.
            waived = {node for covered in campaign.verdict.waived.values() for node, _ in covered}
            doubts.suspects -= waived.difference(doubts.nodes, campaign.rejected)
        crossing = doubts.crossing.union(
            *(pair for pair in doubts.groups if len({*map(isolated.get, pair)}) > 1)
        )
        for cohort in campaign.cohorts(check, eligible[check.name]).values():
            is_first, reachable_sets = earlier.isdisjoint(cohort), defaultdict(list)
            screens = _screens(campaign, len(cohort), coming) if is_first else 1
            # The first check must still find out which group each of the other nodes belongs to.
            is_placing = is_first and any(
                node not in isolated and (node in doubts.nodes or node in untested[check.name])
                for node in cohort
            )
            for node in (node for node in cohort if node not in taken):
                piece = isolated.get(node)
                may_cross = node in crossing or (is_placing and piece is not None and piece.kind == "groups")
                reachable_sets[None if may_cross else piece].append(node)
            for nodes in reachable_sets.values():
                wanted = {node: 1 if node in passed else screens for node in nodes}
                pairs = next_round(Round(wanted, ended, doubts, campaign.criteria, awaited, controls))
                jobs += [JobRequest(check, pair) for pair in pairs]
                taken.update(node for pair in pairs for node in pair)
        taken.update(doubts.suspects.intersection(doubts.nodes))
        earlier.update(eligible[check.name])
    return jobs


def _screens(campaign: Campaign, nodes: int, coming: Sequence[Check]) -> int:
    has_time_to_spare = campaign.budget.seconds_left > 4 * sum(
        campaign.budget.cost(one, nodes) for one in coming
    )
    return max(_SCREENS, math.ceil(2 * _TESTS_OF_A_SMALL_FLEET / nodes) if has_time_to_spare else 0)
