"""Read the PCIe tree from sysfs."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from pathlib import Path

from sb.node.machine import NEEDS_ROOT, Machine
from sb.node.topology import PciDevice, PcieLink

BRIDGE = "0604"
# These are QEMU's root ports and switch ports, whose link speeds and widths are made up.
EMULATED_PORTS = ("1b36:000c", "8086:3420", "104c:8232", "104c:8233")
_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_AER_FILES = {
    "aer_correctable": "aer_dev_correctable",
    "aer_nonfatal": "aer_dev_nonfatal",
    "aer_fatal": "aer_dev_fatal",
}
_INTERNAL_CLASSES = ("0600", "08", "11")  # These are a CPU's own registers, of which a server has hundreds.
_FIRST_EXTENDED_CAPABILITY, _ACS_CAPABILITY = 0x100, 0x000D
_ACS_REDIRECTS = 0b1100  # These bits redirect peer requests and their completions.


def read_pci(machine: Machine) -> list[PciDevice]:
    devices = []
    slots = {machine.read(path / "address"): path.name for path in machine.glob("sys/bus/pci/slots/*")}
    for entry in sorted(machine.glob("sys/bus/pci/devices/*")):
        kind = machine.read(entry / "class")[2:6]
        if not kind or kind.startswith(_INTERNAL_CLASSES):
            continue
        above = [address for address in addresses_above(entry) if address != entry.name]
        driver = re.search(r"^DRIVER=(.+)", machine.read(entry / "uevent"), re.MULTILINE)
        vendor, device = (machine.read(entry / name)[2:] for name in ("vendor", "device"))
        devices.append(
            PciDevice(
                address=entry.name,
                parent=above[-1] if above else None,
                vendor=vendor,
                device=device,
                kind=kind,
                driver=driver[1] if driver else driver_of(entry),
                numa_node=numa_node_of(machine, entry),
                link=None if f"{vendor}:{device}" in EMULATED_PORTS else link_of(machine, entry),
                virtual_function=(entry / "physfn").is_symlink(),
                # A root port sends peer traffic to the CPU whatever ACS says.
                acs_redirects=_acs_redirects(machine, entry) if kind == BRIDGE and above else None,
                counters=error_counters(machine, entry),
                slot=slots.get(entry.name.rpartition(".")[0]),
            )
        )
    if not (machine.root / "sys/bus/pci/devices").is_dir():
        machine.missed("PCI devices", "there is no /sys/bus/pci")
    return devices


def path_to_root(address: str | None, devices: Mapping[str, PciDevice]) -> list[PciDevice]:
    """Return the device itself, then each bridge above it."""
    path: list[PciDevice] = []
    while address is not None and address in devices and len(path) <= len(devices):
        path.append(devices[address])
        address = path[-1].parent
    return path


def addresses_above(path: Path) -> list[str]:
    """Return the PCI devices on the way to a sysfs entry, from the root down."""
    return [part for part in path.resolve().parts if _ADDRESS.fullmatch(part)]


def address_of(path: Path) -> str | None:
    """Return the PCI device that an adapter, an interface or a disk hangs from."""
    found = addresses_above(path / "device") or addresses_above(path)
    return found[-1] if found else None


def driver_of(device: Path) -> str | None:
    return (device / "driver").resolve().name if (device / "driver").is_symlink() else None


def numa_node_of(machine: Machine, device: Path) -> int | None:
    number = machine.number(device / "numa_node")
    return number if number is not None and number >= 0 else None


def error_counters(machine: Machine, device: Path) -> dict[str, int]:
    counters = {}
    for name, file in _AER_FILES.items():
        if counts := dict(re.findall(r"^(.+) (\d+)$", machine.read(device / file), re.MULTILINE)):
            totals = [int(count) for kind, count in counts.items() if kind.startswith("TOTAL")]
            counters[name] = totals[0] if totals else sum(map(int, counts.values()))
    return counters


def link_of(machine: Machine, device: Path) -> PcieLink | None:
    def speed(file: str) -> float | None:
        found = re.match(r"[\d.]+(?= GT/s)", machine.read(device / file))
        return float(found[0]) if found else None

    def width(file: str) -> int | None:
        lanes = machine.number(device / file)
        return lanes if lanes and lanes <= 32 else None  # 0 and 63 or 255 mean that there is no link to read

    link = PcieLink(
        speed("current_link_speed"),
        width("current_link_width"),
        speed("max_link_speed"),
        width("max_link_width"),
    )
    return link if link != PcieLink() else None


def _acs_redirects(machine: Machine, bridge: Path) -> bool | None:
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) < _FIRST_EXTENDED_CAPABILITY:  # Other users get its first 64 bytes.
        machine.missed("ACS", NEEDS_ROOT)
        return None
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        capability, following, _, control = struct.unpack_from("<4H", config, offset)
        if capability == _ACS_CAPABILITY:
            return bool(control & _ACS_REDIRECTS)
        offset = following >> 4 & 0xFFC
    return False
