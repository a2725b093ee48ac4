"""Compute what a group of nodes is built to reach together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, cached_property

import numpy as np

from sb.health.peers import Hardware
from sb.results.records import Attempt
from sb.verdict.load.fleet import Fleet, Series
from sb.verdict.settings.limits import Limits
from sb.verdict.speeds.group_runs import groups_of

_RAILS_FOR_TRAINING = 100  # GB/s of a node. With less, training waits for its gradients by design.


def is_training(metric: str) -> bool:
    return metric.endswith("_train_throughput")


def spans_one_domain(nodes: Collection[str], fleet: Fleet) -> bool:
    """Tell whether NVLink joins them all, so that they leave the network out."""
    return len({fleet.nvlink_domains[node] for node in nodes}) == 1


class GroupRating:
    """A collective is rated by the sum of the rails, and training by its speed on single nodes."""

    def __init__(self, series: Series, fleet: Fleet, limits: Limits) -> None:
        self._series, self._fleet, self._limits = series, fleet, limits
        self._is_all_to_all = "/alltoall_" in series.name
        self._floor_of = cache(self._shipped_floor)

    def of(self, attempt: Attempt) -> float:
        """Return the rating of the attempt's group, or NaN if it has none."""
        fleet, nodes = self._fleet, attempt.nodes
        if is_training(self._series.name):
            alone = self._singles_for(nodes) if self._is_rated_by_singles(attempt) else None
            return self._series.value_of(float(np.median(alone))) if alone else math.nan
        if self._series.span == "group" and spans_one_domain(nodes, fleet):
            return math.nan
        ranks = _ranks(attempt)
        rails = min(self._rails(node, ranks) for node in nodes) * self.inflation(attempt)
        if self._is_all_to_all:  # Each GPU sends through its own share of the adapters.
            rails /= max(ranks, 1)
        return min(rails, within) if rails and (within := self._within(nodes[0], attempt)) else math.nan

    def singles_wanted(self, attempt: Attempt) -> list[str]:
        """Return the members that could run the job by themselves, if none has."""
        is_wanted = self._is_rated_by_singles(attempt) and self._alone.keys().isdisjoint(attempt.nodes)
        return attempt.nodes if is_wanted else []

    def _singles_for(self, nodes: Sequence[str]) -> list[float]:
        """Return the single-node scores to rate by."""
        # Its own members go first, since another node may have run alone because it is slow.
        fleet = self._fleet
        own = [self._alone[node] for node in nodes if node in self._alone]
        if len(own) > 1:
            return own
        hardware = fleet.hardware[fleet.rows[nodes[0]]]
        return [score for node, score in self._alone.items() if fleet.hardware[fleet.rows[node]] == hardware]

    def _is_rated_by_singles(self, attempt: Attempt) -> bool:
        return (
            is_training(self._series.name)
            and len(attempt.nodes) > 1
            and self._rails(attempt.nodes[0], _ranks(attempt)) >= _RAILS_FOR_TRAINING
        )

    def _rails(self, node: str, ranks: int) -> float:
        own = self._fleet.rated_links.get(self._fleet.rows[node])
        return sum(own.rails[:ranks]) if own else 0  # Each rank drives one GPU.

    def inflation(self, attempt: Attempt) -> float:
        """Return the factor by which all-to-all's bus bandwidth exceeds what crosses the network."""
        # Bus bandwidth also counts what stays within a node, or within its NVLink domain.
        if not self._is_all_to_all:
            return 1
        domains = Counter(self._fleet.nvlink_domains[node] for node in attempt.nodes)
        ranks, near = (max(_ranks(attempt), 1) * size for size in (len(attempt.nodes), min(domains.values())))
        return (ranks - 1) / (ranks - near) if ranks > near else 1

    def _within(self, node: str, attempt: Attempt) -> float | None:
        """Return the speed of a collective within the node, which one across nodes cannot exceed."""
        fleet, series = self._fleet, self._series
        hardware = fleet.hardware[fleet.rows[node]]
        if fleet.record and series.span == "group":
            if _ranks(attempt) == 1:
                return math.inf
            if measured := self._all_reduce_alone.get(hardware):
                return measured
        return self._floor_of(hardware.gpu)

    def _shipped_floor(self, gpu: str | None) -> float | None:
        floors = (one for _, kind in self._limits.chosen(gpu) for one in kind.floors)
        return next(
            (one.least for one in floors if one.measured_with and one.is_for(self._series.name)), None
        )

    @cached_property
    def _alone(self) -> dict[str, float]:
        """Return the scores of the nodes that ran the job by themselves."""
        groups = groups_of(self._series, self._fleet)
        return {one.attempt.nodes[0]: one.best for one in groups if len(one.members) == 1}

    @cached_property
    def _all_reduce_alone(self) -> dict[Hardware, float]:
        start, fleet = self._series.bare_name.partition("/")[0] + "/allreduce_", self._fleet
        return {
            hardware: float(np.median(values))
            for one in fleet.series()
            if not one.shared and one.bare_name.startswith(start) and one.name.endswith("_busbw")
            for hardware, rows in fleet.cohorts.items()
            if len(values := one.values[rows][one.is_valid(one.values[rows])])
        }


def _ranks(attempt: Attempt) -> int:
    """Return the number of ranks on one node."""
    return max(map(len, attempt.return_codes.values()), default=0)
