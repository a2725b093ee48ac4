"""Describe a node's parts and their state. None always means "could not be read", never zero.

PCI addresses are written as sysfs writes them: `0000:4b:00.0`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Throttle = Literal["power-cap", "sw-thermal", "hw-thermal", "hw-slowdown", "power-brake"]

PCIE_SPEEDS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}  # GT/s, by generation


@dataclass
class PcieLink:
    speed: float | None = None  # GT/s
    width: int | None = None
    max_speed: float | None = None
    max_width: int | None = None


@dataclass
class PciDevice:
    address: str
    parent: str | None  # the bridge above it
    vendor: str  # four hex digits, as are the next two
    device: str
    kind: str  # class and subclass: 0604 is a bridge
    driver: str | None = None
    numa_node: int | None = None
    link: PcieLink | None = None
    virtual_function: bool = False
    acs_redirects: bool | None = None  # of a bridge: whether peer traffic detours through the CPU
    counters: dict[str, int] = field(default_factory=dict)  # aer_correctable, aer_nonfatal, aer_fatal
    slot: str | None = None  # the firmware's name for the slot that it sits in


@dataclass
class GpuLink:
    kind: Literal["nvlink", "xgmi"]
    index: int
    active: bool
    remote: str | None = None  # the PCI address of the GPU or switch at the far end


@dataclass
class GpuProcess:
    pid: int
    name: str | None = None
    memory_bytes: int | None = None


@dataclass
class GpuReading:
    """These values change from second to second."""

    temperature: float | None = None  # °C
    power: float | None = None  # W
    power_limit: float | None = None
    utilisation: float | None = None  # %
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    core_clock: int | None = None  # MHz
    memory_clock: int | None = None
    throttle: list[Throttle] | None = None
    link: PcieLink | None = None  # an idle GPU lowers its speed
    # Errors since the driver was loaded. Only those that could be read are present: corrected_ecc,
    # uncorrected_ecc, pcie_replays, and link_errors and the other link_* of NVLink or xGMI;
    # and, over the GPU's life, remap_correctable_error, remap_uncorrectable_error, retired_pages.
    counters: dict[str, int] = field(default_factory=dict)
    alarms: list[str] = field(default_factory=list)  # what the driver says is wrong now; see node.yaml


@dataclass
class Gpu:
    """This is a whole card, however it is partitioned."""

    index: int  # the runtime's number for it, or for its first partition, when all are visible
    vendor: Literal["nvidia", "amd"]
    pci: str | None = None
    model: str | None = None
    uuid: str | None = None
    serial: str | None = None
    firmware: str | None = None  # VBIOS
    numa_node: int | None = None
    nearest_nic: str | None = None
    fault: str | None = None  # why it cannot be asked: it is lost, or hangs
    ecc_enabled: bool | None = None
    ecc_enabled_after_reset: bool | None = None
    mig_enabled: bool | None = None
    partitions: int = 1  # how many GPUs HIP takes it for
    partition_mode: str | None = None  # of an AMD GPU's compute and memory, as "SPX, NPS1"
    repair_pending: bool | None = None  # a row remap or page retirement waits for a reset
    repair_failed: bool | None = None  # a row could not be remapped, or SRAM errors passed their threshold
    fabric_state: str | None = None  # "completed", "not started", "in progress" or "failed: WHY"
    nvlink_domain: str | None = None  # CLUSTER-UUID.CLIQUE, where NVLink reaches beyond the node
    links: list[GpuLink] = field(default_factory=list)
    processes: list[GpuProcess] | None = None
    reading: GpuReading = field(default_factory=GpuReading)
    module: int | None = None  # the place of an SXM or OAM module on its baseboard


@dataclass
class Port:
    number: int
    state: str  # ACTIVE, DOWN, INIT, ...
    physical_state: str  # LinkUp, Polling, Disabled, ...
    link_layer: str  # InfiniBand, Ethernet, or Unknown as on EFA
    rate: float | None = None  # Gb/s
    counters: dict[str, int] = field(default_factory=dict)  # errors only
    gid_index: int | None = None  # of an Ethernet port: the one for RoCE v2 with a routable address


@dataclass
class Nic:
    """This is an RDMA adapter with its ports, or else a network interface with a device behind it."""

    name: str
    pci: str | None = None
    model: str | None = None
    driver: str | None = None
    firmware: str | None = None
    guid: str | None = None
    numa_node: int | None = None
    interfaces: list[str] = field(default_factory=list)
    speed: float | None = None  # Gb/s of its interface; an adapter's is in its ports
    ports: list[Port] = field(default_factory=list)
    nearest_gpu: int | None = None
    board: str | None = None
    manages_nvswitches: bool = False  # as on an HGX B200; only root can tell
    default_route: bool = False  # the node reaches the world through it
    counters: dict[str, int] = field(default_factory=dict)  # errors of a NIC that has no ports
    serial: str | None = None  # This and the next are from the card's VPD, which only root can read.
    part_number: str | None = None


@dataclass
class Disk:
    name: str
    size_bytes: int
    model: str | None = None
    serial: str | None = None
    firmware: str | None = None
    rotational: bool | None = None
    pci: str | None = None


@dataclass
class FileSystem:
    mount: str
    device: str
    kind: str
    size_bytes: int
    free_bytes: int
    free_inodes: int | None = None


@dataclass
class Socket:
    index: int
    model: str | None
    cores: int
    threads: int
    serial: str | None = None  # its PPIN, which only root can read, where the BIOS allows it


@dataclass
class NumaNode:
    index: int
    cpus: str  # as the kernel lists them: 0-23,96-119
    memory_bytes: int | None = None


@dataclass
class MemoryModule:
    slot: str
    size_bytes: int
    kind: str | None = None
    speed: str | None = None
    manufacturer: str | None = None
    part: str | None = None
    serial: str | None = None


@dataclass
class Platform:
    hostname: str | None = None
    manufacturer: str | None = None
    product: str | None = None
    virtual: bool = False
    confined: bool = False  # seen from a container or a job, which may be given only some devices
    boot_id: str | None = None
    boot_arguments: list[str] = field(default_factory=list)
    iommu: Literal["off", "passthrough", "translating"] | None = None
    modules: list[str] | None = None
    fabric_manager_running: bool | None = None
    imex: str | None = None  # "stopped", or the daemon's own word such as READY, or else "running"
    imex_channel: bool | None = None
    numa_balancing: bool | None = None
    gpudirect: bool | None = None  # whether RDMA can reach an NVIDIA GPU's memory
    serial: str | None = None  # the chassis's; only root can read it


@dataclass
class Topology:
    platform: Platform = field(default_factory=Platform)
    sockets: list[Socket] = field(default_factory=list)
    numa_nodes: list[NumaNode] = field(default_factory=list)
    memory_bytes: int | None = None
    memory_modules: list[MemoryModule] = field(default_factory=list)
    pci: list[PciDevice] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    nics: list[Nic] = field(default_factory=list)
    disks: list[Disk] = field(default_factory=list)
    file_systems: list[FileSystem] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # kernel, os, bios, driver, cuda, rocm, nccl, ofed
    unread: dict[str, str] = field(default_factory=dict)  # what, and why not
