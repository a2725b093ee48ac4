"""RDMA adapters and network interfaces, from sysfs."""

from __future__ import annotations

import re
from pathlib import Path

from sb.node import pci
from sb.node.machine import Machine
from sb.node.topology import Nic, Port

_ERROR_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_xmit_discards",
)


def read_nics(machine: Machine) -> list[Nic]:
    interfaces = [
        _interface(machine, path) for path in machine.glob("sys/class/net/*") if (path / "device").exists()
    ]
    adapters = read_adapters(machine)
    for adapter in adapters:
        own = [interface for interface in interfaces if adapter.pci and interface.pci == adapter.pci]
        adapter.interfaces = [interface.name for interface in own]
        interfaces = [interface for interface in interfaces if interface not in own]
    return adapters + interfaces


def read_adapters(machine: Machine) -> list[Nic]:
    return [
        Nic(
            name=path.name,
            pci=pci.address_of(path),
            model=machine.read(path / "hca_type") or machine.read(path / "board_id") or None,
            driver=pci.driver_of(path / "device"),
            firmware=machine.read(path / "fw_ver") or None,
            guid=(machine.read(path / "sys_image_guid") or machine.read(path / "node_guid")).replace(":", "")
            or None,
            numa_node=pci.numa_node_of(machine, path / "device"),
            ports=[_port(machine, port) for port in sorted(path.glob("ports/[0-9]*"))],
        )
        for path in machine.glob("sys/class/infiniband/*")
    ]


def _port(machine: Machine, path: Path) -> Port:
    rate = re.match(r"[\d.]+", machine.read(path / "rate"))
    counts = {name: machine.number(path / "counters" / name) for name in _ERROR_COUNTERS}
    return Port(
        number=int(path.name),
        state=machine.read(path / "state").rpartition(": ")[2],  # "4: ACTIVE"
        physical_state=machine.read(path / "phys_state").rpartition(": ")[2],
        link_layer=machine.read(path / "link_layer"),
        rate=float(rate[0]) if rate else None,
        counters={name: count for name, count in counts.items() if count is not None},
    )


def _interface(machine: Machine, path: Path) -> Nic:
    megabits = machine.number(path / "speed")
    return Nic(
        name=path.name,
        pci=pci.address_of(path),
        driver=pci.driver_of(path / "device"),
        numa_node=pci.numa_node_of(machine, path / "device"),
        interfaces=[path.name],
        speed=megabits / 1000 if megabits and megabits > 0 else None,
    )
