"""Judges a kernel log: one finding for each part and kind of message, by the rules in health/kernel.yaml."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from sb.analysis.kernel_events import Event, looks_like_a_kernel_log, read_events
from sb.node.topology import Topology
from sb.results.findings import Finding, Severity, worst_first
from sb.text import natural_key, some

__all__ = ["KernelRules", "judge_log", "looks_like_a_kernel_log"]

_EVIDENCE_LINES = 5
_EVIDENCE_WIDTH = 400
_MOST_NAMES = 64
_BRIDGE = "0604"


@dataclass(frozen=True)
class Rule:
    meaning: str = "an error that the rules do not describe"
    action: str = "Read the log's lines, and retest."
    cause: Literal["hardware", "application", "context"] = "hardware"
    severity: Severity | None = None  # unless given: warn for the hardware, info for the others
    fatal_word_decides: bool = False  # a line that calls itself fatal rejects
    at_least: int = 1  # fewer are no finding
    reject_at: int = 0  # this many reject; 0 is never


@dataclass(frozen=True)
class Messages:
    """Fields and not a map, so that a misspelt name in a site's file is reported."""

    fallen_off_bus: Rule = Rule()
    gpu_init_failed: Rule = Rule()
    aer_correctable: Rule = Rule()
    aer_nonfatal: Rule = Rule()
    aer_fatal: Rule = Rule()
    pcie_narrow: Rule = Rule()
    pcie_slow: Rule = Rule()
    mlx5_slot_power: Rule = Rule()
    mlx5_hot_module: Rule = Rule()
    mlx5_cable_error: Rule = Rule()
    mlx5_health: Rule = Rule()
    mlx5_overheated: Rule = Rule()
    mlx5_access_reg: Rule = Rule()
    lost_carrier: Rule = Rule()
    link_down: Rule = Rule()
    amdgpu_correctable: Rule = Rule()
    amdgpu_uncorrectable: Rule = Rule()
    amdgpu_ring_timeout: Rule = Rule()
    amdgpu_reset: Rule = Rule()
    amdgpu_reset_failed: Rule = Rule()
    amdgpu_page_fault: Rule = Rule()
    memory_correctable: Rule = Rule()
    memory_uncorrectable: Rule = Rule()
    machine_check: Rule = Rule()
    machine_check_uncorrected: Rule = Rule()


@dataclass(frozen=True)
class KernelRules:
    xid: dict[str, Rule] = field(default_factory=dict)
    sxid: dict[str, Rule] = field(default_factory=dict)
    unknown_xid: Rule = Rule()
    unknown_sxid: Rule = Rule()
    messages: Messages = Messages()


# By the first word of an event's kind: the finding's check, and what sort of part it is about.
_FAMILIES = {
    "xid": ("xid", "GPU"),
    "sxid": ("sxid", "NVSwitch"),
    "fallen": ("gpu-lost", "GPU"),
    "gpu": ("gpu-init", "GPU"),
    "aer": ("aer", "PCI"),
    "pcie": ("pcie-link", "PCI"),
    "mlx5": ("mlx5", "NIC"),
    "lost": ("link-flap", "NIC"),
    "link": ("link-flap", "NIC"),
    "amdgpu": ("amdgpu", "GPU"),
    "memory": ("host-memory", "memory"),
    "machine": ("machine-check", "node"),
}


@dataclass(frozen=True)
class _Place:
    part: str
    pci: str | None
    known: bool = False  # as a GPU, a NIC or a disk
    remark: str = ""


@dataclass
class _Tally:
    place: _Place
    count: int = 0
    fatal: bool | None = None
    evidence: list[str] = field(default_factory=list)
    processes: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)
    after: set[str] = field(default_factory=set)

    def add(self, event: Event) -> None:
        self.count += event.count
        if event.fatal and not self.fatal:
            del self.evidence[_EVIDENCE_LINES - 1 :]  # the line that decides must be among them
        if event.fatal is not None:
            self.fatal = self.fatal or event.fatal
        if (room := _EVIDENCE_LINES - len(self.evidence)) > 0:
            self.evidence += [line[:_EVIDENCE_WIDTH] for line in event.lines[:room]]
        for names, name in (
            (self.processes, event.process),
            (self.links, event.link),
            (self.after, event.after),
        ):
            if name and len(names) < _MOST_NAMES:
                names.add(name)


def judge_log(lines: Iterable[str], rules: KernelRules, topology: Topology | None = None) -> list[Finding]:
    node = topology or Topology()
    locate = cache(lambda kind, pci, name: _locate(kind, pci, name, node))
    tallies: dict[tuple[str, str, str], _Tally] = {}
    for event in read_events(lines):
        place = locate(event.kind, event.pci, event.name)
        key = (place.part, event.kind, event.code)
        if key not in tallies:
            tallies[key] = _Tally(place)
        tallies[key].add(event)

    findings = []
    for (part, kind, code), tally in tallies.items():
        if kind == "fallen_off_bus" and (part, "xid", "79") in tallies:
            continue  # the driver says it both ways
        if kind.startswith("pcie_") and node.pci and not tally.place.known:
            continue  # bridges and management devices often sit behind a narrow link by design
        rule = _rule(kind, code, rules)
        count = max(tally.count, 1)  # the log may begin among a message's details
        if count >= rule.at_least:
            findings.append(
                Finding(
                    part,
                    _severity(rule, count, tally.fatal),
                    _family(kind)[0],
                    _reason(kind, code, rule, tally),
                    rule.action,
                    value=count,
                    pci=tally.place.pci,
                    evidence=tally.evidence,
                )
            )
    return worst_first(findings)


def _family(kind: str) -> tuple[str, str]:
    return _FAMILIES[kind.partition("_")[0]]


def _rule(kind: str, code: str, rules: KernelRules) -> Rule:
    if not code:
        rule: Rule = getattr(rules.messages, kind)
        return rule
    table, unknown = (rules.xid, rules.unknown_xid) if kind == "xid" else (rules.sxid, rules.unknown_sxid)
    return {str(key): rule for key, rule in table.items()}.get(code, unknown)  # YAML may give numbers


def _severity(rule: Rule, count: int, fatal: bool | None) -> Severity:
    if (rule.fatal_word_decides and fatal) or 0 < rule.reject_at <= count:
        return "reject"
    return rule.severity or ("warn" if rule.cause == "hardware" else "info")


def _reason(kind: str, code: str, rule: Rule, tally: _Tally) -> str:
    def listed(names: set[str]) -> str:
        return some(sorted(names, key=natural_key))

    remarks = []
    if tally.fatal is not None:
        remarks.append("marked fatal" if tally.fatal else "marked non-fatal")
    if tally.links:
        remarks.append(f"link{'s' if len(tally.links) > 1 else ''} {listed(tally.links)}")
    if tally.after:
        remarks.append(f"after Xid {listed(tally.after)}")
    if tally.place.remark:
        remarks.append(tally.place.remark)
    reason = f"{'Xid' if kind == 'xid' else 'SXid'} {code}: {rule.meaning}" if code else rule.meaning
    if remarks:
        reason += f" ({'; '.join(remarks)})"
    if rule.cause == "application":
        who = f" ({listed(tally.processes)})" if tally.processes else ""
        reason += f"; this is the application's fault{who}, not the hardware's"
    return reason


def _locate(kind: str, pci: str | None, name: str | None, node: Topology) -> _Place:
    sort = _family(kind)[1]
    if sort in ("memory", "node"):
        return _Place(f"memory controller {name}" if name else sort, None)
    if pci is None:
        for nic in node.nics:
            if name in (nic.name, *nic.interfaces):
                return _Place(nic.name, nic.pci, True, "" if name == nic.name else f"interface {name}")
        return _Place(name or sort, None)
    names = _names(node)
    if pci in names:
        return _Place(names[pci], pci, True)
    if not kind.startswith("aer_"):
        return _Place(name or f"{sort} {pci}", pci)
    endpoints = _beneath(pci, node)
    named = [address for address in endpoints if address in names]
    # A port that leads to several cards does not say which of them is at fault.
    if len(named) == 1 and len({address.partition(".")[0] for address in endpoints}) == 1:
        return _Place(names[named[0]], named[0], True, f"at the port above it, {pci}")
    return _Place(f"PCI {pci}", pci, remark=f"above {some(names[at] for at in named)}" if named else "")


def _names(node: Topology) -> dict[str, str]:
    return {
        **{disk.pci: disk.name for disk in node.disks if disk.pci},
        **{nic.pci: nic.name for nic in node.nics if nic.pci},
        **{gpu.pci: f"GPU {gpu.index}" for gpu in node.gpus if gpu.pci},
    }


def _beneath(port: str, node: Topology) -> list[str]:
    """The devices, other than bridges, whose traffic passes through this port."""
    reached = {port}
    while more := {device.address for device in node.pci if device.parent in reached} - reached:
        reached |= more
    return [
        device.address
        for device in node.pci
        if device.parent in reached and device.kind != _BRIDGE and not device.virtual_function
    ]
