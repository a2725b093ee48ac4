"""Look up what earlier runs measured on the same parts, or on the same kind of hardware."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb.health.peers import Hardware
from sb.results.units import converted
from sb.text import some
from sb.verdict.load.fleet import Fleet, Series, Values
from sb.verdict.load.parameters import Setup
from sb.verdict.load.recipes import Recipes
from sb.verdict.references.same_parts import ABSENT, Layout, Match, PartIds, layout_of, part_ids_of
from sb.verdict.references.workloads import other_workloads


@dataclass(frozen=True)
class EarlierTable:
    layout: Layout
    values: list[list[float | None]]  # JSON holds NaN as null.
    unit: str = ""


@dataclass(frozen=True)
class EarlierRun:
    """This is as much of a run as a later verdict needs, in a form that can be stored with that verdict."""

    part_ids: PartIds
    hardware: list[Hardware]
    tables: dict[str, EarlierTable]
    recipes: Recipes
    setup: Setup
    ran: dict[str, set[str]]  # the nodes that ran each case of the support matrix

    def match(self, fleet: Fleet) -> Match:
        """Match this run's parts with the fleet's. The result is cached, since each series asks for it."""
        if id(fleet) not in self._matches:
            self._matches[id(fleet)] = fleet, Match(part_ids_of(fleet), self.part_ids)
        return self._matches[id(fleet)][1]

    def ran_on(self, fleet: Fleet) -> dict[str, set[str]]:
        """Return `ran` in the names that the nodes have now."""
        rows = {node: self.match(fleet).node(row) for node, row in fleet.rows.items()}
        was = {node: self.part_ids.nodes[row] for node, row in rows.items() if row != ABSENT}
        return {case: {node for node in was if was[node] in nodes} for case, nodes in self.ran.items()}

    @cached_property
    def _matches(self) -> dict[int, tuple[Fleet, Match]]:
        return {}


def earlier_run(fleet: Fleet) -> EarlierRun:
    part_ids = part_ids_of(fleet)
    tables = {
        one.name: EarlierTable(
            layout_of(one, part_ids),
            np.where(one.is_valid(one.values), one.values, np.nan).tolist(),
            one.unit,
        )
        # A group's values go last, and replace those of the runs on single nodes that were its measure.
        for one in sorted(fleet.series(), key=lambda one: one.shared)
    }
    ran = {name: case.ran for name, case in fleet.cases.items()}
    return EarlierRun(part_ids, fleet.hardware, tables, fleet.recipes, fleet.setup, ran)


@dataclass(frozen=True)
class Past:
    """This holds the earlier values of one series, laid out like its present ones."""

    own: Values  # the median of each part's runs of the same work
    of_same_hardware: Values  # for the parts that have no past of their own
    lost: list[tuple[int, int]]  # Each of these rows had this slot in every earlier run.
    unlike: list[str]  # the reasons for which some runs were not used


def past_of(series: Series, fleet: Fleet, history: Sequence[EarlierRun]) -> Past | None:
    runs = [then for then in history if series.name in then.tables]
    if not runs:
        return None
    own, like, unlike, had = [], [], [], []
    layout, rows = layout_of(series, runs[0].match(fleet).now), range(len(fleet.nodes))
    for then in runs:
        table, match = then.tables[series.name], then.match(fleet)
        scale = converted(1, table.unit, series.unit) if table.unit and series.unit else 1
        if scale is None:
            unlike.append(f"it is in {table.unit}, and this run in {series.unit}")
        values, slots = np.array(table.values, float) * (scale or np.nan), table.layout.slots
        # The last row and column are the padding, for nodes and slots that it did not have.
        padded = np.pad(values, ((0, 1), (0, 1)), constant_values=np.nan)
        had.append((slots, padded[[match.node(row) for row in rows], :-1] > 0))
        cells = match.cells(layout, table.layout, rows)
        sources = np.where(cells == ABSENT, ABSENT, cells // len(slots))
        is_other, reasons = other_workloads(
            then.recipes, then.setup, then.part_ids, fleet, series.name, sources
        )
        own.append(np.where(is_other | (cells == ABSENT), np.nan, values.flat[cells]))
        in_order = padded[:-1, [slots.index(slot) if slot in slots else ABSENT for slot in series.slots]]
        like.append(np.where(is_other, np.nan, _of_same_hardware(in_order, then, fleet, series)))
        unlike += reasons
    typical = _median(np.array(own))
    of_same_hardware = np.where(np.isnan(typical), _median(np.array(like)), np.nan)
    return Past(typical, of_same_hardware, list(_lost(series, had)), unlike)


def _of_same_hardware(earlier: Values, then: EarlierRun, fleet: Fleet, series: Series) -> Values:
    """Return the earlier medians of nodes with the same hardware, if both runs state their hardware."""
    table = np.full((len(fleet.nodes), earlier.shape[1]), np.nan)
    for hardware, rows in fleet.cohorts.items():
        alike = [row for row, theirs in enumerate(then.hardware) if theirs == hardware]
        if alike and (hardware.gpu or hardware.product):
            table[rows] = _median(earlier[alike])
            if len(alike) < 3:  # One fast part must not set the target for its successor in that slot.
                worse = np.minimum if series.better == "higher" else np.maximum
                table[rows] = worse(table[rows], _median(earlier[alike].ravel()))
    return table


def _lost(series: Series, had: Sequence[tuple[list[int | None], Values]]) -> Iterator[tuple[int, int]]:
    """Yield each row and slot that had a value in every earlier run, and has none now."""
    # Peers cannot show a slot that all have lost. A lone value has no number, and stands for the first.
    for row in () if series.shared else np.flatnonzero(~np.isnan(series.values).all(axis=1)).tolist():
        earlier = [
            {slot or 0 for slot, has in zip(slots, table[row], strict=True) if has} for slots, table in had
        ]
        now = {slot or 0 for slot, value in zip(series.slots, series.values[row], strict=True) if value > 0}
        if any(earlier):
            yield from ((row, slot) for slot in sorted(set.intersection(*filter(None, earlier)) - now))


def _median(tables: Values) -> Values:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Some nodes have no past.
        return np.asarray(np.nanmedian(tables, axis=0))


def unused_history(unlike: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield a note for each reason why history was not used. Each item is a metric and a reason."""
    workloads: dict[str, dict[str, None]] = defaultdict(dict)
    for metric, reason in unlike:
        workloads[reason][metric.rpartition("/")[0]] = None
    for reason, names in workloads.items():
        yield f"Some history of {some(names, 3)} was not used, since {reason}."
