"""Choose the runs that narrow a slow group down: its pieces, and its suspects with healthy partners."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.verdict.references.group_ratings import spans_one_domain
from sb.verdict.speeds.group_runs import is_nearly_all

_FEW = 4


def by_leaf(campaign: Campaign, nodes: Iterable[str]) -> list[Group]:
    leaves = defaultdict(list)
    for node in nodes:
        leaves[campaign.criteria.place_of(node).leaf].append(node)
    return [tuple(members) for members in leaves.values()]


def next_groups(
    campaign: Campaign, check: Check, slow: Sequence[Group], sets: Sequence[Group]
) -> list[Group]:
    """Return groups that can run at once. Where nothing new can be learnt of a slow one, it is repeated.

    `sets` has the nodes that may run together.
    """
    runs, doubts = Counter(frozenset(one.nodes) for one in campaign.ended(check)), campaign.doubts(check)
    taken, chosen = set[str](), []
    # Of the groups that share a node, the one with the fewest runs goes first, or it would never get a turn.
    for group in sorted(slow, key=lambda one: (len(one), runs[frozenset(one)])):
        members = next((one for one in sets if group[0] in one), ())
        suspects = [node for node in group if node in doubts.suspects]
        if runs[frozenset(group)] < 2 and len(suspects) != 1:  # Congestion is the likeliest cause.
            wanted: Iterable[Group] = ()
        elif pieces := [one for one in _pieces(campaign, group) if not runs[frozenset(one)]]:
            wanted = pieces
        elif suspects:
            over_nvlink = spans_one_domain(group, campaign.fleet)
            nodes = [(node,) for node in members]
            wanted = _beside(
                campaign, [(node,) for node in suspects], nodes, doubts.suspects, taken, runs, over_nvlink
            )
        else:
            doubted = by_leaf(campaign, (node for node in group if node in doubts.crossing))
            wanted = _beside(
                campaign,
                doubted,
                by_leaf(campaign, members),
                doubts.crossing | doubts.suspects,
                taken,
                runs,
                None,
            )
        for one in [one for one in wanted if not is_nearly_all(len(one), len(members))] or [group]:
            if taken.isdisjoint(one):
                taken.update(one)
                chosen.append(one)
    return chosen


def _pieces(campaign: Campaign, group: Group) -> list[Group]:
    """Return its halves, cut between two leaves where that leaves neither with nearly all."""
    leaves = by_leaf(campaign, group)
    ordered, cut = tuple(chain.from_iterable(leaves)), sum(map(len, leaves[: len(leaves) // 2]))
    if is_nearly_all(max(cut, len(group) - cut), len(group)):
        cut = len(group) // 2
    return [one for one in (ordered[:cut], ordered[cut:]) if len(one) > 1]


def _beside(
    campaign: Campaign,
    suspects: Sequence[Group],
    parts: Sequence[Group],
    doubted: set[str],
    taken: set[str],
    runs: Counter[frozenset[str]],
    over_nvlink: bool | None,
) -> Iterator[Group]:
    """Join each suspect node or leaf to the healthy one that it has met least, preferably in its leaf."""
    leaf_of = campaign.criteria.leaf_of.get
    healthy = [part for part in parts if doubted.isdisjoint(part)]
    # Among so few, one fault can make suspects of all. Then any that have not met are worth a try.
    free = [part for part in healthy or (parts if len(parts) <= _FEW else ()) if taken.isdisjoint(part)]
    for own in suspects:
        joined = {part: own + part[: len(own)] for part in free if own[0] not in part}
        # Partners from one other leaf would all be slow if its uplinks were.
        met = Counter(leaf_of(part[0]) for part in healthy if runs[frozenset(own + part[: len(own)])])
        ranked = [
            (runs[frozenset(group)], leaf_of(part[0]) != leaf_of(own[0]), met[leaf_of(part[0])], part)
            for part, group in joined.items()
            if (healthy or not runs[frozenset(group)])
            and over_nvlink in (None, spans_one_domain(group, campaign.fleet))
        ]
        if ranked:
            free.remove(partner := min(ranked)[-1])
            yield joined[partner]
