"""Choose the next pairs: each suspect with a healthy partner, and the nodes that are not yet screened."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from sb.benchmarks.distributed.patterns import Group
from sb.results.records import Attempt
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria

CANDIDATES = 32  # The best of so many is good enough, and keeps a round of thousands of nodes quick to plan.


@dataclass(frozen=True)
class Round:
    screens: Mapping[str, int]  # the free nodes, and how many partners each is to meet in any case
    ended: Sequence[Attempt]
    doubts: Doubts
    criteria: Criteria
    awaited: Container[str]  # A later check waits for these, so they are the last to be asked to help.
    controls: Collection[str]  # These passed before a recheck, so they show what has changed since.


def next_round(request: Round) -> list[Group]:
    """Return disjoint pairs, or none once there is nothing left to learn."""
    pairing, doubts = _Pairing(request), request.doubts
    suspects = [node for node in pairing.wanting if node in doubts.suspects]
    for pair in doubts.groups:
        pairing.pair(*pair)
    for node in suspects:
        pairing.pair_suspect(node)
    for node in list(pairing.wanting):
        if node not in doubts.suspects:
            pairing.pair_healthy(node)
    if pairing.healthy < len(suspects) / 4:  # So many would wait too long for so few good partners.
        pairing.pair_off(suspects)
    healthy = [node for node in pairing.free if node not in doubts.suspects] if pairing.pairs else []
    if doubts.needs_controls:
        pairing.pair_off(healthy)
    elif len(request.controls) >= (enough := 2 * request.criteria.thresholds.shares.nodes):
        pairing.pair_off([node for node in healthy if node in request.controls][:enough])
    return pairing.pairs


class _Pairing:
    def __init__(self, request: Round) -> None:
        self.pairs: list[Group] = []
        self._request, doubts, nodes = request, request.doubts, list(request.screens)
        random.Random(len(request.ended)).shuffle(nodes)  # Neighbours by name often share a fault.
        nodes.sort(key=lambda node: node in request.awaited)
        self._leaf = request.criteria.leaf_of.get
        self._met: dict[str, Counter[str]] = defaultdict(Counter)
        self._inward = Counter[str]()  # a node's tests within its leaf, less those across leaves
        for one, other in (attempt.nodes for attempt in request.ended):
            inward = 1 if self._leaf(one) == self._leaf(other) else -1
            for node, partner in ((one, other), (other, one)):
                self._met[node][partner] += 1
                self._inward[node] += inward
        self._asked = {*doubts.nodes, *doubts.crossing}
        self.free = dict.fromkeys(nodes)
        self.wanting = {
            node: None
            for node in nodes
            if node in self._asked
            or (node not in doubts.suspects and len(self._met[node]) < request.screens[node])
        }
        self._unscreened = {node: None for node in self.wanting if node not in doubts.suspects}
        self._idle = {
            node: None for node in nodes if node not in self.wanting and node not in doubts.suspects
        }
        self.healthy = len(self._unscreened) + len(self._idle)
        self._by_leaf: dict[str | None, dict[str, None]] = defaultdict(dict)
        for node in chain(self._unscreened, self._idle):
            self._by_leaf[self._leaf(node)][node] = None

    def pair(self, one: str, other: str) -> None:
        if one in self.free and other in self.free:
            self.pairs.append((one, other))
            for node in (one, other):
                for pool in (self.free, self._unscreened, self._idle, self._by_leaf[self._leaf(node)]):
                    pool.pop(node, None)

    def pair_suspect(self, node: str) -> None:
        """Pair a suspect with a node that needs no test, since the suspect will slow its partner's test."""
        awaited = self._request.awaited
        self._pair_with_best(
            node,
            self._candidates(node),
            lambda one: (
                self._staleness(node, one),
                one in self._unscreened,
                one in awaited,
                self._is_wrong_kind(node, one),
                self._clash(node, one),
            ),
        )

    def pair_healthy(self, node: str) -> None:
        met, awaited = self._met[node], self._request.awaited
        self._pair_with_best(
            node,
            (one for one in self._candidates(node) if node in self._asked or one not in met),
            lambda one: (
                self._staleness(node, one),
                self._clash(node, one),
                one not in self._unscreened,
                self._is_wrong_kind(node, one),
                one in awaited,
            ),
        )

    def pair_off(self, nodes: Iterable[str]) -> None:
        waiting = dict.fromkeys(node for node in nodes if node in self.free)
        by_leaf = defaultdict(list)
        for node in waiting:
            by_leaf[self._leaf(node)].append(node)
        while waiting:
            node, _ = waiting.popitem()
            near = (one for one in by_leaf[self._leaf(node)][:CANDIDATES] if one in waiting)
            self._pair_with_best(node, chain(near, islice(waiting, CANDIDATES)), partial(self._novelty, node))
            for paired in self.pairs[-1] if self.pairs else ():
                waiting.pop(paired, None)

    def _staleness(self, node: str, other: str) -> int:
        """Return how often they have met. Under a slow spine, a few repeats within a leaf tell more."""
        is_hidden = (
            self._request.doubts.spine_is_slow
            and node in self._asked
            and self._leaf(node) != self._leaf(other)
        )
        return self._met[node][other] + is_hidden * self._request.criteria.thresholds.repeats.least

    def _novelty(self, node: str, other: str) -> tuple[int, ...]:
        return self._met[node][other], self._is_wrong_kind(node, other)

    def _candidates(self, node: str) -> Iterable[str]:
        pools = (self._by_leaf[self._leaf(node)], self._unscreened, self._idle)
        found = (one for pool in pools for one in islice(pool, CANDIDATES) if one != node)
        if node in self._request.doubts.crossing:
            return (one for one in found if self._leaf(one) != self._leaf(node))
        return found

    def _pair_with_best(
        self, node: str, candidates: Iterable[str], cost: Callable[[str], tuple[int, ...]]
    ) -> None:
        if node in self.free and (other := min(candidates, key=cost, default=None)):
            wanted, is_first = self._request.doubts.nodes, self._request.doubts.nodes.get(node)
            if is_first is None:
                is_first = not wanted.get(other)
            self.pair(*((node, other) if is_first else (other, node)))

    def _clash(self, node: str, other: str) -> bool:
        """Tell whether both must be the same end of their next pair."""
        wanted = self._request.doubts.nodes
        return wanted.get(node) is not None and wanted.get(node) == wanted.get(other)

    def _is_wrong_kind(self, node: str, other: str) -> bool:
        """Tell whether the pair is the wrong kind for the node's next test."""
        # Tests alternate: one within a leaf tells a node from its uplinks, and one across tries those.
        begins_across = self._request.screens[node] == 1 and not self._met[node]
        return (self._leaf(node) != self._leaf(other)) != (self._inward[node] > 0 or begins_across)
