"""Compare nodes and groups with a contract's hardware and floors, and keep the figures for the clauses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sb.health.nics import working_ports
from sb.health.peers import live_rate
from sb.health.rules import Expected
from sb.node.fabric import fabric_of
from sb.node.topology import Gpu, Topology
from sb.results.findings import Finding
from sb.results.units import converted
from sb.text import some
from sb.verdict.contract.file import OrderedFloor, OrderedHardware
from sb.verdict.load.fleet import Fleet, Series, hardware_told
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.limits import Floor
from sb.verdict.speeds.shortfalls import Shortfall

_DELIVERY = "Check the delivery against the order."


@dataclass(frozen=True)
class HardwareFound:
    """This is what one node has for one key of the contract's `hardware`."""

    text: str
    finding: Finding | None = None


def topologies_of(fleet: Fleet) -> Mapping[str, Topology]:
    """Return the nodes' topologies, or the little that imported logs and tables tell in their place."""
    unread = dict.fromkeys(("NVIDIA GPUs", "NICs"), "imported")  # They may have used only some of the GPUs.
    return fleet.topologies or {
        node: Topology(gpus=[Gpu(n, "nvidia", model=one.gpu) for n in range(one.gpus or 1)], unread=unread)
        for node, one in hardware_told(fleet.attempts).items()
    }


def hardware_seen(ordered: OrderedHardware, topology: Topology) -> dict[str, HardwareFound]:
    """Return what the node has for each key that the contract gives. Numbers and rates are minimums."""
    seen, gpus = dict[str, HardwareFound](), topology.gpus
    gpus_are_read = not {"NVIDIA GPUs", "AMD GPUs"} & topology.unread.keys()

    def compare(key: str, part: str, check: str, what: str, found: str | int | None, *, fits: bool) -> None:
        wanted = getattr(ordered, key) or len(rails)
        if found is None:
            reason = f"its {what} could not be read; the contract requires {wanted}"
            action = "Run 'sb node check' to see why it could not be read."
            seen[key] = HardwareFound("not known", Finding(part, "incomplete", check, reason, action))
        else:
            reason = f"its {what} is {found}, but the contract requires {wanted}"
            if isinstance(found, int):
                reason = f"{found} of {wanted} {what} that the contract requires"
            seen[key] = HardwareFound(
                str(found), None if fits else Finding(part, "reject", check, reason, _DELIVERY, found, wanted)
            )

    rails = fabric_of(topology).adapters
    if ordered.gpu_model:
        models = sorted({gpu.model for gpu in gpus if gpu.model})
        fits = bool(models) and all(re.search(ordered.gpu_model, model) for model in models)
        named = some(models) or ("none" if gpus_are_read and not gpus else None)
        compare("gpu_model", "GPUs", "gpu-model", "GPU model", named, fits=fits)
    if ordered.gpus:
        fits = len(gpus) >= ordered.gpus
        compare("gpus", "GPUs", "gpu-count", "GPUs", len(gpus) if fits or gpus_are_read else None, fits=fits)
    if ordered.rdma_ports or ordered.rdma_rate:
        wanted, rate = ordered.rdma_ports or max(len(rails), 1), ordered.rdma_rate
        working = working_ports(topology, Expected(rdma_ports=wanted, rdma_rate=rate))
        what = f"active RDMA ports of {rate:g} Gb/s" if rate else "active RDMA ports"
        rates = [live_rate(port) for nic in rails for port in nic.ports if live_rate(port)]
        compare(
            "rdma_ports",
            "NICs",
            "nic-count",
            what,
            None if "NICs" in topology.unread else working,
            fits=working >= wanted,
        )
        ports = seen["rdma_ports"] if ordered.rdma_ports else seen.pop("rdma_ports")
        if rate:
            is_slow = not rates or min(rates) < rate or not ordered.rdma_ports
            seen["rdma_rate"] = HardwareFound(
                f"{min(rates):g} Gb/s" if rates else "not known" if "NICs" in topology.unread else "none",
                ports.finding if is_slow else None,
            )
    if ordered.driver:
        version = topology.versions.get("driver")
        compare(
            "driver",
            "driver",
            "driver",
            "GPU driver",
            version,
            fits=bool(re.search(ordered.driver, version or "")),
        )
    return seen


@dataclass
class FloorSpeeds:
    """This holds the values of one series that a floor applies to, in the floor's unit."""

    floor: OrderedFloor
    name: str
    check: str  # the label of its jobs
    is_a_time: bool
    is_of_groups: bool
    of_nodes: dict[str, float] = field(default_factory=dict)  # each node's slowest part
    of_groups: dict[tuple[str, ...], list[float]] = field(default_factory=dict)  # each group's runs
    of_links: list[tuple[list[str], float]] = field(default_factory=list)  # slow parts between nodes

    def add_slow_links(self, shortfalls: Iterable[Shortfall], nodes: Sequence[str]) -> None:
        """Add the slow links, since a rail's best pair hides a loss in one direction or on some paths."""
        worst = max if self.is_a_time else min
        for one in shortfalls:
            value = converted(one.value, one.unit, self.floor.amount[1]) or 0
            if one.severity == "reject" and self.misses(value):
                members = [nodes[row] for row in one.rows]
                if one.scope == "own":
                    self.of_nodes[members[0]] = worst(value, self.of_nodes.get(members[0], value))
                else:
                    self.of_links.append((members, value))

    def misses(self, value: float) -> bool:
        least = self.floor.amount[0]
        return value > least if self.is_a_time else value < least

    def best(self, group: tuple[str, ...]) -> float:
        """Return the group's best run. Congestion only slows a run, so that shows what the fabric can do."""
        return (min if self.is_a_time else max)(self.of_groups[group])

    def slow_groups(self, among: Collection[str]) -> list[tuple[str, ...]]:
        """Return the largest groups of these nodes, where no run reached the floor."""
        largest: dict[tuple[str, ...], set[str]] = {}
        for group in sorted(self.of_groups, key=len, reverse=True):
            members = set(group)
            if all(node in among for node in group) and not any(members < one for one in largest.values()):
                largest[group] = members
        return [group for group in largest if self.misses(self.best(group))]


def speeds_of(series: Series, fleet: Fleet, criteria: Criteria) -> Iterator[FloorSpeeds]:
    samples, attempts = series.samples, series.attempts
    for floor in criteria.contract.floors if criteria.contract else ():
        if not floor.is_for(series.name, series.span) or floor.least_in(series.unit) is None:
            continue
        speeds = FloorSpeeds(
            floor, series.name, fleet.check_of(series), series.better == "lower", series.span == "group"
        )
        worst = np.fmax if speeds.is_a_time else np.fmin

        def stated(value: float, unit: str = floor.amount[1]) -> float:
            return converted(float(value), series.unit, unit) or 0

        if speeds.is_of_groups and samples and attempts is not None:
            valid, runs = series.is_valid(samples.values), defaultdict(list)
            # An acceptance takes the repeats within one process for one run.
            numbers = attempts if fleet.record or samples.runs is None else samples.runs
            for number in np.unique(numbers[valid]).tolist():
                own = valid & (numbers == number)
                group = tuple(fleet.attempts[attempts[own.argmax()]].nodes)
                runs[group].append(stated(worst.reduce(samples.values[own])))
            # A job that is meant for groups runs on single nodes only as a control.
            speeds.of_groups = {group: own for group, own in runs.items() if group[1:] or not fleet.nodes[1:]}
        else:
            slowest = worst.reduce(np.where(series.is_valid(series.values), series.values, np.nan), axis=1)
            speeds.of_nodes = {fleet.nodes[row]: stated(slowest[row]) for row in np.flatnonzero(slowest > 0)}
        yield speeds


def with_floors(
    criteria: Criteria, series: Series, speeds: Collection[FloorSpeeds], fleet: Fleet
) -> Criteria:
    """Make the contract's floors the user's own for this series.

    A slow group is no reason to reject its members, so it is left to the other references to find its cause.
    """
    floors = tuple(
        Floor(re.escape(series.name), one.floor.least_in(series.unit) or 0)
        for one in speeds
        if not one.slow_groups(fleet.rows)
    )
    return replace(criteria, limits=replace(criteria.limits, ordered=floors)) if floors else criteria
