"""What like nodes have, and so what each of them should."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from sb.node.topology import Port, Topology

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Norm:
    """Empty for a node without peers."""

    nodes: int = 1
    gpus: int | None = None
    gpu_links: int | None = None
    adapters: int | None = None
    port_rates: dict[str, float] = field(default_factory=dict)  # 0 for a port that is usually down


def usual(values: Iterable[Number]) -> Number | None:
    """The highest that at least a quarter share. Parts go missing; they seldom appear."""
    counts = Counter(values)
    return max(
        (value for value, count in counts.items() if 4 * count >= counts.total()),
        default=max(counts, default=None),
    )


def ports_of(topology: Topology) -> dict[str, Port]:
    return {f"{nic.name} port {port.number}": port for nic in topology.nics for port in nic.ports}


def live_rate(port: Port) -> float:
    return (port.rate or 0) if port.state == "ACTIVE" else 0  # a port that is down has a rate too


def norms(topologies: Mapping[str, Topology]) -> dict[str, Norm]:
    """Nodes are alike in chassis, CPUs and GPU model. One with no GPU left goes by the first two."""
    by_chassis: dict[tuple[object, ...], dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, topology in topologies.items():
        cpus = [(socket.model, socket.threads) for socket in topology.sockets]
        model = next((gpu.model for gpu in topology.gpus if gpu.model), None)
        by_chassis[(topology.platform.product, *cpus)][model].append(node)
    found: dict[str, Norm] = {}
    for by_model in by_chassis.values():
        if len(by_model) > 1 and None in by_model:
            orphans = by_model.pop(None)
            max(by_model.values(), key=len).extend(orphans)
        for nodes in by_model.values():
            found |= dict.fromkeys(nodes, _norm([topologies[node] for node in nodes]))
    return found


def _norm(alike: Sequence[Topology]) -> Norm:
    if len(alike) == 1:
        return Norm()
    rates = defaultdict(list)
    for topology in alike:
        for name, port in ports_of(topology).items():
            rates[name].append(live_rate(port))
    return Norm(
        nodes=len(alike),
        gpus=usual(len(topology.gpus) for topology in alike),
        gpu_links=usual(
            sum(link.active for link in gpu.links) for topology in alike for gpu in topology.gpus
        ),
        adapters=usual(sum(bool(nic.ports) for nic in topology.nics) for topology in alike),
        port_rates={name: usual(seen) or 0 for name, seen in rates.items() if len(seen) > 1},
    )


def fewer(what: str, found: int, of_type: int | None, of_peers: int | None) -> tuple[int, str] | None:
    """The number that a node falls short of, and a sentence that says so."""
    for expected, source in ((of_type, "this machine type has"), (of_peers, "its peers have")):
        if expected is not None and found < expected:
            return expected, f"{what}: {found}, where {source} {expected}"
    return None
