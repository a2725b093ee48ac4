"""Find the switches, uplinks and splits through which pair tests fail, so that no node is blamed for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sb.results.records import Attempt
from sb.verdict.blame.fewest_parts import blame_the_fabric
from sb.verdict.blame.pair_table import Blamed, PairTests, numbered
from sb.verdict.load.fleet import Fleet
from sb.verdict.noise.decision import Noise
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria


def dead_parts(
    ended: Sequence[Attempt], fleet: Fleet, criteria: Criteria, doubts: Doubts
) -> list[tuple[Blamed, list[Attempt]]]:
    """Return each such part with its failed tests, and ask for the tests that would make it sure."""
    pairs = [
        one
        for one in ended
        if len(one.nodes) == 2 and (one.status == "ok" or (one.failed and one.cause == "unknown"))
    ]
    has_failed, thresholds = np.array([one.failed for one in pairs]), criteria.thresholds
    if has_failed.sum() < 2:
        return []
    ends = np.array([fleet.rows[node] for one in pairs for node in one.nodes]).reshape(-1, 2)
    leaves = numbered([criteria.place_of(node).leaf for node in fleet.nodes])
    noise = Noise(
        thresholds,
        np.empty(0),
        bool(fleet.record),
        thresholds.repeats.most_pair_tests,
        thresholds.repeats.slow_runs,
        sigma=0,
        freedom=len(pairs),
        parts=len(np.unique(ends)),
    )
    # A failure counts as a loss that is far beyond the margin.
    found = blame_the_fabric(
        PairTests(ends, has_failed.astype(float), 0.5, leaves, directed=False, are_failures=True), noise
    )
    doubts.add(found.as_doubts(fleet.nodes))
    crosses = (leaves[ends[:, 0]] != leaves[ends[:, 1]]) & (leaves[ends] >= 0).all(axis=1)

    dead = []
    for part in (one for one in found.parts if one.decision.is_steady):
        tests = part.tests
        if part.culprit == "spine":
            part = replace(part, rows=tuple(np.unique(ends[leaves[ends] >= 0]).tolist()))
        if part.culprit in ("uplinks", "spine"):  # It also explains tests of nodes that have yet to pass.
            tests = np.flatnonzero(has_failed & crosses & np.isin(ends, part.rows).any(axis=1))
        dead.append((part, [pairs[test] for test in tests]))
    return dead
