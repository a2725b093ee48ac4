"""Run a job across all remaining nodes. If it fails, hangs or is slow, narrow it down to its cause."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, combinations

from sb.accept.stages.failed_groups import pairs_with_new_partners
from sb.accept.stages.group_sizes import groups_by_size
from sb.accept.stages.slow_groups import next_groups
from sb.accept.state import Campaign, Steps
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.results.records import Attempt

_TRIES = 6  # with all that are left, each without the nodes that the last one lost or found at fault
_SMALLEST = 4  # nodes that can be split into two groups
_HOPELESS = 4  # groups that all fail to start, before it is taken for everyone's setup


def run_together(campaign: Campaign, check: Check) -> Steps:
    """Yield the batches of one check across nodes."""
    # All nodes run first, since a budget must not end on pieces; and last, since a floor is about them all.
    yield from _other_checks_again(campaign, check)
    for _ in range(_TRIES):
        outsiders = campaign.outsiders(check)
        yield from _across_all(campaign, check)
        yield from _on_single_nodes(campaign, check)
        if check.is_collective:
            yield from _by_size(campaign, check)
        yield from _settle(campaign, check)
        if check.is_collective and campaign.outsiders(check) == outsiders:
            yield from _end_on_the_whole(campaign, check)
        if campaign.outsiders(check) == outsiders:
            break
    yield from _other_checks_again(campaign, check)


def _end_on_the_whole(campaign: Campaign, check: Check) -> Steps:
    last = {node: one.nodes for one in campaign.ended(check) for node in one.nodes}
    passed = [one for one in _sets(campaign, check) if _has_passed(campaign, check, one)]
    yield from campaign.measure(check, [one for one in passed if not {*one} <= {*last[one[0]]}], "")
    yield from _settle(campaign, check)  # That run may have failed, or been slow.


def _other_checks_again(campaign: Campaign, check: Check) -> Steps:
    """Run the other checks without the nodes that have since been found to spoil them."""
    for other in campaign.checks:
        if other.span == "group" and other is not check and campaign.verdict.excluded & campaign.tried(other):
            yield from _across_all(campaign, other)
            yield from _settle(campaign, other)


def _across_all(campaign: Campaign, check: Check) -> Steps:
    for _ in range(_TRIES):
        groups, outsiders = _wanted(campaign, check), campaign.outsiders(check)
        yield from _on_single_nodes(campaign, check)
        yield from _run(campaign, check, groups, "")
        yield from _bisect(campaign, check, list(_failing(campaign, check, groups)))
        if campaign.outsiders(check) == outsiders:
            break


def _on_single_nodes(campaign: Campaign, check: Check) -> Steps:
    """Run the job on a few single nodes, which give training its rating."""
    # They have passed in a group, so they hide no node that hangs there.
    doubts, few = campaign.doubts(check), campaign.criteria.thresholds.repeats.least
    asked = {group[0] for group in doubts.groups if len(group) == 1} - doubts.suspects
    chosen = [[node for node in members if node in asked][:few] for members in _sets(campaign, check)]
    if asked and _has_time_to_spare(campaign, check, 1):
        yield from _run(campaign, check, [(node,) for nodes in chosen for node in nodes], "on single nodes")


def _by_size(campaign: Campaign, check: Check) -> Steps:
    """Run the collective in groups of each size."""
    sets = [one for one in _sets(campaign, check) if _has_passed(campaign, check, one)]
    for purpose, groups in groups_by_size(campaign, check, sets):
        unfit = campaign.unfit(check)
        if (groups := [one for one in groups if unfit.isdisjoint(one)]) and _has_time_to_spare(
            campaign, check, 2
        ):
            yield from _run(campaign, check, groups, purpose)
            yield from _bisect(campaign, check, list(_failing(campaign, check, groups)))


def _has_time_to_spare(campaign: Campaign, check: Check, runs: int) -> bool:
    """Tell whether extra runs would leave time for the required checks that have yet to run."""
    to_come = (one for one in campaign.checks if one.span == "group" and not campaign.ended(one))
    reserve = sum(one.seconds for one in to_come if one.required and campaign.eligible(one))
    return campaign.budget.seconds_left >= runs * check.seconds + reserve


def _settle(campaign: Campaign, check: Check) -> Steps:
    """Run what the judge is unsure of. A straggler goes first, since it slows every group that it is in."""
    for _ in range(2 * campaign.criteria.thresholds.repeats.most_pair_tests):
        # Once another job has failed by chance, it takes more failures to blame a node.
        yield from _with_healthy_partners(campaign, check, campaign.doubts(check).nodes)
        yield from _with_new_partners(campaign, check)
        outsiders = campaign.outsiders(check)
        doubted = [one for one in campaign.doubts(check).groups if outsiders.isdisjoint(one)]
        last = {tuple(one.nodes): one for one in campaign.ended(check)}
        slow = [one for one in doubted if one in last and last[one].status == "ok" and len(one) > 1]
        others = [one for one in doubted if one in last and one not in slow]
        group = min(others, key=len, default=None)
        groups = (
            [group]
            if group
            else _unsure(campaign, check) or next_groups(campaign, check, slow, _sets(campaign, check))
        )
        if not (
            _has_time_to_spare(campaign, check, 1)
            and (yield from campaign.measure(check, groups, "confirming"))
        ):
            break
        if group and _failing(campaign, check, [group]):
            yield from _narrow(campaign, check, group)


def _with_new_partners(campaign: Campaign, check: Check) -> Steps:
    """Run the job in pairs while some node may fail or slow it now and then."""
    while campaign.doubts(check).intermittent and _has_time_to_spare(campaign, check, 1):
        pairs = pairs_with_new_partners(campaign, check, _sets(campaign, check))
        if not (yield from campaign.measure(check, pairs, "in pairs")):
            break


def _sets(campaign: Campaign, check: Check) -> list[Group]:
    return [tuple(members) for members in _alike(campaign, check, campaign.eligible(check))]


def _has_passed(campaign: Campaign, check: Check, group: Group) -> bool:
    runs = [one for one in campaign.ended(check) if tuple(one.nodes) == group]
    return bool(runs) and runs[-1].status == "ok"


def _alike(campaign: Campaign, check: Check, nodes: Iterable[str]) -> list[list[str]]:
    """Return the sets of nodes that can run one job: of one kind, with a healthy fabric between them."""
    sets, apart = defaultdict(list), campaign.verdict.apart[check.name]
    for kind, cohort in campaign.cohorts(check, nodes).items():
        for node in cohort:
            sets[kind, node if node in apart else campaign.verdict.isolated.get(node)].append(node)
    return list(sets.values())


def _wanted(campaign: Campaign, check: Check) -> list[Group]:
    """Return the groups to run: all nodes for a collective, or else the new ones and one that passed."""
    ended, tried, groups = campaign.ended(check), campaign.tried(check), []
    to_repeat = {node for one in ended if one.failed for node in one.nodes}
    # A job that was slow says nothing of the others, once the cause has left.
    doubts = campaign.doubts(check)
    doubted = doubts.suspects.union(*(one for one in doubts.groups if len(one) > 1))
    gone = (campaign.unfit(check) & doubted).union(campaign.verdict.apart[check.name])
    to_repeat.update(*(one.nodes for one in ended if not gone.isdisjoint(one.nodes)))
    # A node that has passed, and is only away, is still one of the accepted.
    away = campaign.absent.intersection(campaign.invocation.passed_before)
    done = {frozenset(one.nodes) - away for one in ended if one.status == "ok"}
    for members in _sets(campaign, check):
        if not to_repeat.isdisjoint(members) or (check.takes_all and frozenset(members) not in done):
            groups.append(members)
        elif new := [node for node in members if node not in tried]:
            groups.append((*[node for node in members if node in tried][:1], *new))
    return groups


def _unsure(campaign: Campaign, check: Check) -> list[Group]:
    """Return the groups in which some rank was slow. A repeat takes no longer with all their members."""
    wanted, groups = campaign.passing(check).intersection(campaign.doubts(check).nodes), list[Group]()
    resting = set(campaign.invocation.passed_before) - wanted
    for members in _sets(campaign, check):
        if not wanted.isdisjoint(members):
            control = [node for node in members if node in resting][:1]
            groups.append((*control, *(node for node in members if node not in resting)))
    failing = _failing(campaign, check, groups)
    groups = [one for one in groups if one not in failing]
    # Those give no values, however often they run, so the pieces that passed take their place.
    left = set[str]().union(*failing)
    for attempt in reversed(campaign.ended(check)):
        if (
            attempt.status == "ok"
            and attempt.nodes[1:]
            and left >= {*attempt.nodes}
            and wanted & {*attempt.nodes}
        ):
            groups.append(tuple(attempt.nodes))
            left -= {*attempt.nodes}
    return groups


def _run(campaign: Campaign, check: Check, groups: Iterable[Group], purpose: str) -> Steps:
    """Run the groups that have not run before."""
    done = {tuple(attempt.nodes) for attempt in campaign.ended(check)}
    yield from campaign.measure(check, [group for group in groups if group not in done], purpose)


def _failing(campaign: Campaign, check: Check, groups: Iterable[Group]) -> dict[Group, Attempt]:
    last = {tuple(attempt.nodes): attempt for attempt in campaign.ended(check)}
    return {group: last[group] for group in groups if group in last and last[group].failed}


def _pieces(group: Group) -> list[Group]:
    """Split a group into halves, or a large one, which may hold several faults, into √n pieces."""
    count = max(2, math.isqrt(len(group)))
    return [group[len(group) * piece // count : len(group) * (piece + 1) // count] for piece in range(count)]


def _bisect(campaign: Campaign, check: Check, failed: Sequence[Group]) -> Steps:
    suspects: list[str] = []
    while failed:
        suspects += [node for group in failed if len(group) < _SMALLEST for node in group]
        pieces = [piece for group in failed if len(group) >= _SMALLEST for piece in _pieces(group)]
        yield from _run(campaign, check, pieces, "bisecting")
        failing = _failing(campaign, check, pieces)
        if len(failing) == len(pieces) >= _HOPELESS and all(one.cause == "setup" for one in failing.values()):
            return
        failed = list(failing)
    for peers in campaign.cohorts(check, campaign.fleet.nodes).values() if suspects else ():
        own = [node for node in suspects if node in peers]
        for pair in combinations(own, 2) if len(own) == _SMALLEST - 1 else ():
            if campaign.passing(check).isdisjoint(peers):  # Three nodes have no halves, but two may pass.
                yield from _run(campaign, check, [pair], "bisecting")
    yield from _with_healthy_partners(campaign, check, suspects)


def _with_healthy_partners(campaign: Campaign, check: Check, suspects: Collection[str]) -> Steps:
    for _ in range(campaign.criteria.thresholds.repeats.most * len(suspects)):
        if not (yield from campaign.measure(check, _next_partners(campaign, check, suspects), "confirming")):
            break


def _next_partners(campaign: Campaign, check: Check, suspects: Collection[str]) -> list[Group]:
    """Pair each suspect that has never passed with the node that has, and that it has met least."""
    passing, unfit, pairs = campaign.passing(check), campaign.unfit(check), list[Group]()
    met = Counter(frozenset(attempt.nodes) for attempt in campaign.ended(check))
    place_of, most = campaign.criteria.place_of, campaign.criteria.thresholds.repeats.most_pair_tests
    doubted = set(suspects).intersection(campaign.doubts(check).nodes) - passing - unfit
    for members in _alike(
        campaign, check, (node for node in campaign.fleet.nodes if node in doubted or node in passing)
    ):
        healthy = [node for node in members if node in passing and node not in unfit]
        free, mates = dict.fromkeys(healthy), defaultdict(list)
        for node in healthy:
            mates[place_of(node).leaf].append(node)
        for node in (node for node in members if node in doubted):
            times = {one: met[frozenset((one, node))] for one in healthy}
            fewest = min(times.values(), default=0)
            # Within its leaf, no uplinks can be the cause.
            near = (one for one in mates[place_of(node).leaf] if one in free)
            partner = next((one for one in chain(near, free) if times[one] == fewest), None)
            # Repeats with a single partner prove nothing.
            if partner and (not fewest or len(healthy) > 1) and sum(times.values()) < most:
                del free[partner]
                pairs.append((partner, node))
    return pairs


def _narrow(campaign: Campaign, check: Check, group: Group) -> Steps:
    """Narrow down a failing group whose pieces all pass, by mixing its quarters while a mix still fails."""
    while len(group) >= _SMALLEST:
        a, b, c, d = (group[len(group) * piece // 4 : len(group) * (piece + 1) // 4] for piece in range(4))
        for mixes in ([a + b, c + d], [a + c, b + d], [a + d, b + c]):
            yield from _run(campaign, check, mixes, "bisecting")
            if failing := _failing(campaign, check, mixes):
                group = next(iter(failing))
                break
        else:
            break
