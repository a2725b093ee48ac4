"""Let nodes with the same fault of the network meet. If they are fast together, they share bad uplinks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.verdict.blame.same_fault import with_the_same_fault

_SMALLEST_LEAF = 4  # nodes


def meetings(campaign: Campaign, check: Check) -> Iterator[Group]:
    """Yield pairs of suspects. With a topology, the judge asks for such tests itself."""
    if check.requirement.is_over_nvlink:
        return
    suspects, least = campaign.doubts(check).suspects, campaign.criteria.thresholds.repeats.least
    unplaced = (node for node in suspects if not campaign.criteria.place_of(node).leaf)
    found = with_the_same_fault(unplaced, check.entry.key, campaign.verdict)
    for alike in (one for one in found if len(one) >= _SMALLEST_LEAF):
        pairs = [one.nodes for one in campaign.ended(check) if not alike.isdisjoint(one.nodes)]
        if sum(map(alike.issuperset, pairs)) < len(alike) // _SMALLEST_LEAF:
            # A rejection needs healthy partners first. Neighbours by name often share a leaf.
            tests = Counter(node for pair in pairs if not suspects.issuperset(pair) for node in pair)
            ready = (node for node in campaign.fleet.nodes if node in alike and tests[node] >= least)
            yield from pairwise(ready)
