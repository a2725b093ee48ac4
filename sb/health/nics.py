"""Check a node's network adapters without putting load on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from sb.health.parts import judge_totals
from sb.health.peers import Norm, fewer, live_rate, places_of_ports, usual
from sb.health.rules import Expected, Rules
from sb.node.fabric import (
    Fabric,
    are_enough_for_a_fabric,
    card_of,
    fabric_of,
    is_up,
    kinds_of_card,
    own_adapters,
)
from sb.node.gpudirect import ENABLE_GPUDIRECT
from sb.node.topology import Nic, Port, Topology
from sb.results.findings import Finding, Severity
from sb.text import counted

_CABLE = "Check the cable and the switch port."
_INFINIBAND = "0207"  # This is a PCI class.


def check_nics(topology: Topology, expected: Expected, norm: Norm, rules: Rules) -> Iterator[Finding]:
    adapters, fabric = own_adapters(topology), fabric_of(topology)
    # Peers and the machine type say which ports should be up. Without them the node must tell by itself.
    lost = (
        [] if norm.adapters is not None or expected.rdma_ports is not None else _lost_rails(topology, fabric)
    )
    found = [
        *_check_drivers(topology, fabric),
        *_check_counts(topology, adapters, expected, norm),
        *_check_ports(adapters, fabric, expected, norm, lost),
    ]
    if all(finding.severity != "reject" for finding in found):
        found += _check_whole_fabric(fabric, expected)
    yield from found
    # A rejection would explain a missing rail, and so would a missing GPU, by which its rail is known.
    if len(topology.gpus) >= (norm.gpus or 0) and all(finding.severity != "reject" for finding in found):
        yield from _check_rails(fabric, norm)
    for nic in adapters:
        for port in (port for port in nic.ports if port.state == "ACTIVE"):
            yield from judge_totals(f"{nic.name} port {port.number}", nic.pci, port.counters, rules)
    for nic in _plain_members(topology, fabric):
        yield from judge_totals(nic.name, nic.pci, nic.counters, rules)
        if not nic.speed:
            severity: Severity = "reject" if nic in lost else "warn"
            yield Finding(nic.name, severity, "port-state", "it is down", _CABLE, pci=nic.pci)
    if expected.peer_memory and fabric.kind.rdma and topology.platform.gpudirect is False:
        reason = "it has neither peer memory nor DMA-BUF, so RDMA cannot reach GPU memory"
        yield Finding("kernel", "warn", "peer-memory", reason, ENABLE_GPUDIRECT)


def _lost_rails(topology: Topology, fabric: Fabric) -> list[Nic]:
    """Return the adapters that are down, and that cannot be taken for spare ones.

    Machines are built with as many rails for each GPU, or as many GPUs for each rail. And a port that has
    never had a cable has never lost its link.
    """
    gpus, rails = len(topology.gpus), fabric.adapters

    def is_even(count: int) -> bool:
        return not (count and gpus) or count % gpus == 0 or gpus % count == 0

    down = [nic for nic in rails if not is_up(nic)]
    if is_even(len(rails)) and not is_even(len(rails) - len(down)):
        return down
    boards = {(nic.model, nic.board) for nic in rails}
    return [
        nic
        for nic in own_adapters(topology)
        if (nic.model, nic.board) in boards
        and len(rails) - len(down) < gpus
        and not is_up(nic)
        and any(port.link_layer == "InfiniBand" and port.counters.get("link_downed") for port in nic.ports)
    ]


def _plain_members(topology: Topology, fabric: Fabric) -> list[Nic]:
    """Return the fabric's NICs that have no RDMA device: plain ones, and the second port of each bond."""
    bonds = {card_of(nic.pci) for nic in fabric.adapters if "bond" in nic.name}
    return [
        nic
        for nic in topology.nics
        if not nic.ports and (nic in fabric.adapters or card_of(nic.pci) in bonds)
    ]


def _check_drivers(topology: Topology, fabric: Fabric) -> Iterator[Finding]:
    rails = {nic.pci for nic in fabric.adapters if nic.ports}
    own = [card for card in topology.pci if card.address in rails]
    if any(card.virtual_function for card in own):
        return  # The physical functions have stayed with the host.
    known = {nic.pci for nic in topology.nics if nic.ports}
    # A bond has one RDMA device for both ports of its card.
    cards_in_use = {card_of(nic.pci) for nic in topology.nics if nic.default_route or "bond" in nic.name}
    idle = [
        card
        for card in topology.pci
        if (card.kind == _INFINIBAND or kinds_of_card(card))
        and card.address not in known
        and not (card_of(card.address) in cards_in_use or card.virtual_function or card.driver == "vfio-pci")
    ]
    up = {nic.pci for nic in topology.nics if nic.speed}
    cabled = [card.address for card in idle if card.address in up or not card.driver]
    are_the_fabric = (
        len(topology.gpus) > 1 and len(cabled) > len(rails) and are_enough_for_a_fabric(cabled, topology)
    )
    models = {(card.vendor, card.device) for card in own}
    for card in idle:
        # An Ethernet card may rightly run without RDMA, unless the GPUs' fabric lacks it.
        is_ethernet = card.driver and any(kind.link_layer == "Ethernet" for kind in kinds_of_card(card))
        is_like_a_rail = (card.vendor, card.device) in models and len(rails) < len(topology.gpus)
        if not is_ethernet or is_like_a_rail or are_the_fabric:
            # Where no adapter of the fabric works, the driver is the likelier fault.
            is_sure = rails and (is_like_a_rail or not are_the_fabric)
            severity: Severity = "reject" if is_sure else "incomplete"
            reason = "it is on the PCI bus, but no driver has started it" + " for RDMA" * bool(card.driver)
            action = "Look for its driver's messages in the kernel log."
            yield Finding(f"NIC {card.address}", severity, "nic-count", reason, action, pci=card.address)


def counted_adapters(topology: Topology, expected_ports: int) -> list[Nic]:
    """Return the rails, and the storage adapters if more ports are expected than the rails can have."""
    rails = fabric_of(topology).adapters
    return rails if expected_ports <= max(len(topology.gpus), len(rails)) else own_adapters(topology)


def working_ports(topology: Topology, expected: Expected) -> int:
    ports = (port for nic in counted_adapters(topology, expected.rdma_ports or 0) for port in nic.ports)
    return sum(port.state == "ACTIVE" and live_rate(port) >= (expected.rdma_rate or 0) for port in ports)


def _check_counts(
    topology: Topology, adapters: list[Nic], expected: Expected, norm: Norm
) -> Iterator[Finding]:
    if short := fewer("RDMA adapters", len(adapters), None, norm.adapters):
        action = "Look at the kernel log for the missing one; reseat or replace it."
        yield Finding("NICs", "reject", "nic-count", short[1], action, len(adapters), short[0])
    working, rate = working_ports(topology, expected), expected.rdma_rate
    what = f"active RDMA ports of {rate:g} Gb/s" if rate else "active RDMA ports"
    if short := fewer(what, working, expected.rdma_ports, None):
        action = "Find the port that is missing, down or slow, and check its adapter and cable."
        yield Finding("NICs", "reject", "nic-count", short[1], action, working, short[0])


def _check_whole_fabric(fabric: Fabric, expected: Expected) -> Iterator[Finding]:
    # The switches or cables are more likely at fault than the node, but the node still cannot be used.
    if fabric.adapters and not any(map(is_up, fabric.adapters)) and expected.rdma_ports != 0:
        reason = f"the GPUs' fabric has {counted(len(fabric.adapters), 'adapter')}, and no port that is up"
        action = (
            "Check the cables and the switches. "
            "If the node should have no RDMA ports, give `rdma_ports: 0` with --rules."
        )
        yield Finding("NICs", "incomplete", "port-state", reason, action)


def _check_rails(fabric: Fabric, norm: Norm) -> Iterator[Finding]:
    # This finds a port that is set to another link layer, and a plain NIC that is down.
    up = sum(map(is_up, fabric.adapters))
    if short := fewer("working adapters of the GPUs' fabric", up, None, norm.rails):
        action = "Compare its adapters with its peers' in 'sb node info'."
        yield Finding("NICs", "reject", "nic-count", short[1], action, up, short[0])


def _check_ports(
    adapters: list[Nic], fabric: Fabric, expected: Expected, norm: Norm, lost: list[Nic]
) -> Iterator[Finding]:
    ports = list(places_of_ports(adapters, fabric))
    any_active = any(live_rate(port) for _, port, _ in ports)
    rails = {nic.name for nic in fabric.adapters}
    for nic, port, (place, *_) in ports:
        on_peers = norm.port_rates.get(place, Counter()) - Counter([live_rate(port)])
        is_rail = nic.name in rails
        siblings = [
            live_rate(other)
            for its, other, _ in ports
            if (its.model, other.link_layer, its.name in rails) == (nic.model, port.link_layer, is_rail)
        ]
        if nic in lost:
            reason = f"it is {port.state} ({port.physical_state}), so the GPUs lack one rail"
            action = f"{_CABLE} If it is not used, give `rdma_ports` with --rules."
            part = f"{nic.name} port {port.number}"
            yield Finding(part, "reject", "port-state", reason, action, port.state, "ACTIVE", pci=nic.pci)
        elif port.state != "ACTIVE":
            is_needed = is_rail and len(nic.ports) == 1
            rates = list(on_peers.elements())
            yield from _check_state(nic, port, rates, siblings, any_active=any_active, is_needed=is_needed)
        elif is_rail or any(on_peers) or not expected.rdma_ports:
            by_peers = list(_check_rate(nic, port, on_peers, siblings))
            # Rails should be alike, even where every node has the same slow one.
            yield from by_peers or (_check_rate(nic, port, Counter(), siblings) if is_rail else ())


def _check_state(
    nic: Nic, port: Port, on_peers: list[float], siblings: list[float], *, any_active: bool, is_needed: bool
) -> Iterator[Finding]:
    """Judge a port that is not active.

    Healthy nodes have unused ports. So a port is rejected only if it is active on the peers, or if it has a
    cable and no port of the node is active.
    """
    reason, action = f"it is {port.state} ({port.physical_state})", _CABLE
    severity: Severity = "warn"
    if port.state in ("INIT", "ARMED"):
        severity, action = "warn" if any_active else "reject", "Check that a subnet manager is running."
    elif not (any(on_peers) or is_needed):
        looks_used = port.physical_state != "Disabled" and (
            port.link_layer == "InfiniBand" or bool(usual(siblings, 0.67))
        )
        if not looks_used or (on_peers and any_active):
            return
    if active := sum(map(bool, on_peers)):
        reason += f", and active on {active:,} of {counted(len(on_peers), 'peer')}"
        severity = "reject" if usual(on_peers) else severity
    part = f"{nic.name} port {port.number}"
    yield Finding(part, severity, "port-state", reason, action, port.state, "ACTIVE", pci=nic.pci)


def _check_rate(nic: Nic, port: Port, on_peers: Counter[float], siblings: list[float]) -> Iterator[Finding]:
    if (port.rate or 0) >= max(on_peers or siblings):
        return  # Sorting all its peers' rates for every port would take long in a large fleet.
    finding = partial(Finding, f"{nic.name} port {port.number}", pci=nic.pci)
    normal = usual(filter(None, on_peers.elements() if on_peers else siblings))
    if port.rate and normal and port.rate < normal:
        whose = "it runs on its peers" if on_peers else "this node's other ports of that model run"
        reason = f"it runs at {port.rate:g} Gb/s, where {whose} at {normal:g}"
        yield finding("reject" if on_peers else "warn", "port-rate", reason, _CABLE, port.rate, normal)
