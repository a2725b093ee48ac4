"""Let nodes with the same fault of the network meet. If they are fast together, they share bad uplinks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.results.findings import Finding

_SMALLEST_LEAF = 4  # nodes
_ALIKE = 0.1  # Losses that differ by more have different causes.


def meetings(campaign: Campaign, check: Check) -> Iterator[Group]:
    """Yield pairs of suspects. With a topology, the judge asks for such tests itself."""
    suspects, least = campaign.doubts(check).suspects, campaign.criteria.thresholds.repeats.least
    for alike in (one for one in _with_the_same_fault(campaign, check) if len(one) >= _SMALLEST_LEAF):
        pairs = [one.nodes for one in campaign.ended(check) if not alike.isdisjoint(one.nodes)]
        if sum(map(alike.issuperset, pairs)) < len(alike) // _SMALLEST_LEAF:
            # A rejection needs healthy partners first. Neighbours by name often share a leaf.
            tests = Counter(node for pair in pairs if not suspects.issuperset(pair) for node in pair)
            ready = (node for node in campaign.fleet.nodes if node in alike and tests[node] >= least)
            yield from pairwise(ready)


def _with_the_same_fault(campaign: Campaign, check: Check) -> Iterator[set[str]]:
    by_parts = defaultdict(list)
    for node in campaign.doubts(check).suspects:
        own = [
            one
            for one in campaign.verdict.findings[node]
            if one.severity != "warn" and (one.metric or "").startswith(f"{check.entry.key}/")
        ]
        if own and not campaign.criteria.place_of(node).leaf and not check.requirement.is_over_nvlink:
            by_parts[frozenset(one.part for one in own)].append((_share_reached(own[0]), node))
    for ranked in map(sorted, by_parts.values()):
        alike = {ranked[0][1]}
        for (last, _), (share, node) in pairwise(ranked):
            if share - last > _ALIKE:
                yield alike
                alike = set()
            alike.add(node)
        yield alike


def _share_reached(finding: Finding) -> float:
    """Return its share of the expected speed. A job that fails has none."""
    value, expected = finding.value, finding.expected
    return value / expected if isinstance(value, float) and isinstance(expected, float) and expected else 0
