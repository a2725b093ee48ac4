"""Name the switch where smaller parts, each blamed by itself, make up its whole leaf.

`blame` reads one rail of one check. A switch that lets a few tests pass may show there as its nodes, or as
its uplinks and the paths within it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sb.results.parts import NETWORK
from sb.verdict.blame.fabric_parts import fabric_part
from sb.verdict.load.fleet import Fleet
from sb.verdict.settings.criteria import Criteria, Place
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.shortfalls import Shortfall, is_a_whole_switch


def with_whole_leaves(
    shortfalls: Sequence[Shortfall], fleet: Fleet, criteria: Criteria
) -> Iterator[Shortfall]:
    """Yield the shortfalls, with a leaf's switch in place of each that it explains with fewer parts."""
    sizes, under = Counter(criteria.leaf_of.values()), defaultdict[str, list[Shortfall]](list)
    for one in shortfalls:
        is_of_links = (
            one.pairs and one.scope != "shared" and one.part.kind in ("nic", "network", "path", "uplinks")
        )
        leaves = {criteria.leaf_of.get(fleet.nodes[row]) for row in one.rows} if is_of_links else set()
        if len(leaves) == 1 and (leaf := leaves.pop()) and one.basis != "own floor":
            under[leaf].append(one)
        else:
            yield one
    for leaf, own in under.items():
        # A collective cannot tell the rail, but its node's RDMA tests can.
        rails = {one.rows: one.part for one in own if one.part.kind == "nic"}
        placed = [
            replace(one, part=rails.get(one.rows, one.part)) if one.part == NETWORK else one for one in own
        ]
        for one, slow in zip(own, placed, strict=True):
            others = [other for other in placed if slow.shares_a_rail(other) and _lead(slow, other) < 1]
            if one.severity != "reject" or one.part.kind == "path":
                yield one
            elif one.scope == "own":
                place = criteria.place_of(fleet.nodes[one.rows[0]])
                yield _of_a_node(one, others, place, sizes[leaf], criteria.thresholds)
            else:
                is_its_switch = _is_slow_within(one, others, sizes[leaf], criteria.thresholds)
                yield replace(one, part=replace(one.part, kind="switch")) if is_its_switch else one


def _lead(one: Shortfall, other: Shortfall) -> float:
    """Return by how many tolerances the other is faster."""
    return (one.gap - other.gap) / one.kind.tolerance("higher", shared=True)


def _of_a_node(
    slow: Shortfall, others: Sequence[Shortfall], place: Place, size: int, thresholds: Thresholds
) -> Shortfall:
    """Reject no node whose mates are all as slow. If some are slower, nothing tells it from the switch."""
    mates = [one for one in others if one.scope == "own" and one.doubt != "unconfirmed"]
    nodes = {one.rows for one in mates}
    if not is_a_whole_switch(len(nodes), size, size, thresholds):
        return slow
    if nodes == {one.rows for one in mates if one.severity == "reject" and _lead(one, slow) < 1}:
        return replace(slow, part=fabric_part("switch", place, slow.rail), scope="between")
    return replace(slow, severity="incomplete", doubt="leaf")


def _is_slow_within(
    uplinks: Shortfall, others: Sequence[Shortfall], size: int, thresholds: Thresholds
) -> bool:
    """Tell whether their nodes are just as slow with each other, and no single node explains that."""
    alike = (one for one in others if one.severity == "reject" and _lead(one, uplinks) < 1)
    pairs = [{*ends} for one in alike for *ends, _ in one.pairs if {*ends} <= {*uplinks.rows}]
    nodes = set[float]().union(*pairs)
    return is_a_whole_switch(len(nodes), size, size, thresholds) and (
        size == 2 or not nodes.intersection(*pairs)
    )
