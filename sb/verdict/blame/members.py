"""Choose the members of bad groups that are to take the job in pairs.

One good run does not clear a node that spoils its groups' runs now and then. So the members of a group with a
bad run meet changing partners, until the bad runs gather on one part or chance explains them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sb.verdict.blame.likeliest import Cause, Run
from sb.verdict.noise.failures import FEWEST_TO_BLAME
from sb.verdict.noise.stats import ENOUGH, chance_of_at_least, with_prior
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Repeats, Thresholds


def unexplained(runs: Sequence[Run], causes: Sequence[Cause]) -> list[Run]:
    """Return the runs that passed through none of the likely causes."""
    explained = {frozenset(run.attempt.nodes) for one in causes if one.is_likely for run in one.runs}
    return [one for one in runs if frozenset(one.attempt.nodes) not in explained]


def is_often_bad(runs: Sequence[Run], guess: float, thresholds: Thresholds) -> bool:
    """Tell whether so many runs are bad that they could hide any fault."""
    bad, shares = sum(one.is_bad for one in runs), thresholds.shares
    if bad < max(FEWEST_TO_BLAME, shares.congested * len(runs)):
        return False
    prior = with_prior(0, 0, guess, thresholds.repeats.weight)
    return bad >= ENOUGH or chance_of_at_least(bad, len(runs), *prior) < 1 / thresholds.odds.likely


def runs_wanted(
    runs: Sequence[Run], members: Iterable[str], causes: Sequence[Cause], criteria: Criteria
) -> Doubts:
    """Ask for runs in pairs of one check: of these members, and of the nodes that would settle a cause."""
    place_of, checks = criteria.place_of, {one.attempt.label for one in runs}
    taken, across, bad_within = Counter[str](), Counter[str](), set[str]()
    for one, is_bad in runs:
        crosses = len({place_of(node).leaf for node in one.nodes}) > 1
        bad_within.update(one.nodes if is_bad and not crosses else ())
        if len(one.nodes) == 2:
            taken.update(one.nodes)
            across.update(one.nodes if crosses else ())
    nodes, under_switches = set(members), set[str]()
    for cause in (one for one in causes if not one.is_sure):
        if any(one.is_bad and one.attempt.label in checks for one in cause.runs):
            # Its neighbours tell a node from its switch.
            leaves = {place_of(node).leaf for node in cause.nodes} - {None}
            nodes.update(
                cause.nodes, (node for node, place in criteria.places.items() if place.leaf in leaves)
            )
            under_switches.update(cause.nodes if cause.culprit == "switch" else ())
    nodes = {node for node in nodes if taken[node] < 2 * criteria.thresholds.repeats.most_pair_tests}
    # Tests alternate: one within a leaf tells a node from its uplinks, and one across tries those.
    crossing = {node for node in nodes - (bad_within - under_switches) if 2 * across[node] < taken[node]}
    return Doubts(intermittent=nodes, crossing=crossing)


class Members:
    def __init__(self, runs: Sequence[Run], guess: float, thresholds: Thresholds) -> None:
        """`runs` are in order. `guess` is the share that is taken to be bad by chance, until they show it."""
        self._runs, self._guess, self._thresholds = runs, guess, thresholds
        self._taken = Counter(node for one in self._runs for node in one.attempt.nodes)
        self._spoiled = Counter(node for one in self._runs if one.is_bad for node in one.attempt.nodes)
        self._bad = sum(one.is_bad for one in self._runs)
        self._pairs = defaultdict[str, list[Run]](list)
        for one in (one for one in self._runs if len(one.attempt.nodes) == 2):
            for node in one.attempt.nodes:
                self._pairs[node].append(one)
        self._is_often_bad = is_often_bad(runs, guess, thresholds)

    def to_test(self, check: str, fewest: int = 1) -> Iterator[str]:
        """Yield the members of the check's smallest bad groups that have not had enough good runs since.

        Each must have been in the `fewest` bad runs.
        """
        runs = [one for one in self._runs if one.attempt.label == check]
        for node, owed in _good_runs_owed(runs, self._thresholds.repeats).items():
            if owed > 0 and self._spoiled[node] >= fewest and self._is_worth_more_runs(node, fewest):
                yield node

    def _is_worth_more_runs(self, node: str, fewest: int) -> bool:
        thresholds, pairs = self._thresholds, self._pairs[node]
        bound = thresholds.shares.worth_more_runs
        others = self._bad - self._spoiled[node], len(self._runs) - self._taken[node]
        if self._is_often_bad and len(pairs) < thresholds.repeats.most:  # Two bad nodes may hide each other.
            return True
        if len(pairs) < thresholds.repeats.least:
            return self._chance(self._spoiled[node], self._taken[node], *others) < bound**fewest
        # One bad path must not make a suspect of its end, so the worst counts as one bad run.
        bad = Counter(frozenset(one.attempt.nodes) for one in pairs if one.is_bad)
        extra = max(bad.values(), default=0) - 1
        return self._chance(bad.total() - extra, len(pairs) - extra, *others) < bound

    def _chance(self, times: int, runs: int, bad: int, controls: int) -> float:
        """Return the chance that a healthy part has so many bad runs, given those that it had no part in."""
        weight = self._thresholds.repeats.weight
        return chance_of_at_least(times, runs, *with_prior(bad, controls, self._guess, weight))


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
