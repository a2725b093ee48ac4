"""A page of plain text about a rejected node or part of the fabric, with what its supplier will ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from sb import __version__
from sb.health.identity import parts_of
from sb.node.topology import Topology
from sb.results.findings import Finding, worst_first
from sb.results.records import Attempt
from sb.text import natural_key, printable, some
from sb.verdict.load.fleet import Fleet, Series
from sb.verdict.load.visits import PART_HISTORY, Record, Visit
from sb.verdict.outcome import Verdict

_MOST_LINES = 8
_MOST_NODES = 64
_PEERS = 2

Row = tuple[str, object]
Step = Literal["info", "check", "run"]
Command = Callable[[Sequence[str], Step, str], str]  # It takes the nodes, and for a run the config's entry.


@dataclass(frozen=True)
class Dossier:
    folder: Path
    fleet: Fleet
    verdict: Verdict
    record: Record
    command: Command

    def of_node(self, node: str) -> str:
        topology = self.fleet.topologies.get(node)
        about = _about_the_node(topology, self.record.visits[node])
        sections = [_section(f"{node}: rejected by sb {__version__}", about)]
        for finding in worst_first(self.verdict.findings[node]):
            if finding.severity in ("reject", "warn"):
                witness, unit = self._witness([node], finding)
                if witness:
                    command = self.command(witness.nodes, "run", witness.benchmark)
                elif finding.check == PART_HISTORY:
                    command = self.command([node], "info", "")
                else:
                    command = self.command([node, *self._peers_behind(finding, node)], "check", "")
                rows = [*_about_the_fault(finding, topology, witness, unit), ("Reproduce", command)]
                sections.append(_section(f"{finding.severity}: {finding.part}", rows))
        return self._page(sections)

    def of_group(self, part: str) -> str:
        """Return the page about a rejected switch, rail, path or group."""
        found = [(nodes, one) for nodes, one in self.verdict.fabric if one.part == part]
        when = _time(self.record.visits[found[0][0][0]][-1])
        sections = [_section(f"{part}: rejected by sb {__version__}", [("When", when)])]
        for nodes, finding in found:
            witness, unit = self._witness(nodes, finding)
            rows = [
                ("Nodes", some(sorted(nodes, key=natural_key), _MOST_NODES)),
                *_about_the_fault(finding, None, witness, unit),
                ("Reproduce", witness and self.command(witness.nodes, "run", witness.benchmark)),
            ]
            sections.append(_section(f"{finding.severity}: {part}", rows))
        return self._page(sections)

    @cached_property
    def _series(self) -> dict[str | None, Series]:
        names = ((one, (one.name, *map(one.full_name, range(len(one.slots))))) for one in self.fleet.series())
        return {name: series for series, own in names for name in own}

    def _witness(self, nodes: Sequence[str], finding: Finding) -> tuple[Attempt | None, str]:
        """Return the attempt that shows the fault best, and the unit of the finding's values."""
        fleet, series = self.fleet, self._series.get(finding.metric)
        if (
            series
            and series.samples
            and series.samples.attempts is not None
            and isinstance(finding.value, float)
        ):
            own = np.isin(series.samples.cells // len(series.slots), [fleet.rows[node] for node in nodes])
            nearest = np.where(own, np.abs(series.samples.values - finding.value), np.inf).argmin()
            return fleet.attempts[series.samples.attempts[nearest]], series.unit
        seen = {
            (one.job, one.attempt)
            for one in fleet.events
            if one.node in nodes and one.finding.fault == finding.fault
        }
        entry, members = (finding.metric or "").partition("/")[0], set(nodes)
        attempts = (one for one in fleet.attempts if one.benchmark == entry or (one.job, one.attempt) in seen)
        joined = [one for one in attempts if not members.isdisjoint(one.nodes)]
        return max(joined, key=lambda one: (one.is_fault, one.failed, -len(one.nodes)), default=None), ""

    def _peers_behind(self, finding: Finding, node: str) -> list[str]:
        """A passive check may take what it expects from like nodes, and finds nothing without them."""
        fleet, states = self.fleet, self.verdict.states
        alike = (fleet.nodes[row] for row in fleet.cohorts[fleet.hardware[fleet.rows[node]]])
        return list(
            islice(
                (name for name in alike if states[name] != "reject"), _PEERS * (finding.expected is not None)
            )
        )

    def _page(self, sections: Sequence[str]) -> str:
        return printable(
            "\n".join([*sections, f"Run the commands in the folder {self.folder.resolve().name}.\n"])
        )


def _section(title: str, rows: Sequence[Row]) -> str:
    lines = [title, "-" * len(title)]
    for name, value in rows:
        listed = value if isinstance(value, list) else [] if value in (None, "") else [value]
        lines += [f"{name if number == 0 else '':<11}{line}" for number, line in enumerate(listed)]
    return "\n".join(lines) + "\n"


def _about_the_node(topology: Topology | None, visits: Sequence[Visit]) -> list[Row]:
    platform, versions = (topology or Topology()).platform, (topology or Topology()).versions
    earlier = [
        f"{_time(one)} {fault.severity or one.state}: {fault.part}, {fault.reason}"
        for one in visits[:-1]
        for fault in one.faults
    ]
    return [
        ("When", _time(visits[-1])),
        ("Machine", " ".join(filter(None, [platform.manufacturer, platform.product]))),
        ("Host name", platform.hostname),
        ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("Earlier", earlier),
    ]


def _time(visit: Visit) -> str:
    return f"{visit.ended[:16].replace('T', ' ')} UTC" if visit.ended else "In a sitting that was cut off,"


def _about_the_fault(
    finding: Finding, topology: Topology | None, witness: Attempt | None, unit: str
) -> Iterator[Row]:
    yield "Fault", finding.reason
    for part in parts_of(finding, topology):
        yield "Part", ", ".join(filter(None, [part.name, part.model, part.pci and f"PCI {part.pci}"]))
        yield from (("Serial", part.serial), ("UUID", part.uuid), ("Firmware", part.firmware))
    yield "Metric", finding.metric
    is_count = finding.metric is None and finding.expected is None and isinstance(finding.value, int | float)
    measured = "Count" if is_count and finding.evidence else "Measured"
    for name, value in ((measured, finding.value), ("Expected", finding.expected)):
        yield name, f"{value:,.6g} {unit}".strip() if isinstance(value, float) else value
    yield "Evidence", finding.evidence[:_MOST_LINES]
    yield "Log", [*filter(None, [witness.log]), *(witness.log_tail or [])[-_MOST_LINES:]] if witness else None
    yield "Action", finding.action
