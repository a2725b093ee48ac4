"""Load the health rules, which are shipped as data, and merge a site's own file over them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache, reduce
from pathlib import Path
from typing import Literal

from sb.errors import UsageError
from sb.health.kernel_log import KernelRules
from sb.health.machine_types import as_platforms
from sb.node.topology import PcieLink, Platform, Topology
from sb.plan.document import Problem, check_regex, load_document, merged
from sb.plan.schema import convert
from sb.results.findings import Severity
from sb.shipped import data_folder
from sb.text import did_you_mean, user_path

_NVSWITCH = ("10de", "0680")  # These are its PCI vendor and class.


@dataclass(frozen=True)
class Levels:
    """Each field is the value from which that severity applies."""

    warn: float | None = None
    reject: float | None = None

    def severity(self, value: float) -> Severity | None:
        if self.reject is not None and value >= self.reject:
            return "reject"
        return "warn" if self.warn is not None and value >= self.warn else None


@dataclass(frozen=True)
class CounterRule:
    meaning: str = "errors"
    action: str = "Inspect the part."
    total: Levels = Levels()
    rise: Levels = Levels()
    per_second: Levels = Levels()


@dataclass(frozen=True)
class AlarmRule:
    meaning: str = "the driver reports a fault"
    action: str = "Inspect the GPU."
    severity: Severity = "reject"


@dataclass(frozen=True)
class ThrottleRule:
    meaning: str = "slowdown"
    action: str = "Check the GPU's cooling and power."
    share: Levels = Levels()


@dataclass(frozen=True)
class Match:
    gpu: str | None = None
    product: str | None = None
    min_gpus: int = 0
    nvswitch: bool | None = None
    virtual: bool | None = None

    def fits(self, topology: Topology) -> bool:
        platform = topology.platform
        models = " ".join(gpu.model or "" for gpu in topology.gpus)
        are_nvswitches = ((device.vendor, device.kind) == _NVSWITCH for device in topology.pci)
        return (
            re.search(self.gpu or "", models) is not None
            and re.search(self.product or "", f"{platform.manufacturer} {platform.product}") is not None
            and len(topology.gpus) >= self.min_gpus
            and (self.nvswitch is None or self.nvswitch == any(are_nvswitches))
            and self.virtual in (None, platform.virtual)
        )


@dataclass(frozen=True)
class Expected:
    """This is what a machine type should have. A field that is None is not checked."""

    match: Match | None = None
    gpus: int | None = None
    gpu_model: str | None = None  # a regular expression
    gpu_links: int | None = None  # active NVLinks or xGMI links of each GPU
    gpu_pcie: bool | None = None  # False where a GPU's PCIe link says nothing of its speed
    pcie_speed: float | None = None  # GT/s that the links to the GPUs can reach
    rdma_ports: int | None = None
    rdma_rate: float | None = None  # Gb/s
    acs_off: bool | None = None
    iommu: tuple[Literal["off", "passthrough", "translating"], ...] | None = None
    boot_arguments: tuple[str, ...] | None = None
    fabric_manager: bool | None = None
    imex: bool | None = None  # needed where NVLink reaches other nodes
    peer_memory: bool | None = None
    ecc: bool | None = None  # Its GPUs count their memory errors.
    partitioned: bool | None = None  # True where MIG or AMD's partitions are meant to be on
    numa_balancing_off: bool | None = None

    def as_built(self, link: PcieLink, platform: Platform) -> PcieLink:
        """Return the link, capped at this type's slot. A virtual machine shows only what its GPU could do."""
        if platform.virtual and self.pcie_speed and link.max_speed:
            return replace(link, max_speed=min(link.max_speed, self.pcie_speed))
        return link


@dataclass(frozen=True)
class Rules:
    counters: dict[str, CounterRule] = field(default_factory=dict)
    throttling: dict[str, ThrottleRule] = field(default_factory=dict)
    alarms: dict[str, AlarmRule] = field(default_factory=dict)
    disk_used: Levels = Levels()
    clock_skew_seconds: Levels = Levels()
    gpu_processes: Levels = Levels()
    platforms: dict[str, Expected] = field(default_factory=dict)
    kernel: KernelRules = field(default_factory=KernelRules)

    def platform(self, name: str, flag: str = "") -> Expected:
        if name not in self.platforms:
            hint = did_you_mean(name, self.platforms) or "; 'sb node types' lists them"
            raise UsageError(f"{flag}unknown type '{name}'{hint}")
        return self.platforms[name]

    def expected_of(self, topology: Topology, machine_type: str | None = None) -> Expected:
        layers = [
            platform
            for platform in self.platforms.values()
            if platform.match and platform.match.fits(topology)
        ]
        expected = Expected()
        for layer in [*layers, *([self.platforms[machine_type]] if machine_type else [])]:
            given = {spec.name: getattr(layer, spec.name) for spec in fields(layer)}
            expected = replace(
                expected, **{name: value for name, value in given.items() if value is not None}
            )
        return expected


@cache
def shipped_rules() -> Rules:
    return load_rules()


def load_rules(site: Path | None = None, machine_type: str | None = None) -> Rules:
    """Return the rules. Any mistake in a site's file is an error, or a misspelt rule would never apply."""
    shipped = sorted((data_folder("configs") / "health").glob("*.yaml"))
    documents = [
        load_document(path, "rules file") for path in (*shipped, *([user_path(site)] if site else []))
    ]
    ours = reduce(
        merged, (document.data for document in documents[: len(shipped)]), {"platforms": as_platforms()}
    )
    data, problems = merged(ours, documents[-1].data), documents[-1].problems
    rules: Rules = convert(data, Rules, (), problems)
    if not problems:
        problems.extend(_bad_values(rules))
        problems.extend(
            Problem((table, name), f"unknown name{did_you_mean(name, ours[table])}")
            for table in ("counters", "throttling", "alarms")
            for name in getattr(rules, table).keys() - {*ours[table], "power-cap"}
        )
    documents[-1].refuse_any_problem()
    if machine_type is not None:
        rules.platform(machine_type, "--machine-type: ")
    return rules


def _bad_values(rules: Rules) -> Iterator[Problem]:
    for name, platform in rules.platforms.items():
        match = platform.match or Match()
        patterns = {
            ("match", "gpu"): match.gpu,
            ("match", "product"): match.product,
            ("gpu_model",): platform.gpu_model,
        }
        for key, pattern in patterns.items():
            yield from check_regex(pattern, ("platforms", name, *key))
    shares = [(("throttling", name, "share"), rule.share) for name, rule in rules.throttling.items()]
    for where, levels in [(("disk_used",), rules.disk_used), *shares]:
        if max(levels.warn or 0, levels.reject or 0) > 1:
            yield Problem(where, "must be a fraction from 0 to 1; write 95% as 0.95")
