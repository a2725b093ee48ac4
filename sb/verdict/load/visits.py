"""A visit is one pass of a node through the acceptance. A recheck or a replaced part begins a new one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sb.health.identity import Device
from sb.results.findings import Finding, Severity, State
from sb.results.records import Attempt


@dataclass
class Fault:
    part: str
    check: str
    reason: str
    serials: list[str]  # of the parts that it names
    severity: Severity | None = None  # if not given, that of its visit


@dataclass
class Visit:
    since: int = 0  # the attempts before it in jobs.jsonl
    ended: str = ""
    state: State | None = None  # none until a verdict was reached
    serials: dict[str, str] = field(default_factory=dict)  # by part
    faults: list[Fault] = field(default_factory=list)
    by_fabric: bool = False  # a fault between nodes involved it
    unhealthy: list[Finding] = field(default_factory=list)  # the passive findings that rejected it
    inherited: list[Finding] | None = None  # those among them that it arrived with
    events: int = 0  # the lines before it in findings.jsonl
    uuids: dict[str, str] = field(default_factory=dict)  # by part
    health: list[Finding] = field(default_factory=list)  # all passive findings of the latest invocation
    warned: list[str] = field(default_factory=list)  # the entries that a recheck is to measure again
    failed: list[str] = field(default_factory=list)  # the entries that showed why it did not pass
    again: dict[str, int] = field(default_factory=dict)  # by entry, the attempts before it was measured again
    # By PCI address, since a lost GPU gives up its number to the next. An empty slot keeps its last serial.
    addresses: dict[str, str] = field(default_factory=dict)
    boot_id: str | None = None  # when it arrived
    log_end: float | None = None  # the stamp of its kernel log's last line when it arrived

    @property
    def arrived_with(self) -> list[Finding]:
        return self.unhealthy if self.inherited is None else self.inherited

    def counts(self, attempt: Attempt, line: int) -> bool:
        return line >= self.since and (attempt.is_fault or line >= self.again.get(attempt.benchmark, 0))

    def rejections(self) -> list[Fault]:
        return [fault for fault in self.faults if (fault.severity or self.state) == "reject"]

    def serial_of(self, part: Device) -> str | None:
        """Return the part's serial or UUID. It keeps what it was known by, even if that is unread today."""
        known = self.serials.get(part.name)
        is_same = part.uuid and (
            part.uuid == known or (not part.serial and part.uuid == self.uuids.get(part.name))
        )
        return known if is_same else part.serial or part.uuid or known

    def serials_for(self, finding: Finding, named: Iterable[str | None]) -> list[str]:
        """Return the `named` serials of a finding, or else that of the part that was last at its address."""
        return list(filter(None, named)) or list(filter(None, [self.addresses.get(finding.pci or "")]))

    def knows(self, serial: str) -> bool:
        return serial in self.serials.values() or serial in self.addresses.values()

    def has_parts_of(self, serials: Mapping[str, str]) -> bool:
        """Tell whether no part was replaced. One that is unread, or has moved in the node, was not."""
        return all(self.knows(serial) for part, serial in serials.items() if part in self.serials)

    def has_replaced(self, serial: str, before: Visit) -> bool:
        """Tell whether a new part has that one's address, or its name at a new address.

        A name alone shows nothing, since a GPU or a disk that is lost gives up its name to the next.
        """
        names = {part for part, known in before.serials.items() if known == serial}
        slots = {address for address, known in before.addresses.items() if known == serial}
        in_other_slots = {self.addresses.get(address) for address in before.addresses.keys() - slots}
        named = {self.serials.get(part) for part in names} - in_other_slots
        successors = {*map(self.addresses.get, slots), *named}
        return serial not in self.serials.values() and any(
            one and not before.knows(one) for one in successors
        )

    def is_still(self, old: Finding, one: Finding, boot_id: str | None) -> bool:
        """Tell whether `one` is the `old` error that it arrived with, and not the same error again."""
        is_alike = (one.part, one.reason) == (old.part, old.reason)
        if not (is_alike and old.evidence):
            return is_alike
        gained = float(one.value or 0) - float(old.value or 0)
        has_wrapped = gained < 0 and boot_id is not None and boot_id == self.boot_id
        return has_wrapped or (gained <= 0 and not set(old.evidence).isdisjoint(one.evidence))


def replacements(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str, str, str]]:
    """Yield each visit that found another part in a slot, with its name and the old and the new serial."""
    by_name: dict[str, str] = {}
    by_address: dict[str, str] = {}
    for visit in visits:
        addresses = {serial: address for address, serial in visit.addresses.items()}
        for part, serial in visit.serials.items():
            was = by_address.get(addresses.get(serial, "")) or by_name.get(part, serial)
            # Disks without an address of their own may exchange their names at a boot.
            if was != serial and (serial in addresses or serial not in by_name.values()):
                yield visit, part, was, serial
        by_name |= visit.serials
        by_address |= visit.addresses
