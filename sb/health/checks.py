"""Find what is wrong with nodes from a survey of each, without putting load on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from sb.errors import UsageError
from sb.health.gpus import check_gpus
from sb.health.kernel_hosts import by_host
from sb.health.kernel_log import judge_log, looks_like_a_kernel_log
from sb.health.nics import check_nics
from sb.health.pcie import check_pcie
from sb.health.peers import Norm, cpu_threads, fewer, norms, nvme_disks, ports_of
from sb.health.rules import Expected, Rules
from sb.node.machine import NEEDS_ROOT
from sb.node.topology import Topology
from sb.plan.clush_output import unfolded
from sb.results.findings import Finding, Severity
from sb.text import last_lines, size, some, user_path
from sb.user_files import read_text

# A node cannot be accepted unless these were read. The rest of a survey only describes it.
_REQUIRED = ("the node", "NVIDIA GPUs", "AMD GPUs", "NICs", "platform")
KERNEL_LOG, PART_OF_THE_LOG = "kernel log", "part of the kernel log"


@dataclass(frozen=True)
class Surveyed:
    topology: Topology
    kernel_log: list[str] | None = None
    clock_offset: float = 0  # seconds ahead of the control machine, at least
    captured: bool = False  # from a copy of /sys and /proc, which always lacks something
    is_remote: bool = False  # It is known not to be the control machine.
    is_absent: bool = False  # It does not answer now, and this is what it showed earlier.


def check_fleet(
    nodes: Mapping[str, Surveyed], rules: Rules, machine_type: str | None = None
) -> dict[str, list[Finding]]:
    unseen = {name: node for name, node in nodes.items() if "the node" in node.topology.unread}
    peers = norms({name: node.topology for name, node in nodes.items() if name not in unseen})
    # With enough nodes, they outvote the control machine's clock.
    true_time = median(node.clock_offset for node in nodes.values()) if len(nodes) > 2 else 0
    findings = {}
    for name, node in nodes.items():
        topology, expected = node.topology, rules.expected_of(node.topology, machine_type)
        findings[name] = list(_unchecked(node, expected))
        if name not in unseen:
            findings[name] += [
                *check_gpus(topology, expected, peers[name], rules),
                *check_pcie(_as_built(topology, expected), expected, rules),
                *check_nics(topology, expected, peers[name], rules),
                *judge_log(node.kernel_log or (), rules.kernel, topology),
                *_check_platform(topology, expected),
                *_check_capacity(topology, peers[name]),
                *_check_disks(topology, rules),
                *_check_clock(node.clock_offset - true_time, rules),
            ]
    for name, finding in _shared_gpus(nodes):
        findings[name].append(finding)
    return findings


def _as_built(topology: Topology, expected: Expected) -> Topology:
    gpus = [
        replace(gpu, reading=replace(gpu.reading, link=expected.as_built(link, topology.platform)))
        if (link := gpu.reading.link)
        else gpu
        for gpu in topology.gpus
    ]
    return replace(topology, gpus=gpus)


def _shared_gpus(nodes: Mapping[str, Surveyed]) -> Iterator[tuple[str, Finding]]:
    """Yield a finding for nodes that report the same GPUs, unless they all stand for the control machine."""
    owners = defaultdict(set)
    for name, node in nodes.items():
        for uuid in filter(None, (gpu.uuid for gpu in node.topology.gpus)):
            owners[uuid].add(name)
    for names in dict.fromkeys(tuple(sorted(names)) for names in owners.values() if len(names) > 1):
        if present := [name for name in names if not nodes[name].is_absent]:
            reason = f"it does not answer, and a GPU that it had is now in {some(present)}"
            action = "Test it once it answers. If it was renamed, waive the check `unreachable` on it."
            moved = replace(unreachable(reason), action=action)
            yield from ((name, moved) for name in names if name not in present)
            names = tuple(present)
        platforms = (nodes[name].topology.platform for name in names)
        boots = {(one.hostname, one.boot_id) for one in platforms}
        if len(boots) > 1 or (names[1:] and any(nodes[name].is_remote for name in names)):
            reason = f"{some(names)} report the same GPU UUIDs, so it is not known whose GPUs were seen"
            action = "Look for one machine under two names, or for virtual machines that share GPUs."
            finding = Finding("GPUs", "incomplete", "gpu-identity", reason, action)
            yield from ((name, finding) for name in names)


def judge_saved_log(path: Path, rules: Rules) -> dict[str, list[Finding]]:
    """Return each host's findings. A log of one host gives them under the file's name."""
    hosts = by_host(unfolded(read_text(user_path(path), "kernel log", crashed=True), str(path)))
    if len(hosts.keys() - {""}) < 2:
        hosts = {"": [line for lines in hosts.values() for line in lines]}
    logs = {host: lines for host, lines in hosts.items() if looks_like_a_kernel_log(lines)}
    if not logs:
        raise UsageError(f"{path}: holds no kernel messages; save the output of 'dmesg' or 'journalctl -k'")
    findings = {
        host: judge_log(lines, rules.kernel) if host in logs else [_no_kernel_log(lines)]
        for host, lines in hosts.items()
        if host or host in logs
    }
    if (unattributed := findings.pop("", [])) or not findings:
        findings.setdefault(path.stem, []).extend(unattributed)
    return findings


def _no_kernel_log(lines: list[str]) -> Finding:
    said = last_lines("\n".join(lines).rstrip("}\n "), 1)
    reason = ": ".join(["the log has no kernel messages from this node", *said])
    return Finding("node", "incomplete", "unchecked", reason, "Save its whole kernel log, and check again.")


def unreachable(why: str) -> Finding:
    return Finding("node", "incomplete", "unreachable", why, "Make it reachable, and check again.")


def has_devices(topology: Topology) -> bool:
    return bool(topology.gpus or ports_of(topology))


def _unchecked(node: Surveyed, expected: Expected) -> Iterator[Finding]:
    """Yield a finding for each check that could not be made, since such a check must never pass."""
    unread = node.topology.unread
    matters = has_devices(node.topology)
    tell_their_fabric = any(gpu.fabric_state for gpu in node.topology.gpus)  # as Hopper and later do
    # The kernel log is the only place where a GPU that failed and came back has left a trace.
    severities: dict[str, Severity] = dict.fromkeys(_REQUIRED, "incomplete")
    severities |= {f"GPU {gpu.index}": "incomplete" for gpu in node.topology.gpus}
    severities |= dict.fromkeys((KERNEL_LOG, "PCI devices"), "incomplete" if matters else "info")
    severities |= {PART_OF_THE_LOG: "warn" if matters else "info"}
    severities |= {
        "file systems": "warn",
        "xGMI link state": "info",  # The tests of each pair of GPUs find a link that is down.
        "fabric manager": "warn" if expected.fabric_manager and not tell_their_fabric else "info",
        **({"ACS": "warn"} if expected.acs_off else {}),
    }
    if node.captured:
        severities = {
            what: "warn" if level == "incomplete" and what != "the node" else level
            for what, level in severities.items()
        }
    missed = [what for what in severities if what in unread]
    if for_root := [what for what in missed if unread[what] == NEEDS_ROOT]:
        reason = f"not checked (needs root): {', '.join(for_root)}"
        yield Finding("node", severities[for_root[0]], "unchecked", reason, "Run as root, or with --sudo.")
    for what in missed:
        if what not in for_root:
            reason = f"not checked: {what} ({unread[what]})"
            is_out_of_sight = node.captured or what == "fabric manager"
            action = "Check the node itself." if is_out_of_sight else "Fix that, and check again."
            yield Finding("node", severities[what], "unchecked", reason, action)


def _check_platform(topology: Topology, expected: Expected) -> Iterator[Finding]:
    platform = topology.platform
    if expected.iommu and platform.iommu not in (None, *expected.iommu):
        wanted = " or ".join(expected.iommu)
        reason = f"the IOMMU is {platform.iommu}; transfers between devices need it {wanted}"
        action = (
            "Enable the IOMMU in the BIOS and boot with iommu=pt."
            if "off" not in expected.iommu
            else "Boot with iommu=pt."
        )
        yield Finding("IOMMU", "warn", "iommu", reason, action, platform.iommu, wanted)
    for argument in expected.boot_arguments or ():
        if platform.boot_arguments and argument not in platform.boot_arguments:
            yield Finding(
                "kernel",
                "warn",
                "boot-arguments",
                f"it was booted without {argument}",
                "Add it to the kernel command line.",
            )
    if expected.numa_balancing_off and platform.numa_balancing:
        reason = "NUMA balancing is on, and stalls the GPUs whenever it moves their pages"
        yield Finding("kernel", "warn", "numa-balancing", reason, "Run sysctl kernel.numa_balancing=0.", 1, 0)
    # The fabric state that the GPUs report is more reliable, and is judged with them.
    states = {gpu.fabric_state for gpu in topology.gpus} - {None}
    if expected.fabric_manager and platform.fabric_manager_running is False and not states:
        reason = "it is not running, so the GPUs cannot use their NVSwitches"
        action = "Start nvidia-fabricmanager, in the version of the driver."
        yield Finding("fabric manager", "reject", "fabric-manager", reason, action)


def _check_capacity(topology: Topology, norm: Norm) -> Iterator[Finding]:
    # Firmware keeps a little memory for itself; one module of 32 is 3%.
    if topology.memory_bytes and norm.memory_bytes and topology.memory_bytes < 0.98 * norm.memory_bytes:
        reason = f"it has {size(topology.memory_bytes)}, where its peers have {size(norm.memory_bytes)}"
        action = "Look for a module that is missing, or that the BIOS has turned off."
        yield Finding(
            "memory", "warn", "memory-size", reason, action, topology.memory_bytes, norm.memory_bytes
        )
    if (threads := cpu_threads(topology)) and (short := fewer("CPU threads", threads, None, norm.threads)):
        action = "Check its sockets, and SMT in its BIOS."
        yield Finding("CPU", "warn", "cpu-count", short[1], action, threads, short[0])
    if short := fewer("NVMe disks", nvme_disks(topology), None, norm.disks):
        action = "Look for the missing one, and reseat or replace it."
        yield Finding("disks", "warn", "disk-count", short[1], action, nvme_disks(topology), short[0])


def _check_disks(topology: Topology, rules: Rules) -> Iterator[Finding]:
    for system in topology.file_systems:
        used = 1.0 if system.free_inodes == 0 else 1 - system.free_bytes / system.size_bytes
        if not system.mount.startswith("/boot") and (severity := rules.disk_used.severity(used)):
            left = "no inodes" if system.free_inodes == 0 else f"{system.free_bytes / 2**30:.1f} GiB"
            reason = f"it is {used:.0%} full, with {left} left"
            yield Finding(
                f"disk {system.mount}", severity, "disk-full", reason, "Free some space.", round(used, 4)
            )


def _check_clock(skew: float, rules: Rules) -> Iterator[Finding]:
    if severity := rules.clock_skew_seconds.severity(abs(skew)):
        reason = f"it is {abs(skew):,.0f} s {'ahead' if skew > 0 else 'behind'}"
        yield Finding("clock", severity, "clock-skew", reason, "Check chrony or NTP.", round(skew, 1), 0)
