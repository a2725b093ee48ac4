"""Blame the fewest parts that explain a table of pair tests.

A pair is as fast as the slowest of its two ends and the path between them, so one fast test clears all three.
Each part that may be at fault has the tests that passed through it as its runs, and the noise rule decides on
it. The largest parts are tried first, and take their tests out of the table. Last come the tests that are far
slower than the part which took them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from sb.verdict.blame.ends import blame_ends
from sb.verdict.blame.intermittent_leaves import ask_for_neighbours, blame_intermittent_leaves
from sb.verdict.blame.pair_table import Blame, Blamed, PairTests, Table
from sb.verdict.blame.splits import blame_groups
from sb.verdict.load.fleet import Rows
from sb.verdict.noise.decision import Decision, Noise
from sb.verdict.noise.stats import ENOUGH
from sb.verdict.speeds.shortfalls import is_a_whole_switch, is_shared

_FEW_LEAVES = 5  # Among so few, the uplinks of two are in most tests, so all must have met to show a spine.


def blame(tests: PairTests, noise: Noise) -> Blame:
    """Return the parts at fault, and the tests that would settle what is still unsure.

    `noise` needs no controls, since those are the table's tests between healthy nodes.
    """
    if not (tests.gaps > tests.margin).any():
        return Blame()
    table = Table(tests, noise)
    for step in (
        _spine,
        blame_intermittent_leaves,
        _switches,
        _most,
        _uplinks,
        blame_groups,
        ask_for_neighbours,
        blame_ends,
        _paths,
    ):
        table.find_controls()
        step(table)
    found = replace(table.blame, is_erratic=table.is_erratic())
    if table.spine_gap:
        found.parts = [one if one.culprit == "spine" else _as_measured(one, tests) for one in found.parts]
    return _with_worse_faults(found, tests, noise)


def blame_the_fabric(tests: PairTests, noise: Noise) -> Blame:
    """Return only the parts that many nodes share, for tests whose ends and paths are judged elsewhere."""
    table = Table(tests, noise)
    for step in (
        _spine,
        blame_intermittent_leaves,
        _dead_switches,
        _uplinks,
        blame_groups,
        ask_for_neighbours,
    ):
        table.find_controls()
        step(table)
    return table.blame


def _members(table: Table) -> dict[int, list[int]]:
    """Return the tested nodes of each leaf that has a slow test."""
    members, troubled = defaultdict(list), np.setdiff1d(table.leaves[table.slow & table.open], [-1])
    for row in np.flatnonzero(np.isin(table.tests.leaves, troubled) & (table.taken > 0)).tolist():
        members[int(table.tests.leaves[row])].append(row)
    return members


def _fill_their_leaf(table: Table, rows: Sequence[int], members: Sequence[int]) -> bool:
    """Tell whether these nodes point to their switch. Two do so only if they are equally slow."""
    if len(rows) == 2:
        one, other = (table.gaps[(table.pairs == row).any(axis=1)].min() for row in rows)
        if abs(one - other) > table.tests.margin:
            return False
    size = np.count_nonzero(table.tests.leaves == table.tests.leaves[members[0]])
    return is_a_whole_switch(len(rows), len(members), size, table.thresholds)


def _switches(table: Table) -> None:
    """Find the leaves whose nodes are slow with everyone, even with each other."""
    leaves = {
        leaf: (members, never_fast)
        for leaf, members in _members(table).items()
        if _fill_their_leaf(table, never_fast := [row for row in members if not table.cleared[row]], members)
    }
    slow_nodes = np.count_nonzero((table.taken > 0) & ~table.cleared)
    is_one_leaf = [len(never_fast) for _, never_fast in leaves.values()] == [slow_nodes]
    if is_shared(slow_nodes, np.count_nonzero(table.taken), table.thresholds) and not is_one_leaf:
        return
    _decide_on_switches(table, leaves.values())


def _dead_switches(table: Table) -> None:
    """Find the leaves of which no node has passed a test, however many such leaves there are."""
    dead = (one for one in _members(table).values() if not table.cleared[one].any())
    _decide_on_switches(table, [(one, one) for one in dead if _fill_their_leaf(table, one, one)])


def _decide_on_switches(table: Table, leaves: Iterable[tuple[list[int], list[int]]]) -> None:
    """Decide on each leaf, given as its nodes and those of them that were never fast."""
    for members, never_fast in leaves if table.cleared.any() else ():
        tests = table.telling(table.of(never_fast))
        decision, with_healthy = table.decide(tests), table.count(table.cleared[table.pairs].any(axis=1))
        if not decision.is_steady:
            continue
        # Among so few, one node that met congestion would turn the faults of the others into the switch's.
        least = table.thresholds.repeats.least if len(never_fast) <= table.thresholds.shares.nodes else 1
        without_healthy_partner = [
            row for row in never_fast if with_healthy[row] < least and table.tests.leaves_are_joined
        ]
        lacking, within = (
            never_fast if decision.is_open else without_healthy_partner,
            tests[~table.crosses[tests]],
        )
        # Its uplinks would explain the tests across leaves as well, and a slow spine may hide it in those.
        if len(within) < 2 or (decision.is_open and table.spine_gap):
            met = Counter(map(frozenset, table.pairs[within].tolist()))
            ring = zip(never_fast, [*never_fast[1:], never_fast[0]], strict=True)
            table.blame.pairs += sorted(ring, key=lambda ends: met[frozenset(ends)])
            decision = replace(decision, certainty="unproven", is_open=True)
        elif lacking:
            table.blame.ends |= {row: None for row in lacking if table.taken[row] < table.noise.most}
            decision = replace(decision, certainty="unproven", is_open=True)
        if len(within):  # Its uplinks may be slower still.
            decision = replace(decision, gap=min(decision.gap, float(table.gaps[within].min())))
        table.blame.suspects.update(never_fast)
        table.add("switch", members, decision, tests)


def _most(table: Table) -> None:
    """Find a loss that half of the nodes or more have with everyone."""
    tested = table.count(table.open) > 0
    never_fast, nodes = np.flatnonzero(tested & ~table.cleared).tolist(), int(tested.sum())
    is_half = table.tests.halves_are_shared and 2 * len(never_fast) >= nodes and len(never_fast) > 1
    if is_half or is_shared(len(never_fast), nodes, table.thresholds):
        tests, least = (
            table.telling(table.of(never_fast)),
            2 * table.thresholds.repeats.least,
        )  # as either end
        too_few_tests = [row for row in never_fast if table.taken[row] < least]
        table.blame.ends |= dict.fromkeys(too_few_tests)
        if len(too_few_tests) == 1 and len(never_fast) == nodes:  # It has no healthy partner.
            table.blame.ends |= dict.fromkeys(sorted(never_fast, key=table.taken.__getitem__)[:2])
        table.blame.suspects.update(never_fast)
        gap = float(np.median(table.gaps[tests]))
        table.add(
            "most",
            never_fast,
            Decision("sure", gap, len(tests), len(tests), is_open=bool(too_few_tests)),
            tests,
        )


def _crossings(table: Table) -> Rows:
    """Return the tests across leaves, but for those that a slow end would explain."""
    tests = table.crosses & table.open & table.cleared[table.pairs].all(axis=1)
    for ends in table.pairs.T if table.tests.directed else ():  # A node may be fast in one direction only.
        tests &= np.isin(ends, ends[~table.slow]) | ~np.isin(ends, ends[table.slow & ~table.crosses])
    return np.flatnonzero(tests)


def _spine(table: Table) -> None:
    """Find a loss that all tests between leaves share. Later steps look only at what goes beyond it."""
    tests, share = _crossings(table), table.thresholds.shares.between_groups
    if len(tests) < 2 or table.slow[tests].mean() < share:
        return
    decision, rows = table.decide(tests), np.unique(table.pairs[tests]).tolist()
    members = {int(table.tests.leaves[row]): row for row in rows}
    if len(members) > _FEW_LEAVES:
        busiest = np.bincount(table.leaves[tests].ravel()).argmax()
        others = tests[(table.leaves[tests] != busiest).all(axis=1)]
        if not (len(others) and table.slow[others].mean() >= share):
            return
    for one, other in combinations(members, 2) if len(members) <= _FEW_LEAVES else ():
        own = tests[np.isin(table.leaves[tests], (one, other)).all(axis=1)]
        if len(own) and not table.slow[own].any():
            return
        if not len(own):
            table.blame.pairs.append((members[one], members[other]))
            decision = replace(decision, certainty="unproven", is_open=True)
    table.add("spine", rows, decision, tests)
    if decision.is_open:
        table.blame.crossing.update(rows)
    if table.tests.margin:  # Against a floor, which has no margin, noise would go beyond it.
        table.spine_gap = table.blame.parts[-1].decision.gap
        table.gaps[table.crosses] -= table.spine_gap
        table.open[tests], table.slow = True, table.gaps > table.tests.margin
        table.cleared |= (table.taken > 0) & (table.count(table.slow) == 0)


def _uplinks(table: Table) -> None:
    """Find the leaves whose nodes are fast among themselves, and slow with those of other leaves."""
    tests, members = _crossings(table), _members(table)
    share, repeats = table.thresholds.shares.of_a_leaf, table.thresholds.repeats
    slow, tried = (
        Counter(table.leaves[these].ravel().tolist()) for these in (tests[table.slow[tests]], tests)
    )
    leaves = table.leaves[tests].T.copy()  # Two whole rows compare far faster than many short ones.
    for leaf in sorted((one for one in slow if slow[one] > 1), key=lambda one: tried[one] - 2 * slow[one]):
        own = tests[table.open[tests] & (leaves == leaf).any(axis=0)]
        if not (len(own) and table.slow[own].mean() >= share):
            continue
        within = table.slow[table.is_control & (table.leaves == leaf).all(axis=1)]
        if within.sum() >= repeats.least and within.mean() >= 0.5:
            continue  # Its uplinks cannot slow those.
        crossers, far = (table.pairs[own][(table.leaves[own] == leaf) == is_own] for is_own in (True, False))
        if len(np.unique(far[table.slow[own]])) < 2:
            continue  # That one node of another leaf would explain them too.
        if len(np.unique(crossers[table.slow[own]])) >= max(2, share * len(np.unique(crossers))):
            decision = table.decide(own)
            if decision.certainty != "sure" and decision.runs < repeats.most * len(members[leaf]):
                decision = replace(decision, is_open=True)
                table.blame.crossing.update(members[leaf])
            table.add("uplinks", members[leaf], decision, own)
            table.open[table.crosses & (table.leaves == leaf).any(axis=1)] = False


def _paths(table: Table) -> None:
    """Find the pairs that are slow again and again, though nothing else explains it."""
    tests = np.flatnonzero(table.open & np.isin(table.keys, table.keys[table.slow & table.open]))
    # A lone slow test that its repeat did not confirm was congestion.
    paths = {
        ends: np.array(own)
        for ends, own in table.by_pair(tests).items()
        if len(own) == 1 or np.count_nonzero(table.slow[own]) > 1
    }
    for own in () if table.is_erratic() else paths.values():  # One bad path must not excuse another.
        table.is_control[own] &= len(own) == 1 or 2 * np.count_nonzero(table.slow[own]) <= len(own)
    table.noise = replace(table.noise, controls=np.sort(table.gaps[table.is_control]), parts=len(table.gaps))
    flickering = {one.rows[0] for one in table.blame.parts if one.culprit == "end"}
    for ends, own in paths.items():
        is_own_matter = flickering.isdisjoint(ends) or (table.slow[own].all() and not table.noise.can_repeat)
        if (
            table.is_of_interest[list(ends)].all()
            and table.is_deep(own)
            and is_own_matter
            and not table.is_congestion(decision := table.decide(own), ends)
        ):
            table.blame.pairs += [ends] if decision.is_open else []
            if decision.certainty != "cleared":
                are_cleared = bool(table.cleared[list(ends)].all())
                table.add("path", sorted(ends), decision, own, are_cleared=are_cleared)
    dips = np.flatnonzero(table.is_control & table.open & table.slow)
    if len(dips) >= (
        1 if table.has_excused else max(ENOUGH, table.thresholds.shares.congested * table.is_control.sum())
    ):
        decision = Decision(
            "intermittent", float(np.median(table.gaps[dips])), len(dips), int(table.is_control.sum())
        )
        table.add("congestion", np.unique(table.pairs[dips]).tolist(), decision, dips)


def _with_worse_faults(found: Blame, tests: PairTests, noise: Noise) -> Blame:
    """Add the parts that a lesser fault hides, by blaming what is left once its loss is taken off."""
    known, margin = np.zeros(len(tests.gaps)), max(tests.margin, noise.thresholds.gross_gap)
    for one in found.parts:
        if one.culprit != "spine" and one.decision.is_steady and not one.decision.is_open:
            known[one.tests] = np.maximum(known[one.tests], one.decision.gap)
    is_worse = (known > 0) & (tests.gaps - known > margin)
    if not is_worse.any():
        return found
    rest = blame(
        replace(tests, gaps=tests.gaps - known, margin=margin, worse=np.flatnonzero(is_worse)), noise
    )
    worse = [_as_measured(one, tests) for one in rest.parts if 2 * is_worse[one.tests].sum() > len(one.tests)]
    of_nodes = (one for one in worse if one.decision.is_steady and one.culprit in ("end", "switch", "most"))
    rows = [row for one in of_nodes for row in one.rows]
    return replace(
        found,
        parts=[
            *(_without(one, rows, tests) if one.culprit == "most" else one for one in found.parts),
            *worse,
        ],
        suspects=found.suspects | rest.suspects,
        ends=rest.ends | found.ends,
        crossing=found.crossing | rest.crossing,
        pairs=list(dict.fromkeys([*found.pairs, *rest.pairs])),
        needs_controls=found.needs_controls or rest.needs_controls,
    )


def _as_measured(one: Blamed, tests: PairTests) -> Blamed:
    """Return the part with its whole loss, though that of another was taken off to find it."""
    return replace(one, decision=replace(one.decision, gap=float(np.median(tests.gaps[one.tests]))))


def _without(shared: Blamed, rows: Sequence[int], tests: PairTests) -> Blamed:
    """Return a shared loss without the nodes that have a greater one."""
    own = shared.tests[~np.isin(tests.ends[shared.tests], rows).any(axis=1)]
    others = tuple(row for row in shared.rows if row not in rows)
    return replace(shared, rows=others, tests=own) if len(own) else shared
