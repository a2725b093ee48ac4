"""Jobs also fail by chance. Those that failed and then passed show how often."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, dropwhile, zip_longest

from sb.results.records import Attempt
from sb.verdict.noise.stats import chance_of_at_least, with_prior
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.shortfalls import is_shared

FEWEST_TO_BLAME = 2


def failures_to_blame(ended: Sequence[Attempt], check: Requirement | None, thresholds: Thresholds) -> int:
    """Return how many failures of unknown cause it takes to blame a part. A plain run has no `check`."""
    ran = [one for one in ended if one.cause != "setup"]
    firsts, groups = {one.nodes[0] for one in ran if one.status != "ok"}, defaultdict(list)
    for one in (one for one in ran if one.nodes[0] in firsts):
        groups[tuple(one.nodes)].append(one.failed)
    passed = len(ran) - sum(map(sum, groups.values()))
    if check and check.stage == "burn-in":
        return _slices_to_blame(list(groups.values()), passed, len({one.nodes[0] for one in ran}), thresholds)
    least = thresholds.repeats.least if check else FEWEST_TO_BLAME
    return _beyond_chance(
        least, sum(map(_before_last_pass, groups.values())), passed, thresholds, parts=passed
    )


def _before_last_pass(failed: Sequence[bool]) -> int:
    """Count the failures that a pass has followed. Later ones may be those of a fault that has begun."""
    return sum(dropwhile(bool, reversed(failed)))


def _slices_to_blame(failed: Sequence[list[bool]], passed: int, nodes: int, thresholds: Thresholds) -> int:
    """A burn-in is meant to provoke the failures that come and go, so those of all a node's slices count."""
    repeats = thresholds.repeats
    if passed and is_shared(sum(own[-1] for own in failed), nodes, thresholds):
        return repeats.most
    # A slice that fails on most nodes is one event, and says nothing of how often a single node fails.
    is_own = [not is_shared(sum(one), nodes, thresholds) for one in zip_longest(*failed, fillvalue=False)]
    counts = sorted(_before_last_pass(list(compress(own, is_own))) for own in failed)
    # By chance, a failure or two is commoner than more. If that is not so, those with more are no controls.
    rare = [count for count in counts if 0 < count < repeats.least]
    often = sum(count >= repeats.least for count in counts)
    by_chance = rare if often > len(rare) and not is_shared(often, nodes, thresholds) else counts[:-1]
    own = _beyond_chance(FEWEST_TO_BLAME, sum(by_chance), passed, thresholds, parts=nodes, runs=sum(is_own))
    return min(own + is_own.count(False), repeats.most)


def _beyond_chance(
    least: int, failed: int, passed: int, thresholds: Thresholds, *, parts: int, runs: int = 0
) -> int:
    """Return the fewest failures that none of the `parts` would have by chance: among `runs`, or in a row."""
    others = with_prior(failed, failed + passed, 0, thresholds.repeats.weight)
    for count in range(least, thresholds.repeats.most):
        if parts * chance_of_at_least(count, max(count, runs), *others) < thresholds.false_alarms:
            return count
    return thresholds.repeats.most
