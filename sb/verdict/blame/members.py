"""Choose the members of bad groups that are to take the job in pairs.

One good run does not clear a node that spoils its groups' runs now and then. So the members of a group with a
bad run meet changing partners, until the bad runs gather on one part or chance explains them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sb.verdict.blame.likeliest import Cause, Run
from sb.verdict.noise.failures import FEWEST_TO_BLAME
from sb.verdict.noise.stats import ENOUGH, chance_of_at_least, with_prior
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds

_LEAST_ODDS = 0.5  # Earlier good runs excuse little, since a fault may have just begun.

Runs = Sequence[Run[str]]


def unexplained(runs: Runs, causes: Sequence[Cause[str]]) -> list[Run[str]]:
    """Return the runs that passed through none of the likely causes."""
    explained = {run.nodes for one in causes if one.is_likely for run in one.runs}
    return [one for one in runs if one.nodes not in explained]


def is_often_bad(runs: Runs, guess: float, thresholds: Thresholds) -> bool:
    """Tell whether so many runs are bad that they could hide any fault."""
    bad, shares = sum(one.is_bad for one in runs), thresholds.shares
    if bad < max(FEWEST_TO_BLAME, shares.congested * len(runs)):
        return False
    prior = with_prior(0, 0, guess, thresholds.repeats.weight)
    return bad >= ENOUGH or chance_of_at_least(bad, len(runs), *prior) < 1 / thresholds.odds.likely


def runs_wanted(
    runs: Runs, members: Iterable[str], causes: Sequence[Cause[str]], criteria: Criteria
) -> Doubts:
    """Ask for runs in pairs of one check: of these members, and of the nodes that would settle a cause."""
    leaf_of, checks = criteria.leaf_of, {one.check for one in runs}
    taken, across, bad_within = Counter[str](), Counter[str](), set[str]()
    for one in runs:
        crosses = len({*map(leaf_of.get, one.nodes)}) > 1
        bad_within.update(one.nodes if one.is_bad and not crosses else ())
        if len(one.nodes) == 2:
            taken.update(one.nodes)
            across.update(one.nodes if crosses else ())
    in_bad_runs = set[str]().union(*(one.nodes for one in runs if one.is_bad))
    nodes, under_switches = in_bad_runs.intersection(members), set[str]()
    for cause in (one for one in causes if not one.is_sure):
        if any(one.is_bad and one.check in checks for one in cause.runs):
            # Its neighbours tell a node from its switch.
            leaves = {*map(leaf_of.get, cause.nodes)}
            nodes.update(cause.nodes, (node for node, leaf in leaf_of.items() if leaf in leaves))
            under_switches.update(cause.nodes if cause.culprit == "switch" else ())
    nodes = {node for node in nodes if taken[node] < 2 * criteria.thresholds.repeats.most_pair_tests}
    # Tests alternate: one within a leaf tells a node from its uplinks, and one across tries those.
    crossing = {node for node in nodes - (bad_within - under_switches) if 2 * across[node] < taken[node]}
    return Doubts(intermittent=nodes, crossing=crossing)


class Bounds(NamedTuple):
    """A node gets more runs once the odds of a fault pass `doubted`, until they fall to `cleared`."""

    doubted: float
    cleared: float


def members_to_test(runs: Runs, guess: float, bounds: Bounds, thresholds: Thresholds) -> Iterator[str]:
    """Yield the nodes that may spoil half of their runs, by a sequential test of that against chance.

    `runs` are in order. `guess` is the least share that is taken to be bad by chance.
    """
    bad, repeats = sum(one.is_bad for one in runs), thresholds.repeats
    # Two bad nodes may hide each other.
    fewest = repeats.most if is_often_bad(runs, guess, thresholds) else 0
    times = Counter(one.nodes for one in runs if one.is_bad)
    never_good = times.keys() - {one.nodes for one in runs if not one.is_bad}
    # A node that spoils every run of one group would hardly be good with others three times in a row.
    dead = [group for group in never_good if times[group] >= repeats.least]
    for node, own in _runs_of_suspects(runs, repeats.least).items():
        others = with_prior(bad - sum(one.is_bad for one in own), len(runs) - len(own), guess, repeats.weight)
        left = [one for one in own if not (one.nodes in never_good and any(map(one.nodes.issuperset, dead)))]
        needed = max(fewest, repeats.least if len(left) < len(own) else 0)
        if sum(len(one.nodes) == 2 for one in left) < needed or _is_in_doubt(
            left, max(guess, others[0] / sum(others)), bounds, thresholds
        ):
            yield node


def _is_in_doubt(runs: Runs, by_chance: float, bounds: Bounds, thresholds: Thresholds) -> bool:
    odds, is_in_doubt = 1.0, False
    for one in runs:
        odds *= (1 + by_chance) / (2 * by_chance) if one.is_bad else 0.5
        if len(one.nodes) > 2:  # Large groups may be bad for a reason that no pair shows.
            odds = min(odds, 1 / thresholds.false_alarms)
        is_in_doubt = odds > (bounds.cleared if is_in_doubt else bounds.doubted)
        odds = odds if is_in_doubt else max(odds, _LEAST_ODDS)
    return is_in_doubt


def _runs_of_suspects(runs: Runs, most: int) -> dict[str, list[Run[str]]]:
    """Return the runs of each member of the smallest bad groups, which explain the larger ones.

    A bad path must not keep its ends in doubt, so only the `most` bad runs of one pair count.
    """
    bad, under = {one.nodes for one in runs if one.is_bad}, defaultdict(list)
    for group in bad:
        under[min(group)].append(group)
    inner = {one: [other for node in one for other in under[node] if other <= one] for one in bad}
    suspects = {one: set[str]().union(*(own for own in inner[one] if len(inner[own]) == 1)) for one in bad}
    found: dict[str, list[Run[str]]] = {node: [] for nodes in suspects.values() for node in nodes}
    times = Counter[frozenset[str]]()
    for one in (one for one in runs if times[one.nodes] < most):
        times[one.nodes] += one.is_bad and len(one.nodes) == 2
        for node in suspects[one.nodes] if one.is_bad else one.nodes & found.keys():
            found[node].append(one)
    return found
