"""Follow a node's parts over its visits. A part is gone only once a new one has taken its place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sb.health.identity import Device, parts_among
from sb.results.findings import Finding
from sb.verdict.load.visits import Visit


@dataclass(frozen=True)
class Replacement:
    visit: int  # that found it
    old: Device
    new: Device


def fitted(visits: Sequence[Visit]) -> list[Device]:
    """Return the parts that the node has after these visits, with those that are lost or unread."""
    return _follow(visits)[0]


def fitted_serials(visits: Sequence[Visit]) -> set[str | None]:
    return {part.serial for part in fitted(visits)}


def replacements(visits: Sequence[Visit]) -> list[Replacement]:
    return _follow(visits)[1]


def removed(visits: Sequence[Visit], since: int) -> list[Device]:
    """Return the parts that were replaced after that visit."""
    serials = fitted_serials(visits)
    return [part for part in fitted(visits[: since + 1]) if part.serial not in serials]


def has_same_parts(visits: Sequence[Visit], since: int) -> bool:
    return not removed(visits, since)


def first_seen(earlier: Sequence[Visit], visit: Visit) -> list[Device]:
    """Return the devices at addresses where none was known, such as those that were dead on arrival."""
    known = fitted(earlier)
    serials, addresses = {part.serial for part in known}, {part.pci for part in known}
    return [
        part
        for part in visit.parts
        if part.own_address not in {None, *addresses} and part.serial not in serials
    ]


def serials_named(finding: Finding, visits: Sequence[Visit]) -> list[str]:
    """Return the serials of the parts that a finding of the last visit is about, even if they are lost."""
    named = parts_among(finding, visits[-1].parts) or parts_among(finding, fitted(visits))
    return [part.serial for part in named if part.serial]


def serials_by_uuid(visits: Iterable[Visit]) -> dict[str, str]:
    """Return what each part has been known by, which is its UUID if its serial was unread at first."""
    return {
        visit.uuids.get(part, serial): serial for visit in visits for part, serial in visit.serials.items()
    }


def serial_of(part: Device, last: Visit, by_uuid: Mapping[str, str]) -> str | None:
    """Return the part's serial or UUID. It keeps what it was known by, whatever can be read today."""
    known = by_uuid.get(part.uuid or "")
    if known and (known == part.uuid or not part.serial):
        return known
    return part.serial or part.uuid or last.serials.get(part.name)


def _follow(visits: Sequence[Visit]) -> tuple[list[Device], list[Replacement]]:
    parts, replaced = list[Device](), list[Replacement]()
    for number, visit in enumerate(visits):
        present, serials = visit.parts, set(visit.serials.values())
        pairs = list(_successors(parts, present))
        replaced += [Replacement(number, old, new) for old, new in pairs]
        settled = serials.union(old.serial for old, _ in pairs)
        parts = [*present, *(part for part in parts if part.serial not in settled)]
    return parts, replaced


def _successors(before: Sequence[Device], now: Sequence[Device]) -> Iterator[tuple[Device, Device]]:
    """Pair each new part with the missing one that had its address, or else its name.

    A GPU or a disk that is lost gives up its name to the next, so a name counts only at a new address.
    """
    known, present = ({part.serial for part in parts} for parts in (before, now))
    missing, addresses = [part for part in before if part.serial not in present], {one.pci for one in before}
    for new in (part for part in now if missing and part.serial not in known):
        there = [old for old in missing if old.pci == new.pci] if new.pci else []
        candidates = there or ([] if new.pci and new.pci in addresses else missing)
        if found := [old for old in candidates if old.name == new.name] or there:
            missing.remove(found[0])
            yield found[0], new
