"""The table holds pair tests, and `blame` takes out of it what each faulty part explains."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from sb.verdict.load.fleet import Rows, Values, pair_keys, samples_that_count
from sb.verdict.noise.decision import Decision, Noise, decide
from sb.verdict.outcome import Doubts
from sb.verdict.speeds.shortfalls import common_gap

Groups = tuple[tuple[int, ...], ...]
Culprit = Literal["switch", "most", "spine", "uplinks", "groups", "end", "path", "congestion"]


@dataclass(frozen=True)
class PairTests:
    ends: Rows  # the rows of the first and the second end of each test
    gaps: Values
    margin: float
    leaves: Rows  # a number for each row's leaf, or -1
    directed: bool  # whether a test loads one direction only
    halves_are_shared: bool = False  # whether even two slow nodes of four have one cause
    leaves_are_joined: bool = True  # No test can cross from one NVLink domain to another.
    are_failures: bool = False  # A part that fails only some of its tests is still at fault.
    worse: Rows | None = None  # If these tests are given, only their ends and paths can be blamed.


@dataclass(frozen=True)
class Blamed:
    culprit: Culprit
    rows: tuple[int, ...]
    decision: Decision
    tests: Rows  # the slow ones
    one_way: bool = False
    ends_are_cleared: bool = True
    groups: Groups = ()


@dataclass
class Blame:
    parts: list[Blamed] = field(default_factory=list)
    suspects: set[int] = field(default_factory=set)
    is_erratic: bool = False
    # These tests would settle what is open.
    ends: dict[int, bool | None] = field(default_factory=dict)  # and whether it must be the first
    crossing: set[int] = field(default_factory=set)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    needs_controls: bool = False

    def as_doubts(self, nodes: Sequence[str]) -> Doubts:
        return Doubts(
            {nodes[row]: is_first for row, is_first in self.ends.items()},
            {(nodes[first], nodes[second]): None for first, second in self.pairs},
            {nodes[row] for row in self.crossing},
            {nodes[row] for row in self.suspects},
            self.needs_controls,
            any(one.culprit == "spine" for one in self.parts),
        )


def numbered(leaves: Sequence[str | None]) -> Rows:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(leaves))} | {None: -1}
    return np.array([numbers[name] for name in leaves])


class Table:
    def __init__(self, tests: PairTests, noise: Noise) -> None:
        self.tests, self.noise, self.thresholds, self.blame = tests, noise, noise.thresholds, Blame()
        self.pairs, self.gaps, self.leaves = tests.ends, tests.gaps.copy(), tests.leaves[tests.ends]
        self.slow, self.open = self.gaps > tests.margin, np.ones(len(self.gaps), bool)
        self.crosses = (self.leaves[:, 0] != self.leaves[:, 1]) & (self.leaves >= 0).all(axis=1)
        self.taken, self.cleared = self.count(self.open), self.count(~self.slow) > 0
        self.is_control, self.has_excused = self.open.copy(), False
        ordered = self.pairs if tests.directed else np.sort(self.pairs, axis=1)
        self.keys = ordered[:, 0] * len(self.taken) + ordered[:, 1]  # equal for the tests of one path
        self.spine_gap = 0.0  # what was taken off the tests between leaves
        self.is_of_interest = (self.taken if tests.worse is None else self.count(tests.worse)) > 0
        self.group_of = np.full(len(self.taken), -1)
        self.unplaced: set[int] = set()  # These may still form a group of their own.
        self._order = np.argsort(self.pairs.ravel(), kind="stable") // 2
        self._starts = np.concatenate([[0], np.cumsum(self.taken)])

    def is_erratic(self, gap: float | None = None) -> bool:
        """Tell whether the pairs that were this slow were mostly fast at other times, unlike a fault."""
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
        """Return a number for the path of each test, and the number of tests of each path."""
        _, paths, tests = np.unique(self.keys, return_inverse=True, return_counts=True)
        return paths, tests

    def is_congestion(self, decision: Decision, rows: Sequence[int]) -> bool:
        """Tell whether so many tests are slow at random that more tests of these ends would not help."""
        is_excused = (
            decision.is_common and bool(self.cleared[list(rows)].all()) and self.is_erratic(decision.gap)
        )
        self.has_excused |= is_excused
        return is_excused

    def count(self, tests: Rows) -> Rows:
        return np.bincount(self.pairs[tests].ravel(), minlength=len(self.tests.leaves))

    def of(self, rows: Iterable[int]) -> Rows:
        """Return the tests of these nodes that nothing has explained yet."""
        tests = np.unique(
            np.concatenate([self._order[self._starts[row] : self._starts[row + 1]] for row in rows])
        )
        return tests[self.open[tests]]

    def telling(self, tests: Rows) -> Rows:
        """Leave out the tests across a slow spine, if they cannot show the loss that the others do."""
        gaps = self.gaps[tests[self.slow[tests] & ~self.crosses[tests]]] if self.spine_gap else ()
        is_hidden = len(gaps) and np.median(gaps) <= self.spine_gap + self.tests.margin
        return tests[~self.crosses[tests]] if is_hidden else tests

    def find_controls(self) -> None:
        """Choose as controls the tests whose two ends have each been fast, in that direction."""
        fast = (
            self.pairs[~self.slow]
            if self.tests.directed
            else np.tile(self.pairs[~self.slow].reshape(-1, 1), 2)
        )
        size = len(self.taken)
        are_healthy = (np.bincount(fast[:, end], minlength=size)[self.pairs[:, end]] > 0 for end in (0, 1))
        self.is_control = self.open & np.logical_and(*are_healthy)
        self.noise = replace(self.noise, controls=np.sort(self.gaps[self.is_control]))

    def decide(self, tests: Rows) -> Decision:
        noise = self.noise
        if self.spine_gap and not self.crosses[tests].any():  # A slow spine hides congestion too.
            noise = replace(noise, controls=np.sort(self.gaps[self.is_control & ~self.crosses]))
        decision = decide(
            self.gaps[tests], self.tests.margin, noise, self.gaps[tests[self.is_control[tests]]]
        )
        lacks_controls = len(noise.controls) < self.thresholds.repeats.controls
        self.blame.needs_controls |= decision.is_open and decision.slow > 1 and lacks_controls
        return decision

    def may_be_paths(self, tests: Rows) -> bool:
        """Tell whether other pairs are slow so often that these may be too. Each pair counts once."""
        own = self._one_of_each_pair(tests)
        if not self.thresholds.repeats.least <= len(own) < len(tests):
            return False
        noise, gaps = self._noise_of_pairs, self.gaps[own]
        return decide(gaps, self.tests.margin, noise, gaps[self.is_control[own]]).certainty == "unproven"

    @cached_property
    def _noise_of_pairs(self) -> Noise:
        controls = self._one_of_each_pair(np.flatnonzero(self.is_control))
        return replace(self.noise, controls=np.sort(self.gaps[controls]))

    def _one_of_each_pair(self, tests: Rows) -> Rows:
        pairs = pair_keys(self.pairs[tests], directed=False)
        return tests[samples_that_count(pairs, self.gaps[tests], "lower", shared=False)]

    def add(
        self,
        culprit: Culprit,
        rows: Iterable[int],
        decision: Decision,
        tests: Rows,
        *,
        are_cleared: bool = True,
        groups: Groups = (),
    ) -> None:
        slow = tests[self.slow[tests]]
        if decision.is_steady and culprit != "path":
            decision = replace(decision, gap=min(decision.gap, common_gap(self.gaps[slow], self.thresholds)))
        self.blame.parts.append(
            Blamed(culprit, tuple(rows), decision, slow, ends_are_cleared=are_cleared, groups=groups)
        )
        self.open[tests] = False

    def by_pair(self, tests: Rows) -> dict[tuple[int, int], list[int]]:
        found = defaultdict(list)
        for test, key in zip(tests.tolist(), self.keys[tests].tolist(), strict=True):
            found[divmod(key, len(self.taken))].append(test)
        return found

    def is_deep(self, tests: Sequence[int] | Rows) -> bool:
        """Tell whether the loss is worth a repeat. Repeating every slight one would never end."""
        return len(tests) > 1 or not self.noise.can_repeat or self.gaps[tests[0]] > 2 * self.tests.margin
