"""Find the parts that best explain which runs across nodes were bad.

A run passes through its nodes, their switches, and the uplinks and paths between them. An explanation is a
set of parts. Each of them spoils some share of the runs through it, and chance spoils a few of the others.
The best explanation makes the runs likeliest, where every part that it names counts against it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any, Generic, TypeVar

from sb.verdict.blame.pair_table import Culprit
from sb.verdict.noise.failures import FEWEST_TO_BLAME
from sb.verdict.noise.stats import log_by_a_fault, log_by_chance, with_prior
from sb.verdict.settings.thresholds import Thresholds

# One node of N is at fault with a chance of about 1/N, and another part with that to this power. There are N²
# paths. The links between leaves must lose a tie with the last node of a leaf.
_RARITY = {"path": 2, "uplinks": 1.1, "spine": 1.1}
_LOOKED_BEYOND = 3  # additions that are tried with a second part, since two bad parts may excuse each other

Node = TypeVar("Node", str, int)  # its name, or its row in a table


@dataclass(frozen=True, slots=True)
class Run(Generic[Node]):
    nodes: frozenset[Node]
    is_bad: bool
    place: int  # by which the caller knows it
    check: str = ""


@dataclass(frozen=True)
class Cause(Generic[Node]):
    """A cause is a part of the best explanation."""

    culprit: Culprit
    nodes: frozenset[Node]
    runs: list[Run[Node]]  # those through it
    is_steady: bool
    is_likely: bool  # Chance hardly explains its bad runs.
    is_sure: bool  # No other part does either.


@dataclass(frozen=True, eq=False)
class _Part:
    culprit: Culprit
    nodes: frozenset[Any]
    runs: int  # one bit for each run through it
    is_steady: bool  # In no check has it had both a bad run and a good one.


_Explanation = frozenset[_Part]


def likeliest_causes(
    runs: Sequence[Run[Node]], guess: float, leaf_of: Mapping[Node, Hashable], thresholds: Thresholds
) -> list[Cause[Node]]:
    """Return the switches and uplinks that spoil runs, and the nodes that do so now and then.

    `guess` is the share of runs that is taken to be bad by chance, until they show it. Paths, and nodes that
    spoil every run, compete with these parts but are judged elsewhere. `leaf_of` has only the placed nodes.
    """
    dead = _dead_nodes(runs, leaf_of)
    runs = [one for one in runs if dead.isdisjoint(one.nodes)]
    parts = _parts(runs, leaf_of, thresholds)
    wanted = [one for one in parts if one.culprit != "path" and not (one.culprit == "end" and one.is_steady)]
    if not wanted:
        return []
    search, odds, causes = _Search(runs, parts, guess, thresholds), thresholds.odds, []
    best, rivals = search.best_and_rivals()
    beyond_chance = {one for one in best if search.odds(best, best - {one}) * thresholds.false_alarms > 1}
    # No cause hides the runs of a part that is judged elsewhere.
    elsewhere = reduce(or_, (one.runs for one in beyond_chance.difference(wanted)), 0)
    for part in (one for one in wanted if one in best):
        own = [runs[place] for place in _places(part.runs & ~elsewhere)]
        is_likely = search.odds(best, best - {part}) > odds.likely and any(one.is_bad for one in own)
        is_sure = part in beyond_chance and search.odds(best, rivals[part]) > odds.sure
        if part.culprit == "switch":
            is_sure &= _have_met_others(part.nodes, own)
        elif part.culprit != "end":
            is_sure &= _work_within(part.nodes, runs, leaf_of)
        causes.append(Cause(part.culprit, part.nodes, own, part.is_steady, is_likely, is_sure))
    return causes


def _places(bits: int) -> list[int]:
    return [place for place, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]


def _have_met_others(leaf: frozenset[Node], runs: Sequence[Run[Node]]) -> bool:
    """Tell whether each node has met one of another leaf. A healthy node fails with bad neighbours too."""
    return not leaf.difference(*(one.nodes for one in runs if len(one.nodes) == 2 and not one.nodes <= leaf))


def _work_within(nodes: frozenset[Node], runs: Sequence[Run[Node]], leaf_of: Mapping[Node, Hashable]) -> bool:
    """Tell whether each leaf of several of these nodes has had a good run. Otherwise they may be dead."""
    sizes = Counter(map(leaf_of.get, nodes))
    working = {leaf_of.get(node) for one in runs if not one.is_bad for node in one.nodes}
    return all(leaf in working for leaf, size in sizes.items() if size > 1)


def _bad_pairs(runs: Sequence[Run[Node]]) -> Counter[frozenset[Node]]:
    return Counter(one.nodes for one in runs if one.is_bad and len(one.nodes) == 2)


def _dead_nodes(runs: Sequence[Run[Node]], leaf_of: Mapping[Node, Hashable]) -> set[Node]:
    """Return the nodes that spoil every run of a check while nothing near them is bad, to save a search."""
    bad, of_leaves, partners = _bad_pairs(runs), defaultdict(set), defaultdict[Node, set[Node]](set)
    for pair in bad:
        for node in pair:
            of_leaves[leaf_of.get(node)].add(pair)
            partners[node] |= pair - {node}
    alone = {
        node
        for node, own in partners.items()
        if (node not in leaf_of or len(own) == len(of_leaves[leaf_of[node]]))
        and sum(len(partners[one]) == 1 for one in own) >= FEWEST_TO_BLAME
    }
    seen = {(node, one.check, one.is_bad) for one in runs for node in alone.intersection(one.nodes)}
    return alone - {node for node, check, is_bad in seen if (node, check, not is_bad) in seen}


def _parts(
    runs: Sequence[Run[Node]], leaf_of: Mapping[Node, Hashable], thresholds: Thresholds
) -> list[_Part]:
    """Return the parts through which several pairs were bad. Larger groups alone point to nothing."""
    bad_pairs, found = _bad_pairs(runs), list[_Part]()
    if bad_pairs.total() < FEWEST_TO_BLAME:
        return found
    through, of_checks = defaultdict[Node, int](int), defaultdict[str, int](int)
    bad = pairs = crossing = 0
    for place, one in enumerate(runs):
        of_checks[one.check] |= (bit := 1 << place)
        bad |= bit if one.is_bad else 0
        pairs |= bit if len(one.nodes) == 2 else 0
        crossing |= bit if len({leaf_of[node] for node in one.nodes if node in leaf_of}) > 1 else 0
        for node in one.nodes:
            through[node] |= bit
    leaves = defaultdict(set)
    for node in sorted(through.keys() & leaf_of.keys()):
        leaves[leaf_of[node]].add(node)

    def add(culprit: Culprit, nodes: frozenset[Node], own: int) -> None:
        if (own & bad & pairs).bit_count() >= FEWEST_TO_BLAME:
            is_steady = not any(own & check & bad and own & check & ~bad for check in of_checks.values())
            found.append(_Part(culprit, nodes, own, is_steady))

    for node, partners in Counter(node for pair in bad_pairs for node in sorted(pair)).items():
        if partners >= FEWEST_TO_BLAME:
            add("end", frozenset([node]), through[node])
    for pair in (pair for pair, times in bad_pairs.items() if times >= FEWEST_TO_BLAME):
        add("path", pair, reduce(and_, map(through.__getitem__, pair)))
    for nodes in leaves.values() if len(leaves) > 1 else ():
        entering = reduce(or_, map(through.__getitem__, nodes))
        if len(nodes) >= thresholds.shares.nodes:
            add("switch", frozenset(nodes), entering)
        if len(nodes) > 1 and len(leaves) > 2:  # Nothing tells the uplinks of two leaves apart.
            add("uplinks", frozenset(nodes), entering & crossing)
    add("spine", frozenset[Node]().union(*leaves.values()), crossing)
    return found


class _Search:
    def __init__(
        self, runs: Sequence[Run[Node]], parts: Sequence[_Part], guess: float, thresholds: Thresholds
    ) -> None:
        self._parts, self._all = parts, (1 << len(runs)) - 1
        self._bad = sum(1 << place for place, one in enumerate(runs) if one.is_bad)
        self._prior = with_prior(0, 0, guess, thresholds.repeats.weight)
        self._cost = math.log(len({node for one in runs for node in one.nodes}))
        # A run through several parts is put down to the worst of them.
        worst_first = sorted(
            parts, key=lambda one: -(one.runs & self._bad).bit_count() / one.runs.bit_count()
        )
        self._rank = {part: rank for rank, part in enumerate(worst_first)}

    def odds(self, one: _Explanation, other: _Explanation) -> float:
        return math.exp(min(self._score(one) - self._score(other), 100))  # More would overflow.

    def _score(self, explanation: _Explanation) -> float:
        """Return the logarithm of its likelihood."""
        left, score = self._all, 0.0
        for part in sorted(explanation, key=self._rank.__getitem__):
            score += log_by_a_fault(*self._count(part.runs & left))
            score -= self._cost * _RARITY.get(part.culprit, 1)
            left &= ~part.runs
        return score + log_by_chance(*self._count(left), *self._prior)

    def _count(self, runs: int) -> tuple[int, int]:
        return (runs & self._bad).bit_count(), runs.bit_count()

    def best_and_rivals(self) -> tuple[_Explanation, dict[_Part, _Explanation]]:
        """Return the best explanation, and for each of its parts the best one without that part."""
        best = self._climb(frozenset(), self._parts)
        while True:
            rivals = {part: self._best_without(part, best) for part in self._parts if part in best}
            better = max([best, *rivals.values()], key=self._score)
            if better == best:
                return best, rivals
            best = self._climb(better, self._parts)

    def _best_without(self, part: _Part, best: _Explanation) -> _Explanation:
        rivals = [one for one in self._parts if one is not part and one.runs & part.runs & self._bad]
        # Many nodes may beat their switch together, though no one or two of them do.
        nodes = {one for one in rivals if one.culprit == "end" and one.nodes < part.nodes}
        starts = (
            [best - {part}, best - {part} | nodes] if nodes and part.culprit != "spine" else [best - {part}]
        )
        return max((self._climb(start, rivals) for start in starts), key=self._score)

    def _climb(self, explanation: _Explanation, parts: Sequence[_Part]) -> _Explanation:
        """Add and remove parts for as long as that makes the runs likelier."""
        while True:
            added = sorted(self._additions(explanation, parts), key=self._score, reverse=True)[
                :_LOOKED_BEYOND
            ]
            removed = (explanation - {part} for part in self._parts if part in explanation)
            twice = (two for one in added for two in self._additions(one, parts))
            better = max([explanation, *removed, *added, *twice], key=self._score)
            if better == explanation:
                return explanation
            explanation = better

    def _additions(self, explanation: _Explanation, parts: Sequence[_Part]) -> Iterator[_Explanation]:
        """Yield it with each further part, and with that part in place of those whose bad runs it has too."""
        for part in (one for one in parts if one not in explanation):
            yield explanation | {part}
            if within := {one for one in explanation if not one.runs & self._bad & ~part.runs}:
                yield explanation - within | {part}
