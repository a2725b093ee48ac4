"""Blame the parts whose loss is within the noise of one test, but shows in the median of their many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sb.verdict.blame.fewest_parts import blame
from sb.verdict.blame.pair_table import Blame, Blamed, PairTests
from sb.verdict.noise.decision import Noise
from sb.verdict.noise.stats import ENOUGH
from sb.verdict.speeds.shortfalls import explained_by


def with_small_losses(found: Blame, tests: PairTests, tolerance: float, noise: Noise) -> Blame:
    """Add the parts that are beyond the tolerance in many tests. They replace the findings they explain."""
    sure = [one for one in found.parts if one.decision.certainty == "sure" and one.culprit != "path"]
    small = [
        one
        for one in _unexplained(blame(replace(tests, margin=tolerance), noise).parts, sure, tests, noise)
        if one.decision.certainty in ("sure", "narrow")
        and one.culprit != "path"
        and one.decision.slow >= ENOUGH
        and not _is_fast_in_a_group(one, tests)
    ]
    return replace(found, parts=[*_unexplained(found.parts, small, tests, noise), *small])


def _unexplained(
    parts: Sequence[Blamed], by: Sequence[Blamed], tests: PairTests, noise: Noise
) -> list[Blamed]:
    """Leave out each part of whose slow tests the others explain most."""
    is_explained = np.zeros(len(tests.gaps), bool)
    for one in by:
        is_explained[one.tests] |= tests.gaps[one.tests] <= explained_by(one.decision.gap, noise.thresholds)
    return [one for one in parts if 2 * np.count_nonzero(is_explained[one.tests]) <= len(one.tests)]


def _is_fast_in_a_group(one: Blamed, tests: PairTests) -> bool:
    """Tell whether a node is fast with the others that are mostly slow, as those of a small leaf are."""
    if one.culprit != "end":
        return False
    half, size = one.decision.gap / 2, len(tests.leaves)
    slow, taken = (
        np.bincount(ends.ravel(), minlength=size) for ends in (tests.ends[tests.gaps > half], tests.ends)
    )
    own = (tests.ends == one.rows[0]).any(axis=1)
    partners = tests.ends[own].sum(axis=1) - one.rows[0]
    with_them = tests.gaps[own][2 * slow[partners] > taken[partners]]
    return len(with_them) > 0 and bool(np.median(with_them) < half)
