"""Find the switches and uplinks that spoil only some pair tests. Their unluckiest nodes would be blamed.

The evidence is in the controls: the tests whose two ends have each been fast at other times.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from sb.verdict.blame.likeliest import Cause, Run, likeliest_causes
from sb.verdict.blame.pair_table import Table
from sb.verdict.load.fleet import Rows
from sb.verdict.noise.decision import Certainty, Decision
from sb.verdict.noise.stats import log_by_a_fault, log_by_chance, with_prior


def blame_intermittent_leaves(table: Table) -> None:
    """Add each such part, and ask for the tests that tell it from its nodes."""
    if not (table.noise.can_repeat and table.tests.leaves_are_joined and table.crosses.any()):
        return
    counts = _Controls(table)
    for cause in _causes(table) if counts.has_a_doubtful_leaf() else ():
        if not cause.is_sure:
            _ask_for(table, cause.nodes)
            _alternate(table, [row for row in sorted(cause.nodes) if row in table.blame.ends])
        if cause.is_likely:
            _add(table, cause)
    for row in counts.outshone_by_their_switch():
        _ask_for(
            table, frozenset(np.flatnonzero(table.tests.leaves == table.tests.leaves[row]).tolist()) - {row}
        )


def _causes(table: Table) -> list[Cause[int]]:
    controls = np.flatnonzero(table.is_control)
    tests = zip(table.pairs[controls].tolist(), table.slow[controls].tolist(), controls.tolist(), strict=True)
    runs = [Run(frozenset(ends), is_slow, test) for ends, is_slow, test in tests]
    leaf_of = {row: leaf for row, leaf in enumerate(table.tests.leaves.tolist()) if leaf >= 0}
    causes = likeliest_causes(runs, table.noise.guess, leaf_of, table.thresholds)
    return [one for one in causes if one.culprit in ("switch", "uplinks") and not one.is_steady]


def _ask_for(table: Table, rows: frozenset[int]) -> None:
    table.blame.ends |= {row: None for row in sorted(rows) if 0 < table.taken[row] < 2 * table.noise.most}
    table.blame.needs_controls |= len(table.noise.controls) < table.thresholds.repeats.controls


def _alternate(table: Table, rows: list[int]) -> None:
    """Ask for tests within the leaf and across by turns. Only those within tell a switch from its uplinks."""
    tests = table.of(rows) if rows else np.empty(0, np.intp)
    if 4 * np.count_nonzero(~table.crosses[tests]) < len(tests):
        met = table.by_pair(tests)
        table.blame.pairs += sorted(
            permutations(rows, 2), key=lambda ends: len(met[ends]) + len(met[ends[::-1]])
        )
    else:
        table.blame.crossing.update(rows)


def _add(table: Table, cause: Cause[int]) -> None:
    members = np.flatnonzero((table.tests.leaves == table.tests.leaves[min(cause.nodes)]) & (table.taken > 0))
    tests = table.of(members.tolist())
    tests = tests[table.crosses[tests]] if cause.culprit == "uplinks" else tests
    # It explains the nodes that were never fast too, until they have been slow too often for that.
    share, unproven = np.mean([one.is_bad for one in cause.runs]), tests[~table.is_control[tests]]
    times = table.count(unproven)
    is_own = (share**times < table.thresholds.false_alarms) & (times >= table.count(table.is_control))
    table.is_of_interest[members] &= is_own[members] | (cause.culprit == "uplinks")
    tests = np.union1d(
        [one.place for one in cause.runs], unproven[~is_own[table.pairs[unproven]].any(axis=1)]
    )
    slow = tests[table.slow[tests]]
    certainty: Certainty = "sure" if cause.is_sure else "unproven"
    if 2 * len(slow) <= len(tests) and not table.tests.are_failures:
        certainty = "intermittent"
    is_open = not cause.is_sure and not table.blame.ends.keys().isdisjoint(cause.nodes)
    decision = Decision(certainty, float(np.median(table.gaps[slow])), len(slow), len(tests), is_open=is_open)
    table.add(cause.culprit, members.tolist(), decision, tests)
    table.blame.suspects.update(members.tolist() if (cause.culprit, certainty) == ("switch", "sure") else ())


class _Controls:
    """This counts the slow controls and all controls, for each leaf."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._within, self._across = self._of_leaves(~table.crosses), self._of_leaves(table.crosses)
        self._all = np.count_nonzero(table.is_control & table.slow), np.count_nonzero(table.is_control)

    def _of_leaves(self, tests: Rows) -> Rows:
        table, counts = self._table, []
        for these in (tests & table.is_control & table.slow, tests & table.is_control):
            leaves = table.leaves[these]
            counted = np.concatenate([leaves[:, 0], leaves[leaves[:, 0] != leaves[:, 1], 1]])
            counts.append(np.bincount(counted[counted >= 0], minlength=table.tests.leaves.max() + 1))
        return np.column_stack(counts)

    def _by_chance(self, slow: int, tests: int) -> float:
        others, noise = (self._all[0] - slow, self._all[1] - tests), self._table.noise
        return log_by_chance(slow, tests, *with_prior(*others, noise.guess, noise.thresholds.repeats.weight))

    def has_a_doubtful_leaf(self) -> bool:
        """Tell whether a search, which takes long in a large fleet, could name such a part."""
        cost = math.log(np.count_nonzero(self._table.taken))
        is_mixed = self._across[:, 0] < self._across[:, 1]  # Otherwise steady uplinks explain those.
        views = (self._within, self._across[is_mixed], (self._within + self._across)[is_mixed])
        return any(
            log_by_a_fault(slow, tests) - self._by_chance(slow, tests) > cost
            for view in views
            for slow, tests in view[view[:, 0] > 1].tolist()
        )

    def outshone_by_their_switch(self) -> Iterator[int]:
        """Yield the nodes that are often slow, while too little shows that their neighbours are not."""
        table, thresholds = self._table, self._table.thresholds
        slow, leaves = table.count(table.slow & table.open), table.tests.leaves
        own = np.column_stack([table.count(table.is_control & table.slow), table.count(table.is_control)])
        for row in np.flatnonzero(
            (slow >= thresholds.repeats.least) & (2 * slow >= table.taken) & (leaves >= 0)
        ):
            bad, tests = (self._within[leaves[row]] + self._across[leaves[row]] - own[row]).tolist()
            runs = slow[row] + own[row, 1] - own[row, 0]
            by_the_node = log_by_a_fault(slow[row], runs) + self._by_chance(bad, tests)
            if by_the_node - log_by_a_fault(slow[row] + bad, runs + tests) < math.log(thresholds.odds.sure):
                yield int(row)
