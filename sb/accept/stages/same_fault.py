"""Let nodes with the same fault of the network meet. If they are fast together, they share bad uplinks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group

_SMALLEST_LEAF = 4  # nodes
_ALIKE = 0.1  # Losses that differ by more have different causes.


def meetings(campaign: Campaign, check: Check) -> Iterator[Group]:
    """Yield pairs of suspects. With a topology, the judge asks for such tests itself."""
    suspects, least = campaign.doubts(check).suspects, campaign.criteria.thresholds.repeats.least
    for alike in _with_the_same_fault(campaign, check):
        wanted = len(alike) // _SMALLEST_LEAF
        pairs = (
            [one.nodes for one in campaign.ended(check) if not alike.isdisjoint(one.nodes)] if wanted else []
        )
        if sum(map(alike.issuperset, pairs)) < wanted:
            # A rejection needs healthy partners first. Neighbours by name often share a leaf.
            tests = Counter(node for pair in pairs if not suspects.issuperset(pair) for node in pair)
            yield from pairwise(
                node for node in campaign.fleet.nodes if node in alike and tests[node] >= least
            )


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
