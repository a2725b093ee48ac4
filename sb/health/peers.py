"""Find each node's peers, and what most of them have, which is then what each should have."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sb.node.fabric import Fabric, fabric_of, is_up, own_adapters
from sb.node.topology import Gpu, Nic, Port, Topology
from sb.text import some

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Hardware:
    """Nodes are peers if this is equal."""

    gpu: str | None = None
    gpus: int | None = field(default=None, compare=False)  # A node that has lost one is still a peer.
    rest: str = ""  # the CPU model, or whatever else tells nodes apart
    product: str | None = None

    def __str__(self) -> str:
        return " with ".join(filter(None, [self.gpu, self.rest])) or "the rest"


def hardware_of(nodes: Sequence[str], topologies: Mapping[str, Topology]) -> list[Hardware]:
    """Return each node's hardware, by models only.

    A node that has lost a socket or all GPUs keeps its peers.
    """
    known = {}
    for node, topology in topologies.items():
        gpu = next((gpu.model for gpu in topology.gpus if gpu.model), None)
        cpu = next((socket.model or "" for socket in topology.sockets), None)
        if cpu is not None:
            known[node] = Hardware(gpu, len(topology.gpus), cpu, topology.platform.product)
    counts = Counter(kind for kind in known.values() if kind.gpu)
    usual_gpu = {(kind.rest, kind.product): kind.gpu for kind, _ in reversed(counts.most_common())}
    for node, kind in known.items():
        known[node] = replace(kind, gpu=kind.gpu or usual_gpu.get((kind.rest, kind.product)))
    return with_the_commonest(nodes, known)


def with_the_commonest(nodes: Sequence[str], known: Mapping[str, Hardware]) -> list[Hardware]:
    """Return each node's hardware. A node that could not be read gets the most common."""
    commonest = Counter(known.values()).most_common(1)[0][0] if known else Hardware()
    return [known.get(node, commonest) for node in nodes]


@dataclass(frozen=True)
class Norm:
    """This is what a node's peers have. It is empty for a node without peers."""

    gpus: int | None = None
    gpu_addresses: frozenset[str] = frozenset()  # the most common among the peers that have all GPUs
    gpu_links: int | None = None
    adapters: int | None = None
    memory_bytes: float | None = None
    disks: int | None = None
    threads: int | None = None
    rails: int | None = None  # that are up
    port_rates: dict[str, Counter[float]] = field(default_factory=dict)  # nodes, by place and rate; 0 if down


def usual(values: Iterable[Number], share: float = 0.5) -> Number | None:
    """Return the highest value that this share reaches. Parts often go missing, and seldom appear."""
    ordered = sorted(values, reverse=True)
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None


def _usual_count(layouts: Sequence[frozenset[str]], share: float = 0.5) -> int | None:
    """Return how many such parts each node should have, given the addresses of each node's parts."""
    count, fullest = usual(map(len, layouts), share), max(layouts, key=len)
    short = [one for one in layouts if len(one) == count]
    # Nodes that have fewer by design lack the same ones.
    are_lost = 2 * len(set(short)) > max(2, len(short)) and all(one < fullest for one in short)
    return len(fullest) if are_lost else count


def _addresses(parts: Iterable[Gpu | Nic]) -> frozenset[str]:
    """Number the parts that share an address, or have none, so that each counts."""
    times = Counter(one.pci for one in parts)
    return frozenset(f"{address} {number}" for address, count in times.items() for number in range(count))


def places_of_ports(adapters: Sequence[Nic], fabric: Fabric) -> Iterator[tuple[Nic, Port, list[str]]]:
    """Yield each port with the names by which its peers know it, the best first."""
    rails = {nic.name: [f"rail {number}"] for number, nic in enumerate(fabric.adapters)}
    for nic in adapters:
        places = [*rails.get(nic.name, ()), f"{nic.model} at {nic.pci or nic.name}"]
        yield from ((nic, port, [f"{place} port {port.number}" for place in places]) for port in nic.ports)


def nvme_disks(topology: Topology) -> int:
    return sum(disk.name.startswith("nvme") for disk in topology.disks)


def cpu_threads(topology: Topology) -> int:
    return sum(socket.threads for socket in topology.sockets)


def ports_of(topology: Topology) -> dict[str, Port]:
    return {f"{nic.name} port {port.number}": port for nic in topology.nics for port in nic.ports}


def live_rate(port: Port) -> float:
    return (port.rate or 0) if port.state == "ACTIVE" else 0  # A port that is down has a rate too.


def norms(topologies: Mapping[str, Topology]) -> dict[str, Norm]:
    peer_groups = defaultdict(list)
    for node, hardware in zip(topologies, hardware_of(list(topologies), topologies), strict=True):
        peer_groups[hardware].append(node)
    found: dict[str, Norm] = {}
    for nodes in peer_groups.values():
        found |= dict.fromkeys(nodes, _norm([topologies[node] for node in nodes]))
    return found


def _norm(alike: Sequence[Topology]) -> Norm:
    if len(alike) == 1:
        return Norm()
    rates = defaultdict[str, Counter[float]](Counter)
    fabrics = [fabric_of(topology) for topology in alike]
    for topology, fabric in zip(alike, fabrics, strict=True):
        for _, port, places in places_of_ports(own_adapters(topology), fabric):
            for place in places:
                rates[place][live_rate(port)] += 1
    gpus = _usual_count([_addresses(topology.gpus) for topology in alike], share=0.25)
    addresses = Counter(
        frozenset(gpu.pci for gpu in topology.gpus if gpu.pci)
        for topology in alike
        if len(topology.gpus) == gpus
    )
    return Norm(
        gpus=gpus,
        gpu_addresses=addresses.most_common(1)[0][0],
        gpu_links=usual(
            sum(link.active for link in gpu.links) for topology in alike for gpu in topology.gpus
        ),
        adapters=_usual_count([_addresses(own_adapters(topology)) for topology in alike]),
        memory_bytes=usual(topology.memory_bytes or 0 for topology in alike),
        disks=usual(map(nvme_disks, alike)),
        threads=usual(map(cpu_threads, alike)),
        rails=_usual_count([_addresses(nic for nic in fabric.adapters if is_up(nic)) for fabric in fabrics]),
        port_rates=dict(rates),
    )


def fewer(
    what: str, found: int, of_type: int | None, of_peers: int | None, missing: Sequence[str] = ()
) -> tuple[int, str] | None:
    """Return the expected number and a message, if the node has fewer than its type or its peers."""
    for expected, source in ((of_type, "its machine type"), (of_peers, "its peers")):
        if expected is not None and found < expected:
            which = f"; {some(missing)} {'is' if len(missing) == 1 else 'are'} missing" if missing else ""
            return expected, f"{found} of {expected} {what}{which} (compared with {source})"
    return None
