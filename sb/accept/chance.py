"""Tells a faulty link from one that was unlucky, on a fabric where any pair is slow at times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from math import comb
from statistics import median

from sb.accept.ledger import Reading
from sb.accept.links import WITNESSES, Lane, Links, Slow

_TOO_UNLIKELY = 0.0005  # half the share of healthy nodes that may be rejected, since each is asked repeatedly
_CONTROLS = 30  # So many miss congestion in one test of seven once in a hundred times.


def excused_lanes(links: Links) -> set[tuple[str, Lane]]:
    """Those that came and went with enough partners to be blamed, but no more than the controls explain."""
    return {
        (node, lane)
        for (node, lane), slows in _accused(links).items()
        if _is_chance(links, slows, len(links.partners[node]), _controls(links, [node], lane))
    }


def is_excused_path(links: Links, slows: Sequence[Slow]) -> bool:
    """Of one pair, whose ends are each fast with others."""
    one, other = slows[0].reading.nodes
    tests = links.partners[one].count(other)
    return all(
        _is_chance(
            links, [slow for slow in slows if slow.lane == lane], tests, _controls(links, [one, other], lane)
        )
        for lane in {slow.lane for slow in slows}
    )


def wanted_as_controls(links: Links) -> set[str]:
    """Where a node, or a pair that was slow twice, has too few."""
    dips = Counter((frozenset(slow.reading.nodes), slow.lane) for slow in links.unexplained)
    cases = [key for key, times in dips.items() if times > 1]
    cases += [(frozenset([node]), lane) for node, lane in _accused(links)]
    return {
        other
        for accused, lane in cases
        if len(_controls(links, accused, lane)) < _CONTROLS
        for other in links.partners
        if other not in accused and links.is_sound(other, lane)
    }


def _accused(links: Links) -> dict[tuple[str, Lane], list[Slow]]:
    return {
        (node, lane): slows
        for (node, lane), slows in links.sightings().items()
        if len({slow.other(node) for slow in slows}) >= WITNESSES
    }


def _controls(links: Links, accused: Collection[str], lane: Lane) -> set[Reading]:
    """The tests between sound nodes, less those that all of `accused` took."""
    sound = {node for node in links.partners if links.is_sound(node, lane)}
    return {one for one in links.readings if sound.issuperset(one.nodes) and not {*accused} <= {*one.nodes}}


def _is_chance(links: Links, slows: Sequence[Slow], tests: int, controls: set[Reading]) -> bool:
    """By Fisher's exact test: how likely it is that so many of all the slow tests fall among these."""
    lane, least = slows[0].lane, median(slow.gap for slow in slows) / 2  # Slight dips excuse no collapse.
    dips = sum(one.lane == lane and one.gap >= least and one.reading in controls for one in links.unexplained)
    total = len(slows) + dips
    ways = sum(comb(tests, n) * comb(len(controls), total - n) for n in range(len(slows), total + 1))
    return dips > 0 and ways / comb(tests + len(controls), total) > _TOO_UNLIKELY
