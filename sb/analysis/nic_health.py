"""Passive checks of a node's RDMA adapters."""

from __future__ import annotations

from collections.abc import Iterator

from sb.analysis.parts import judge_totals
from sb.analysis.peers import Norm, fewer, live_rate, ports_of, usual
from sb.analysis.rules import Expected, Rules
from sb.node.topology import Nic, Port, Topology
from sb.results.findings import Finding, Severity

_CABLE = "Check the cable and the switch port."


def check_nics(topology: Topology, expected: Expected, norm: Norm, rules: Rules) -> Iterator[Finding]:
    adapters = [nic for nic in topology.nics if nic.ports]
    if short := fewer("RDMA adapters", len(adapters), None, norm.adapters):
        action = "Look at the kernel log for the missing one; reseat or replace it."
        yield Finding("NICs", "reject", "nic-count", short[1], action, len(adapters), short[0])
    rate = expected.rdma_rate or 0
    working = sum(port.state == "ACTIVE" and live_rate(port) >= rate for port in ports_of(topology).values())
    if short := fewer(
        f"active RDMA ports{f' of {rate:g} Gb/s' if rate else ''}", working, expected.rdma_ports, None
    ):
        action = "Find the port that is missing, down or slow, and check its adapter and cable."
        yield Finding("NICs", "reject", "nic-count", short[1], action, working, short[0])
    for nic in adapters:
        for port in nic.ports:
            part = f"{nic.name} port {port.number}"
            yield from _check_port(part, nic, port, adapters, norm)
            if port.state == "ACTIVE":
                yield from judge_totals(part, nic.pci, port.counters, rules)


def _check_port(part: str, nic: Nic, port: Port, adapters: list[Nic], norm: Norm) -> Iterator[Finding]:
    """Peers can reject a port. Its neighbours only warn: good nodes have unused ports, and slower ones."""
    on_peers = norm.port_rates.get(part)
    severity: Severity = "warn" if on_peers is None else "reject"
    if port.state != "ACTIVE":
        looks_used = port.link_layer == "InfiniBand" and port.physical_state != "Disabled"
        if on_peers or (on_peers is None and looks_used):
            reason = f"it is {port.state} ({port.physical_state})" + (
                ", and active on its peers" if on_peers else ""
            )
            action = "Check that a subnet manager is running." if port.state in ("INIT", "ARMED") else _CABLE
            yield Finding(part, severity, "port-state", reason, action, port.state, "ACTIVE", pci=nic.pci)
        return
    siblings = [
        live_rate(other)
        for adapter in adapters
        for other in adapter.ports
        if (adapter.model, other.link_layer) == (nic.model, port.link_layer)
    ]
    normal = usual(siblings) if on_peers is None else on_peers
    if port.rate and normal and port.rate < normal:
        whose = "this node's like ports run" if on_peers is None else "it runs on its peers"
        reason = f"it runs at {port.rate:g} Gb/s, where {whose} at {normal:g}"
        yield Finding(part, severity, "port-rate", reason, _CABLE, port.rate, normal, pci=nic.pci)
