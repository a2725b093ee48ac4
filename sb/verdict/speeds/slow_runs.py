"""Find what slows only some runs of a group's job. A group's best run does not show that."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sb.results.parts import NODE, Part
from sb.verdict.blame.fabric_parts import fabric_part
from sb.verdict.blame.likeliest import Run, likeliest_causes
from sb.verdict.blame.members import Bounds, Runs, is_often_bad, members_to_test, runs_wanted, unexplained
from sb.verdict.noise.decision import Certainty, Decision
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.group_targets import Group, Target

_RUNS_TO_SUSPECT = 2  # One slow run is most likely congestion.


class Loss(NamedTuple):
    decision: Decision
    target: Target
    nodes: Collection[str]
    part: Part


@dataclass
class SlowRuns:
    losses: list[Loss] = field(default_factory=list)
    explained: set[frozenset[str]] = field(default_factory=set)  # the groups that ran through those parts
    congestion: list[Loss] = field(default_factory=list)  # Many runs were slow, whatever the cause.
    doubts: Doubts = field(default_factory=Doubts)


def judge_slow_runs(
    groups: Iterable[Group],
    slow: Collection[Group],
    doubted: Collection[Group],
    criteria: Criteria,
) -> SlowRuns:
    """Judge each run by itself. The `slow` groups were never fast, nor was a member of the `doubted` ones."""
    thresholds, guess, result = criteria.thresholds, criteria.thresholds.repeats.slow_pair_tests, SlowRuns()
    runs, gaps = list[Run[str]](), dict[int, tuple[float, Target]]()
    for group in (one for one in groups if one.targets):
        target = max(group.targets, key=lambda target: target.least)
        for place, score in zip(group.runs.places, group.runs.scores, strict=True):
            runs.append(Run(group.members, score < target.least, place))
            gaps[place] = target.expected - score, target
    runs.sort(key=lambda one: one.place)
    if sum(one.is_bad for one in runs) < _RUNS_TO_SUSPECT:
        return result

    def loss(own: Runs, certainty: Certainty, nodes: Collection[str], part: Part) -> Loss:
        bad = sorted((gaps[one.place] for one in own if one.is_bad), key=lambda one: one[0])
        gap, target = bad[len(bad) // 2]
        certainty = certainty if 2 * len(bad) > len(own) else "intermittent"
        is_open = certainty == "unproven" and not result.doubts.intermittent.isdisjoint(nodes)
        return Loss(Decision(certainty, gap, len(bad), len(own), is_open=is_open), target, nodes, part)

    # Without a topology, a group that was never fast may cross a steady fault that no part stands for.
    unmapped = [one for one in slow if not one.leaves]
    found = likeliest_causes(_without(runs, unmapped), guess, criteria.leaf_of, thresholds)
    causes = [one for one in found if not one.is_steady]
    # On a busy fabric some node is always unlucky, and among more nodes it is unluckier.
    worth = max(thresholds.odds.worth_more_runs, max(len(one.nodes) for one in runs) / 2)
    bounds = Bounds(worth, worth / 20)
    # A group with a member that was never fast is narrowed down as a steady fault.
    members = members_to_test(
        unexplained(_without(runs, [*unmapped, *doubted]), causes), guess, bounds, thresholds
    )
    result.doubts = runs_wanted(runs, members, causes, criteria)
    for cause in (one for one in causes if one.is_likely):
        where = criteria.place_of(min(cause.nodes))
        part = NODE if cause.culprit == "end" else fabric_part(cause.culprit, where, None)
        # Once a node is known to be slow at times, it is the likelier cause in the groups that were left out.
        own = (
            [one for one in runs if cause.nodes <= one.nodes]
            if part == NODE and cause.is_sure
            else cause.runs
        )
        result.losses.append(named := loss(own, "sure" if cause.is_sure else "unproven", cause.nodes, part))
        # A mere warning must not hide a node that was never fast.
        kept = set() if named.decision.is_steady else {one.members for one in doubted}
        result.explained |= {one.nodes for one in own} - kept
    nodes = {node for one in runs if one.is_bad for node in one.nodes}
    if len(nodes) > 2 and is_often_bad(runs, guess, thresholds):
        result.congestion = [loss(runs, "intermittent", nodes, Part("path"))]
    return result


def _without(runs: Runs, groups: Iterable[Group]) -> list[Run[str]]:
    left_out = {one.members for one in groups}
    return [one for one in runs if one.nodes not in left_out]
