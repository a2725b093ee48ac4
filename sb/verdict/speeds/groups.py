"""Judge the groups of an acceptance, and blame a slow one on the fewest parts.

A fast group clears its nodes and the links between them. The smallest slow groups explain the larger ones.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sb.results.parts import NODE, Part
from sb.verdict.load.fleet import Fleet, Rows, Series
from sb.verdict.noise.decision import Noise, decide
from sb.verdict.noise.runs import sigma_of
from sb.verdict.references.group_ratings import GroupRating, spans_one_domain
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.group_runs import GroupRuns, groups_of, largest_groups
from sb.verdict.speeds.group_targets import Group, Target, add_peers, add_rating, missed_target
from sb.verdict.speeds.shortfalls import (
    Basis,
    Comparison,
    Reference,
    Scope,
    Shortfall,
    common_gap,
    explained_by,
    is_a_whole_switch,
    severity_of,
    shared_severity,
    unless_ordered,
)
from sb.verdict.speeds.slow_runs import Loss, SlowRuns, judge_slow_runs

_PARTNERS_TO_BLAME = 2  # healthy partners with which a node or a leaf must be slow, before it is blamed


def judge_groups(
    series: Series, fleet: Fleet, criteria: Criteria, alike: Sequence[Rows], references: Sequence[Reference]
) -> Comparison:
    """Compare each group with its references.

    `alike` has the rows of each set of peers. Floors and history are about each node's largest group.
    """
    comparison, rating = Comparison(), GroupRating(series, fleet, criteria.limits)
    kinds = {fleet.nodes[row]: number for number, rows in enumerate(alike) for row in rows.tolist()}
    cohorts, every = defaultdict(list), groups_of(series, fleet)
    # Beside a job across nodes, those on single nodes are only its measure. Their GPUs are judged elsewhere.
    for runs in [one for one in every if len(one.members) > 1] or every:
        nodes = runs.attempt.nodes
        leaves = Counter(leaf for node in nodes if (leaf := criteria.place_of(node).leaf))
        group = Group(runs, leaves, math.log(rating.inflation(runs.attempt)))
        cohorts[kinds.get(nodes[0]), spans_one_domain(nodes, fleet)].append(group)
    for groups in cohorts.values():
        _Cohort(series, fleet, criteria, references, comparison, rating, every, groups).judge()
    comparison.held = [reference.rows_of(series) for reference in references]
    return comparison


@dataclass
class _Cohort:
    """A cohort holds the groups that have the same hardware and use the same kind of link."""

    series: Series
    fleet: Fleet
    criteria: Criteria
    references: Sequence[Reference]
    comparison: Comparison
    rating: GroupRating
    every: Sequence[GroupRuns]  # of all cohorts
    groups: Sequence[Group]

    def judge(self) -> None:
        self._set_targets()
        self._healthy = [one for one in self.groups if not one.missed]
        self._noise = self._measure_noise()
        self._levels = defaultdict[str, float](lambda: -math.inf)
        for group in sorted(self._healthy, key=lambda one: one.level):
            self._levels |= dict.fromkeys(group.members, group.level)
        self._levels |= dict.fromkeys(self._as_fast_as_the_spine(), math.inf)
        slow = [one for one in self.groups if one.missed and not self._is_within_a_fast_one(one)]

        now_and_then = self._slow_runs(slow)
        slow = [one for one in slow if one.members not in now_and_then.explained]
        causes = [*self._of_losses(now_and_then.losses), *self._nodes(slow)]
        rejected = [one for one in causes if one.scope == "own" and one.severity == "reject"]
        blamed = {self.fleet.nodes[one.rows[0]] for one in rejected}
        wholes, gone = self._wholes(blamed)
        named = {self.fleet.nodes[row] for one in causes for row in one.rows}
        causes += self._between([one for one in slow if gone.isdisjoint(one.members)], named)
        self.comparison.shortfalls += causes or self._of_losses(now_and_then.congestion)
        for whole in wholes:
            if not blamed.isdisjoint(whole.members):  # The others have yet to run without it.
                self.comparison.unproven |= set(self._rows(whole.members - blamed))
            else:
                self._judge_the_whole(whole, causes)

    @cached_property
    def _members(self) -> set[str]:
        return set[str]().union(*(one.members for one in self.groups))

    def _rows(self, nodes: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted(self.fleet.rows[node] for node in nodes))

    def _set_targets(self) -> None:
        thresholds = self.criteria.thresholds
        compared, to_repeat = add_peers(self.groups, self.series, thresholds.repeats)
        self.comparison.compared.update(self._rows(compared))
        self.comparison.doubts.groups |= dict.fromkeys(tuple(one.runs.attempt.nodes) for one in to_repeat)
        without_floors = (one for one in self.groups if not self._fixed(one, "own floor"))
        add_rating(without_floors, self.series, self.rating, thresholds)
        for group in self.groups:
            group.missed = missed_target(group)

    def _fixed(self, group: Group, *bases: Basis) -> list[Target]:
        rows = list(self._rows(group.members)) if self.references else []
        held = ((one, one.expected[rows]) for one in self.references if one.basis in bases)
        return [Target(one, float(np.nanmedian(own))) for one, own in held if not np.isnan(own).all()]

    def _measure_noise(self) -> Noise:
        thresholds = self.criteria.thresholds
        controls = [one.runs.best - score for one in self._healthy for score in one.runs.scores]
        steps = np.concatenate([np.abs(np.diff(one.runs.scores)) for one in self.groups])
        steps = steps[steps <= self.series.tolerance]  # The others are congestion, which the controls show.
        return Noise(
            thresholds,
            np.sort(controls),
            can_repeat=True,
            most=thresholds.repeats.most_pair_tests,
            guess=thresholds.repeats.slow_pair_tests,
            sigma=sigma_of(steps),
            freedom=len(steps),
            parts=len(self.groups),
        )

    def _as_fast_as_the_spine(self) -> Iterator[str]:
        """Yield the nodes without a neighbour that keep up with the others, where all crossings are slow."""
        crossing = [one for one in self.groups if len(one.leaves) > 1]
        leaf_of = self.criteria.leaf_of
        sizes = Counter(map(leaf_of.get, self._members)) if all(one.missed for one in crossing) else Counter()
        for node in (node for node in self._members if sizes[leaf_of.get(node)] == 1):
            own = [one.level for one in crossing if node in one.members]
            others = [one.level for one in crossing if node not in one.members]
            if own and others and max(own) >= max(others) - self.series.tolerance:
                yield node

    def _is_within_a_fast_one(self, slow: Group) -> bool:
        """Tell whether a larger, fast group contains it. Then it only met congestion, and needs no repeat."""
        return not self._doubted(slow) and any(
            slow.members < one.members and one.level >= slow.needed for one in self._healthy
        )

    def _doubted(self, slow: Group) -> set[str]:
        return {node for node in slow.members if self._levels[node] < slow.needed}

    def _doubted_leaves(self, slow: Group) -> set[str]:
        """Return the group's leaves that no fast group has cleared."""
        # A few nodes do not fill a leaf's uplinks, so they cannot clear them for many.
        fast = [one for one in self._healthy if len(one.leaves) > 1 and one.level >= slow.needed]
        return {
            leaf
            for leaf, nodes in slow.leaves.items()
            if len(slow.leaves) > 1 and not any(2 * one.leaves[leaf] >= nodes for one in fast)
        }

    def _wholes(self, blamed: set[str]) -> tuple[list[Group], set[str]]:
        """Return the largest groups, and the nodes that later runs of those have left out."""
        largest, gone = largest_groups(self.every, blamed), set(blamed)
        wholes = set(largest.values())
        for whole in list(wholes):
            if any(largest[node].place > whole.place for node in whole.members):
                wholes.remove(whole)
                gone |= {node for node in whole.members if largest[node] is whole}
        return [one for one in self.groups if one.runs in wholes], gone

    def _slow_with_several(
        self, slow: Iterable[Group], parts: Callable[[Group], int], doubted: Callable[[Group], set[str]]
    ) -> dict[str, list[Group]]:
        """Return the nodes or leaves that are slow beside each of several healthy ones, with those groups."""
        beside = defaultdict(list)
        for group in slow:
            if parts(group) == 2 and len(own := doubted(group)) == 1:
                beside[own.pop()].append(group)
        return {part: groups for part, groups in beside.items() if len(groups) >= _PARTNERS_TO_BLAME}

    def _nodes(self, slow: Sequence[Group]) -> Iterator[Shortfall]:
        """Yield the nodes that slow any partner. Those that fill a leaf or a group share a cause."""
        thresholds, place_of = self.criteria.thresholds, self.criteria.place_of
        found = self._slow_with_several(slow, lambda one: len(one.members), self._doubted)
        doubted = set[str]().union(*map(self._doubted, slow))
        together: list[tuple[Part, Scope, set[str]]] = []
        under = defaultdict(set)
        for node in self._members if found else ():
            under[place_of(node).leaf].add(node)
        for leaf, nodes in under.items():
            size = len(self.criteria.leaf_mates(min(nodes)))
            if leaf and is_a_whole_switch(len(nodes & doubted), len(nodes), size, thresholds):
                together.append((Part("switch", (leaf,)), "between", nodes & doubted))
        filled = [one.members for one in slow if len(one.members) > thresholds.shares.nodes]
        shared = set[str]().union(*(nodes for nodes in filled if nodes <= doubted))
        together.append((Part("group"), "shared", shared.difference(*(nodes for *_, nodes in together))))
        for part, scope, nodes in together:
            evidence = [group for node in sorted(nodes) for group in found.get(node, ())]
            is_whole = nodes <= found.keys()
            explained = self._explained({node: found[node] for node in nodes & found.keys()})
            found = {node: groups for node, groups in found.items() if node not in explained}
            if evidence and is_whole:
                yield from self._graded(evidence, nodes, part, scope)
        for node, groups in found.items():
            yield from self._graded(groups, {node}, NODE, "own")

    def _slow_runs(self, slow: Sequence[Group]) -> SlowRuns:
        # In training, the ranks' own times show a straggler better.
        if self.criteria.thresholds.is_noisy(self.series.bare_name):
            return SlowRuns()
        found = judge_slow_runs(self.groups, slow, list(filter(self._doubted, slow)), self.criteria)
        self.comparison.doubts.add(found.doubts)
        return found

    def _of_losses(self, losses: Iterable[Loss]) -> list[Shortfall]:
        return [self._shortfall(one, "own" if one.part == NODE else "between") for one in losses]

    def _explained(self, slow: dict[str, list[Group]]) -> set[str]:
        """Return those of these nodes whose slow groups one cause explains."""
        gaps = {node: min(one.needed - one.level for one in groups) for node, groups in slow.items()}
        thresholds = self.criteria.thresholds
        most = explained_by(common_gap(list(gaps.values()), thresholds), thresholds) if gaps else 0
        return {node for node, gap in gaps.items() if gap <= most}

    def _between(self, slow: Sequence[Group], named: set[str]) -> list[Shortfall]:
        """Return what explains the slow groups that have none of the `named` nodes."""
        slow, causes = [one for one in slow if named.isdisjoint(one.members)], list[Shortfall]()
        of_healthy_nodes = [one for one in slow if not self._doubted(one)]
        found = self._slow_with_several(of_healthy_nodes, lambda one: len(one.leaves), self._doubted_leaves)
        for leaf, groups in found.items():
            under = {node for node in self._members if self.criteria.place_of(node).leaf == leaf}
            if len({other for one in groups for other in one.leaves}) > _PARTNERS_TO_BLAME:
                causes += self._graded(groups, under, Part("uplinks", (leaf,)), "between")
                slow = [one for one in slow if leaf not in one.leaves or len(one.leaves) == 1]
        alike = defaultdict(list)
        for group in (one for one in slow if not any(other.members < one.members for other in slow)):
            part, scope, can_narrow = self._cause(group)
            nodes = self._members if part.kind == "spine" else group.members
            for one in self._graded([group], nodes, part, scope, can_narrow=can_narrow):
                alike[one.part, one.scope, one.severity].append(one)
        for same in alike.values():
            rows = tuple(sorted({row for one in same for row in one.rows}))
            causes.append(replace(max(same, key=lambda one: one.loss), rows=rows))
        return causes

    def _cause(self, group: Group) -> tuple[Part, Scope, bool]:
        """Return the part to blame, its scope, and whether healthy partners could name a smaller one."""
        doubts, place_of = self.comparison.doubts, self.criteria.place_of
        fast = [one for one in self._healthy if one.level >= group.needed]
        if doubted := self._doubted(group):
            doubts.suspects |= doubted
            return Part("group"), "shared", bool(fast)
        if not (leaves := self._doubted_leaves(group)):
            return Part("path" if len(group.members) == 2 else "groups"), "between", False
        doubts.crossing |= {node for node in group.members if place_of(node).leaf in leaves}
        most = max(group.leaves.values())
        if any(len(one.leaves) > 1 and 2 * max(one.leaves.values()) >= most for one in fast):
            return Part("groups"), "between", True
        has_many = len({leaf for one in self.groups for leaf in one.leaves}) > 2
        return Part("spine" if has_many else "groups"), "between", False

    def _judge_the_whole(self, whole: Group, causes: Sequence[Shortfall]) -> None:
        """Report the target that a largest group misses, under its cause's finding if it has one."""
        rows, doubts = set(self._rows(whole.members)), self.comparison.doubts
        doubts.groups |= {(node,): None for node in self.rating.singles_wanted(whole.runs.attempt)}
        inner = [one for one in causes if one.severity != "warn" and rows.intersection(one.rows)]
        targets = [
            Target(unless_ordered(reference, self.references, list(rows)), expected)
            for reference, expected in self._fixed(whole, "own floor", "history")
        ]
        targets += [] if inner else [target for target in whole.targets if target.reference.basis == "rating"]
        if not (missed := missed_target(replace(whole, targets=targets))):
            return
        # No node has missed a floor that is about them all.
        scope: Scope = "between" if missed.reference.basis == "own floor" else "shared"
        cause = next((one for one in inner if one.scope == "between"), None)
        can_narrow = any(one.doubt == "unconfirmed" for one in inner)
        for one in self._graded(
            [replace(whole, missed=missed)], whole.members, Part("group"), scope, can_narrow=can_narrow
        ):
            joins = cause and one.severity == cause.severity
            self.comparison.shortfalls.append(
                replace(one, rows=cause.rows, part=cause.part, scope=cause.scope) if cause and joins else one
            )

    def _graded(
        self,
        groups: Sequence[Group],
        nodes: Collection[str],
        part: Part,
        scope: Scope,
        *,
        can_narrow: bool = False,
    ) -> Iterator[Shortfall]:
        """Decide on a part by all the runs of the slow groups that point to it."""
        targets = [one.missed for one in groups if one.missed]
        worst = min(targets, key=lambda target: target.reference.basis != "peers")
        reference, noise = worst.reference, self._noise
        gaps = [
            target.expected - score
            for target, one in zip(targets, groups, strict=True)
            for score in one.runs.scores
        ]
        can_repeat = self._can_repeat(reference)
        sigma = 0 if reference.basis == "own floor" else noise.sigma
        decision = decide(
            np.array(gaps), reference.margin, replace(noise, can_repeat=can_repeat, sigma=sigma)
        )
        if can_narrow and can_repeat and decision.runs < noise.most:
            decision = replace(decision, certainty="unproven", is_open=True)
        is_a_link = part.kind in ("path", "groups", "spine") and reference.basis != "own floor"
        if is_a_link and can_repeat and decision.certainty == "sure" and self._may_be_a_member(groups[0]):
            decision = replace(decision, certainty="unproven", is_open=True)
        elif decision.is_open:
            self.comparison.doubts.groups |= dict.fromkeys(tuple(one.runs.attempt.nodes) for one in groups)
        if decision.certainty != "cleared":
            least = min(gap for gap in gaps if gap > reference.margin)
            yield self._shortfall(Loss(decision, worst, nodes, part), scope, least)

    def _may_be_a_member(self, slow: Group) -> bool:
        """Tell whether a member may have been fast only by luck, and ask for the runs that would show it."""
        doubts, repeats = self.comparison.doubts, self.criteria.thresholds.repeats
        fast = [one for one in self._healthy if one.level >= slow.needed]
        times = Counter(
            node
            for one in fast
            for score in one.runs.scores
            if score - one.inflation >= slow.needed
            for node in one.members
        )
        latest = {node: one for one in fast if len(one.runs.scores) < repeats.most for node in one.members}
        wanted = [
            latest[node] for node in sorted(slow.members & latest.keys()) if times[node] < repeats.least
        ]
        doubts.groups |= dict.fromkeys(tuple(one.runs.attempt.nodes) for one in wanted)
        return bool(wanted or slow.members & doubts.intermittent)

    def _can_repeat(self, reference: Reference) -> bool:
        return reference.basis == "peers" or not self.criteria.are_new

    def _shortfall(self, loss: Loss, scope: Scope, gap: float | None = None) -> Shortfall:
        """Grade the loss. It is shown as the decision's gap, unless another is given."""
        decision, target, nodes, part = loss
        series, thresholds, reference = self.series, self.criteria.thresholds, target.reference
        can_repeat = self._can_repeat(reference)
        severity, doubt = severity_of(decision, series, reference, thresholds, can_repeat=can_repeat)
        if (
            scope != "own"
            and decision.certainty == "sure"
            and (scope == "shared" or reference.basis != "peers")
        ):
            severity = shared_severity(decision.gap, series, reference, thresholds)
        elif decision.is_open and can_repeat:
            severity, doubt = "incomplete", "unconfirmed"
        if scope == "own":
            self.comparison.doubts.suspects.update(nodes)
        elif doubt == "unconfirmed":
            part, scope = Part("group"), "shared"
        return Shortfall(
            self._rows(nodes),
            part,
            severity,
            reference.basis,
            reference.name,
            series.kind,
            series.name,
            series.unit,
            series.value_of(target.expected - (decision.gap if gap is None else gap)),
            series.value_of(target.expected),
            scope,
            doubt,
            decision.slow,
            decision.runs,
        )
