"""Tells a link that flickers from one that was unlucky, on a fabric where any pair is slow at times.

The controls are the tests of that lane between other sound nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import comb
from statistics import median

from sb.accept.links import WITNESSES, Lane, Links

_TOO_UNLIKELY = 0.0005  # half the share of healthy nodes that may be rejected, since each is asked repeatedly
_CONTROLS = 20  # With fewer, congestion in one test of seven often goes unseen.


@dataclass
class Chance:
    excused: set[tuple[str, Lane]] = field(
        default_factory=set
    )  # no more often slow than the controls explain
    wanted_as_controls: set[str] = field(default_factory=set)


def weigh_chance(links: Links) -> Chance:
    """Of the lanes that came and went with enough partners to be blamed."""
    chance = Chance()
    for (node, lane), slows in links.sightings().items():
        if len({slow.other(node) for slow in slows}) < WITNESSES:
            continue
        others = {other for other in links.partners if other != node and links.is_sound(other, lane)}
        controls = {one for one in links.readings if others.issuperset(one.nodes)}
        if len(controls) < _CONTROLS:
            chance.wanted_as_controls |= others
        least = median(slow.gap for slow in slows) / 2  # Slight dips excuse no collapse or hang.
        dips = sum(
            one.lane == lane and one.gap >= least and one.reading in controls for one in links.unexplained
        )
        if dips and _fisher(len(slows), len(links.partners[node]), dips, len(controls)) > _TOO_UNLIKELY:
            chance.excused.add((node, lane))
    return chance


def _fisher(slow: int, tests: int, slow_controls: int, controls: int) -> float:
    """Fisher's exact test: the chance that so many of all the slow tests fall on one node."""
    total = slow + slow_controls
    ways = sum(comb(tests, n) * comb(controls, total - n) for n in range(slow, total + 1))
    return ways / comb(tests + controls, total)
