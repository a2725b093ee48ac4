"""Choose the pairs that show why a group's job fails: dead uplinks, or a node that fails now and then."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from sb.accept.stages.pairing import Round, next_round
from sb.accept.stages.slow_groups import by_leaf
from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group

_PARTNERS = 2  # in other leaves, so that a leaf is not blamed for the only one that it has met
_CANDIDATES = 32
_CONTROLS = 4  # pairs of other nodes in each round, which show how often the job fails by chance


def pairs_across_leaves(campaign: Campaign, check: Check) -> list[Group]:
    """Return the next round that a check of pairs would run, if a pair of two leaves has failed."""
    ended, doubts = [one for one in campaign.ended(check) if len(one.nodes) == 2], campaign.doubts(check)
    across = [
        one
        for one in ended
        if len({campaign.criteria.place_of(node).leaf for node in one.nodes} - {None}) > 1
    ]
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
    """Return a pair for each node that may fail now and then. `sets` has the nodes that may run together."""
    doubts, met = campaign.doubts(check), Counter(frozenset(one.nodes) for one in campaign.ended(check))
    pairs = list[Group]()
    for members in (one for one in sets if not doubts.intermittent.isdisjoint(one)):
        free, before = dict.fromkeys(members), len(pairs)
        for pair in (
            one for one in doubts.groups if len(one) == 2 and not doubts.intermittent.isdisjoint(one)
        ):
            if free.keys() >= {*pair}:
                pairs.append(pair)
                del free[pair[0]], free[pair[1]]
        for pool in _pools(campaign, members):
            for node in (node for node in pool if node in doubts.intermittent and node in free):
                others = islice((one for one in pool if one in free and one != node), _CANDIDATES)
                ranked = ((met[frozenset((node, one))], one in doubts.intermittent, one) for one in others)
                if best := min(ranked, default=None):
                    pairs.append((best[-1], node))
                    del free[node], free[best[-1]]
        healthy = [node for node in free if node not in doubts.suspects and node not in doubts.intermittent]
        if len(pairs) > before:
            pairs += islice(zip(healthy[::2], healthy[1::2], strict=False), _CONTROLS)
    return pairs


def _pools(campaign: Campaign, members: Group) -> Iterator[Group]:
    """Yield the nodes that are to meet. Within a leaf, its uplinks cannot be taken for one of its nodes."""
    leaves = by_leaf(campaign, members)
    yield from (leaf for leaf in leaves if len(leaf) > 2)
    if few := tuple(node for leaf in leaves if len(leaf) <= 2 for node in leaf):
        yield (*few, *(node for leaf in leaves if len(leaf) > 2 for node in leaf))
