"""Find nodes that are fast among themselves and slow with the others, where no topology tells why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations, islice, pairwise

import numpy as np

from sb.verdict.blame.clusters import groups_apart
from sb.verdict.blame.pair_table import Groups, Table
from sb.verdict.load.fleet import Rows
from sb.verdict.noise.stats import ENOUGH

_FEWEST_ACROSS = 4  # pairs between the two smallest groups
_SMALLEST_LEAF = 4  # nodes


def blame_groups(table: Table) -> None:
    if table.noise.can_repeat:
        _let_the_slow_meet(table)
    tests = np.flatnonzero(table.open)
    if table.slow[tests].sum() < _FEWEST_ACROSS or (
        table.noise.can_repeat and not _may_be_split(table, tests)
    ):
        return
    gaps: dict[tuple[int, int], float] = {}
    for (first, second), own in table.by_pair(tests).items():
        ends, gap = (min(first, second), max(first, second)), sorted(table.gaps[own])[(len(own) - 1) // 2]
        gaps[ends] = max(gap, gaps.get(ends, gap))
    groups = groups_apart(gaps, table.tests.margin, table.thresholds.shares.between_groups)
    partners = Counter(row for ends in gaps for row in ends)
    if sum(map(len, groups)) < len(partners):  # Groups show only once each node has met several others.
        wanted = min(ENOUGH, len(partners) - 1)
        lacking = (row for row, met in partners.items() if met < wanted)
        # A suspect is given only healthy partners, of which there may be too few.
        table.blame.ends |= {row: None for row in lacking if table.taken[row] < 2 * wanted}
    for number, group in enumerate(groups):
        table.group_of[list(group)] = number
    if groups and table.noise.can_repeat:
        _let_groups_meet(table, groups, gaps)
        _introduce(table, [row for row in partners if table.group_of[row] < 0], gaps)
    sides = table.group_of[table.pairs[tests]]
    if len(across := tests[(sides[:, 0] != sides[:, 1]) & (sides >= 0).all(axis=1)]):
        decision, paths = table.decide(across), table.by_pair(across)
        # Groups can be drawn around any slow tests, so some of those must stay slow.
        tried = sorted(paths, key=lambda ends: -len(paths[ends]))[:_FEWEST_ACROSS]
        if table.noise.can_repeat and (
            to_repeat := [one for one in tried if len(paths[one]) <= table.thresholds.repeats.least]
        ):
            table.blame.pairs += to_repeat
            decision = replace(decision, certainty="unproven", is_open=True)
        table.add("groups", (row for one in groups for row in one), decision, across, groups=groups)


def _let_the_slow_meet(table: Table) -> None:
    """Ask for some tests among the nodes that were never fast. They may be a leaf with bad uplinks."""
    taken = table.count(table.open)
    is_slow = (table.tests.leaves < 0) & ~table.cleared & (taken > 1)
    among = np.count_nonzero(is_slow[table.pairs[table.open]].all(axis=1))
    if is_slow.sum() < _SMALLEST_LEAF * (among + 1):
        return
    rows = np.flatnonzero(is_slow & (taken >= table.thresholds.repeats.least)).tolist()
    decisions = {row: table.decide(table.of([row])) for row in rows}
    # The nodes of one leaf have about the same loss, and often neighbouring names.
    sure = sorted((round(one.gap, 1), row) for row, one in decisions.items() if one.certainty == "sure")
    table.blame.pairs += pairwise(row for _, row in sure)


def _let_groups_meet(table: Table, groups: Groups, met: Collection[tuple[int, int]]) -> None:
    """Ask for a test between each two groups that have had none, since they may be one."""
    tested = {frozenset(table.group_of[list(ends)].tolist()) for ends in met}
    for (first, one), (second, other) in combinations(enumerate(groups), 2):
        if {first, second} not in tested:
            table.blame.pairs.append((one[second % len(one)], other[first % len(other)]))


def _introduce(table: Table, rows: Sequence[int], met: Collection[tuple[int, int]]) -> None:
    """Ask for tests among the nodes that are in no group, since they may form one."""
    outside = set(rows)
    partners = Counter(row for ends in met if outside.issuperset(ends) for row in ends)
    for row in (row for row in rows if partners[row] < min(ENOUGH, len(rows) - 1)):
        others = ((min(row, other), max(row, other)) for other in rows if other != row)
        table.blame.pairs += islice((ends for ends in others if ends not in met), ENOUGH)
        table.unplaced.add(row)


def _may_be_split(table: Table, tests: Rows) -> bool:
    """Tell whether the slow tests look like a split fabric."""
    # Congestion slows fewer tests than a split does, and seldom the same pair twice.
    shares, times = (
        table.thresholds.shares,
        np.unique(table.keys[tests[table.slow[tests]]], return_counts=True)[1],
    )
    stays = (times > 1).sum() >= max(_FEWEST_ACROSS, shares.steady_paths * len(np.unique(table.keys[tests])))
    dips = np.count_nonzero(table.slow & table.is_control)
    is_frequent = dips >= max(2 * ENOUGH, shares.congested * table.is_control.sum())
    return bool(stays or is_frequent or _is_fast_within_the_slow(table, tests)) and not table.is_erratic()


def _is_fast_within_the_slow(table: Table, tests: Rows) -> bool:
    """Tell whether two nodes that are often slow have been fast, but only with such nodes."""
    is_often_slow = table.count(tests[table.slow[tests]]) >= table.thresholds.repeats.least
    fast = table.pairs[tests[~table.slow[tests]]]
    is_within = is_often_slow[fast].all(axis=1)
    return bool((~np.isin(fast[is_within], fast[~is_within])).all(axis=1).any())
