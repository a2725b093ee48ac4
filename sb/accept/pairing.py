"""Whom to pair next: everyone twice, then only those in doubt, each with a partner known to be good."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import combinations

from sb.accept.chance import excused_lanes, wanted_as_controls
from sb.accept.links import WITNESSES, Links
from sb.benchmarks.patterns import Group

_SCREENS = 2
_CHASES = 10  # pair tests that a node takes in all, while a fault that came and went is looked for


def next_round(links: Links, nodes: Sequence[str], awaited: Container[str], *, follows: bool) -> list[Group]:
    """Disjoint pairs; none once there is nothing left to learn.

    Nodes that are `awaited` by a later check are the last to be asked to help. A check that `follows` another
    starts no round only to give a few nodes their second partner.
    """
    shuffled = list(nodes)
    random.Random(len(links.readings) + follows).shuffle(shuffled)  # Neighbours by name often share a fault.
    shuffled.sort(key=lambda node: node in awaited)
    table = _Table(links, shuffled)
    sightings, excused, controls = links.sightings(), excused_lanes(links), wanted_as_controls(links)
    doubted = {*links.unsound, *(node for slow in links.unexplained for node in slow.reading.nodes)}
    table.trusted = {node for node in nodes if node in links.partners} - doubted - links.suspects
    for node in shuffled:
        if any(len(links.witnesses(node, lane)) < WITNESSES for lane in links.unsound.get(node, ())):
            table.seat_with_trusted(node)
            if table.trusted <= {*links.partners[node]}:  # One that dipped once can still clear it.
                table.seat_with(
                    node, (one for one in shuffled if one in doubted and one not in links.unsound)
                )
    for slow in links.unexplained:
        one, other = slow.reading.nodes
        if links.partners[one].count(other) == 1:
            table.seat(one, other)
    unsure = [
        node
        for (node, lane), slows in sightings.items()
        if len({slow.other(node) for slow in slows}) < WITNESSES or (node, lane) in excused
    ]
    for node in (*unsure, *sorted(links.suspects - doubted)):
        if len(links.partners.get(node, ())) < _CHASES:
            table.seat_with_trusted(node)
    twice = sum(len(set(met)) >= _SCREENS for met in links.partners.values())
    is_screened = follows and 4 * twice > len(links.partners)
    _screen(table, links, [node for node in shuffled if not (is_screened and node in links.partners)])
    table.pair_again([node for node in shuffled if node in controls])
    return table.pairs


def _screen(table: _Table, links: Links, nodes: Sequence[str]) -> None:
    """First within a leaf, which tells a node from its uplinks; then across, which tests those."""
    usable = {links.nodes[node].leaf for node in table.trusted} - links.uplinks.keys() - links.islands
    have_left = {
        node
        for node, met in links.partners.items()
        if any(links.crosses((node, other)) and other not in links.unsound for other in met)
    }
    leavers = Counter(links.nodes[node].leaf for node in have_left & table.trusted)
    by_leaf, outward, short = defaultdict(list), [], []
    for node in nodes:
        leaf, met = links.nodes[node].leaf, links.partners.get(node, ())
        # One that has been busy as a witness need not cross, if its neighbours have.
        is_excused = node in have_left or (len(met) >= WITNESSES and leavers[leaf] >= _SCREENS)
        if not met:
            by_leaf[leaf].append(node)
        elif node in table.trusted and len(usable) > 1 and leaf in usable and not is_excused:
            outward.append(node)
        if len(set(met)) < _SCREENS:
            short.append(node)
    for members in by_leaf.values():
        table.pair_off(members)
    for members in by_leaf.values():  # An odd one out does best with a partner that is known to be good.
        table.seat_with_trusted(members[-1])
    table.pair_off(outward, links.crosses)
    for node in outward:
        table.seat_with(node, (other for other in nodes if other in table.trusted), links.crosses)
    table.pair_off(short)
    for node in short:
        table.seat_with_trusted(node)
        table.seat_with(node, nodes)


class _Table:
    def __init__(self, links: Links, nodes: Sequence[str]) -> None:
        self.pairs: list[Group] = []
        self.trusted: set[str] = set()
        self._links, self._free = links, dict.fromkeys(nodes)
        self._by_leaf = defaultdict(list)
        for node in nodes:
            self._by_leaf[links.nodes[node].leaf].append(node)

    def seat(self, one: str, other: str) -> None:
        if one in self._free and other in self._free:
            self.pairs.append((one, other))
            del self._free[one], self._free[other]

    def seat_with(self, node: str, candidates: Iterable[str], fit: Callable[[Group], bool] = all) -> None:
        if node in self._free:
            met = {node, *self._links.partners.get(node, ())}
            fitting = (one for one in candidates if one in self._free and one not in met and fit((node, one)))
            if other := next((one for one in fitting if not self._links.leaves_an_island((node, one))), None):
                self.seat(node, other)

    def seat_with_trusted(self, node: str) -> None:
        links = self._links
        self.seat_with(node, (one for one in self._by_leaf[links.nodes[node].leaf] if one in self.trusted))
        afar = (
            one for one in self._free if one in self.trusted and links.nodes[one].leaf not in links.uplinks
        )
        self.seat_with(node, afar if links.nodes[node].leaf not in links.uplinks else ())

    def pair_off(self, nodes: Sequence[str], fit: Callable[[Group], bool] = all) -> None:
        waiting: list[str] = []
        for node in (node for node in nodes if node in self._free):
            self.seat_with(node, waiting, fit)
            waiting = [one for one in (*waiting, node) if one in self._free]

    def pair_again(self, nodes: Sequence[str]) -> None:
        """Whether or not they have met."""
        for pair in combinations(nodes, 2):
            if not self._links.leaves_an_island(pair):
                self.seat(*pair)
