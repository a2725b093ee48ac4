"""A finding says what is wrong with a node, in the format of verdict.json."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sb.errors import Exit

State = Literal["accept", "warn", "reject", "incomplete"]
Severity = Literal["reject", "incomplete", "warn", "info"]
"""A severity is the state that a finding gives its node. `incomplete` means a required check was not made."""

SEVERITIES: tuple[Severity, ...] = ("reject", "incomplete", "warn", "info")
CONTACT, REBOOT = "contact", "reboot"  # the checks of a node's interruptions
# A finding with this check names the adapter on which a rank failed. Its value is the `:n` of that rail.
FAILED_RAIL = "failed-rail"


@dataclass(frozen=True)
class Finding:
    part: str  # "GPU 3", "mlx5_2 port 1", "PCI 0000:41:00.0", "node"
    severity: Severity
    check: str  # the rule that found it, such as "ecc" or "xid"
    reason: str
    action: str
    value: int | float | str | None = None
    expected: int | float | str | None = None
    metric: str | None = None  # SuperBench's full name, where a metric shows it
    pci: str | None = None
    evidence: list[str] = field(default_factory=list)  # log lines

    @property
    def fault(self) -> tuple[str, ...]:
        """Return a key that stays the same each time one fault is seen, while its count and log grow."""
        return self.part, self.check, *self.evidence[:1]


@dataclass(frozen=True)
class Event:
    """An event is a finding that was written to findings.jsonl when it was seen."""

    job: str  # empty if none was running
    attempt: int
    node: str
    finding: Finding
    time: str | None = None  # For a reboot, this is when contact was lost.

    @property
    def is_interruption(self) -> bool:
        return self.finding.check in (CONTACT, REBOOT) and self.time is not None

    @property
    def is_loss_of_contact(self) -> bool:
        return self.finding.check == CONTACT and self.finding.severity != "info"


def without_explained_losses(events: Sequence[Event]) -> list[Event]:
    """Leave out each loss of contact that a reboot or a harmless cause explains."""
    explained = {(one.node, one.time) for one in events if one.is_interruption and not one.is_loss_of_contact}
    return [one for one in events if not (one.is_loss_of_contact and (one.node, one.time) in explained)]


def state_of(findings: Iterable[Finding]) -> State:
    found = {finding.severity for finding in findings}
    for state in ("reject", "incomplete", "warn"):
        if state in found:
            return state
    return "accept"


def rank(finding: Finding) -> int:
    """Return a key that sorts the most severe finding first."""
    return SEVERITIES.index(finding.severity)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=rank)


def with_their_nodes(findings: Mapping[str, Sequence[Finding]]) -> list[tuple[Finding, list[str]]]:
    """Return each distinct finding once, with the nodes that have it."""
    alike: dict[tuple[str, str, str], tuple[Finding, list[str]]] = {}
    for node, found in findings.items():
        for finding in found:
            _, nodes = alike.setdefault((finding.severity, finding.part, finding.reason), (finding, []))
            if nodes[-1:] != [node]:
                nodes.append(node)
    return list(alike.values())


def exit_code(findings: Iterable[Finding]) -> Exit:
    return exit_code_of(state_of(findings))


def exit_code_of(state: State) -> Exit:
    return {"reject": Exit.FAILED, "incomplete": Exit.INCOMPLETE}.get(state, Exit.OK)
