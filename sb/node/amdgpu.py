"""The state of one AMD GPU, from the files that amdgpu keeps in its PCI device's folder."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sb.node.amd_smi import known, uuid
from sb.node.gpus import AMD
from sb.node.machine import Machine
from sb.node.pci import link_of
from sb.node.topology import Gpu, GpuReading


class Lost(Exception):
    """The GPU is no longer on the bus."""


@dataclass
class Card:
    machine: Machine
    folder: Path

    def read(self, name: str | Path) -> str:
        return self.machine.read(self.folder / name)

    def number(self, name: str | Path) -> int | None:
        return self.machine.number(self.folder / name)

    def sensor(self, *names: str, per_unit: int) -> float | None:
        """The first of these hwmon files that has a value."""
        values = (self.number(self.hwmon / name) for name in names)
        return next((value / per_unit for value in values if value is not None), None)

    @cached_property
    def hwmon(self) -> Path:
        return next(self.folder.glob("hwmon/hwmon*"), self.folder / "hwmon")

    @cached_property
    def error_files(self) -> list[Path]:
        # Not xgmi_error, which reading clears.
        return sorted(self.folder.glob("ras/*_err_count"))

    @cached_property
    def edge(self) -> Path:
        """The device whose link goes to the slot. The GPU's own ends at a switch inside the card."""
        path = self.folder.resolve()
        while self.machine.read(path.parent / "vendor")[2:] == AMD:
            path = path.parent
        return path


def describe(card: Card, gpu: Gpu) -> None:
    """Fills the GPU in, identity first, so that one that fails partway can still be named."""
    gpu.uuid = gpu.uuid or uuid(card.read("unique_id"))
    gpu.model = known(card.read("product_name"))
    gpu.serial = known(card.read("serial_number"))
    gpu.firmware = known(card.read("vbios_version"))
    if mask := re.search(r"feature mask: (0x[0-9a-f]+)", card.read("ras/features")):
        gpu.ecc_enabled = bool(int(mask[1], 16) & 1)  # the lowest bit is the memory controller's
    pages = _bad_pages(card)
    if pages is not None:
        gpu.repair_pending, gpu.repair_failed = "P" in pages, "F" in pages
    gpu.reading = sample(card)


def sample(card: Card) -> GpuReading:
    reading = GpuReading(
        # The edge's, or the junction's where that is all there is, as on an MI300.
        temperature=card.sensor("temp1_input", "temp2_input", per_unit=1000),
        power=card.sensor("power1_average", "power1_input", per_unit=10**6),
        power_limit=card.sensor("power1_cap", per_unit=10**6),
        utilisation=card.number("gpu_busy_percent"),
        memory_used=card.number("mem_info_vram_used"),
        memory_total=card.number("mem_info_vram_total"),
        core_clock=_clock(card, "freq1_input", "pp_dpm_sclk"),
        memory_clock=_clock(card, "freq2_input", "pp_dpm_mclk"),
        link=link_of(card.machine, card.edge),
        counters=_counters(card),
    )
    # A GPU that has left the bus keeps its folder until a rescan, and its vendor reads as all ones.
    if not card.folder.exists() or (reading.temperature is None and _vendor_bytes(card) == b"\xff\xff"):
        raise Lost("GPU is lost")
    return reading


def _vendor_bytes(card: Card) -> bytes:
    try:
        with open(card.folder / "config", "rb", buffering=0) as file:
            return file.read(2)
    except OSError:
        return b""


def _clock(card: Card, sensor: str, levels: str) -> int | None:
    megahertz = card.sensor(sensor, per_unit=10**6)
    if megahertz is not None:
        return round(megahertz)
    current = re.search(r"(\d+)\s*Mhz\s*\*", card.read(levels), re.IGNORECASE)
    return int(current[1]) if current else None


def _counters(card: Card) -> dict[str, int]:
    counters: dict[str, int] = {}
    for path in card.error_files:
        # A deferred error (de) is an uncorrectable one whose data nothing has used yet.
        for kind, count in re.findall(r"^(ue|ce|de): (\d+)", card.read(path), re.MULTILINE):
            name = "corrected_ecc" if kind == "ce" else "uncorrected_ecc"
            name = "link_errors" if path.name.startswith("xgmi") else name
            counters[name] = counters.get(name, 0) + int(count)
    if (replays := card.number("pcie_replay_count")) is not None:
        counters["pcie_replays"] = replays
    if (pages := _bad_pages(card)) is not None:
        counters["retired_pages"] = len(pages)
    return counters


def _bad_pages(card: Card) -> list[str] | None:
    """A letter for each: R is reserved, P waits to be, and F could not be."""
    try:
        text = (card.folder / "ras/gpu_vram_bad_pages").read_text(errors="replace")
    except OSError:
        return None
    return re.findall(r"0x\w+ : 0x\w+ : ([RPF])", text)
