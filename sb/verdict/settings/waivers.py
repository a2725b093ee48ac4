"""A waiver accepts a known fault. The fault stays in the verdict, as a warning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from sb.health.identity import is_about
from sb.health.nics import counted_adapters
from sb.node.fabric import own_adapters
from sb.node.topology import Topology
from sb.plan.document import Problem, load_document
from sb.results.findings import Finding
from sb.text import user_path
from sb.verdict.settings.reading import read_settings

_OF_A_PORT = ("port-state", "port-rate")

Covered = dict[tuple[str, str], dict[str, str]]  # what was found, by node and part, and then by check


@dataclass(frozen=True)
class Waiver:
    reason: str = ""
    node: str | None = None
    part: str | None = None
    check: str | None = None
    until: str | None = None  # its last day

    def has_expired(self, day: date) -> bool:
        return self.until is not None and date.fromisoformat(self.until) < day

    def covers(self, nodes: Sequence[str], finding: Finding) -> bool:
        """Tell whether it covers the finding. An `incomplete` one is covered only if its check is named."""
        return (
            (self.node is None or all(fnmatchcase(node, self.node) for node in nodes))
            and (self.part is None or f"{finding.part} ".lower().startswith(f"{self.part} ".lower()))
            and (self.check == finding.check or (self.check is None and finding.severity != "incomplete"))
        )

    def __str__(self) -> str:
        return " ".join(filter(None, [self.node, self.part, self.check])) or "everything"


@dataclass(frozen=True)
class _File:
    waivers: tuple[Waiver, ...] = ()


@dataclass
class Waivers:
    listed: Sequence[Waiver]
    day: date
    used: dict[Waiver, Covered] = field(default_factory=dict)

    def covering(self, nodes: Sequence[str], finding: Finding) -> Waiver | None:
        """Return the waiver in force for the finding, if any. `nodes` are all that the finding is about."""
        valid = (one for one in self.listed if finding.severity != "info" and not one.has_expired(self.day))
        return next((one for one in valid if one.covers(nodes, finding)), None)

    def apply(self, nodes: Sequence[str], finding: Finding) -> Finding:
        if not (self.listed and (waiver := self.covering(nodes, finding))):
            return finding
        until = f" until {waiver.until}" if waiver.until else ""
        excuse = f"; waived{until}: {waiver.reason}"
        reason = finding.reason.removesuffix(excuse)
        covered = self.used.setdefault(waiver, {})
        for node in nodes:
            covered.setdefault((node, finding.part), {})[finding.check] = reason
        return replace(finding, severity="warn", reason=reason + excuse)

    def without_counts_of_waived_ports(
        self, node: str, topology: Topology, findings: list[Finding]
    ) -> list[Finding]:
        """Remove the finding about too few ports if the ports that are down or slow are all waived."""
        waived = [one for one in findings if one.check in _OF_A_PORT and self.covering([node], one)]

        def is_explained(one: Finding) -> bool:
            if not (
                one.check == "nic-count" and isinstance(one.value, int) and isinstance(one.expected, int)
            ):
                return False
            counted = counted_adapters(topology, one.expected)
            ports = {port.part for port in waived if any(is_about(port, nic.name) for nic in counted)}
            is_of_ports = one.value < len(own_adapters(topology))  # and not of adapters that are gone
            return is_of_ports and one.expected - one.value <= len(ports)

        return [one for one in findings if not is_explained(one)] if waived else findings

    def notes(self) -> Iterator[str]:
        for waiver in self.listed:
            if waiver.has_expired(self.day):
                yield f"The waiver for {waiver} expired after {waiver.until}, and was not applied."
            elif waiver not in self.used:
                yield f"The waiver for {waiver} matches no finding."


def load_waivers(path: Path | None) -> tuple[Waiver, ...]:
    if path is None:
        return ()
    document = load_document(user_path(path), "waivers file")
    listed = read_settings(document, _File).waivers
    for index, waiver in enumerate(listed):
        if not waiver.reason.strip():
            document.problems.append(
                Problem(("waivers", index), "needs a `reason`, which the report shows to whoever signs it")
            )
        document.problems.extend(
            Problem(("waivers", index, key), "is empty; give a value, or remove it")
            for key in ("node", "part", "check", "until")
            if getattr(waiver, key) == ""
        )
        try:
            date.fromisoformat(waiver.until or date.max.isoformat())
        except ValueError:
            document.problems.append(
                Problem(("waivers", index, "until"), "is not a date; write it as 2027-03-31")
            )
    document.refuse_any_problem()
    return listed
