"""Find nodes that are fast among themselves and slow with the others, where no topology tells why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations, islice, product

import numpy as np

from sb.verdict.blame.clusters import groups_apart
from sb.verdict.blame.pair_table import Groups, Table
from sb.verdict.load.fleet import Rows
from sb.verdict.noise.stats import ENOUGH

_FEWEST_ACROSS = 4  # pairs between the two smallest groups


def blame_groups(table: Table) -> None:
    """Add the groups as one part, and ask for the tests that would show them."""
    can_repeat, tests = table.noise.can_repeat, np.flatnonzero(table.open)
    if table.slow[tests].sum() < _FEWEST_ACROSS or (can_repeat and not _may_be_split(table, tests)):
        return
    gaps: dict[tuple[int, int], float] = {}
    for (first, second), own in table.by_pair(tests).items():
        ends, gap = (min(first, second), max(first, second)), sorted(table.gaps[own])[(len(own) - 1) // 2]
        gaps[ends] = max(gap, gaps.get(ends, gap))
    groups = groups_apart(gaps, table.tests.margin, table.thresholds.shares.between_groups)
    group_of = np.full(len(table.taken), -1)
    for number, group in enumerate(groups):
        group_of[list(group)] = number
    sides = group_of[table.pairs[tests]]
    across = tests[(sides[:, 0] != sides[:, 1]) & (sides >= 0).all(axis=1)]
    # Where pairs are slow at random, only a split without any exception is worth testing.
    is_clean = len(across) >= _FEWEST_ACROSS * table.thresholds.repeats.least and table.slow[across].all()
    if table.is_erratic() and not is_clean:
        return
    table.group_of = group_of
    _place_the_others(table, groups, gaps)
    if len(across):
        decision, paths = table.decide(across), table.by_pair(across)
        # Groups can be drawn around any slow tests, so some of those must stay slow.
        tried = sorted(paths, key=lambda ends: -len(paths[ends]))[:_FEWEST_ACROSS]
        to_repeat = [one for one in tried if len(paths[one]) <= table.thresholds.repeats.least]
        if can_repeat and to_repeat:
            table.blame.pairs += to_repeat
            decision = replace(decision, certainty="unproven", is_open=True)
        table.add("groups", (row for one in groups for row in one), decision, across, groups=groups)


def _place_the_others(table: Table, groups: Groups, met: Collection[tuple[int, int]]) -> None:
    """Ask for the tests that tell which group each node is in, and whether two groups are one."""
    partners = Counter(row for ends in met for row in ends)
    if sum(map(len, groups)) < len(partners):  # Groups show only once each node has met several others.
        wanted = min(ENOUGH, len(partners) - 1)
        lacking = (row for row, count in partners.items() if count < wanted)
        # A suspect is given only healthy partners, of which there may be too few.
        table.blame.ends |= {row: None for row in lacking if table.taken[row] < 2 * wanted}
    if not (groups and table.noise.can_repeat):
        return
    tested = {frozenset(table.group_of[list(ends)].tolist()) for ends in met}
    for (first, one), (second, other) in combinations(enumerate(groups), 2):
        if {first, second} not in tested:
            table.blame.pairs.append((one[second % len(one)], other[first % len(other)]))
    outside = [row for row in partners if table.group_of[row] < 0]
    for row, group in product(outside, groups[1:]):  # By chance it would seldom meet a small group.
        unmet = [other for other in group if (min(row, other), max(row, other)) not in met]
        if len(group) - len(unmet) < table.thresholds.repeats.least:
            table.blame.pairs += [(row, other) for other in unmet[:ENOUGH]]
    _introduce(table, outside, met)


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
    return bool(stays or is_frequent) or _is_fast_within_the_slow(table, tests)


def _is_fast_within_the_slow(table: Table, tests: Rows) -> bool:
    """Tell whether two nodes that are often slow have been fast, but only with such nodes."""
    is_often_slow = table.count(tests[table.slow[tests]]) >= table.thresholds.repeats.least
    fast = table.pairs[tests[~table.slow[tests]]]
    is_within = is_often_slow[fast].all(axis=1)
    with_others = np.bincount(fast[~is_within].ravel(), minlength=len(is_often_slow))
    return bool((with_others[fast[is_within]] == 0).all(axis=1).any())
