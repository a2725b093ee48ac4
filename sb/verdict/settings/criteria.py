"""The criteria are all that a verdict depends on, besides measurements. criteria.json keeps a copy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path

import msgspec

from sb.errors import UsageError
from sb.health.rules import Rules
from sb.plan.entries import Stage, Trait
from sb.results.folder import CRITERIA, RunFolder, read_json
from sb.results.records import SCHEMA
from sb.verdict.contract.file import Contract, Measurable
from sb.verdict.load.fleet import Span
from sb.verdict.references.history import EarlierRun
from sb.verdict.settings.limits import Limits
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.settings.waivers import Waiver, Waivers


@dataclass(frozen=True)
class Requirement:
    """A requirement is what the judge knows of one check of an acceptance."""

    name: str  # the label of its jobs
    entry: str
    stage: Stage
    span: Span
    needs: tuple[Trait, ...] = ()
    required: bool = True
    gives_values: bool = True  # A command without `metrics`, or a plug-in, may only pass or fail.
    standard: bool = True  # Published floors hold for its parameters.
    both_ways: bool = False  # One test loads one direction, so a node must be each end of a pair.

    @property
    def is_over_nvlink(self) -> bool:
        """Tell whether its nodes must be in one NVLink domain."""
        return "nvlink-domain" in self.needs


@dataclass(frozen=True)
class Place:
    """A node's place and traits decide its checks and its partners."""

    traits: tuple[Trait, ...] = ()
    leaf: str | None = None  # the switch that it is connected to, or its set of them
    switches: dict[str, str] = field(default_factory=dict)  # by adapter, where the cabling tells
    nvlink_domain: str | None = None  # the nodes that NVLink joins it to, as in a GB200 rack

    def has(self, needs: Iterable[Trait]) -> bool:
        return all(trait in self.traits for trait in needs)


@dataclass(frozen=True)
class Criteria:
    thresholds: Thresholds
    limits: Limits = field(default_factory=Limits)
    waivers: tuple[Waiver, ...] = ()
    history: tuple[EarlierRun, ...] = ()
    day: str | None = None  # on which waivers are in force or have expired; by default today
    contract: Contract | None = None
    # Only an acceptance has the rest.
    checks: tuple[Requirement, ...] = ()
    turned_off: tuple[Requirement, ...] = ()  # of the shipped suite
    measurable: tuple[Measurable, ...] = ()  # by its checks
    places: dict[str, Place] = field(default_factory=dict)
    leaves_from: str = ""
    rules: Rules | None = None
    are_new: bool = False  # The campaign used other criteria, so it repeated nothing for these.
    schema: int = SCHEMA

    def new_waivers(self) -> Waivers:
        """Return the waivers of its day. None of them has been used yet."""
        return Waivers(self.waivers, date.fromisoformat(self.day) if self.day else date.today())

    def burn_in(self, asked: float) -> float:
        """Return the seconds of burn-in: those that were asked for, or the contract's if that is longer."""
        return max(asked, self.contract.burn_seconds if self.contract else 0)

    def place_of(self, node: str) -> Place:
        return self.places.get(node) or Place()

    @cached_property
    def leaf_of(self) -> dict[str, str]:
        """Return the leaf of each node that the topology places."""
        return {node: place.leaf for node, place in self.places.items() if place.leaf}

    def leaf_mates(self, node: str) -> list[str]:
        """Return the nodes of its leaf, itself included."""
        return [other for other, leaf in self.leaf_of.items() if leaf == self.leaf_of.get(node)]

    def required_of(self, check: Requirement, nodes: Iterable[str]) -> list[str]:
        """Return those of the nodes whose hardware the check applies to."""
        if check.needs not in self._nodes_with:
            self._nodes_with[check.needs] = {
                node for node, place in self.places.items() if place.has(check.needs)
            }
        return list(filter(self._nodes_with[check.needs].__contains__, nodes))

    def is_of_groups(self, metric: str | None) -> bool:
        """Tell whether an acceptance's job across all nodes gives this metric."""
        return any(one.span == "group" and (metric or "").startswith(f"{one.entry}/") for one in self.checks)

    @cached_property
    def _nodes_with(self) -> dict[tuple[Trait, ...], set[str]]:
        return {}


def stored_criteria(folder: Path) -> Criteria | None:
    """Read the folder's criteria. Folders of 0.1.0 have none until they are resumed."""
    path = folder / CRITERIA
    if not path.is_file():
        return None
    criteria = read_json(
        path, Criteria, "restore it, or delete it and run 'sb accept --resume' on its folder"
    )
    if criteria.schema > SCHEMA:
        raise UsageError(f"{path}: written by a newer sb; upgrade to read it")
    return criteria


def save_criteria(folder: RunFolder, criteria: Criteria) -> None:
    with folder.replacing(CRITERIA) as out:
        out.write(msgspec.json.format(msgspec.json.encode(criteria), indent=0).decode() + "\n")
