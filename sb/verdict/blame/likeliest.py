"""Find the parts that best explain which runs of a job across nodes were bad.

A run passes through its nodes, their switches, and the uplinks and paths between them. An explanation is a
set of parts. Each of them spoils some share of the runs through it, and chance spoils a few of the others.
The best explanation makes the runs likeliest, where every part that it names counts against it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from sb.results.records import Attempt
from sb.verdict.blame.pair_table import Culprit
from sb.verdict.noise.failures import FEWEST_TO_BLAME
from sb.verdict.noise.stats import log_beta, with_prior
from sb.verdict.settings.criteria import Criteria

# One node of N is at fault with a chance of about 1/N, and another part with that to this power. There are N²
# paths. The links between leaves must lose a tie with the last node of a leaf.
_RARITY = {"path": 2, "uplinks": 1.1, "spine": 1.1}
_LOOKED_BEYOND = 3  # additions that are tried with a second part, since two bad parts may excuse each other


class Run(NamedTuple):
    attempt: Attempt
    is_bad: bool


@dataclass(frozen=True)
class Cause:
    """A cause is a part of the best explanation."""

    culprit: Culprit
    nodes: frozenset[str]
    runs: list[Run]  # those through it
    is_steady: bool
    is_likely: bool  # Chance hardly explains its bad runs.
    is_sure: bool  # No other part does either.


@dataclass(frozen=True, eq=False)
class _Part:
    culprit: Culprit
    nodes: frozenset[str]
    runs: int  # one bit for each run through it
    is_steady: bool  # In no check has it had both a bad run and a good one.


_Explanation = frozenset[_Part]


def likeliest_causes(runs: Sequence[Run], guess: float, criteria: Criteria) -> list[Cause]:
    """Return the switches and uplinks that spoil runs, and the nodes that do so now and then.

    `guess` is the share of runs that is taken to be bad by chance, until they show it. Paths, and nodes that
    spoil every run, compete with these parts but are judged elsewhere.
    """
    dead = _dead_nodes(runs, criteria)
    runs = [one for one in runs if dead.isdisjoint(one.attempt.nodes)]
    parts = _parts(runs, criteria)
    wanted = [one for one in parts if one.culprit != "path" and not (one.culprit == "end" and one.is_steady)]
    if not wanted:
        return []
    search, odds, causes = _Search(runs, parts, guess, criteria), criteria.thresholds.odds, []
    best, rivals = search.best_and_rivals()
    beyond_chance = {
        one for one in best if search.odds(best, best - {one}) * criteria.thresholds.false_alarms > 1
    }
    elsewhere = reduce(
        or_, (one.runs for one in beyond_chance.difference(wanted)), 0
    )  # No cause hides these.
    for part in (one for one in wanted if one in best):
        own = [one for place, one in enumerate(runs) if (part.runs & ~elsewhere) >> place & 1]
        is_likely = search.odds(best, best - {part}) > odds.likely and any(one.is_bad for one in own)
        is_sure = part in beyond_chance and search.odds(best, rivals[part]) > odds.sure
        if part.culprit == "switch":
            is_sure &= _have_met_others(part.nodes, own)
        elif part.culprit != "end":
            is_sure &= _work_within(part.nodes, runs, criteria)
        causes.append(Cause(part.culprit, part.nodes, own, part.is_steady, is_likely, is_sure))
    return causes


def _have_met_others(leaf: frozenset[str], runs: Sequence[Run]) -> bool:
    """Tell whether each node has met one of another leaf. A healthy node fails with bad neighbours too."""
    pairs = (one.nodes for one, _ in runs if len(one.nodes) == 2 and not leaf.issuperset(one.nodes))
    return leaf <= set[str]().union(*pairs)


def _work_within(nodes: frozenset[str], runs: Sequence[Run], criteria: Criteria) -> bool:
    """Tell whether each leaf of several of these nodes has had a good run. Otherwise they may be dead."""
    sizes = Counter(criteria.place_of(node).leaf for node in nodes)
    working = {criteria.place_of(node).leaf for one, is_bad in runs if not is_bad for node in one.nodes}
    return all(leaf in working for leaf, size in sizes.items() if size > 1)


def _bad_pairs(runs: Iterable[Run]) -> Counter[frozenset[str]]:
    return Counter(frozenset(one.nodes) for one, is_bad in runs if is_bad and len(one.nodes) == 2)


def _dead_nodes(runs: Sequence[Run], criteria: Criteria) -> set[str]:
    """Return the nodes that spoil every run of a check while nothing near them is bad, to save a search."""
    bad, of_leaves, partners = _bad_pairs(runs), defaultdict(set), defaultdict[str, set[str]](set)
    for pair in bad:
        for node in pair:
            of_leaves[criteria.place_of(node).leaf or node].add(pair)
            partners[node] |= pair - {node}
    alone = {
        node
        for node, own in partners.items()
        if len(own) == len(of_leaves[criteria.place_of(node).leaf or node])
        and sum(len(partners[one]) == 1 for one in own) >= FEWEST_TO_BLAME
    }
    seen = {(node, one.label, is_bad) for one, is_bad in runs for node in alone.intersection(one.nodes)}
    return alone - {node for node, check, is_bad in seen if (node, check, not is_bad) in seen}


def _parts(runs: Sequence[Run], criteria: Criteria) -> list[_Part]:
    """Return the parts through which several pairs were bad. Larger groups alone point to nothing."""
    bad, found = _bad_pairs(runs), list[_Part]()
    if bad.total() < FEWEST_TO_BLAME:
        return found
    groups, leaves = [frozenset(one.attempt.nodes) for one in runs], defaultdict(set)
    for node in sorted(frozenset[str]().union(*groups)):
        if leaf := criteria.place_of(node).leaf:
            leaves[leaf].add(node)

    def add(culprit: Culprit, nodes: frozenset[str], carries: Callable[[frozenset[str]], bool]) -> None:
        if sum(times for pair, times in bad.items() if carries(pair)) >= FEWEST_TO_BLAME:
            places = [place for place, group in enumerate(groups) if carries(group)]
            seen = {(runs[place].attempt.label, runs[place].is_bad) for place in places}
            is_steady = len(seen) == len({check for check, _ in seen})
            found.append(_Part(culprit, nodes, sum(1 << place for place in places), is_steady))

    def crosses(group: frozenset[str]) -> bool:
        return len({criteria.place_of(node).leaf for node in group} - {None}) > 1

    for node, partners in Counter(node for pair in bad for node in sorted(pair)).items():
        if partners >= FEWEST_TO_BLAME:
            add("end", end := frozenset([node]), end.issubset)
    for pair in (pair for pair, times in bad.items() if times >= FEWEST_TO_BLAME):
        add("path", pair, pair.issubset)
    for under in map(frozenset, leaves.values()) if len(leaves) > 1 else ():
        if len(under) >= criteria.thresholds.shares.nodes:
            add("switch", under, partial(_enters, under))
        if len(under) > 1 and len(leaves) > 2:  # Nothing tells the uplinks of two leaves apart.
            add("uplinks", under, partial(_leaves, under))
    add("spine", frozenset[str]().union(*leaves.values()), crosses)
    return found


def _enters(leaf: frozenset[str], group: frozenset[str]) -> bool:
    return not leaf.isdisjoint(group)


def _leaves(leaf: frozenset[str], group: frozenset[str]) -> bool:
    return _enters(leaf, group) and not group <= leaf


class _Search:
    def __init__(self, runs: Sequence[Run], parts: Sequence[_Part], guess: float, criteria: Criteria) -> None:
        self._parts, self._all = parts, (1 << len(runs)) - 1
        self._bad = sum(1 << place for place, one in enumerate(runs) if one.is_bad)
        self._with_prior = partial(with_prior, guess=guess, weight=criteria.thresholds.repeats.weight)
        self._cost = math.log(len({node for one in runs for node in one.attempt.nodes}))
        # A run through several parts is put down to the worst of them.
        worst_first = sorted(
            parts, key=lambda one: -(one.runs & self._bad).bit_count() / one.runs.bit_count()
        )
        self._rank = {part: rank for rank, part in enumerate(worst_first)}

    def odds(self, one: _Explanation, other: _Explanation) -> float:
        return math.exp(min(self._score(one) - self._score(other), 100))  # More would overflow.

    def _score(self, explanation: _Explanation) -> float:
        """Return the logarithm of its likelihood, apart from a term that all explanations share."""
        left, score = self._all, 0.0
        for part in sorted(explanation, key=self._rank.__getitem__):
            bad, runs = self._count(part.runs & left)
            # Half of all faults are taken to spoil every run, and the others any share alike.
            any_share = log_beta(bad + 1, runs - bad + 1)
            score += math.log(0.5) + (math.log1p(math.exp(any_share)) if bad == runs else any_share)
            score -= self._cost * _RARITY.get(part.culprit, 1)
            left &= ~part.runs
        return score + log_beta(*self._with_prior(*self._count(left)))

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
