"""Choose the pairs that show what spoils a group's job: a switch, uplinks, or a node now and then."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice

from sb.accept.stages.pairing import CANDIDATES
from sb.accept.stages.slow_groups import by_leaf
from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group

_CONTROLS = 4  # pairs of other nodes in each round, which show how often a run is bad by chance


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

    def cost(pair: Group) -> tuple[int, bool]:
        # Only runs within a leaf tell a node from its uplinks, so even a single neighbour comes first.
        is_near = place_of(pair[0]).leaf == place_of(pair[1]).leaf
        handicap = repeats.most * (2 * (frozenset(pair) in broken) - is_near)
        return met[frozenset(pair)] + handicap, pair[0] in wanted

    shuffled = random.Random(len(ended)).sample(members, len(members))  # So a leaf meets several others.
    for group in doubts.groups:
        is_new = met[frozenset(group)] < repeats.least  # After that, other partners tell more.
        if len(group) == 2 and is_new and not wanted.isdisjoint(group) and free.keys() >= {*group}:
            take(group)
    for leaf in by_leaf(campaign, members):
        for node in (node for node in sorted(leaf, key=taken.__getitem__) if node in wanted and node in free):
            mates = [one for one in leaf if one in free and one != node]
            outside = (one for one in shuffled if one in free and one not in leaf)
            pool = outside if node in doubts.crossing else mates if mates[1:] else chain(mates, outside)
            others = islice(pool, CANDIDATES)
            if best := min(((one, node) for one in others), key=cost, default=None):
                take(best)
    healthy = [node for node in free if node not in doubts.suspects and node not in wanted]
    return [*pairs, *_controls(campaign, healthy, pairs)] if pairs else []


def _controls(campaign: Campaign, healthy: Sequence[str], pairs: Sequence[Group]) -> list[Group]:
    """Pair healthy nodes. Pairs across leaves have their own norm, which the suspects' must not set alone."""
    leaf_of = campaign.criteria.leaf_of.get
    controls = list[Group](islice(zip(healthy[::2], healthy[1::2], strict=False), _CONTROLS))
    rest = healthy[2 * len(controls) :]
    halves = zip(rest, rest[(len(rest) + 1) // 2 :], strict=False)
    across = (pair for pair in halves if leaf_of(pair[0]) != leaf_of(pair[1]))
    return [*controls, *islice(across, len(pairs))]
