"""Ask NVML about one GPU, whatever the age of the GPU, of its driver and of pynvml."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from sb.node.topology import PCIE_SPEEDS, Gpu, GpuLink, GpuProcess, GpuReading, PcieLink, Throttle

# NVML's numbers are fixed for ever, while an older pynvml lacks names for some.
_NEVER_ANSWERS = {2, 3, 4, 13, 25, 26}  # invalid, unsupported, forbidden, absent, wrong version, deprecated
_FAULTS = {8, 11, 15, 16}  # no auxiliary power, no interrupts, lost, needs a reset
_THROTTLES: dict[int, Throttle] = {
    0x04: "power-cap",
    0x08: "hw-slowdown",
    0x20: "sw-thermal",
    0x40: "hw-thermal",
    0x80: "power-brake",
}
_FABRIC_STATES = {1: "not started", 2: "in progress", 3: "completed"}
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_UNSIGNED_INT = 1
# These are the fields of each NVLink counter, newest GPUs first, and whether they are per link.
_LINK_FIELDS: tuple[tuple[dict[str, tuple[int, ...]], bool], ...] = (
    (
        {
            "link_errors": (219,),
            "link_packet_errors": (206, 207, 208, 209, 210, 211, 221),
            "link_recoveries": (215,),
        },
        True,
    ),
    ({"link_errors": (163,), "link_replays": (161,), "link_recoveries": (162,)}, True),
    ({"link_errors": (38, 45), "link_replays": (52,), "link_recoveries": (59,)}, False),
)
_RECOVERY_ACTION = (230, 0)
_RECOVERIES = {
    1: "gpu-reset",
    2: "node-reboot",
    3: "drain-p2p",
    4: "gpu-reset",  # The reset comes once its work has ended.
    5: "imex-recovery",
    6: "gpu-reset",  # This one resets its bus.
    7: "node-reboot",
}
# These are the flags of the fabric's health mask, by first bit. In each, 1 means yes, 2 no, and 0 unknown.
_FABRIC_FLAGS = {
    0: "nvlink-degraded",
    2: "nvlink-route-recovery",
    4: "nvlink-route-unhealthy",
    6: "nvlink-access-timeout",
}
_FABRIC_CONFIGURATION = 8  # It has four bits, and each value from 2 names a mistake.


class _Fabric(ctypes.Structure):
    """This is nvmlGpuFabricInfo_t.

    pynvml renames its own between releases, and 12.570 lays it out wrongly.
    """

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


class _FabricV2(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint), ("fabric", _Fabric), ("health", ctypes.c_uint))


@dataclass
class Device:
    """This is a GPU, by NVML's index. Any question about it may hang, and raises if it is lost."""

    nvml: Any  # the pynvml module, initialised
    index: int
    handle: Any = None
    refused: set[tuple[object, ...]] = field(default_factory=set)  # not to be asked at every sample
    link_fields: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # by counter, if answered

    def ask(self, name: str, *arguments: Any) -> Any:
        """Return the answer of nvmlDeviceGet<name>, or None if this GPU, driver or pynvml has none."""
        question = (name, *(argument for argument in arguments if isinstance(argument, (int, tuple))))
        function = getattr(self.nvml, f"nvmlDeviceGet{name}", None)
        if function is None or question in self.refused:
            return None
        if self.handle is None:
            self.handle = self.nvml.nvmlDeviceGetHandleByIndex(self.index)
        try:
            return function(self.handle, *arguments)
        except self.nvml.NVMLError as error:
            if error.value in _FAULTS:
                raise
            if error.value in _NEVER_ANSWERS:
                self.refused.add(question)
            else:
                # Both a healthy GPU and one that fell off the bus say Unknown Error. Only one has a handle.
                self.nvml.nvmlDeviceGetHandleByIndex(self.index)
            return None

    def first(self, *names: str) -> Any:
        """Return the first answer among these calls, which are the newer and older forms of one question."""
        return next((answer for answer in map(self.ask, names) if answer is not None), None)

    def filled(self, name: str, struct: ctypes.Structure) -> Any:
        """Return the answer of a call that fills in its caller's struct."""
        return None if self.ask(name, ctypes.byref(struct)) is None else struct


def address(device: Device) -> str | None:
    return _address(device.ask("PciInfo"))


def describe(device: Device, gpu: Gpu) -> None:
    """Fill the GPU in, identity first, so that one that fails partway can still be named."""
    gpu.pci = address(device)
    gpu.uuid = device.ask("UUID")
    gpu.model = device.ask("Name")
    gpu.serial = device.ask("Serial") or None
    gpu.firmware = device.ask("VbiosVersion") or None
    # pynvml's default buffer is shared by the threads of all GPUs. A card without a baseboard answers 0.
    gpu.module = device.ask("ModuleId", ctypes.c_uint()) or None
    if modes := device.ask("EccMode"):
        gpu.ecc_enabled, gpu.ecc_enabled_after_reset = map(bool, modes)
    if modes := device.ask("MigMode"):
        gpu.mig_enabled = bool(modes[0])
    gpu.repair_pending, gpu.repair_failed = _repairs(device)
    _describe_fabric(device, gpu)
    gpu.links = [
        GpuLink("nvlink", link, active, _address(device.ask("NvLinkRemotePciInfo", link)) if active else None)
        for link, active in _link_states(device).items()
    ]
    processes = device.first("ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2")
    if processes is not None:
        gpu.processes = [GpuProcess(each.pid, memory_bytes=each.usedGpuMemory) for each in processes]
    gpu.reading = sample(device)


def sample(device: Device) -> GpuReading:
    temperature = device.ask("Temperature", 0)
    # The first version counts the driver's own reserve as used.
    memory = device.ask("MemoryInfo", device.nvml.nvmlMemory_v2) or device.ask("MemoryInfo")
    rates = device.ask("UtilizationRates")
    reasons = device.first("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
    return GpuReading(
        temperature=device.ask("TemperatureV", 0) if temperature is None else temperature,
        power=_watts(device.ask("PowerUsage")),
        power_limit=_watts(device.first("EnforcedPowerLimit", "PowerManagementLimit")),
        utilisation=rates.gpu if rates else None,
        memory_used=memory.used if memory else None,
        memory_total=memory.total if memory else None,
        core_clock=device.ask("ClockInfo", _SM_CLOCK),
        memory_clock=device.ask("ClockInfo", _MEMORY_CLOCK),
        throttle=None if reasons is None else [name for bit, name in _THROTTLES.items() if reasons & bit],
        link=_pcie_link(device),
        counters=_counters(device),
        alarms=[*_recovery(device), *_fabric_faults(device)],
    )


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _address(info: Any) -> str | None:
    # A virtual machine is told all ones for an NVSwitch that stays with its host.
    if info is None or info.domain == 0xFFFFFFFF:
        return None
    function = info.busId.rpartition(".")[2] or "0"
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{function}"


def _pcie_link(device: Device) -> PcieLink | None:
    link = PcieLink(
        speed=PCIE_SPEEDS.get(device.ask("CurrPcieLinkGeneration")),
        width=device.ask("CurrPcieLinkWidth") or None,
        # The second is capped by the slot, so it hides a GPU in a slow one.
        max_speed=PCIE_SPEEDS.get(device.first("GpuMaxPcieLinkGeneration", "MaxPcieLinkGeneration")),
        max_width=device.ask("MaxPcieLinkWidth") or None,  # The slot caps this too; see nvidia.uncap_widths.
    )
    return None if link == PcieLink() else link


def _counters(device: Device) -> dict[str, int]:
    nvml = device.nvml
    rows = device.ask("RemappedRows") or (None, None)
    pages = [device.ask("RetiredPages", cause) for cause in range(nvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)]
    corrected, uncorrected = (
        device.ask("TotalEccErrors", kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    counters = {
        "corrected_ecc": corrected,
        "uncorrected_ecc": uncorrected,
        "pcie_replays": device.ask("PcieReplayCounter"),
        **_link_counters(device),
        "remap_correctable_error": rows[0],
        "remap_uncorrectable_error": rows[1],
        "retired_pages": None if None in pages else sum(map(len, pages)),
    }
    return {name: count for name, count in counters.items() if count is not None}


def _repairs(device: Device) -> tuple[bool | None, bool | None]:
    """Return whether a repair of memory waits for a reset, and whether the memory is past repair."""
    _, _, row_pending, row_failed = device.ask("RemappedRows") or (None,) * 4
    sram = device.filled("SramEccErrorStatus", device.nvml.c_nvmlEccSramErrorStatus_v1_t())
    return (
        _either(row_pending, device.ask("RetiredPagesPendingStatus")),
        _either(row_failed, sram.bThresholdExceeded if sram else None),
    )


def _either(one: int | None, other: int | None) -> bool | None:
    return None if one is None and other is None else bool(one or other)


def _recovery(device: Device) -> list[str]:
    action = _field_values(device, [_RECOVERY_ACTION]).get(_RECOVERY_ACTION)
    return [_RECOVERIES.get(action, "other-recovery")] if action else []


def _fabric_with_health(device: Device) -> Any:
    return device.filled("GpuFabricInfoV", _FabricV2(version=2 << 24 | ctypes.sizeof(_FabricV2)))


def _fabric_faults(device: Device) -> list[str]:
    info = _fabric_with_health(device)
    if info is None or _FABRIC_STATES.get(info.fabric.state) != "completed":
        return []
    faults = [name for bit, name in _FABRIC_FLAGS.items() if info.health >> bit & 0x3 == 1]
    return [*faults, "nvlink-misconfigured"] if info.health >> _FABRIC_CONFIGURATION & 0xF > 1 else faults


def _describe_fabric(device: Device, gpu: Gpu) -> None:
    versioned = _fabric_with_health(device)
    fabric = versioned.fabric if versioned else device.filled("GpuFabricInfo", _Fabric())
    if fabric is None:
        return
    gpu.fabric_state = _FABRIC_STATES.get(fabric.state)
    if gpu.fabric_state == "completed" and fabric.status:
        gpu.fabric_state = f"failed: {device.nvml.NVMLError(fabric.status)}"
    # A lone HGX board completes too, with a cluster of all zeros.
    if gpu.fabric_state == "completed" and any(fabric.cluster):
        gpu.nvlink_domain = f"{UUID(bytes=bytes(fabric.cluster))}.{fabric.clique}"


def _link_states(device: Device) -> dict[int, bool]:
    """Return whether each NVLink is up. One that the GPU lacks is refused, as unsupported or as invalid."""
    states = {link: device.ask("NvLinkState", link) for link in range(device.nvml.NVML_NVLINK_MAX_LINKS)}
    return {link: bool(state) for link, state in states.items() if state is not None}


def _link_counters(device: Device) -> dict[str, int]:
    if not device.link_fields:  # One failed call must not end the counting for good.
        device.link_fields = _link_fields(device)
    counts = _field_values(device, [key for keys in device.link_fields.values() for key in keys])
    # The sum of a part would look like a fall, and the next whole one like a rise.
    return {
        name: sum(counts[key] for key in keys)
        for name, keys in device.link_fields.items()
        if counts.keys() >= set(keys)
    }


def _link_fields(device: Device) -> dict[str, list[tuple[int, int]]]:
    links = list(_link_states(device))
    for counters, per_link in _LINK_FIELDS if links else ():
        scopes = links if per_link else [0]
        answered = {
            name: list(_field_values(device, [(number, link) for number in numbers for link in scopes]))
            for name, numbers in counters.items()
        }
        if any(answered.values()):
            return {name: keys for name, keys in answered.items() if keys}
    return {}


def _field_values(device: Device, fields: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Return the fields that have a value, by field and link, from one call."""
    answers = (device.ask("FieldValues", tuple(fields)) if fields else None) or []
    return {
        key: answer.value.uiVal if answer.valueType == _UNSIGNED_INT else answer.value.ullVal
        for key, answer in zip(fields, answers)
        if answer.nvmlReturn == 0
    }
