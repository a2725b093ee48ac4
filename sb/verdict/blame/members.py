"""Find the member that spoils its groups' runs now and then.

One good run does not clear such a node. So the members of a group with a bad run take the job in pairs, with
changing partners, until the bad runs gather on one node or chance explains them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sb.results.records import Attempt
from sb.verdict.noise.failures import FEWEST_TO_BLAME
from sb.verdict.noise.stats import chance_of_at_least, with_prior
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Repeats

_WORSE = 3  # A node has so many times its neighbours' share of bad runs, or else they share a cause.


class Run(NamedTuple):
    attempt: Attempt
    is_bad: bool


class Members:
    def __init__(self, runs: Sequence[Run], guess: float, criteria: Criteria) -> None:
        """`runs` are in order. `guess` is the share that is taken to be bad by chance, until they show it."""
        self._runs, self._guess, self._criteria = runs, guess, criteria
        self._taken = Counter(node for one in runs for node in one.attempt.nodes)
        self._spoiled = Counter(node for one in runs if one.is_bad for node in one.attempt.nodes)
        self._bad = sum(one.is_bad for one in runs)
        self._leaves = defaultdict[str | None, set[str]](set)
        for node in self._taken:
            if leaf := criteria.place_of(node).leaf:
                self._leaves[leaf].add(node)
        self.pairs = defaultdict[str, list[Run]](list)
        for one in (one for one in runs if len(one.attempt.nodes) == 2):
            for node in one.attempt.nodes:
                self.pairs[node].append(one)

    def bad_with(self, node: str) -> Counter[str]:
        """Count the node's bad runs by partner."""
        bad = (one.attempt for one in self.pairs[node] if one.is_bad)
        return Counter(other for one in bad for other in one.nodes if other != node)

    def suspects(self) -> dict[str, float]:
        """Return the nodes whose bad runs are hardly chance, each with that chance."""
        several = (node for node in self._spoiled if len(self.bad_with(node)) >= FEWEST_TO_BLAME)
        return {
            node: chance
            for node in several
            if (chance := self._chance_in_pairs(node)) < self._criteria.thresholds.false_alarms
            and not self._may_be_the_fabric(node)
        }

    def to_test(self, check: str, fewest: int = 1) -> Iterator[str]:
        """Yield the members of the check's smallest bad groups that have not had enough good runs since.

        Each must have been in the `fewest` bad runs.
        """
        repeats = self._criteria.thresholds.repeats
        runs = [one for one in self._runs if one.attempt.label == check]
        in_pairs = Counter(node for one, _ in runs if len(one.nodes) == 2 for node in one.nodes)
        for node, owed in _good_runs_owed(runs, repeats).items():
            is_due = owed > 0 and in_pairs[node] < 2 * repeats.most_pair_tests
            if is_due and self._spoiled[node] >= fewest and self._is_worth_more_runs(node, fewest):
                yield node

    def _is_worth_more_runs(self, node: str, fewest: int) -> bool:
        thresholds = self._criteria.thresholds
        bound = thresholds.shares.worth_more_runs
        if len(self.pairs[node]) >= thresholds.repeats.least:
            return self._chance_in_pairs(node) < bound
        return self._chance(node, self._spoiled[node], self._taken[node]) < bound**fewest

    def _chance_in_pairs(self, node: str) -> float:
        # One bad path must not convict its end, so the worst counts as one bad run. So does a larger group.
        bad = self.bad_with(node)
        extra = max(bad.values(), default=0) - 1
        return self._chance(node, bad.total() - extra, len(self.pairs[node]) - extra)

    def _chance(self, node: str, times: int, runs: int) -> float:
        """Return the chance that a healthy node has so many bad runs, given those that it had no part in."""
        others = self._bad - self._spoiled[node], len(self._runs) - self._taken[node]
        return self._chance_among(times, runs, *others)

    def _chance_among(self, times: int, runs: int, bad: int, controls: int) -> float:
        weight = self._criteria.thresholds.repeats.weight
        return chance_of_at_least(times, runs, *with_prior(bad, controls, self._guess, weight))

    def _may_be_the_fabric(self, node: str) -> bool:
        """Tell whether its leaf's switch or uplinks would explain it as well."""
        partners = self.bad_with(node)
        mates = self._leaves.get(self._criteria.place_of(node).leaf, set()) - {node}
        theirs = [
            run.is_bad
            for one in mates or partners
            for run in self.pairs[one]
            if node not in run.attempt.nodes
        ]
        is_common = _WORSE * sum(theirs) * len(self.pairs[node]) >= partners.total() * len(theirs)
        return is_common or (bool(mates) and mates.isdisjoint(partners))

    def switches(self) -> Iterator[tuple[set[str], list[Run]]]:
        """Yield the nodes and runs of each leaf whose pairs are bad too often, even without its worst two."""
        for nodes in self._leaves.values():
            own = [one for node in nodes for one in self.pairs[node] if one.attempt.nodes[0] == node]
            rest = own = [one for one in own if nodes.issuperset(one.attempt.nodes)]
            for _ in range(min(FEWEST_TO_BLAME, len(nodes) - 2)):
                bad = Counter(node for one in rest if one.is_bad for node in one.attempt.nodes)
                worst = max(sorted(bad), key=bad.__getitem__, default=None)
                rest = [one for one in rest if worst not in one.attempt.nodes]
            if len(nodes) > 2 and (times := sum(one.is_bad for one in rest)) > 1:
                others = [one.is_bad for one in self._runs if nodes.isdisjoint(one.attempt.nodes)]
                chance = self._chance_among(times, len(rest), sum(others), len(others))
                if others and chance < self._criteria.thresholds.false_alarms / len(self._leaves):
                    yield nodes, own


def _good_runs_owed(runs: Sequence[Run], repeats: Repeats) -> dict[str, int]:
    """Return how many more good runs in pairs would clear each member of the smallest bad groups."""
    bad, under = Counter(frozenset(one.nodes) for one, is_bad in runs if is_bad), defaultdict(list)
    for group in bad:
        under[min(group)].append(group)
    smallest = {one for one in bad if not any(other < one for node in one for other in under[node])}
    # A node that spoils every run of one group would hardly be good with others three times in a row.
    steady = {one for one in bad if bad[one] >= repeats.least}
    steady -= {frozenset(one.nodes) for one, is_bad in runs if not is_bad}
    owed, taken = Counter[str](), Counter[str]()
    for attempt, is_bad in runs:
        is_pair = len(attempt.nodes) == 2
        taken.update(attempt.nodes if is_pair else ())
        owed.subtract(attempt.nodes if is_pair and not is_bad else ())
        if is_bad and (group := frozenset(attempt.nodes)) in smallest:
            needed = repeats.least if group in steady else repeats.most
            for node in attempt.nodes:  # A large group says little of one member, so earlier pairs count.
                owed[node] = max(owed[node], needed if is_pair else needed - taken[node])
    return owed
