"""Find the adapters that make up the GPUs' fabric, and not the front end, storage or management network.

Adapters are identified by their place and model, since peers may number them differently. One that is down
or slow keeps its place. Otherwise a healthy storage adapter would be tested instead of it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from sb.node.fabric_kinds import INFINIBAND, KINDS, LEAST_PLAIN_RATE, OTHER_ROCE, PLAIN, UNKNOWN, FabricKind
from sb.node.pci import path_to_root
from sb.node.topology import Nic, PciDevice, Topology
from sb.text import natural_key

_HYPER_V = "Virtual Machine"


@dataclass(frozen=True)
class Fabric:
    """Without adapters, nodes reach each other only through their front end."""

    kind: FabricKind = PLAIN
    adapters: list[Nic] = field(default_factory=list)  # one for each rail, in the order of the PCI bus


def fabric_of(topology: Topology) -> Fabric:
    devices = {device.address: device for device in topology.pci}
    adapters = sorted((nic for nic in own_adapters(topology) if not nic.manages_nvswitches), key=_place)
    front_cards = {
        card_of(nic.pci) or nic.name for nic in topology.nics if nic.default_route and is_ethernet(nic)
    }
    behind = [nic for nic in adapters if (card_of(nic.pci) or nic.name) not in front_cards]
    if found := _likeliest(behind, topology, devices):
        return Fabric(found.kind, _cabled(_narrowed(found.adapters, topology, devices)))
    others = sorted((nic for nic in topology.nics if not (nic.ports or nic.default_route)), key=_place)
    fast = [nic for nic in others if (nic.speed or 0) >= LEAST_PLAIN_RATE]
    if len(fast) > 1 and len(topology.gpus) > 1:
        # One that is down tells no speed.
        like = [nic for nic in others if nic in fast or (not nic.speed and nic.driver == fast[0].driver)]
        return Fabric(PLAIN, _cabled(_narrowed(like, topology, devices)))
    # A small cluster may have one network for everything.
    found = _likeliest(adapters, topology, devices)
    return Fabric(found.kind, _cabled(found.adapters)) if found and found.kind.testable else Fabric()


def own_adapters(topology: Topology) -> list[Nic]:
    """Return the RDMA adapters, less those that come and go with the host's configuration.

    Virtual functions count only where the node sees no physical one of their kind, as in a pod.
    """
    virtual = {device.address for device in topology.pci if device.virtual_function}
    adapters = [nic for nic in topology.nics if nic.ports and not _is_cloud_front_end(nic, topology)]
    physical = {kind_of(nic).name for nic in adapters if nic.pci not in virtual}
    return [nic for nic in adapters if nic.pci not in virtual or kind_of(nic).name not in physical]


def card_of(address: str | None) -> str | None:
    """Return the address of the card. The ports of one card are functions of one PCI device."""
    return address.rpartition(".")[0] if address else None


def are_enough_for_a_fabric(addresses: Iterable[str | None], topology: Topology) -> bool:
    """Return whether there is a card for every second GPU. Any server may have a spare card or two."""
    cards = _count_cards(addresses)
    return cards > 1 and 2 * cards >= len(topology.gpus)


def kind_of(nic: Nic) -> FabricKind:
    if not nic.ports:
        return PLAIN
    otherwise = OTHER_ROCE if any(port.gid_index is not None for port in nic.ports) else UNKNOWN
    return next((kind for kind in KINDS if kind.fits(nic.driver, nic.ports[0].link_layer)), otherwise)


def kinds_of_card(device: PciDevice) -> tuple[FabricKind, ...]:
    return _kinds_with(f"{device.vendor}:{device.device}:{device.kind}")


@cache
def _kinds_with(identity: str) -> tuple[FabricKind, ...]:
    return tuple(kind for kind in KINDS if kind.pci and re.fullmatch(kind.pci, identity))


def is_ethernet(nic: Nic) -> bool:
    return all(port.link_layer == "Ethernet" for port in nic.ports)


def is_up(nic: Nic) -> bool:
    return any(port.state == "ACTIVE" for port in nic.ports) or bool(nic.speed)


def _is_cloud_front_end(nic: Nic, topology: Topology) -> bool:
    # A cloud gives its virtual machines an adapter that has verbs, and no RDMA network behind them.
    platform = topology.platform
    return platform.virtual and is_ethernet(nic) and (nic.default_route or platform.product == _HYPER_V)


def _place(nic: Nic) -> tuple[str, object]:
    return nic.pci or "~", natural_key(nic.name)


def _best_rate(adapters: Sequence[Nic]) -> float:
    return max(
        (port.rate or 1 for nic in adapters for port in nic.ports if port.state == "ACTIVE"), default=0
    )


def _count_cards(addresses: Iterable[str | None]) -> int:
    return len(set(filter(None, map(card_of, addresses))))


def _cards_for_gpus(adapters: Sequence[Nic], topology: Topology) -> int:
    """Return their number of cards if they are fast and most GPUs can have one of their own, and else 0.

    A front end may have as many ports as the rails, and faster ones, but it has them on a card or two.
    """
    cards = _count_cards(nic.pci for nic in adapters)
    is_slow = 0 < _best_rate(adapters) < LEAST_PLAIN_RATE
    return cards if cards > 2 and 0 < len(topology.gpus) < 2 * cards and not is_slow else 0


def _likeliest(
    adapters: Sequence[Nic], topology: Topology, devices: Mapping[str, PciDevice]
) -> Fabric | None:
    """Choose the kind by PCIe switches shared with GPUs, then by cards, and then by bandwidth."""
    by_kind: dict[str, Fabric] = {}
    for nic in adapters:
        kind = kind_of(nic)
        by_kind.setdefault(kind.name, Fabric(kind)).adapters.append(nic)

    def bandwidth(fabric: Fabric) -> float:
        rate, addresses = _best_rate(fabric.adapters), (nic.pci for nic in fabric.adapters)
        if not rate and (fabric.kind is INFINIBAND or are_enough_for_a_fabric(addresses, topology)):
            rate = _best_rate(topology.nics) or 1  # A fabric that is all down must fail its tests.
        return rate * len(fabric.adapters)

    def likelihood(fabric: Fabric) -> tuple[bool, int, float, bool]:
        is_near = bool(_nearest_the_gpus(fabric.adapters, topology, devices))
        return (
            is_near,
            _cards_for_gpus(fabric.adapters, topology),
            bandwidth(fabric),
            fabric.kind is INFINIBAND,
        )

    kinds = list(filter(bandwidth, by_kind.values()))
    return max(kinds, key=likelihood) if len(kinds) > 1 else next(iter(kinds), None)


def _narrowed(adapters: list[Nic], topology: Topology, devices: Mapping[str, PciDevice]) -> list[Nic]:
    """Leave out adapters of the fabric's own kind that serve storage."""
    gpus = len(topology.gpus)

    def if_enough(fewer: list[Nic]) -> list[Nic]:
        return fewer if 2 * len(fewer) > min(len(adapters), gpus or len(adapters)) else adapters

    adapters = if_enough(_nearest_the_gpus(adapters, topology, devices))
    # With no adapter to spare, one of another board is a replacement.
    return if_enough(_of_the_commonest_board(adapters, topology)) if len(adapters) > gpus else adapters


def _nearest_the_gpus(adapters: list[Nic], topology: Topology, devices: Mapping[str, PciDevice]) -> list[Nic]:
    """Return those that share the most PCIe bridges with some GPU."""

    def above(address: str | None) -> set[str]:
        return {device.address for device in path_to_root(address, devices)}

    bridges = {nic.name: above(nic.pci) for nic in adapters}
    nearest: set[str] = set()
    for own in (above(gpu.pci) for gpu in topology.gpus):
        shared = {name: len(own & theirs) for name, theirs in bridges.items()}
        nearest.update(name for name, count in shared.items() if 0 < count == max(shared.values()))
    return [nic for nic in adapters if nic.name in nearest]


def _of_the_commonest_board(adapters: list[Nic], topology: Topology) -> list[Nic]:
    boards: dict[str | None, list[Nic]] = defaultdict(list)
    for nic in adapters:
        boards[nic.board or nic.model].append(nic)
    return max(
        boards.values(), key=lambda nics: (_cards_for_gpus(nics, topology), len(nics), _best_rate(nics))
    )


def _cabled(adapters: list[Nic]) -> list[Nic]:
    """Leave out second ports that have no cable. If only a few ports are down, they are faults, and stay."""
    up = [nic for nic in adapters if is_up(nic)]
    return up if 0 < 2 * len(up) <= len(adapters) else adapters
