"""What earlier runs measured on the same nodes, or on like ones."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sb.health.peers import Hardware
from sb.text import some
from sb.verdict.load.fleet import Fleet, Series, Values
from sb.verdict.load.parameters import Setup
from sb.verdict.load.recipes import Recipes
from sb.verdict.workloads import other_work_then


@dataclass(frozen=True)
class EarlierTable:
    slots: list[int | None]
    values: list[list[float | None]]  # JSON holds NaN as null.


@dataclass(frozen=True)
class EarlierRun:
    """As much of a run as a later verdict needs, in a form that can be stored with that verdict."""

    nodes: list[str]
    hardware: list[Hardware]
    tables: dict[str, EarlierTable]
    recipes: Recipes
    setup: Setup
    ran: dict[str, set[str]]  # the nodes that ran each case of the support matrix


def earlier_run(fleet: Fleet) -> EarlierRun:
    tables = {
        one.name: EarlierTable(one.slots, np.where(one.is_valid(one.values), one.values, np.nan).tolist())
        for one in fleet.series()
    }
    ran = {name: case.ran for name, case in fleet.cases.items()}
    return EarlierRun(fleet.nodes, fleet.hardware, tables, fleet.recipes, fleet.setup, ran)


@dataclass(frozen=True)
class Past:
    """The earlier values of one series, laid out as its present ones."""

    own: Values  # the median of each node's runs of the same work
    of_like_nodes: Values  # for the nodes that have no past of their own
    lost: list[tuple[int, int]]  # Each of these rows had this slot in every earlier run.
    unlike: list[str]  # the reasons for which some runs were not weighed


def past_of(series: Series, fleet: Fleet, history: Sequence[EarlierRun]) -> Past | None:
    own, like, unlike, had = [], [], [], []
    for then in (then for then in history if series.name in then.tables):
        table, rows = then.tables[series.name], {node: row for row, node in enumerate(then.nodes)}
        # Row and column -1 are the padding, for nodes and slots that it did not have.
        padded = np.pad(np.array(table.values, float), ((0, 1), (0, 1)), constant_values=np.nan)
        had.append((table.slots, padded[[rows.get(node, -1) for node in fleet.nodes], :-1] > 0))
        padded = padded[:, [table.slots.index(slot) if slot in table.slots else -1 for slot in series.slots]]
        reasons = other_work_then(then.recipes, then.setup, fleet, series.name)
        others = set[str]().union(*reasons.values())
        own.append(padded[[-1 if node in others else rows.get(node, -1) for node in fleet.nodes]])
        like.append(_of_like_nodes(padded, then, fleet, others))
        unlike += [reason for reason, nodes in reasons.items() if not rows.keys().isdisjoint(nodes)]
    if not own:
        return None
    typical = _median(np.array(own))
    is_new = np.isnan(typical).all(axis=1, keepdims=True)
    return Past(typical, np.where(is_new, _median(np.array(like)), np.nan), list(_lost(series, had)), unlike)


def _of_like_nodes(earlier: Values, then: EarlierRun, fleet: Fleet, others: set[str]) -> Values:
    """A later delivery is held against an earlier one, but only if both say what they are made of."""
    table = np.full((len(fleet.nodes), earlier.shape[1]), np.nan)
    for hardware, rows in fleet.cohorts.items():
        alike = [row for row, theirs in enumerate(then.hardware) if theirs == hardware]
        if alike and (hardware.gpu or hardware.product):
            table[[row for row in rows if fleet.nodes[row] not in others]] = _median(earlier[alike])
    return table


def _lost(series: Series, had: Sequence[tuple[list[int | None], Values]]) -> Iterator[tuple[int, int]]:
    """Peers miss a slot that all have lost. A lone value has no number, and stands for the first."""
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


def unweighed(unlike: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Word the notes about runs of other work. Each item is a metric and a reason."""
    workloads: dict[str, dict[str, None]] = defaultdict(dict)
    for metric, reason in unlike:
        workloads[reason][metric.rpartition("/")[0]] = None
    for reason, names in workloads.items():
        yield f"Some history of {some(names, 3)} was not weighed, since {reason}."
