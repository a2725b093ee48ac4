"""Read the host around the devices: its CPUs, memory, platform and software."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sb.node.gpus import in_a_container
from sb.node.machine import Machine
from sb.node.serials import real_serial
from sb.node.topology import NumaNode, Platform, Socket

_LIBRARY_FOLDERS = ("usr/lib/*-linux-gnu", "usr/lib64", "usr/local/lib", "usr/local/cuda/lib64")
# This matches what follows a secret's name, a login before a host, and a URL's query. The group stays.
_BOOT_SECRET = re.compile(r"(?i)^([^=]*(?:pass|secret|token|key)[^=]*=).*|(=\w+:(?://)?).*(?=@)|(\?).*")
_HYPERVISORS = re.compile(
    r"Virtual Machine|KVM|QEMU|VMware|Google Compute Engine|HVM domU|OpenStack|Amazon EC2 (?!.*metal)"
)


def read_sockets(machine: Machine) -> list[Socket]:
    model = re.search(r"^model name\s*: (.+)", machine.read("proc/cpuinfo"), re.MULTILINE)
    cores: dict[int, list[str]] = defaultdict(list)
    serials: dict[int, str | None] = {}
    for path in machine.glob("sys/devices/system/cpu/cpu[0-9]*/topology"):
        if (package := machine.number(path / "physical_package_id")) is not None:
            if package not in serials:
                serials[package] = machine.read(path / "ppin") or None
            cores[package].append(
                machine.read(path / "thread_siblings_list") or machine.read(path / "core_id")
            )
    if not cores:
        machine.missed("CPUs", "there is no /sys/devices/system/cpu")
    return [
        Socket(index, model[1] if model else None, len(set(own)), len(own), serials[package])
        for index, (package, own) in enumerate(sorted(cores.items()))
    ]


def read_numa_nodes(machine: Machine) -> list[NumaNode]:
    return [
        NumaNode(int(path.name[4:]), machine.read(path / "cpulist"), total_memory(machine, path / "meminfo"))
        for path in machine.glob("sys/devices/system/node/node[0-9]*")
    ]


def total_memory(machine: Machine, meminfo: str | Path = "proc/meminfo") -> int | None:
    found = re.search(r"MemTotal:\s*(\d+) kB", machine.read(meminfo))
    return int(found[1]) * 1024 if found else None


def read_platform(machine: Machine) -> Platform:
    manufacturer, product = (
        machine.read(f"sys/class/dmi/id/{name}") for name in ("sys_vendor", "product_name")
    )
    arguments = machine.read("proc/cmdline").split()
    modules = machine.read("proc/modules")
    balancing = machine.number("proc/sys/kernel/numa_balancing")
    has_nvidia = (machine.root / "proc/driver/nvidia").exists()
    return Platform(
        hostname=machine.read("proc/sys/kernel/hostname") or None,
        manufacturer=manufacturer or None,
        product=product or None,
        virtual=bool(
            re.search(r"\bhypervisor\b", machine.read("proc/cpuinfo"))
            or _HYPERVISORS.search(f"{manufacturer} {product}")
        ),
        confined=in_a_container(machine.root)
        or bool(machine.answer("in a job", lambda: machine.live and "SLURM_STEP_ID" in os.environ)),
        boot_id=machine.read("proc/sys/kernel/random/boot_id") or None,
        boot_arguments=without_secrets(arguments),
        iommu=_iommu(machine, arguments),
        modules=sorted(line.split()[0] for line in modules.splitlines()) if modules else None,
        imex=_imex(machine) if has_nvidia else None,
        imex_channel=bool(machine.glob("dev/nvidia-caps-imex-channels/channel*")) if has_nvidia else None,
        numa_balancing=None if balancing is None else bool(balancing),
        serial=_chassis_serial(machine),
    )


def _chassis_serial(machine: Machine) -> str | None:
    # The system's serial comes first: it is the one on the label, and sleds may share a chassis serial.
    serials = (machine.read(f"sys/class/dmi/id/{name}_serial") for name in ("product", "chassis"))
    return next(filter(None, map(real_serial, serials)), None)


def without_secrets(boot_arguments: list[str]) -> list[str]:
    """Mask the secrets in a boot line, which can carry the password of a network disk or an installer."""
    return [
        _BOOT_SECRET.sub(lambda found: f"{found[found.lastindex or 0]}***", word) for word in boot_arguments
    ]


def _iommu(machine: Machine, arguments: list[str]) -> Literal["off", "passthrough", "translating"] | None:
    groups = machine.root / "sys/kernel/iommu_groups"
    if not groups.is_dir():
        return "passthrough" if "iommu=pt" in arguments else None
    kinds = [machine.read(group / "type") for group in groups.iterdir()]
    if not kinds:
        return "off"
    # Even in passthrough, the kernel translates for a few devices.
    is_identity = kinds.count("identity") * 2 > len(kinds) if any(kinds) else "iommu=pt" in arguments
    return "passthrough" if is_identity else "translating"


def fabric_manager_running(machine: Machine) -> bool | None:
    running = _is_running(machine, "nv-fabricmanage")
    if running is None:
        machine.missed("fabric manager", "the host's processes are hidden")
    return running


def _imex(machine: Machine) -> str | None:
    running = _is_running(machine, "nvidia-imex")
    if not running:
        return None if running is None else "stopped"
    # The daemon answers only where its command service is on, so no answer is no gap.
    answer = replace(machine, unread={}).run("IMEX", "nvidia-imex-ctl", "-q") or ""
    return answer.strip() if re.fullmatch(r"[A-Z_]+", answer.strip()) else "running"


def _is_running(machine: Machine, name: str) -> bool | None:
    """Return whether it runs, or None if the host's processes are hidden. Names are cut to 15 characters."""
    if in_a_container(machine.root) or (
        (machine.live or machine.is_replayed) and not machine.read("proc/1/comm")
    ):
        return None
    names = [machine.read(path) for path in machine.root.glob("proc/[0-9]*/comm")]
    return name in names if names else None


def read_versions(machine: Machine) -> dict[str, str]:
    def first(pattern: str, text: str) -> str:
        found = re.search(pattern, text, re.MULTILINE)
        return found[1] if found else ""

    # The library that torch brings is the one that its collectives use.
    folders = sys.path if machine.live else []
    own = machine.answer(
        "torch's NCCL",
        lambda: [one.name for folder in folders for one in Path(folder).glob("nvidia_nccl*.dist-info")],
    )
    system = [path for folder in _LIBRARY_FOLDERS for path in machine.glob(f"{folder}/libnccl.so.*.*")]
    versions = {
        "kernel": machine.read("proc/sys/kernel/osrelease")
        or first(r"version (\S+)", machine.read("proc/version")),
        "os": first(r'^PRETTY_NAME="?([^"\n]+)', machine.read("etc/os-release")),
        "bios": machine.read("sys/class/dmi/id/bios_version"),
        "nccl": first(
            r"(?:-|\.so\.)(\d+\.\d+\.\d+)", " ".join([*(own or ()), *(path.name for path in system)])
        ),
        "rccl": ".".join(
            re.findall(
                r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", machine.read("opt/rocm/include/rccl/rccl.h")
            )
        ),
        # ofed_info is a script that holds its answer. The kernel's own driver has no such version.
        "ofed": first(r"(?:MLNX_OFED_LINUX|OFED-internal)-([\d.-]*\d)", machine.read("usr/bin/ofed_info"))
        or first(r"^(\d+\.\d+-\d+\.\d.*)", machine.read("sys/module/mlx5_core/version")),
    }
    return {name: version for name, version in versions.items() if version}
