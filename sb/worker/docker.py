"""What `sb deploy` recorded on this node, and the container that follows from it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sb.node.machine import Machine
from sb.results.records import from_line

RECORD = "deployment.json"  # in the state folder, which is the node's own even where homes are shared
VENV = "venv"
VENV_RECORD = f"{VENV}/sb-ready"
LABEL = "sb.container"

_RDMA = "/dev/infiniband"
_NCCL_CONF = "/etc/nccl.conf"
_BY_PLATFORM = {
    "cuda": ("/dev/gdrdrv", "/dev/nvidia-caps-imex-channels"),  # beyond what the container toolkit adds
    "rocm": ("/dev/kfd", "/dev/dri"),
}
# Where Google's and Azure's images keep what NCCL cannot find out inside a virtual machine.
_TOPOLOGY_FILES = ("var/run/nvidia-topologyd/virtualTopology.xml", "opt/microsoft/*-topo.xml")


@dataclass(frozen=True)
class Deployment:
    image: str
    id: str
    platform: str  # whose GPUs the container gets: cuda, rocm, or cpu for none
    sudo: bool = False
    privileged: bool = False
    memlock: bool = True
    volumes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Offer:
    """What this node has that a container may need."""

    devices: list[str]
    files: list[str]

    @property
    def rdma(self) -> bool:
        return _RDMA in self.devices


@dataclass(frozen=True)
class Site:
    """What deploying needs to know of a node."""

    state: str
    python: str
    platform: str
    offer: Offer


def deployed_in(state: Path, name: str) -> Path | None:
    """Deploying is done as the login, whether or not the run then uses sudo."""
    folders = [state, state.with_name(f"sb-{os.environ.get('SUDO_UID', os.getuid())}")]
    return next((folder for folder in folders if os.path.exists(folder / name)), None)


def read_deployment(state: Path) -> Deployment | None:
    folder = deployed_in(state, RECORD)
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return from_line(Deployment, json.loads((folder / RECORD).read_bytes())) if folder else None
    return None


def offer_of(machine: Machine, wanted: Sequence[str] = ()) -> Offer:
    """`wanted` are the disks and files that a config names."""
    named = re.findall(
        r"^\s*NCCL_(?:TOPO|GRAPH)_FILE\s*=\s*(\S+)", machine.read(_NCCL_CONF[1:]), re.MULTILINE
    )
    found = [f"/{path.relative_to(machine.root)}" for name in _TOPOLOGY_FILES for path in machine.glob(name)]
    candidates = [_RDMA, *_BY_PLATFORM["cuda"], *_BY_PLATFORM["rocm"], _NCCL_CONF, *named, *found, *wanted]
    present = [path for path in dict.fromkeys(candidates) if os.path.exists(machine.root / path.lstrip("/"))]
    return Offer(
        [path for path in present if path.startswith("/dev/")],
        [path for path in present if not path.startswith("/dev/")],
    )


def docker_run(deployment: Deployment, offer: Offer, name: str) -> list[str]:
    """Starts the image's Python, never its entry point. Its arguments are still to be added."""
    words = ["docker", "run", "--rm", "--init", "--interactive", "--name", name, "--label", LABEL]
    # Docker would keep a copy of all that is said, and its 64 MB of shared memory are too few for NCCL.
    words += ["--network", "host", "--log-driver", "none", "--shm-size", "32g"]
    words += ["--cap-add", "IPC_LOCK", "--cap-add", "SYS_NICE"]  # to pin memory, and to choose its NUMA node
    words += ["--ulimit", "memlock=-1:-1"] if deployment.memlock else []
    words += ["--privileged"] if deployment.privileged else []
    words += ["--gpus", "all"] if deployment.platform == "cuda" else []
    foreign = {path for name, paths in _BY_PLATFORM.items() if name != deployment.platform for path in paths}
    for device in offer.devices:
        words += ["--device", device] if device not in foreign else []
    for volume in [*(f"{path}:{path}:ro" for path in offer.files), *deployment.volumes]:
        words += ["--volume", volume]
    return [*words, "--entrypoint", "python3", deployment.id]
