"""Jobs also fail by chance. Those that failed and then passed show how often."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile

from sb.results.records import Attempt
from sb.verdict.noise.stats import chance_of_at_least, with_prior
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.shortfalls import is_shared

FEWEST_TO_BLAME = 2


def failures_to_blame(ended: Sequence[Attempt], check: Requirement | None, thresholds: Thresholds) -> int:
    """Return how many failures of unknown cause it takes to blame a part. A plain run has no `check`."""
    ran, repeats = [one for one in ended if one.cause != "setup"], thresholds.repeats
    firsts, groups = {one.nodes[0] for one in ran if one.status != "ok"}, defaultdict(list)
    for one in (one for one in ran if one.nodes[0] in firsts):
        groups[tuple(one.nodes)].append(one.failed)
    # Failures since a group's last pass may be those of a fault that has begun.
    by_chance = sorted(sum(dropwhile(bool, reversed(own))) for own in groups.values())
    passed = len(ran) - sum(map(sum, groups.values()))
    if not check or check.stage != "burn-in":
        least = repeats.least if check else FEWEST_TO_BLAME
        return _beyond_chance(least, sum(by_chance), passed, thresholds, parts=passed)
    nodes = len({one.nodes[0] for one in ran})
    if passed and is_shared(sum(own[-1] for own in groups.values()), nodes, thresholds):
        return repeats.most
    # A burn-in is meant to provoke the failures that come and go, so those of all of a node's slices count.
    slices = max(map(len, groups.values()), default=0)
    return _beyond_chance(FEWEST_TO_BLAME, sum(by_chance[:-1]), passed, thresholds, parts=nodes, runs=slices)


def _beyond_chance(
    least: int, failed: int, passed: int, thresholds: Thresholds, *, parts: int, runs: int = 0
) -> int:
    """Return the fewest failures that none of the `parts` would have by chance: among `runs`, or in a row."""
    others = with_prior(failed, failed + passed, 0, thresholds.repeats.weight)
    for count in range(least, thresholds.repeats.most):
        if parts * chance_of_at_least(count, max(count, runs), *others) < thresholds.false_alarms:
            return count
    return thresholds.repeats.most
