"""Find the parts of the fabric that spoil only some pair tests. Their unluckiest nodes would be blamed.

The evidence is in the controls: the tests whose two ends have each been fast at other times.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from sb.verdict.blame.likeliest import Cause, Run, likeliest_causes
from sb.verdict.blame.pair_table import Table
from sb.verdict.load.fleet import Rows
from sb.verdict.noise.decision import Certainty, Decision
from sb.verdict.noise.stats import log_by_a_fault, log_by_chance, with_prior


def blame_intermittent_leaves(table: Table) -> None:
    """Add each such part, and ask for the tests that would make it sure."""
    causes = _causes(table) if _has_leaves(table) and _Controls(table).has_a_doubtful_part() else []
    for cause in (one for one in causes if _is_of_the_fabric(one, table)):
        if not cause.is_sure:
            _ask_for(table, sorted(cause.nodes), 2 * table.noise.most)
            _alternate(table, [row for row in sorted(cause.nodes) if row in table.blame.ends])
            table.blame.needs_controls |= len(table.noise.controls) < table.thresholds.repeats.controls
        if cause.is_likely:
            _add(table, cause, [one for one in causes if one.is_likely and one.nodes < cause.nodes])


def ask_for_neighbours(table: Table) -> None:
    """Ask for tests of the other nodes of a leaf, while its switch could explain a bad node's tests too."""
    leaves = table.tests.leaves
    for row in _Controls(table).unlucky_nodes() if _has_leaves(table) else ():
        mates = np.flatnonzero((leaves == leaves[row]) & table.cleared).tolist()
        _ask_for(table, [mate for mate in mates if mate != row], table.noise.most)


def _has_leaves(table: Table) -> bool:
    return bool(table.noise.can_repeat and table.tests.leaves_are_joined and table.crosses.any())


def _causes(table: Table) -> list[Cause[int]]:
    controls = np.flatnonzero(table.is_control)
    tests = zip(table.pairs[controls].tolist(), table.slow[controls].tolist(), controls.tolist(), strict=True)
    runs = [Run(frozenset(ends), is_slow, test) for ends, is_slow, test in tests]
    leaf_of = {row: leaf for row, leaf in enumerate(table.tests.leaves.tolist()) if leaf >= 0}
    return likeliest_causes(runs, table.noise.guess, leaf_of, table.thresholds)


def _is_of_the_fabric(cause: Cause[int], table: Table) -> bool:
    """Tell whether it is for this step. Later ones take steady faults, nodes, and leaves of two nodes."""
    shares = table.thresholds.shares
    # Any busy spine slows a few tests.
    is_busy = cause.culprit == "spine" and np.mean([one.is_bad for one in cause.runs]) < shares.congested
    return len(cause.nodes) >= shares.nodes and not (cause.is_steady or is_busy)


def _ask_for(table: Table, rows: list[int], most: int) -> None:
    table.blame.ends |= {row: None for row in rows if table.taken[row] < most}


def _alternate(table: Table, rows: list[int]) -> None:
    """Ask for tests within the leaf and across by turns. Only those within tell a switch from its uplinks."""
    tests = table.of(rows) if rows else np.empty(0, np.intp)
    if 4 * np.count_nonzero(~table.crosses[tests]) < len(tests):
        met, leaves = table.by_pair(tests), table.tests.leaves
        mates = (
            ends
            for leaf in np.unique(leaves[rows])
            for ends in permutations([row for row in rows if leaves[row] == leaf], 2)
        )
        table.blame.pairs += sorted(mates, key=lambda ends: len(met[ends]) + len(met[ends[::-1]]))
    else:
        table.blame.crossing.update(rows)


def _add(table: Table, cause: Cause[int], within: Sequence[Cause[int]]) -> None:
    """Add the part with its tests, apart from those of the smaller causes `within` it."""
    leaves = table.tests.leaves
    members = np.flatnonzero(np.isin(leaves, leaves[list(cause.nodes)]) & (table.taken > 0))
    tests = table.of(members.tolist())
    controls = np.intersect1d(tests, [run.place for run in cause.runs])
    controls = np.setdiff1d(controls, [run.place for one in within for run in one.runs])
    if not table.slow[controls].any():
        return
    # It explains the nodes that were never fast too, until they have been slow too often for that.
    unproven = tests[~table.is_control[tests] & (table.crosses[tests] | (cause.culprit == "switch"))]
    times = table.count(unproven)
    is_own = table.slow[controls].mean() ** times < table.thresholds.false_alarms
    is_own &= times >= table.count(table.is_control)
    is_own[[row for one in within if one.culprit == "end" for row in one.nodes]] = True
    table.is_of_interest[members] &= is_own[members] | (cause.culprit != "switch")
    tests = np.union1d(controls, unproven[~is_own[table.pairs[unproven]].any(axis=1)])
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
        self._table, self._cost = table, math.log(np.count_nonzero(table.taken))  # of naming one part
        self._within, self._across = self._of_leaves(~table.crosses), self._of_leaves(table.crosses)
        self._all = np.count_nonzero(table.is_control & table.slow), np.count_nonzero(table.is_control)

    def _of_leaves(self, tests: Rows) -> Rows:
        table, counts = self._table, []
        for these in (tests & table.is_control & table.slow, tests & table.is_control):
            leaves = table.leaves[these]
            counted = np.concatenate([leaves[:, 0], leaves[leaves[:, 0] != leaves[:, 1], 1]])
            counts.append(np.bincount(counted[counted >= 0], minlength=table.tests.leaves.max() + 1))
        return np.column_stack(counts)

    def _by_chance(self, slow: int, tests: int, controls: Rows | None = None) -> float:
        """Return the logarithm of their likelihood, given all but these `controls`: by default themselves."""
        others, noise = (
            self._all - np.array((slow, tests) if controls is None else controls),
            self._table.noise,
        )
        return log_by_chance(
            slow, tests, *with_prior(others[0], others[1], noise.guess, noise.thresholds.repeats.weight)
        )

    def has_a_doubtful_part(self) -> bool:
        """Tell whether a search, which takes long in a large fleet, could name such a part."""
        is_mixed = self._across[:, 0] < self._across[:, 1]  # Otherwise steady uplinks explain those.
        spine = self._across.sum(axis=0, keepdims=True) // 2
        is_congested = spine[:, 0] >= self._table.thresholds.shares.congested * spine[:, 1]
        views = (
            self._within,
            self._across[is_mixed],
            (self._within + self._across)[is_mixed],
            spine[is_congested],
        )
        return any(
            log_by_a_fault(slow, tests) - self._by_chance(slow, tests) > self._cost
            for view in views
            for slow, tests in view[view[:, 0] > 1].tolist()
        )

    def unlucky_nodes(self) -> Iterator[int]:
        """Yield the nodes that are often slow, while too little shows that their neighbours are not."""
        table, thresholds = self._table, self._table.thresholds
        slow, leaves = table.count(table.slow & table.open), table.tests.leaves
        own = np.column_stack([table.count(table.is_control & table.slow), table.count(table.is_control)])
        for row in np.flatnonzero(
            (slow >= thresholds.repeats.least) & (2 * slow >= table.taken) & (leaves >= 0)
        ):
            bad, tests = (self._within[leaves[row]] + self._across[leaves[row]] - own[row]).tolist()
            runs = slow[row] + own[row, 1] - own[row, 0]
            if log_by_a_fault(slow[row], runs) - self._by_chance(slow[row], runs, own[row]) > self._cost:
                by_the_node = log_by_a_fault(slow[row], runs) + self._by_chance(bad, tests)
                if by_the_node - log_by_a_fault(slow[row] + bad, runs + tests) < math.log(
                    thresholds.odds.sure
                ):
                    yield int(row)
