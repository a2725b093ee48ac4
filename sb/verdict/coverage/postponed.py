"""Postpone the checks that a node's faults would distort, until its repair. It takes all the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, get_args

from sb.node.fabric import fabric_of
from sb.results.findings import REBOOT, Finding
from sb.results.parts import NETWORK, NODE, NVLINK, Part
from sb.text import some
from sb.verdict.load.fleet import Fleet
from sb.verdict.outcome import SHARED, name_between
from sb.verdict.settings.criteria import Criteria, Requirement
from sb.verdict.settings.waivers import Waivers

Impact = Literal["all jobs", "gpus", "dead rail", "network", "cpu", "host"]
# The smallest jobs across nodes that a waived fault slows. It slows those that follow as well.
Reach = Literal["pairs", "groups", "training"]

# After these findings a job would hang, or could not start.
_STOPS_ALL_JOBS = ("gpu-lost", "gpu-count", "fabric-manager", "node-reboot", "disk-full", REBOOT)
_OF_THE_NETWORK = (str(NETWORK), str(Part("nic")), "NIC", "rail ", "adapter ")  # how such parts' names begin
_OF_THE_HOST = ("memory", "disk", "clock")
_SLOW = ("peers", "limits", "rating", "history", "port-rate", SHARED)  # the checks that find a part slow
_COLLECTIVES = ("nccl-bw", "rccl-bw")
_BY_RAIL = ("ib-traffic", "tcp-bw")  # One bad rail leaves the others' values healthy.


def adapter_of(finding: Finding) -> str:
    """Return the finding's part, or the adapter if that is one of its ports."""
    return finding.part.partition(" port ")[0]


def is_dead(node: str, finding: Finding, waivers: Waivers) -> bool:
    """Tell whether it is settled that its part carries nothing: it is rejected for that, or waived."""
    if finding.check == "port-state" and waivers.covering([node], finding):
        return True
    return finding.check in ("port-state", "job") and finding.severity == "reject"


class Postponed:
    """This tells which nodes stay out of which checks. It takes the findings without their waivers.

    A job across nodes is as slow as its slowest part. So a node stays out of those that its waived fault
    would slow: it joins no such collective, and takes the other checks by itself. The `blamed` nodes are
    known to fail or slow such jobs.
    """

    def __init__(
        self,
        fleet: Fleet,
        waivers: Waivers,
        findings: Mapping[str, Sequence[Finding]],
        fabric: Iterable[tuple[list[str], Finding]],
        blamed: Collection[str],
    ) -> None:
        self.rejected: dict[str, set[Impact]] = defaultdict(set)
        waived = defaultdict[Reach, dict[str, set[str]]](lambda: defaultdict(set))
        failing = set[str]()  # These stay out, however few are left.
        for node, found in findings.items():
            for one in found:
                if one.severity == "reject" and not waivers.covering([node], one):
                    self.rejected[node].add(_impact(node, one, fleet, waivers))
                elif (one.part, one.check) == (str(NODE), "job") and node not in blamed:
                    continue  # What failed on the node alone says nothing of its jobs with others.
                elif reach := _reach(node, one, fleet, waivers):
                    waived[reach][node].add("node fault" if one.part == str(NODE) else adapter_of(one))
                    failing.update([node] if one.check == "job" or node in blamed else ())
        for nodes, one in fabric:
            if one.severity == "reject" and one.check != SHARED and waivers.covering(nodes, one):
                # A job that lacks one end of a path does not use it.
                for node in nodes[-1:] if one.part.partition(" ")[0] == "path" else nodes:
                    waived["groups"][node].add(name_between(nodes, one))
        self._apart, parts = dict[Reach, dict[str, str]](), defaultdict[str, set[str]](set)
        for reach in get_args(Reach):
            out = _unlike_most(waived[reach], fleet)
            if reach != "pairs":
                out = _if_two_are_left(out, {*parts, *self.rejected}, fleet)
            for node in (out | failing.intersection(waived[reach])) - self.rejected.keys():
                parts[node] |= waived[reach][node]
            self._apart[reach] = {node: some(sorted(own), 32) for node, own in parts.items()}
        self.never_with_others = failing.intersection(self._apart["groups"])

    def apart(self, check: Requirement) -> Mapping[str, str]:
        """Return the nodes that are not to take this check with others, each with what is waived."""
        if not _takes_all_rails(check):
            return {}
        if check.span == "pair":
            return self._apart["pairs"]
        is_training = check.stage == "training" and _benchmark(check) not in _COLLECTIVES
        return self._apart["training" if is_training else "groups"]

    def of(self, check: Requirement) -> set[str]:
        """Return the nodes that are not to take this check at all."""
        nodes = {node for node, impacts in self.rejected.items() if _must_wait(check, impacts)}
        needs_others = check.span == "pair" or _benchmark(check) in _COLLECTIVES
        return nodes.union(self.apart(check)) if needs_others else nodes

    def waived_out(self, criteria: Criteria) -> dict[str, tuple[str, list[str]]]:
        """Return what is waived on each node, and the checks that this keeps it from."""
        checks = defaultdict(list)
        for check in criteria.checks:
            out = self.of(check)
            for node in criteria.required_of(check, self.apart(check)):
                checks[node].append(check.name if node in out else f"{check.name} with other nodes")
        return {node: (self._apart["training"][node], names) for node, names in sorted(checks.items())}

    def notes(self, untaken: Mapping[str, Sequence[str]], criteria: Criteria) -> Iterator[str]:
        """Yield notes on the postponed checks. `untaken` has those that each faulty node did not take."""
        alike = defaultdict(list)
        for node in filter(self.rejected.__contains__, untaken):
            alike[", ".join(untaken[node]), ""].append(node)
        for node, (what, checks) in self.waived_out(criteria).items():
            alike[", ".join(checks), what].append(node)
        for (names, what), nodes in alike.items():
            who = some(nodes, len(nodes))
            if what:
                yield f"These checks did not run on {who} because of the waived {what}: {names}."
            else:
                yield f"These checks wait for the repair of {who}, and may find more faults: {names}."


def _reach(node: str, finding: Finding, fleet: Fleet, waivers: Waivers) -> Reach | None:
    """Return the smallest kind of job across nodes that the fault slows, or None."""
    is_slow = finding.check in _SLOW and (
        finding.severity == "reject"
        or (finding.severity == "incomplete" and waivers.covering([node], finding))
    )
    if not (is_slow or is_dead(node, finding, waivers)):
        return None
    impact = _impact(node, finding, fleet, waivers)
    if impact == "dead rail":
        return "pairs"
    if impact == "network" or finding.part in (str(NODE), str(NVLINK)):
        return "groups"
    return "training" if impact == "gpus" else None


def _unlike_most(parts: Mapping[str, set[str]], fleet: Fleet) -> set[str]:
    """Return the nodes whose faults most others do not share. Jobs must still run where most share one."""
    kinds = {node: (fleet.hardware[fleet.rows[node]], frozenset(own)) for node, own in parts.items()}
    alike = Counter(kinds.values())
    return {node for node, kind in kinds.items() if 2 * alike[kind] <= len(fleet.cohorts[kind[0]])}


def _if_two_are_left(nodes: set[str], gone: set[str], fleet: Fleet) -> set[str]:
    """Return the nodes that can stay out and still leave two peers. A slow job proves more than none."""
    if not nodes:
        return nodes
    left = Counter(fleet.hardware[fleet.rows[node]] for node in fleet.rows.keys() - nodes - gone)
    return {node for node in nodes if left[fleet.hardware[fleet.rows[node]]] > 1}


def _impact(node: str, finding: Finding, fleet: Fleet, waivers: Waivers) -> Impact:
    if finding.check in _STOPS_ALL_JOBS:
        return "all jobs"
    topology, part = fleet.topologies.get(node), adapter_of(finding)
    if topology and any(nic.name == part for nic in topology.nics):
        if all(nic.name != part for nic in fabric_of(topology).adapters):
            return "host"
        return "dead rail" if is_dead(node, finding, waivers) else "network"
    if part.startswith(_OF_THE_NETWORK):
        return "network"
    if part.startswith("CPU"):
        return "cpu"
    return "host" if part.startswith(_OF_THE_HOST) else "gpus"


def _benchmark(check: Requirement) -> str:
    return check.entry.partition(":")[0]


def _takes_all_rails(check: Requirement) -> bool:
    return check.span != "node" and _benchmark(check) not in _BY_RAIL and not check.is_over_nvlink


def _must_wait(check: Requirement, impacts: set[Impact]) -> bool:
    if "all jobs" in impacts or check.span == "group" or check.stage in ("burn-in", "training"):
        return True
    if _takes_all_rails(check):
        return not impacts <= {"cpu", "host"}
    if _benchmark(check) == "tcp-bw":  # Unlike RDMA, TCP is only as fast as the CPU.
        return "cpu" in impacts
    return "gpus" in impacts and (_benchmark(check) in _COLLECTIVES or check.is_over_nvlink)
