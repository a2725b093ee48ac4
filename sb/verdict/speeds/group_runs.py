"""Arrange a series by group, where each value is a whole group's, such as a collective's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from sb.results.records import Attempt
from sb.verdict.load.fleet import Fleet, Series
from sb.verdict.settings.thresholds import Rating, Thresholds, without_tag


@dataclass(eq=False)
class GroupRuns:
    """This holds the runs of one set of nodes."""

    members: frozenset[str]
    attempt: Attempt  # the latest
    places: list[int]  # of all its attempts
    scores: list[float]

    @property
    def place(self) -> int:
        return self.places[-1]

    @property
    def best(self) -> float:
        """Return the best score. Congestion only slows a run, so the best shows what the hardware can do."""
        return max(self.scores)


def rating_of_groups(name: str, thresholds: Thresholds) -> Rating | None:
    """Return the metric's rating by rails. Only a metric with one is known to be a whole group's."""
    ratings = (one for one in thresholds.ratings.values() if one.of == "rails")
    return next((one for one in ratings if re.fullmatch(one.metrics, without_tag(name))), None)


def groups_of(series: Series, fleet: Fleet) -> list[GroupRuns]:
    """Return the groups in the order of their latest runs. The slowest rank stands for a run."""
    samples, groups = series.samples, dict[frozenset[str], GroupRuns]()
    if samples is None or samples.attempts is None:
        return []
    places, inverse = np.unique(samples.attempts, return_inverse=True)
    slowest = np.full(len(places), np.nan)
    np.fmin.at(slowest, inverse, series.scores(samples.values))
    for place, score in zip(places.tolist(), slowest.tolist(), strict=True):
        if not np.isnan(score):
            attempt = fleet.attempts[place]
            members = frozenset(attempt.nodes)
            earlier = groups.pop(members, GroupRuns(members, attempt, [], []))
            groups[members] = GroupRuns(members, attempt, [*earlier.places, place], [*earlier.scores, score])
    return list(groups.values())


def is_nearly_all(some: int, everyone: int) -> bool:
    """Tell whether a group is the whole without a few nodes. A campaign runs no piece that large."""
    return 4 * some >= 3 * everyone


def largest_groups(groups: Iterable[GroupRuns], blamed: Collection[str] = ()) -> dict[str, GroupRuns]:
    """Return each node's largest group, or the later one that took its place without a few nodes."""
    largest, most = dict[str, GroupRuns](), defaultdict[str, int](int)
    for group in groups:
        size = len(group.members.difference(blamed))
        for node in group.members:
            if is_nearly_all(size, most[node]):
                largest[node], most[node] = group, max(size, most[node])
    return largest


def with_largest_groups(series: Series, fleet: Fleet) -> Series:
    """Give each node the value of its largest group, since small groups make the network look faster."""
    values = series.values.copy()
    for node, group in largest_groups(groups_of(series, fleet)).items():
        own = values[fleet.rows[node]]
        own[series.is_valid(own)] = series.value_of(group.best)
    return replace(series, values=values)
