"""Give each group of an acceptance the speeds that it should reach: its peers', and its rating's."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_high
from typing import NamedTuple

import numpy as np

from sb.verdict.load.fleet import Series
from sb.verdict.references.fixed import rating_name, rating_of
from sb.verdict.references.group_ratings import GroupRating
from sb.verdict.settings.thresholds import Repeats, Thresholds
from sb.verdict.speeds.group_runs import GroupRuns
from sb.verdict.speeds.shortfalls import (
    Reference,
)

_NOWHERE = np.empty((0, 0))


class Target(NamedTuple):
    """A target is a reference as it applies to one group."""

    reference: Reference
    expected: float

    @property
    def least(self) -> float:
        return self.expected - self.reference.margin


@dataclass(eq=False)
class Group:
    runs: GroupRuns
    leaves: Counter[str]  # its nodes under each, as far as that is known
    inflation: float  # Without it, the scores of groups of any size can be compared.
    targets: list[Target] = field(default_factory=list)
    missed: Target | None = None

    @property
    def members(self) -> frozenset[str]:
        return self.runs.members

    @property
    def level(self) -> float:
        return self.runs.best - self.inflation

    @property
    def needed(self) -> float:
        """Return the level that a group must reach to clear the members of this slow one."""
        assert self.missed
        return self.missed.least - self.inflation


def add_peers(groups: Iterable[Group], series: Series, repeats: Repeats) -> tuple[set[str], list[Group]]:
    """Give each group the median of the groups of its size as a target.

    Return the nodes that had peers, and the groups to repeat, which alone set a target that others miss.
    """
    # A node counts once, in its best group, or the many groups of a suspect would set the norm.
    sizes, compared, to_repeat = defaultdict[tuple[int, bool], list[Group]](list), set[str](), []
    reference = Reference("peers", "other groups of the same size", _NOWHERE, series.tolerance)
    for group in groups:
        sizes[len(group.members), len(group.leaves) > 1].append(group)
    for size in {size for size, _ in sizes}:
        if len(sizes[size, False]) == 1 < len(sizes[size, True]):  # Within one leaf it must be as fast.
            sizes[size, True] += sizes.pop((size, False))
    for peers in (one for one in sizes.values() if len(one) > 1):
        levels, taken, apart = {one: _norm_of(one, repeats) for one in peers}, set[str](), []
        for group in sorted(peers, key=lambda one: -levels[one]):
            if taken.isdisjoint(group.members):
                taken |= group.members
                apart.append(group)
        norm = median_high(levels[one] for one in apart)
        for group in peers:
            group.targets.append(Target(reference, norm + group.inflation))
        compared |= taken
        is_missed = any(one.level < norm - reference.margin for one in peers)
        if len(apart) <= 2 and is_missed and not _is_confirmed(apart[0].runs, series.tolerance, repeats):
            to_repeat.append(apart[0])
    return compared, to_repeat


def _norm_of(group: Group, repeats: Repeats) -> float:
    """Return what the group shows that others can reach. One lucky run among many does not count."""
    scores = sorted(group.runs.scores)
    return scores[-2 if len(scores) > repeats.least else -1] - group.inflation


def _is_confirmed(runs: GroupRuns, tolerance: float, repeats: Repeats) -> bool:
    """Tell whether a second run has come near the best, or there are so many that the best does not count."""
    near = sum(runs.best - score <= tolerance for score in runs.scores)
    return near > 1 or len(runs.scores) > repeats.least


def add_rating(groups: Iterable[Group], series: Series, rated: GroupRating, thresholds: Thresholds) -> None:
    if not (rating := rating_of(series, thresholds)):
        return
    reference = Reference("rating", rating_name(series, rating), _NOWHERE, series.tolerance)
    for group in groups:
        if not math.isnan(speed := rated.of(group.runs.attempt)):
            group.targets.append(Target(reference, math.log(rating.share * speed)))


def missed_target(group: Group) -> Target | None:
    """Return the target that even its best run misses: the user's own floor first, and then the highest."""
    missed = (target for target in group.targets if group.runs.best < target.least)
    return max(missed, key=lambda target: (target.reference.basis == "own floor", target.least), default=None)
