"""Find a node's GPUs without loading a vendor's library."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Literal

from sb.node.sysfs import read

VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
NVIDIA, AMD = "10de", "1002"  # These are PCI vendor ids.
# These are the vendors and classes of compute cards. A display adapter of either vendor is not one.
ACCELERATORS = {(NVIDIA, "0302"), (AMD, "0380"), (AMD, "1200")}
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container")


def selected_gpus(environ: Mapping[str, str] = os.environ) -> list[str] | None:
    """Return the devices that CUDA_VISIBLE_DEVICES or a ROCm equivalent names; None when none is set."""
    for variable in VISIBILITY_VARIABLES:
        if variable in environ:
            names = [name.strip() for name in environ[variable].split(",")]
            # As in the runtimes, the first name that is no device ends the list.
            return list(takewhile(lambda name: name[:1] not in ("", "-") and name != "NoDevFiles", names))
    return None


def count_gpus(root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> int:
    """Return how many GPUs a process here should be able to use. A card whose driver is dead still counts."""
    selected = selected_gpus(environ)
    if selected is not None:
        return len(selected)
    driven = _with_a_driver(root)
    # A container sees the whole bus, and only the GPUs that it was given.
    if driven and in_a_container(root, environ):
        return driven
    return max(driven, len(_own_cards(root, NVIDIA) + _own_cards(root, AMD)))


@cache
def has_gpus() -> bool:
    """Tell whether this machine has any. Reading the bus is slow, so a worker's ranks inherit the answer."""
    return count_gpus(environ={}) > 0


def gpu_platform(root: Path = Path("/")) -> Literal["cuda", "rocm"] | None:
    """Return the GPUs' platform. The PCI bus is read too, so that a card whose driver is dead is found."""
    if _own_cards(root, NVIDIA) or any(root.glob("dev/nvidia[0-9]*")):
        return "cuda"
    return "rocm" if _own_cards(root, AMD) or _with_a_driver(root) else None


def in_a_container(root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> bool:
    in_a_pod = root == Path("/") and "KUBERNETES_SERVICE_HOST" in environ
    return in_a_pod or any((root / name).exists() for name in _CONTAINER_MARKS)


def _with_a_driver(root: Path) -> int:
    nvidia = sum(1 for path in root.glob("dev/nvidia*") if re.fullmatch(r"nvidia\d+", path.name))
    if nvidia or not (root / "dev/kfd").exists():
        return nvidia
    # KFD lists CPUs as well; they have no SIMD units.
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")
    return sum(1 for path in nodes if re.search(r"^simd_count [1-9]", read(path), re.MULTILINE))


def compute_cards(root: Path, vendor: str) -> list[Path]:
    """Return the cards' folders in sysfs, in the order of the bus."""
    folders = (path for path in root.glob("sys/bus/pci/devices/*") if read(path / "vendor")[2:] == vendor)
    return sorted(path for path in folders if (vendor, read(path / "class")[2:6]) in ACCELERATORS)


def _own_cards(root: Path, vendor: str) -> list[Path]:
    """Return the compute cards, except those that are passed through to a virtual machine."""
    return [path for path in compute_cards(root, vendor) if "vfio" not in read(path / "uevent")]
