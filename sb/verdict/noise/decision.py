"""The one noise rule decides on a part by its own runs and by those of healthy parts."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

import numpy as np

from sb.verdict.load.fleet import Values
from sb.verdict.noise.stats import MEDIAN_ERROR, chance_of_at_least, critical_t, with_prior
from sb.verdict.settings.thresholds import Thresholds

_MANY = 100  # With more degrees of freedom, t hardly changes.

Certainty = Literal["sure", "unproven", "narrow", "intermittent", "cleared"]
"""A part that is slow in most runs is `sure`; `unproven` if chance may explain that; or `narrow` if its
loss may be within the margin."""


@dataclass(frozen=True)
class Noise:
    """This is what the runs of healthy parts show. A gap is the logarithm of a loss against the reference."""

    thresholds: Thresholds
    controls: Values  # their gaps, in rising order
    can_repeat: bool
    most: int  # runs of one part
    guess: float  # the share of slow runs that a campaign assumes until the controls tell it
    sigma: float  # of one run
    freedom: int  # the degrees of freedom of `sigma`
    parts: int  # in the fleet, any of which could be unlucky
    parts_of_a_node: int = 1
    level_error: float = 0  # the standard error of the reference itself


@dataclass(frozen=True)
class Decision:
    certainty: Certainty
    gap: float = 0  # the median of its runs; or of the slow ones, if they are not the most
    slow: int = 0
    runs: int = 0
    is_open: bool = field(default=False, kw_only=True)  # Another run could change it.
    is_common: bool = field(default=False, kw_only=True)  # Healthy parts are very often just as slow.

    @property
    def is_steady(self) -> bool:
        return self.certainty in ("sure", "unproven", "narrow")


def decide(gaps: Values, margin: float, noise: Noise, own_controls: Values | None = None) -> Decision:
    """Decide whether the part with these gaps is really slow.

    A run is slow if its gap exceeds `margin`. `own_controls` are its gaps among the controls.
    """
    repeats, false_alarms = noise.thresholds.repeats, noise.thresholds.false_alarms
    slow, runs = gaps[gaps > margin], len(gaps)
    if not len(slow):
        return Decision("cleared", runs=runs)
    # Slight dips of other parts excuse no collapse, so only those count that are half as deep.
    depth, can_resume = median(slow.tolist()), runs < noise.most
    chance, background = _chance(gaps, max(margin, depth / 2), noise, own_controls)
    is_plausible = len(slow) < runs or chance**2 > false_alarms / noise.parts
    is_common = background >= noise.thresholds.shares.congested and is_plausible
    errors = critical_t(min(max(noise.freedom, 2), _MANY), false_alarms)
    if 2 * len(slow) > runs:
        gap, error_of_median = median(gaps.tolist()), MEDIAN_ERROR * noise.sigma / math.sqrt(runs)
        is_proven = (
            len(slow) >= repeats.least or not noise.can_repeat
        ) and chance < false_alarms / noise.parts
        certainty: Certainty = "sure" if is_proven else "unproven"
        is_open = runs < repeats.least or can_resume
        if runs < repeats.least:
            certainty = "unproven"
        elif gap - errors * error_of_median - noise.level_error <= margin:
            # A campaign that has tried its best clears a part that is as likely within its margin as not.
            is_even = (
                noise.can_repeat and not is_open and gap - repeats.warning_errors * error_of_median <= margin
            )
            certainty = "cleared" if is_even else "narrow"
        return Decision(
            certainty, gap, len(slow), runs, is_open=certainty != "sure" and is_open, is_common=is_common
        )
    # A part that is near its margin crosses it by the usual scatter, which is no dip.
    scatter = min(errors * noise.sigma, 2 * margin or math.inf)
    has_dips = len(slow) > 1 and depth - median(gaps[gaps <= margin].tolist()) > scatter
    level = false_alarms / noise.parts_of_a_node
    if has_dips and chance < level:
        return Decision("intermittent", depth, len(slow), runs)
    is_open = runs < repeats.least or (has_dips and chance < math.sqrt(level) and can_resume)
    return Decision("cleared", depth, len(slow), runs, is_open=is_open, is_common=is_common)


def _chance(gaps: Values, depth: float, noise: Noise, own: Values | None) -> tuple[float, float]:
    """Return the chance that a healthy part is this deep so often, and the share of runs in which one is."""
    times, runs, controls = int((gaps > depth).sum()), len(gaps), len(noise.controls)
    dips = controls - int(np.searchsorted(noise.controls, depth, side="right"))
    if own is not None:
        controls, dips = controls - len(own), dips - int((own > depth).sum())
    guess = noise.guess if noise.can_repeat else 0
    slow, fast = with_prior(dips, controls, guess, noise.thresholds.repeats.weight)
    return chance_of_at_least(times, runs, slow, fast), slow / (slow + fast)
