"""Name the switch where smaller parts, each blamed by itself, make up its whole leaf.

`blame` reads one rail of one check. A switch that lets a few tests pass may show there as its nodes, or as
its uplinks and the paths within it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property

from sb.results.parts import NETWORK
from sb.verdict.blame.fabric_parts import fabric_part
from sb.verdict.load.fleet import Fleet
from sb.verdict.settings.criteria import Criteria, Place
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.shortfalls import Shortfall, is_a_whole_switch

_OF_LINKS = ("nic", "network", "path", "uplinks")


def with_whole_leaves(
    shortfalls: Sequence[Shortfall], fleet: Fleet, criteria: Criteria
) -> Iterator[Shortfall]:
    """Yield the shortfalls, with a leaf's switch in place of each that it explains with fewer parts."""
    sizes, under = Counter(criteria.leaf_of.values()), defaultdict[str, list[Shortfall]](list)
    for one in (_as_uplinks(one, fleet, criteria) for one in shortfalls):
        is_of_links = one.pairs and one.scope != "shared" and one.part.kind in _OF_LINKS
        leaves = {criteria.leaf_of.get(fleet.nodes[row]) for row in one.rows} if is_of_links else set()
        if len(leaves) == 1 and (name := leaves.pop()) and one.basis != "own floor":
            under[name].append(one)
        else:
            yield one
    for name, own in under.items():
        leaf = _Leaf(own, sizes[name], criteria.thresholds)
        for one in own:
            if one.severity != "reject" or one.part.kind == "path":
                yield one
            elif one.scope == "own":
                yield leaf.for_a_node(one, criteria.place_of(fleet.nodes[one.rows[0]]))
            else:
                yield leaf.for_uplinks(one)


def _as_uplinks(slow: Shortfall, fleet: Fleet, criteria: Criteria) -> Shortfall:
    """Name the uplinks if the fabric has split into one leaf and the many nodes of the others."""
    if len(slow.groups) != 2:
        return slow
    few, many = ([fleet.nodes[row] for row in rows] for rows in sorted(slow.groups, key=len))
    if set(few) != set(criteria.leaf_mates(few[0])) or len({*map(criteria.leaf_of.get, many)}) < 2:
        return slow
    part = fabric_part("uplinks", criteria.place_of(few[0]), slow.rail)
    return replace(slow, part=part, rows=min(slow.groups, key=len), groups=())


@dataclass(frozen=True)
class _Leaf:
    shortfalls: Sequence[Shortfall]
    size: int
    thresholds: Thresholds

    def for_a_node(self, slow: Shortfall, place: Place) -> Shortfall:
        """Reject no node whose mates are as slow. If some are slower, nothing tells it from the switch."""
        rail, metric = self._rail_of(slow), None if slow.part == NETWORK else slow.metric
        mates = [
            one
            for one in self.shortfalls
            if one.scope == "own"
            and (self._rail_of(one) == rail or one.metric == metric)
            and _lead(slow, one) < 1
        ]
        nodes = {one.rows for one in mates}
        if not self._is_filled_by(nodes):
            return slow
        alike = (one for one in mates if self._rail_of(one) == rail and _lead(slow, one) > -1)
        if nodes == {one.rows for one in alike if one.severity == "reject"}:
            return replace(slow, part=fabric_part("switch", place, rail), scope="between")
        return replace(slow, severity="incomplete", doubt="leaf")

    def for_uplinks(self, slow: Shortfall) -> Shortfall:
        """Name the switch if its nodes are as slow with each other, and no single node explains that."""
        lasting = (
            one
            for one in self.shortfalls
            if one.severity != "warn" and one.slow >= self.thresholds.repeats.least
        )
        alike = (one for one in lasting if one.shares_a_rail(slow) and abs(_lead(slow, one)) < 1)
        pairs = [{*ends} for one in alike for *ends, _ in one.pairs if {*ends} <= {*slow.rows}]
        nodes = set[float]().union(*pairs)
        if not self._is_filled_by(nodes) or (self.size > 2 and nodes.intersection(*pairs)):
            return slow
        return replace(slow, part=replace(slow.part, kind="switch"))

    def _is_filled_by(self, nodes: Sized) -> bool:
        return is_a_whole_switch(len(nodes), self.size, self.size, self.thresholds)

    def _rail_of(self, slow: Shortfall) -> str | None:
        """A collective cannot tell the rail, but its node's RDMA tests can."""
        return self._rails.get(slow.rows) if slow.part == NETWORK else slow.rail

    @cached_property
    def _rails(self) -> dict[tuple[int, ...], str | None]:
        return {one.rows: one.rail for one in self.shortfalls if one.part.kind == "nic"}


def _lead(slow: Shortfall, other: Shortfall) -> float:
    """Return by how many tolerances the other is faster."""
    return (slow.gap - other.gap) / slow.kind.tolerance("higher", shared=True)
