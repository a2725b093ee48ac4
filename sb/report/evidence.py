"""Write a page of plain text about a rejected node or part of the fabric, for its supplier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np

from sb import __version__
from sb.health.identity import Device
from sb.health.kernel_events import with_readable_time
from sb.report.locator import Locator
from sb.report.telemetry_text import describe_telemetry
from sb.report.vendor_commands import perftest_commands, vendor_commands
from sb.results.findings import Event, Finding, State, worst_first
from sb.results.folder import RunFolder
from sb.results.records import Attempt
from sb.text import duration, natural_key, printable, some
from sb.verdict.load.fleet import Fleet, Series
from sb.verdict.load.record import PART_HISTORY, Record
from sb.verdict.load.visits import Visit
from sb.verdict.outcome import Verdict, name_between

_MOST_LINES = 8
_MOST_NODES = 64
_PEERS = 2

Row = tuple[str, object]
Step = Literal["info", "check", "run"]
Command = Callable[[Sequence[str], Step, str], str]  # It takes the nodes, and for a run the config's entry.


@dataclass
class _Occurrence:
    """This says where and when a finding was seen."""

    finding: Finding
    node: str  # of a group, the member that shows it best
    attempt: Attempt | None = None  # the attempt that shows it best
    unit: str = ""
    adapter: str | None = None  # that measured the value
    times: list[str] = field(default_factory=list)  # at which it was written down


@dataclass(frozen=True)
class EvidencePages:
    folder: RunFolder
    fleet: Fleet
    verdict: Verdict
    record: Record
    locator: Locator
    command: Command

    def of_node(self, node: str) -> str:
        """Return the page, with one entry for each part and all its findings under it."""
        parts: dict[str, tuple[list[Device], list[Finding]]] = {}
        for finding in worst_first(self.verdict.findings[node]):
            if finding.severity in ("reject", "warn"):
                devices = self.locator.devices(node, finding)
                name = devices[0].name if len(devices) == 1 else finding.part
                parts.setdefault(name, (devices, []))[1].append(finding)
        rejected = [name for name, (_, found) in parts.items() if found[0].severity == "reject"]
        untested = [one.reason for one in self.verdict.findings[node] if one.severity == "incomplete"]
        about = [*self._about_the_node(node), ("Rejected", "; ".join(rejected)), ("Untested", untested)]
        sections = [_section(f"{node}: rejected by sb {__version__}", about)]
        for name, (devices, found) in parts.items():
            occurrences = [self._occurrence([node], finding) for finding in found]
            rows = [
                *(row for device in devices for row in self._about_the_device(node, device, len(devices))),
                ("Missing", [place for one in found for place in self.locator.missing(node, one)]),
                *self._about_the_faults(occurrences, devices),
                ("Reproduce", _once(map(self._reproducing, occurrences))),
            ]
            sections.append(_section(f"{found[0].severity}: {name}", rows))
        return self._page(sections)

    def of_group(self, part: str) -> str:
        """Return the page about a rejected switch, rail, path or group."""
        entries: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
        for nodes, finding in self.verdict.fabric:
            if finding.part == part:
                entries[tuple(sorted(nodes, key=natural_key))].append(finding)
        when = _time(self.record.visits[next(iter(entries))[0]][-1])
        sections = [_section(f"{part}: rejected by sb {__version__}", [("When", when)])]
        for members, found in entries.items():
            occurrences = [self._occurrence(members, finding) for finding in worst_first(found)]
            jobs, worst = filter(None, (one.attempt for one in occurrences)), occurrences[0].finding
            rows = [
                ("Nodes", some(members, _MOST_NODES)),
                *self._about_the_faults(occurrences, []),
                ("Reproduce", _once(self.command(one.nodes, "run", one.benchmark) for one in jobs)),
                ("", [""]),
                ("Members", [line for node in members[:_MOST_NODES] for line in self._member(node, part)]),
            ]
            sections.append(_section(f"{worst.severity}: {name_between(members, worst)}", rows))
        return self._page(sections)

    def _about_the_node(self, node: str) -> list[Row]:
        topology, visits = self.locator.topology(node), self.record.visits[node]
        platform = topology.platform
        earlier = [
            f"{_time(one)} {fault.severity or one.state}: {fault.part}, {fault.reason}"
            for one in visits[:-1]
            for fault in one.faults
        ]
        return [
            ("When", _time(visits[-1])),
            ("Machine", " ".join(filter(None, [platform.manufacturer, platform.product]))),
            ("Chassis", f"serial {platform.serial or 'not known (only root can read it)'}"),
            ("Host name", platform.hostname),
            ("Leaf", self.locator.criteria.place_of(node).leaf),
            ("Versions", ", ".join(f"{name} {version}" for name, version in topology.versions.items())),
            ("Earlier", earlier),
        ]

    def _about_the_device(self, node: str, device: Device, among: int) -> list[Row]:
        """Return the rows about a device. If it is one `among` several, it gets a single row."""
        what = _listed(device.name, device.model, device.pci and f"PCI {device.pci}")
        slot = self.locator.slot(node, device.pci)
        if among > 1:
            return [("Part", _listed(what, slot, _identity(device)))]
        nic = next((nic for nic in self.locator.topology(node).nics if nic.name == device.name), None)
        return [
            ("Part", what),
            ("Slot", slot),
            ("Part no.", nic and nic.part_number),
            ("Serial", device.serial),
            ("GUID" if nic else "UUID", device.uuid),
            ("Firmware", device.firmware),
            ("Switch", self.locator.switch_port(node, device)),
        ]

    def _member(self, node: str, part: str) -> Iterator[str]:
        serial, leaf = self.locator.topology(node).platform.serial, self.locator.criteria.place_of(node).leaf
        yield _listed(node, serial and f"chassis {serial}", leaf and f"leaf {leaf}")
        for one in self.locator.adapters_on(node, part):
            slot, port = self.locator.slot(node, one.pci), self.locator.switch_port(node, one)
            yield "  " + _listed(one.name, slot, _identity(one), port and f"to {port}")

    def _about_the_faults(
        self, occurrences: Sequence[_Occurrence], devices: Sequence[Device]
    ) -> Iterator[Row]:
        shown: list[Attempt] = []
        for one in occurrences:
            yield "", [""]
            yield from _about_the_fault(one, devices)
            if one.attempt and one.attempt not in shown:
                shown.append(one.attempt)
                yield (
                    "Sampled",
                    describe_telemetry(self.folder, one.node, one.attempt, [gpu.name for gpu in devices]),
                )
                tail = (one.attempt.log_tail or [])[-_MOST_LINES:]
                yield "Log", [*filter(None, [one.attempt.log]), *tail]
        yield "", [""]
        yield "Action", _once(one.finding.action for one in occurrences)
        yield "Without sb", _once(line for one in occurrences for line in self._without_sb(one, devices))

    def _without_sb(self, seen: _Occurrence, devices: Sequence[Device]) -> Iterator[str]:
        device = devices[0] if len(devices) == 1 else None
        if seen.attempt and (adapter := device.name if device else seen.adapter):
            yield from perftest_commands(self.folder, seen.attempt, seen.node, adapter)
        yield from vendor_commands(seen.finding, device, self.locator.topology(seen.node), seen.attempt)

    def _reproducing(self, seen: _Occurrence) -> str:
        if seen.attempt:
            return self.command(seen.attempt.nodes, "run", seen.attempt.benchmark)
        if seen.finding.check == PART_HISTORY:
            return self.command([seen.node], "info", "")
        # A passive check may take what it expects from peers, and finds nothing without them.
        peers = (name for name in self.locator.peers(seen.node) if self._states[name] != "reject")
        wanted = _PEERS * (seen.finding.expected is not None)
        return self.command([seen.node, *islice(peers, wanted)], "check", "")

    @cached_property
    def _states(self) -> dict[str, State]:
        return self.verdict.states

    @cached_property
    def _series(self) -> dict[str | None, Series]:
        names = ((one, (one.name, *map(one.full_name, range(len(one.slots))))) for one in self.fleet.series())
        return {name: series for series, own in names for name in own}

    @cached_property
    def _events(self) -> dict[str, list[Event]]:
        events = defaultdict(list)
        for event in self.fleet.events:
            events[event.node].append(event)
        return events

    @cached_property
    def _attempts(self) -> dict[str, list[Attempt]]:
        attempts = defaultdict(list)
        for attempt in self.fleet.attempts:
            for node in attempt.nodes:
                attempts[node].append(attempt)
        return attempts

    def _occurrence(self, nodes: Sequence[str], finding: Finding) -> _Occurrence:
        fleet, series = self.fleet, self._series.get(finding.metric)
        samples = series.samples if series else None
        if series and samples and samples.attempts is not None and isinstance(finding.value, float):
            own = np.isin(samples.cells // len(series.slots), [fleet.rows[node] for node in nodes])
            if own.any():
                nearest = np.nanargmin(np.where(own, np.abs(samples.values - finding.value), np.inf))
                row, column = divmod(int(samples.cells[nearest]), len(series.slots))
                attempt, adapter = (
                    fleet.attempts[samples.attempts[nearest]],
                    series.adapters.get((row, column)),
                )
                return _Occurrence(finding, fleet.nodes[row], attempt, series.unit, adapter)
        events = [one for node in nodes for one in self._events[node] if one.finding.fault == finding.fault]
        seen, entry = {(one.job, one.attempt) for one in events}, (finding.metric or "").partition("/")[0]
        joined = (
            (node, one)
            for node in nodes
            for one in self._attempts[node]
            if one.benchmark == entry or (one.job, one.attempt) in seen
        )
        best = max(joined, key=lambda two: (two[1].is_fault, two[1].failed, -len(two[1].nodes)), default=None)
        node, attempt = best or (nodes[0], None)
        return _Occurrence(finding, node, attempt, times=sorted({one.time for one in events if one.time}))

    def _page(self, sections: Sequence[str]) -> str:
        where = (
            'Run the commands under "Without sb" as root on the node, or for a group on one of its nodes.\n'
            f'Run those under "Reproduce" in the folder {self.folder.path.resolve().name}.\n'
        )
        return printable("\n".join([*sections, where]))


def _section(title: str, rows: Sequence[Row]) -> str:
    """Format the rows. Text from a node never begins a line, where it would look like a row of sb's."""
    lines = [title, "-" * len(title)]
    for name, value in rows:
        listed = value if isinstance(value, list) else [] if value in (None, "") else [value]
        lines += [f"{name if number == 0 else '':<11}{line}" for number, line in enumerate(listed)]
    flat = [" ".join(line.splitlines()).rstrip() for line in lines]
    return "\n".join([*flat[:2], "\n".join(flat[2:]).strip("\n")]) + "\n"


def _listed(*facts: str | None) -> str:
    return ", ".join(filter(None, facts))


def _once(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, lines)))


def _identity(device: Device) -> str | None:
    return f"serial {device.serial}" if device.serial else device.uuid


def _time(visit: Visit) -> str:
    return _time_of_day(visit.ended) if visit.ended else "In an interrupted run of sb accept,"


def _time_of_day(time: str) -> str:
    return f"{time[:19].replace('T', ' ')} UTC"


def _about_the_fault(seen: _Occurrence, devices: Sequence[Device]) -> Iterator[Row]:
    finding, attempt = seen.finding, seen.attempt
    where = f"{finding.part}: " if len(devices) == 1 and finding.part != devices[0].name else ""
    yield "Fault" if finding.severity == "reject" else "Warning", where + finding.reason
    yield "Metric", finding.metric
    is_count = finding.metric is None and finding.expected is None and isinstance(finding.value, int | float)
    measured = "Count" if is_count and finding.evidence else "Measured"
    for name, value in ((measured, finding.value), ("Expected", finding.expected)):
        yield name, f"{value:,.6g} {seen.unit}".strip() if isinstance(value, float) else value
    yield "Evidence", list(map(with_readable_time, finding.evidence[:_MOST_LINES]))
    yield "Seen", ", and last ".join(_once(map(_time_of_day, [*seen.times[:1], *seen.times[-1:]])))
    if attempt:
        others = some((node for node in attempt.nodes if node != seen.node), 4)
        job = f"{attempt.label} on {seen.node}" + f" with {others}" * bool(others)
        yield "Job", f"{job}, from {_time_of_day(attempt.started)} for {duration(attempt.seconds)}"
