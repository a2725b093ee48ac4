"""Name the parts of the fabric that `blame` finds, and tell which nodes they cut off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sb.results.parts import Part
from sb.verdict.blame.pair_table import Culprit, Groups
from sb.verdict.settings.criteria import Criteria, Place

_THE_REST = Part("groups")


def fabric_part(culprit: Culprit, place: Place, rail: str | None) -> Part:
    """Return the part, by the place of one of its nodes and that node's adapter on the rail."""
    if culprit == "switch" or culprit == "uplinks":
        switch = place.switches.get(rail or "")  # Each rail may have a switch of its own.
        return Part(culprit, (switch or str(place.leaf),), None if switch else rail)
    return Part(culprit if culprit == "spine" or culprit == "groups" else "path", rail=rail)


def pieces(
    leaves_of: Sequence[str], groups: Groups, nodes: Sequence[str], criteria: Criteria
) -> dict[str, Part]:
    """Return the piece of the fabric to which each node is confined: its leaf, or its group."""
    found = {node: Part("uplinks", (str(criteria.place_of(node).leaf),)) for node in leaves_of}
    for number, group in enumerate(groups):
        found |= {nodes[row]: Part("groups", (nodes[group[0]],)) if number else _THE_REST for row in group}
    return found


def confine(known: dict[str, Part], found: Mapping[str, Part]) -> None:
    """Add the pieces of another fault. Its largest group frees no node that is already cut off."""
    known |= {node: piece for node, piece in found.items() if piece != _THE_REST or node not in known}
