"""Choose the pairs that show what spoils a group's job: dead uplinks, or a node that does so now and then."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice

from sb.accept.stages.pairing import CANDIDATES, Round, next_round
from sb.accept.stages.slow_groups import by_leaf
from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.verdict.events.failed_fabric import without_lone_failures

_PARTNERS = 2  # in other leaves, so that a leaf is not blamed for the only one that it has met
_CONTROLS = 4  # pairs of other nodes in each round, which show how often a run is bad by chance


def pairs_across_leaves(campaign: Campaign, check: Check) -> list[Group]:
    """Return the next round that a check of pairs would run, if the fabric may have failed a pair."""
    telling = without_lone_failures(campaign.ended(check), campaign.criteria)
    ended, doubts = [one for one in telling if len(one.nodes) == 2], campaign.doubts(check)
    leaves = ({campaign.criteria.place_of(node).leaf for node in one.nodes} - {None} for one in ended)
    across = [one for one, own in zip(ended, leaves, strict=True) if len(own) > 1]
    if not any(one.failed for one in across):
        return []
    met = Counter(node for pair in {frozenset(one.nodes) for one in across} for node in pair)
    passing = campaign.passing(check)
    doubts = replace(
        doubts,
        nodes={node: None for node in doubts.nodes if node not in passing},
        groups={one: None for one in doubts.groups if len(one) == 2},
        crossing=doubts.crossing.union(node for node in passing if met[node] < _PARTNERS),
    )
    cohorts = campaign.cohorts(check, campaign.eligible(check, campaign.outsiders(check))).values()
    rounds = (
        Round(dict.fromkeys(nodes, _PARTNERS), ended, doubts, campaign.criteria, ()) for nodes in cohorts
    )
    return [pair for one in rounds for pair in next_round(one)]


def pairs_with_new_partners(campaign: Campaign, check: Check, sets: Sequence[Group]) -> list[Group]:
    """Return a pair for each node that may be intermittent. `sets` has the nodes that may run together."""
    wanted = campaign.doubts(check).intermittent
    return [pair for one in sets if not wanted.isdisjoint(one) for pair in _within(campaign, check, one)]


def _within(campaign: Campaign, check: Check, members: Group) -> list[Group]:
    doubts, ended, free, pairs = campaign.doubts(check), campaign.ended(check), dict.fromkeys(members), []
    met = Counter(frozenset(one.nodes) for one in ended)
    repeats, place_of = campaign.criteria.thresholds.repeats, campaign.criteria.place_of
    # The judge does not count the runs that give it nothing, so it might ask for ever.
    taken = Counter(node for one in ended if len(one.nodes) == 2 for node in one.nodes)
    wanted = {node for node in doubts.intermittent if taken[node] < 3 * repeats.most_pair_tests}
    broken = met.keys() - {frozenset(one.nodes) for one in ended if not one.failed}

    def take(pair: Group) -> None:
        pairs.append(pair)
        del free[pair[0]], free[pair[1]]

    def cost(pair: Group) -> tuple[bool, int, bool]:
        # Only runs within a leaf tell a node from its uplinks, so even a single neighbour comes first.
        head_start = repeats.most * (place_of(pair[0]).leaf == place_of(pair[1]).leaf)
        return frozenset(pair) in broken, met[frozenset(pair)] - head_start, pair[0] in wanted

    shuffled = random.Random(len(ended)).sample(members, len(members))  # So a leaf meets several others.
    for group in doubts.groups:
        is_new = met[frozenset(group)] < repeats.least  # After that, other partners tell more.
        if len(group) == 2 and is_new and not wanted.isdisjoint(group) and free.keys() >= {*group}:
            take(group)
    for leaf in by_leaf(campaign, members):
        for node in (node for node in leaf if node in wanted and node in free):
            pool: Iterable[str] = leaf if len(leaf) > 2 else chain(leaf, free)
            if node in doubts.crossing:
                pool = (one for one in shuffled if one not in leaf)
            others = islice((one for one in pool if one in free and one != node), CANDIDATES)
            if best := min(((one, node) for one in others), key=cost, default=None):
                take(best)
    healthy = [node for node in free if node not in doubts.suspects and node not in wanted]
    controls = islice(zip(healthy[::2], healthy[1::2], strict=False), _CONTROLS)
    return [*pairs, *controls] if pairs else []
