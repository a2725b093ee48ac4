"""Blames the fewest parts that explain a table of pair tests.

A pair is as fast as the slowest of its two ends and the path between them, so one fast test clears all
three. Each part that may be at fault has the tests that passed through it as its runs, and the noise rule
decides on it. The largest parts are tried first, and take their tests out of the table.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from sb.verdict.clusters import groups_apart
from sb.verdict.load.fleet import Rows, Values
from sb.verdict.noise import Decision, Noise, decide
from sb.verdict.shortfalls import is_a_whole_leaf, is_shared
from sb.verdict.stats import ENOUGH

_FEWEST_ACROSS = 4  # pairs between the two smallest groups

Culprit = Literal["switch", "most", "spine", "uplinks", "groups", "end", "path", "congestion"]


@dataclass(frozen=True)
class PairTests:
    ends: Rows  # the rows of the first and the second end of each test
    gaps: Values
    margin: float
    leaves: Rows  # a number for each row's leaf, or -1
    directed: bool  # whether a test loads one direction only
    halves_are_shared: bool = False  # whether even two slow nodes of four have one cause


@dataclass(frozen=True)
class Blamed:
    culprit: Culprit
    rows: tuple[int, ...]
    decision: Decision
    tests: Rows  # the slow ones
    one_way: bool = False
    ends_are_cleared: bool = True
    groups: tuple[tuple[int, ...], ...] = ()


@dataclass
class Blame:
    parts: list[Blamed] = field(default_factory=list)
    suspects: set[int] = field(default_factory=set)
    # These tests would settle what is open.
    ends: dict[int, bool | None] = field(default_factory=dict)  # and whether it must be the first
    crossing: set[int] = field(default_factory=set)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    needs_controls: bool = False


def blame(tests: PairTests, noise: Noise) -> Blame:
    """`noise` needs no controls, since those are the table's tests between sound nodes."""
    if not (tests.gaps > tests.margin).any():
        return Blame()
    table = _Table(tests, noise)
    for step in (
        table.switches,
        table.most,
        table.spine,
        table.uplinks,
        table.groups,
        table.ends,
        table.paths,
    ):
        table.find_controls()
        step()
    return table.blame


class _Table:
    def __init__(self, tests: PairTests, noise: Noise) -> None:
        self.tests, self.noise, self.thresholds, self.blame = tests, noise, noise.thresholds, Blame()
        self.pairs, self.gaps, self.leaves = tests.ends, tests.gaps.copy(), tests.leaves[tests.ends]
        self.slow, self.open = self.gaps > tests.margin, np.ones(len(self.gaps), bool)
        self.crosses = (self.leaves[:, 0] != self.leaves[:, 1]) & (self.leaves >= 0).all(axis=1)
        self.taken, self.cleared = self._count(self.open), self._count(~self.slow) > 0
        self.is_control, self.has_excused = self.open.copy(), False
        ordered = self.pairs if tests.directed else np.sort(self.pairs, axis=1)
        self._keys = ordered[:, 0] * len(self.taken) + ordered[:, 1]  # equal for the tests of one path
        self.group_of = np.full(len(self.taken), -1)
        self._order = np.argsort(self.pairs.ravel(), kind="stable") // 2
        self._starts = np.concatenate([[0], np.cumsum(self.taken)])

    def _is_erratic(self, gap: float | None = None) -> bool:
        """Tell whether the pairs that were so slow were mostly fast too, unlike a steady fault."""
        if not (self.noise.can_repeat and self.slow.any()):
            return False
        gap = float(np.median(self.gaps[self.slow])) if gap is None else gap
        paths, tests = self._paths
        slow = np.bincount(paths[self.gaps > max(self.tests.margin, gap / 2)], minlength=len(tests))
        mixed, steady = (slow > 0) & (slow < tests), (slow == tests) & (slow > 1)
        return bool(
            mixed.sum() >= max(2, steady.sum(), self.thresholds.shares.congested * np.count_nonzero(slow))
        )

    @cached_property
    def _paths(self) -> tuple[Rows, Rows]:
        """A number for the path of each test, and the number of tests of each path."""
        return np.unique(self._keys, return_inverse=True, return_counts=True)[1:]

    def _is_congestion(self, decision: Decision, rows: Sequence[int]) -> bool:
        """Where very many tests are slow at random, more tests of sound ends would settle nothing."""
        is_excused = (
            decision.is_common and bool(self.cleared[list(rows)].all()) and self._is_erratic(decision.gap)
        )
        self.has_excused |= is_excused
        return is_excused

    def _count(self, tests: Rows) -> Rows:
        return np.bincount(self.pairs[tests].ravel(), minlength=len(self.tests.leaves))

    def _of(self, rows: Iterable[int]) -> Rows:
        """Return the tests of these nodes that nothing has explained yet."""
        tests = np.unique(
            np.concatenate([self._order[self._starts[row] : self._starts[row + 1]] for row in rows])
        )
        return tests[self.open[tests]]

    def find_controls(self) -> None:
        """The controls are the tests whose two ends have each been fast, in that direction."""
        fast = (
            self.pairs[~self.slow]
            if self.tests.directed
            else np.tile(self.pairs[~self.slow].reshape(-1, 1), 2)
        )
        are_sound = (np.isin(self.pairs[:, end], fast[:, end]) for end in (0, 1))
        self.is_control = self.open & np.logical_and(*are_sound)
        self.noise = replace(self.noise, controls=np.sort(self.gaps[self.is_control]))

    def _decide(self, tests: Rows) -> Decision:
        decision = decide(
            self.gaps[tests], self.tests.margin, self.noise, self.gaps[tests[self.is_control[tests]]]
        )
        lacks_controls = len(self.noise.controls) < self.thresholds.repeats.controls
        self.blame.needs_controls |= decision.is_open and decision.slow > 1 and lacks_controls
        return decision

    def _add(
        self, culprit: Culprit, rows: Iterable[int], decision: Decision, tests: Rows, **more: object
    ) -> None:
        self.blame.parts.append(Blamed(culprit, tuple(rows), decision, tests[self.slow[tests]], **more))  # type: ignore[arg-type]
        self.open[tests] = False

    def _members(self) -> dict[int, list[int]]:
        """Return the tested nodes of each leaf that has a slow test."""
        members, troubled = defaultdict(list), np.setdiff1d(self.leaves[self.slow & self.open], [-1])
        for row in np.flatnonzero(np.isin(self.tests.leaves, troubled) & (self.taken > 0)).tolist():
            members[int(self.tests.leaves[row])].append(row)
        return members

    def switches(self) -> None:
        """Find the leaves whose nodes are slow with everyone, even with each other."""
        leaves = {
            leaf: (members, never_fast)
            for leaf, members in self._members().items()
            if is_a_whole_leaf(
                len(never_fast := [r for r in members if not self.cleared[r]]), len(members), self.thresholds
            )
        }
        slow_nodes = np.count_nonzero((self.taken > 0) & ~self.cleared)
        is_one_leaf = [len(never_fast) for _, never_fast in leaves.values()] == [slow_nodes]
        if is_shared(slow_nodes, np.count_nonzero(self.taken), self.thresholds) and not is_one_leaf:
            return
        for members, never_fast in leaves.values() if self.cleared.any() else ():
            tests = self._of(never_fast)
            decision, witnessed = self._decide(tests), self._count(self.cleared[self.pairs].any(axis=1))
            lacking = [row for row in never_fast if not witnessed[row] or decision.is_open]
            if np.count_nonzero(~self.crosses[tests]) < 2:  # Its uplinks would explain the others as well.
                self.blame.pairs += zip(never_fast[::2], never_fast[1::2], strict=False)
                decision = replace(decision, standing="unproven", is_open=True)
            elif lacking:
                self.blame.ends |= dict.fromkeys(lacking)
                decision = replace(decision, standing="unproven", is_open=True)
            self.blame.suspects.update(never_fast)
            self._add("switch", members, decision, tests)

    def most(self) -> None:
        """Find a loss that half of the nodes or more have with everyone."""
        tested = self._count(self.open) > 0
        never_fast, nodes = np.flatnonzero(tested & ~self.cleared).tolist(), int(tested.sum())
        is_half = self.tests.halves_are_shared and 2 * len(never_fast) >= nodes and len(never_fast) > 1
        if is_half or is_shared(len(never_fast), nodes, self.thresholds):
            tests, least = self._of(never_fast), 2 * self.thresholds.repeats.least  # as either end
            owing = [row for row in never_fast if self.taken[row] < least]
            self.blame.ends |= dict.fromkeys(owing)
            self.blame.suspects.update(never_fast)
            gap = float(np.median(self.gaps[tests]))
            self._add(
                "most", never_fast, Decision("sure", gap, len(tests), len(tests), is_open=bool(owing)), tests
            )

    def _crossings(self) -> Rows:
        return np.flatnonzero(self.crosses & self.open & self.cleared[self.pairs].all(axis=1))

    def spine(self) -> None:
        """Find a loss that all tests between leaves share. Later steps look only at what goes beyond it."""
        tests, share = self._crossings(), self.thresholds.shares.between_groups
        if len(tests) < 2 or self.slow[tests].mean() < share:
            return
        busiest = np.bincount(self.leaves[tests].ravel()).argmax()
        others = tests[(self.leaves[tests] != busiest).all(axis=1)]
        if len(np.unique(self.leaves[tests])) > 2 and not (len(others) and self.slow[others].mean() >= share):
            return
        decision, rows = self._decide(tests), np.unique(self.pairs[tests]).tolist()
        self._add("spine", rows, decision, tests)
        if decision.is_open:
            self.blame.crossing.update(rows)
        else:
            self.gaps[self.crosses] -= decision.gap
            self.open[tests], self.slow = True, self.gaps > self.tests.margin

    def uplinks(self) -> None:
        """Find the leaves whose nodes are fast among themselves, and slow with those of other leaves."""
        tests, share, members = self._crossings(), self.thresholds.shares.of_a_leaf, self._members()
        slow, tried = (
            Counter(self.leaves[these].ravel().tolist()) for these in (tests[self.slow[tests]], tests)
        )
        for leaf in sorted(slow, key=lambda leaf: tried[leaf] - 2 * slow[leaf]):
            own = (
                tests[self.open[tests] & (self.leaves[tests] == leaf).any(axis=1)]
                if slow[leaf] > 1
                else tests[:0]
            )
            crossers = self.pairs[own][self.leaves[own] == leaf]
            hindered = len(np.unique(crossers[self.slow[own]]))
            if hindered >= max(2, share * len(np.unique(crossers))) and self.slow[own].mean() >= share:
                decision = self._decide(own)
                if decision.standing != "sure" and decision.runs < self.thresholds.repeats.most * len(
                    members[leaf]
                ):
                    decision = replace(decision, is_open=True)
                    self.blame.crossing.update(members[leaf])
                self._add("uplinks", members[leaf], decision, own)
                self.open[self.crosses & (self.leaves == leaf).any(axis=1)] = False

    def _by_pair(self, tests: Rows) -> dict[tuple[int, int], list[int]]:
        found = defaultdict(list)
        for test, key in zip(tests.tolist(), self._keys[tests].tolist(), strict=True):
            found[divmod(key, len(self.taken))].append(test)
        return found

    def groups(self) -> None:
        """Find nodes that are fast among themselves and slow with the others, where no topology tells why."""
        tests = np.flatnonzero(self.open)
        if self.slow[tests].sum() < _FEWEST_ACROSS or (
            self.noise.can_repeat and not self._may_be_split(tests)
        ):
            return
        gaps: dict[tuple[int, int], float] = {}
        for (first, second), own in self._by_pair(tests).items():
            ends, gap = (min(first, second), max(first, second)), sorted(self.gaps[own])[(len(own) - 1) // 2]
            gaps[ends] = max(gap, gaps.get(ends, gap))
        groups = groups_apart(gaps, self.tests.margin, self.thresholds.shares.between_groups)
        partners = Counter(row for ends in gaps for row in ends)
        if sum(map(len, groups)) < len(partners):  # Groups show only once each node has met several others.
            self.blame.ends |= {
                row: None for row, met in partners.items() if met < min(ENOUGH, len(partners) - 1)
            }
        for number, group in enumerate(groups):
            self.group_of[list(group)] = number
        sides = self.group_of[self.pairs[tests]]
        if len(across := tests[(sides[:, 0] != sides[:, 1]) & (sides >= 0).all(axis=1)]):
            decision, paths = self._decide(across), self._by_pair(across)
            # Groups can be drawn around any slow tests, so some of those must stay slow.
            tried = sorted(paths, key=lambda ends: -len(paths[ends]))[:_FEWEST_ACROSS]
            if self.noise.can_repeat and (
                owed := [one for one in tried if len(paths[one]) <= self.thresholds.repeats.least]
            ):
                self.blame.pairs += owed
                decision = replace(decision, standing="unproven", is_open=True)
            self._add("groups", (row for one in groups for row in one), decision, across, groups=groups)

    def _may_be_split(self, tests: Rows) -> bool:
        """Congestion slows fewer tests than a split does, and seldom the same pair twice."""
        shares, times = (
            self.thresholds.shares,
            np.unique(self._keys[tests[self.slow[tests]]], return_counts=True)[1],
        )
        stays = (times > 1).sum() >= max(
            _FEWEST_ACROSS, shares.steady_paths * len(np.unique(self._keys[tests]))
        )
        dips = np.count_nonzero(self.slow & self.is_control)
        is_frequent = dips >= max(2 * ENOUGH, shares.congested * self.is_control.sum())
        return bool(stays or is_frequent) and not self._is_erratic()

    def ends(self) -> None:
        """Find the nodes that are slow with several partners, in one direction or both."""
        slow, tried = (
            np.array([np.bincount(end, minlength=len(self.taken)) for end in self.pairs[tests].T])
            for tests in (self.slow & self.open, self.open)
        )
        excess = (2 * slow - tried).sum(axis=0)
        if self.tests.directed:
            excess = np.maximum(excess, np.where(slow > 0, 2 * slow - tried, excess).max(axis=0))
        # Most nodes of a busy fabric have had one slow test among several, which says nothing.
        dips = slow.sum(axis=0)
        rows = np.flatnonzero((dips > 1) | ((dips == 1) & ((excess > 0) | (tried.sum(axis=0) < 3)))).tolist()
        ends = self._without_the_explained([one for row in rows if (one := self._decide_on_end(row, excess))])
        steady = [one for one in ends if one.decision.standing == "sure"]
        if is_shared(len(steady), np.count_nonzero(tried.sum(axis=0)), self.thresholds):
            tests = np.unique(np.concatenate([one.tests for one in steady]))
            gap = float(np.median([one.decision.gap for one in steady]))
            decision = Decision("sure", gap, int(self.slow[tests].sum()), len(tests))
            self._add("most", (one.rows[0] for one in steady), decision, tests)
            ends = [one for one in ends if one.decision.standing != "sure"]
        for one in ends:
            self.blame.parts.append(replace(one, tests=one.tests[self.slow[one.tests]]))
            self.open[
                one.tests
            ] &= not one.decision.is_steady  # The paths of one that only dips are tried too.
        self.blame.suspects.update(one.rows[0] for one in (*steady, *ends))

    def _without_the_explained(self, ends: Sequence[Blamed]) -> list[Blamed]:
        """A node is not at fault if every partner that it was slow with is."""
        sure = [one for one in ends if one.decision.standing == "sure"]
        claims, explained = Counter(test for one in sure for test in one.tests.tolist()), set()
        for one in sorted(sure, key=lambda one: one.decision.slow):
            if all(claims[test] > 1 for test in one.tests[self.slow[one.tests]].tolist()):
                claims.subtract(one.tests.tolist())
                explained.add(one.rows)
        return [one for one in ends if one.rows not in explained]

    def _by_direction(self, row: int, tests: Rows) -> dict[bool | None, Rows]:
        is_first = self.pairs[tests, 0] == row
        return (
            {None: tests, True: tests[is_first], False: tests[~is_first]}
            if self.tests.directed
            else {None: tests}
        )

    def _excess(self, tests: Rows) -> int:
        return 2 * int(self.slow[tests].sum()) - len(tests) if self.slow[tests].any() else -len(self.slow)

    def _decide_on_end(self, row: int, excess: Rows) -> Blamed | None:
        """A slow test counts against the end that is slow more often. The result has its fast tests too."""
        tests = self._of([row])
        tests = tests[~self.slow[tests] | (excess[self.pairs[tests].sum(axis=1) - row] <= excess[row])]
        views = self._by_direction(row, tests)
        is_first = max(views, key=lambda view: self._excess(views[view]))
        is_first = is_first if self._excess(views[is_first]) > 0 else None
        own = views[is_first]
        slow_with = np.unique(self.pairs[own[self.slow[own]]].sum(axis=1) - row)
        if not len(slow_with):
            return None
        if len(slow_with) == 1 and not self.slow[own].all():
            # That is the path's matter, unless it dips with another partner too.
            dips = own[self.slow[own]]
            is_open = self._is_deep(dips) and len(own) < 3 * len(dips) and self.taken[row] < self.noise.most
            if is_open and not self._is_congestion(self._decide(own), [row]):
                self.blame.ends[row] = None
            return None
        decision, repeats = self._decide(own), self.thresholds.repeats
        if self._is_congestion(decision, [row]):
            return None
        others = int(self.cleared.sum()) - int(self.cleared[row])
        witnesses = (
            2 if self.noise.can_repeat and decision.runs > repeats.least else min(repeats.least, others)
        )
        # It may belong to a group that it has not met often enough yet.
        may_be_apart = self.group_of[row] < 0 <= self.group_of.max() and not self._is_slow_in_every_group(
            row, own
        )
        if decision.is_steady and (may_be_apart or self.cleared[slow_with].sum() < max(2, witnesses)):
            if not self.noise.can_repeat:
                return None
            decision = replace(decision, standing="unproven", is_open=decision.runs < self.noise.most)
        if decision.is_open and self.taken[row] < 2 * self.noise.most:
            sides = set((self.pairs[own[self.slow[own]], 0] == row).tolist())
            self.blame.ends[row] = sides.pop() if self.tests.directed and len(sides) == 1 else None
        if decision.standing == "cleared":
            return None
        return Blamed("end", (row,), decision, own, one_way=is_first is not None and len(own) < len(tests))

    def _is_slow_in_every_group(self, row: int, tests: Rows) -> bool:
        groups = self.group_of[self.pairs[tests[self.slow[tests]]].sum(axis=1) - row]
        return bool(
            np.bincount(groups[groups >= 0], minlength=self.group_of.max() + 1).min()
            >= self.thresholds.repeats.least
        )

    def _is_deep(self, tests: Sequence[int] | Rows) -> bool:
        """A campaign takes one test that is only a little slow for noise, or it would never end."""
        return len(tests) > 1 or not self.noise.can_repeat or self.gaps[tests[0]] > 2 * self.tests.margin

    def paths(self) -> None:
        """Find the pairs that are slow again and again, though nothing else explains it."""
        tests = np.flatnonzero(self.open & np.isin(self._keys, self._keys[self.slow & self.open]))
        # A lone slow test that its repeat did not confirm was congestion.
        paths = {
            ends: np.array(own)
            for ends, own in self._by_pair(tests).items()
            if len(own) == 1 or np.count_nonzero(self.slow[own]) > 1
        }
        for own in () if self._is_erratic() else paths.values():  # One bad path must not excuse another.
            self.is_control[own] &= len(own) == 1 or 2 * np.count_nonzero(self.slow[own]) <= len(own)
        self.noise = replace(self.noise, controls=np.sort(self.gaps[self.is_control]), parts=len(self.gaps))
        flickering = {one.rows[0] for one in self.blame.parts if one.culprit == "end"}
        for ends, own in paths.items():
            is_own_matter = flickering.isdisjoint(ends) or (
                self.slow[own].all() and not self.noise.can_repeat
            )
            if (
                self._is_deep(own)
                and is_own_matter
                and not self._is_congestion(decision := self._decide(own), ends)
            ):
                self.blame.pairs += [ends] if decision.is_open else []
                if decision.standing != "cleared":
                    are_cleared = bool(self.cleared[list(ends)].all())
                    self._add("path", sorted(ends), decision, own, ends_are_cleared=are_cleared)
        dips = np.flatnonzero(self.is_control & self.open & self.slow)
        if len(dips) >= (
            1 if self.has_excused else max(ENOUGH, self.thresholds.shares.congested * self.is_control.sum())
        ):
            decision = Decision(
                "intermittent", float(np.median(self.gaps[dips])), len(dips), int(self.is_control.sum())
            )
            self._add("congestion", np.unique(self.pairs[dips]).tolist(), decision, dips)
