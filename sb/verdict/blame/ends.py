"""Blame the nodes that are slow with several partners."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sb.verdict.blame.pair_table import Blamed, Table
from sb.verdict.load.fleet import Rows, Values
from sb.verdict.noise.decision import Decision
from sb.verdict.speeds.shortfalls import explained_by, is_shared


def blame_ends(table: Table) -> None:
    """Find the nodes that are slow with several partners, in one direction or both."""
    slow, tried = (
        np.array([np.bincount(end, minlength=len(table.taken)) for end in table.pairs[tests].T])
        for tests in (table.slow & table.open, table.open)
    )
    excess = (2 * slow - tried).sum(axis=0)
    if table.tests.directed:
        excess = np.maximum(excess, np.where(slow > 0, 2 * slow - tried, excess).max(axis=0))
    # Most nodes of a busy fabric have had one slow test among several, which says nothing.
    dips = slow.sum(axis=0)
    is_doubted = (dips > 1) | ((dips == 1) & ((excess > 0) | (tried.sum(axis=0) < 3)))
    rows = np.flatnonzero(is_doubted & table.is_of_interest).tolist()
    tests = table.slow & table.open
    depths = np.bincount(table.pairs[tests].ravel(), np.repeat(table.gaps[tests], 2), len(dips))
    reach = explained_by(depths / np.maximum(dips, 1), table.thresholds)  # of each node's usual loss
    decided = (_decide_on_end(table, row, excess, reach) for row in rows)
    ends = _without_the_explained(table, [one for one in decided if one])
    sure = [one for one in ends if one.decision.certainty == "sure"]
    if is_shared(len(sure), np.count_nonzero(tried.sum(axis=0)), table.thresholds):
        tests = np.unique(np.concatenate([one.tests for one in sure]))
        gap = float(np.median([one.decision.gap for one in sure]))
        decision = Decision("sure", gap, int(table.slow[tests].sum()), len(tests))
        table.add("most", (one.rows[0] for one in sure), decision, tests)
        ends = [one for one in ends if one.decision.certainty != "sure"]
    for one in ends:
        table.blame.parts.append(replace(one, tests=one.tests[table.slow[one.tests]]))
        table.open[one.tests] &= not one.decision.is_steady  # The paths of one that only dips are tried too.
    table.blame.suspects.update(one.rows[0] for one in (*sure, *ends))


def _without_the_explained(table: Table, ends: Sequence[Blamed]) -> list[Blamed]:
    """Remove each node that was slow only with partners that are at fault themselves."""
    sure = [one for one in ends if one.decision.certainty == "sure"]
    claims, explained = Counter(test for one in sure for test in one.tests.tolist()), set()
    for one in sorted(sure, key=lambda one: one.decision.slow):
        if all(claims[test] > 1 for test in one.tests[table.slow[one.tests]].tolist()):
            claims.subtract(one.tests.tolist())
            explained.add(one.rows)
    return [one for one in ends if one.rows not in explained]


def _by_direction(table: Table, row: int, tests: Rows) -> dict[bool | None, Rows]:
    is_first = table.pairs[tests, 0] == row
    return (
        {None: tests, True: tests[is_first], False: tests[~is_first]}
        if table.tests.directed
        else {None: tests}
    )


def _excess(table: Table, tests: Rows) -> int:
    slow = int(np.count_nonzero(table.slow[tests]))
    return 2 * slow - len(tests) if slow else -len(table.slow)


def _decide_on_end(table: Table, row: int, excess: Rows, reach: Values) -> Blamed | None:
    """Decide on one node, and return all its tests.

    A slow test counts against the end with more of them, unless its gap is beyond that end's `reach`.
    """
    tests = table.of([row])
    partners = table.pairs[tests].sum(axis=1) - row
    is_theirs = (excess[partners] > excess[row]) & (table.gaps[tests] <= reach[partners])
    tests = table.telling(tests[~(table.slow[tests] & is_theirs)])
    views = _by_direction(table, row, tests)
    is_first = max(views, key=lambda view: _excess(table, views[view]))
    is_first = is_first if _excess(table, views[is_first]) > 0 else None
    own = views[is_first]
    slow_with = np.unique(table.pairs[own[table.slow[own]]].sum(axis=1) - row)
    if not len(slow_with):
        return None
    if len(slow_with) == 1 and not table.slow[own].all():
        # The path is at fault, unless the node is slow with another partner too.
        dips = own[table.slow[own]]
        is_open = table.is_deep(dips) and len(own) < 3 * len(dips) and table.taken[row] < table.noise.most
        if is_open and not table.is_congestion(table.decide(own), [row]):
            table.blame.ends[row] = None
        return None
    decision, repeats = table.decide(own), table.thresholds.repeats
    if table.is_congestion(decision, [row]):
        return None
    others = int(table.cleared.sum()) - int(table.cleared[row])
    needed = 2 if table.noise.can_repeat and decision.runs > repeats.least else min(repeats.least, others)
    # It may belong to a group that it has not met often enough yet.
    is_outside = table.group_of[row] < 0 <= table.group_of.max()
    may_be_apart = row in table.unplaced or (is_outside and not _is_slow_in_every_group(table, row, own))
    if decision.is_steady and (mate := _mate_to_meet(table, row, tests)) is not None:
        table.blame.pairs.append((row, mate))
        return Blamed("end", (row,), replace(decision, certainty="unproven", is_open=True), own)
    witnesses = np.count_nonzero(_are_cleared(table, slow_with, is_first))
    if decision.is_steady and (may_be_apart or witnesses < max(2, needed)):
        if not table.noise.can_repeat:  # Even two paths are likelier to share a bad end than to be bad.
            was_fast = table.cleared[row] and (is_first is None or not table.slow[own].all())
            is_deep = decision.gap >= min(table.thresholds.gross_gap, 2 * table.tests.margin)
            if may_be_apart or was_fast or not is_deep or witnesses < 2:
                return None
            return Blamed("end", (row,), replace(decision, certainty="unproven"), own, ends_are_cleared=False)
        decision = replace(decision, certainty="unproven", is_open=decision.runs < table.noise.most)
        if not decision.is_open:
            return Blamed("end", (row,), decision, own, is_first is not None, ends_are_cleared=False)
    if decision.certainty == "sure" and not table.noise.can_repeat and table.may_be_paths(own):
        decision = replace(decision, certainty="unproven")
    if decision.is_open and table.taken[row] < 2 * table.noise.most:
        table.blame.ends[row] = _next_end(table, row, own) if table.tests.directed else None
    if decision.certainty == "cleared":
        return None
    return Blamed("end", (row,), decision, own, one_way=is_first is not None and len(own) < len(tests))


def _are_cleared(table: Table, partners: Rows, is_first: bool | None) -> NDArray[np.bool_]:
    """Tell which partners of a node have been fast. A campaign waits until they were so as the other end."""
    if is_first is None or not table.noise.can_repeat:
        return table.cleared[partners]
    return np.isin(partners, table.pairs[~table.slow, int(is_first)])


def _mate_to_meet(table: Table, row: int, tests: Rows) -> int | None:
    """Return a partner that avoids one leaf's uplinks, if those would explain these tests of it as well."""
    leaves = table.tests.leaves
    if not (table.noise.can_repeat and table.tests.leaves_are_joined and table.crosses[tests].all()):
        return None
    partners = table.pairs[(table.pairs == row).any(axis=1)].ravel().tolist()
    for leaf in np.unique(table.leaves[tests]).tolist():
        is_through = (table.leaves == leaf).any(axis=1)
        if is_through[tests].all() and not (table.crosses & ~table.slow & is_through).any():
            on_its_side = ((leaves == leaf) == (leaves[row] == leaf)) & (table.taken > 0)
            mates = set[int](np.flatnonzero(on_its_side).tolist()) - {row}
            if len(mates.intersection(partners)) < table.thresholds.repeats.least and mates.difference(
                partners
            ):
                return min(mates.difference(partners))
    return None


def _next_end(table: Table, row: int, tests: Rows) -> bool | None:
    """Tell whether it must be the first end of its next test.

    Its other rails need both directions anyway, so an untried one goes before the one that was slow.
    """
    tried = set((table.pairs[table.of([row]), 0] == row).tolist())
    slow = set((table.pairs[tests[table.slow[tests]], 0] == row).tolist())
    return not tried.pop() if len(tried) == 1 else slow.pop() if len(slow) == 1 else None


def _is_slow_in_every_group(table: Table, row: int, tests: Rows) -> bool:
    groups = table.group_of[table.pairs[tests[table.slow[tests]]].sum(axis=1) - row]
    return bool(
        np.bincount(groups[groups >= 0], minlength=table.group_of.max() + 1).min()
        >= table.thresholds.repeats.least
    )
