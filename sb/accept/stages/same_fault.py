"""Let nodes with the same fault of the network meet. If they are fast together, they share bad uplinks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group

_SMALLEST_LEAF = 4  # nodes
_ALIKE = 0.1  # Losses that differ by more have different causes.


def meetings(campaign: Campaign, check: Check) -> Iterator[Group]:
    """Yield pairs of rejected nodes. With a topology, the judge asks for such tests itself."""
    for alike in _with_the_same_fault(campaign, check):
        wanted = len(alike) // _SMALLEST_LEAF
        if wanted and sum(alike.issuperset(one.nodes) for one in campaign.ended(check)) < wanted:
            settled = (alike & campaign.rejected).difference(campaign.doubts(check).nodes)
            # Neighbours by name often share a leaf.
            yield from pairwise(sorted(settled, key=campaign.fleet.rows.__getitem__))


def _with_the_same_fault(campaign: Campaign, check: Check) -> Iterator[set[str]]:
    losses = defaultdict(list)
    for node in campaign.doubts(check).suspects:
        own = [
            one
            for one in campaign.verdict.findings[node]
            if one.severity != "warn" and (one.metric or "").startswith(f"{check.entry.key}/")
        ]
        if own and not campaign.criteria.place_of(node).leaf and not check.requirement.is_over_nvlink:
            share = float(own[0].value or 0) / float(own[0].expected or 1) if own[0].expected else 0
            losses[frozenset(one.part for one in own)].append((share, node))
    for ranked in map(sorted, losses.values()):
        alike = {ranked[0][1]}
        for (last, _), (share, node) in pairwise(ranked):
            if share - last > _ALIKE:
                yield alike
                alike = set()
            alike.add(node)
        yield alike
