"""Read the thresholds that decide when a part is slow. A site can replace any of them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from sb.benchmarks.definition.params import option
from sb.plan.document import Problem, check_regex, load_document, merged
from sb.results.records import Better
from sb.shipped import data_folder
from sb.text import did_you_mean, user_path
from sb.verdict.settings.reading import read_settings


@lru_cache(maxsize=4096)
def without_tag(name: str) -> str:
    return re.sub(r"^([^/:]*):[^/]*", r"\1", name)


@dataclass(frozen=True)
class Kind:
    label: str = ""  # Without one, findings use the check's name.
    metrics: str = ""
    better: Better | None = None
    loss: float = option(0.1, "The tolerance.", minimum=0.001)
    loss_across_nodes: float | None = option(None, "The same, for a group's value.", minimum=0.001)
    loss_of_smaller_sizes: float | None = option(None, "The same, for those of a sweep.", minimum=0.001)
    microseconds: float = option(0, "The tolerance for a time.", minimum=0)
    decides: bool = True
    only_warns: bool = False
    of_tables: bool = False
    of_pair_times: bool = False
    symmetric: bool = False  # One test of a pair loads both directions.
    alike_in_all_slots: bool = False  # No slot is grossly slower by design.
    part: str = "node"
    action: str = "Measure it again, and look for the cause in this node's other findings."

    def is_for(self, *, is_a_pairs_time: bool, in_a_table: bool) -> bool:
        fits_the_source = (self.decides or self.of_tables) if in_a_table else not self.of_tables
        return fits_the_source and (is_a_pairs_time or not self.of_pair_times)

    def tolerance(self, better: Better, *, shared: bool) -> float:
        """Return the tolerance as a logarithm, in which a halved rate equals a doubled time."""
        loss = self.loss_across_nodes if shared and self.loss_across_nodes else self.loss
        return -math.log(1 - loss) if better == "higher" else math.log(1 + loss)


@dataclass(frozen=True)
class Outage:
    nodes: int = option(3, "", minimum=2)
    seconds: float = option(60, "", minimum=0)


@dataclass(frozen=True)
class Repeats:
    least: int = option(3, "", minimum=2)
    most: int = option(10, "", minimum=2)
    most_pair_tests: int = option(20, "", minimum=2)
    slow_runs: float = option(0.02, "", minimum=0)
    slow_pair_tests: float = option(0.1, "", minimum=0)
    weight: float = option(10, "", minimum=1)
    controls: int = option(30, "", minimum=0)
    sigmas: float = option(3, "", minimum=0)
    warning_errors: float = option(1.5, "", minimum=0)
    drift_sigmas: float = option(4, "", minimum=0)
    pair_scatter: float = option(1.5, "", minimum=1)


@dataclass(frozen=True)
class Shares:
    nodes: int = option(3, "", minimum=2)
    shared: float = option(0.5, "", minimum=0)
    congested: float = option(0.3, "", minimum=0)
    steady_paths: float = option(0.1, "", minimum=0)
    of_a_leaf: float = option(0.75, "", minimum=0)
    between_groups: float = option(0.85, "", minimum=0)


@dataclass(frozen=True)
class Odds:
    worth_more_runs: float = option(10, "", minimum=1)
    likely: float = option(30, "", minimum=1)
    sure: float = option(100, "", minimum=1)


@dataclass(frozen=True)
class Peaks:
    faster: float = option(1 / 3, "", minimum=0)
    fewest: float = option(0.1, "", minimum=0)
    tolerances: float = option(0.75, "", minimum=0)
    sigmas: float = option(4, "", minimum=0)


@dataclass(frozen=True)
class Rating:
    metrics: str = ""
    of: Literal["port", "pcie", "rails", "memory"] = "port"
    share: float = option(1, "", minimum=0.001)
    most: float | None = None


@dataclass(frozen=True)
class Thresholds:
    sigmas: float = option(5, "", minimum=0)
    sure_sigmas: float = option(7, "", minimum=0)
    worth_a_warning: float = option(0.08, "", minimum=0)
    gross: float = option(0.25, "", minimum=0)
    kinds: dict[str, Kind] = field(default_factory=dict)
    outage: Outage = Outage()
    false_alarms: float = option(0.001, "", minimum=1e-9)
    noisy: str = ""
    noisy_history: float = option(0.15, "", minimum=0)
    repeats: Repeats = Repeats()
    shares: Shares = Shares()
    odds: Odds = Odds()
    peaks: Peaks = Peaks()
    ratings: dict[str, Rating] = field(default_factory=dict)
    decay: float = option(0.08, "", minimum=0)

    @property
    def gross_gap(self) -> float:
        return -math.log(1 - self.gross)

    @property
    def gross_lead(self) -> float:
        return math.log(1 + self.gross)

    def is_noisy(self, name: str) -> bool:
        return bool(re.fullmatch(self.noisy, name))

    def kind_of(
        self, name: str, *, is_a_pairs_time: bool = False, in_a_table: bool = False
    ) -> tuple[Kind, re.Match[str]] | None:
        if (key := (name, is_a_pairs_time, in_a_table)) not in self._kinds_of:
            kinds = (
                one
                for one in self.kinds.values()
                if one.is_for(is_a_pairs_time=is_a_pairs_time, in_a_table=in_a_table)
            )
            matches = ((one, re.fullmatch(one.metrics, name)) for one in kinds)
            self._kinds_of[key] = next(((kind, match) for kind, match in matches if match), None)
        return self._kinds_of[key]

    @cached_property
    def _kinds_of(self) -> dict[tuple[str, bool, bool], tuple[Kind, re.Match[str]] | None]:
        return {}


def load_thresholds(site: Path | None = None) -> Thresholds:
    document = load_document(data_folder("configs") / "verdict" / "thresholds.yaml", "thresholds file")
    if site:
        shipped, document = document, load_document(user_path(site), "thresholds file")
        document.base, document.data = shipped, merged(shipped.data, document.data)
    thresholds = read_settings(document, Thresholds)
    for name, kind in thresholds.kinds.items():
        document.problems.extend(check_regex(kind.metrics, ("kinds", name, "metrics")))
        if max(kind.loss, kind.loss_across_nodes or 0, kind.loss_of_smaller_sizes or 0) >= 1:
            document.problems.append(Problem(("kinds", name, "loss"), "is a fraction; write 0.05 for 5%"))
        if not kind.metrics:
            hint = did_you_mean(name, set(thresholds.kinds) - {name})
            document.problems.append(Problem(("kinds", name), f"a new kind needs `metrics`{hint}"))
    document.problems.extend(check_regex(thresholds.noisy, ("noisy",)))
    for name, rating in thresholds.ratings.items():
        document.problems.extend(check_regex(rating.metrics, ("ratings", name, "metrics")))
    for name in ("slow_runs", "slow_pair_tests"):
        if getattr(thresholds.repeats, name) >= 1:
            document.problems.append(Problem(("repeats", name), "is a fraction; write 0.1 for 10%"))
    for name in ("gross", "worth_a_warning", "noisy_history", "decay", "false_alarms"):
        if getattr(thresholds, name) >= 1:
            document.problems.append(Problem((name,), "is a fraction; write 0.25 for 25%"))
    if thresholds.repeats.most < thresholds.repeats.least:
        document.problems.append(Problem(("repeats", "most"), "must not be below `least`"))
    document.refuse_any_problem()
    # A site's own kinds go first, or the shipped catch-all would take their metrics.
    known = document.base.data["kinds"] if document.base else {}
    ordered = dict(sorted(thresholds.kinds.items(), key=lambda item: item[0] in known))
    return replace(thresholds, kinds=ordered)
