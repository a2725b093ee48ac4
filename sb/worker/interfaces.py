"""Tell gloo, NCCL and Open MPI on which interface the group reaches this node.

Left alone, gloo listens where the host name resolves to, which is often loopback. NCCL and Open MPI also try
bridges such as virbr0, whose address is the same on every node, and then hang.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from sb.node.network import interface_of, is_loopback
from sb.node.sysfs import read
from sb.worker.protocol import JobSpec

_CHOSEN = re.compile("(oob_tcp|prte)_if_(in|ex)clude")


def for_ranks(address: str, spec: JobSpec, env: Mapping[str, str]) -> dict[str, str]:
    """Return variables that each rank sets itself, since mpirun would copy its own to all nodes."""
    interface = interface_of(address)
    settings = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
    if len(spec.nodes) == 1:
        return settings
    if interface and not _is_in_files("NCCL_SOCKET_IFNAME", _nccl_files(env)):
        settings["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without `=`, eth1 would also mean eth10.
    if spec.mode == "mpi" and not _is_in_files("btl_tcp_if_", _mpi_files(env)):
        name, value = ("include", interface) if interface else ("exclude", "lo,docker0,virbr0")
        settings[f"OMPI_MCA_btl_tcp_if_{name}"] = value
    return settings


def for_launcher(command: str, address: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return variables for mpirun and its daemons, which also use TCP. Open MPI 5 refuses loopback."""
    interface = None if is_loopback(address) else interface_of(address)
    is_chosen = any(_CHOSEN.search(text) for text in (command, *env))
    if not interface or is_chosen or _is_in_files("oob_tcp_if_", _mpi_files(env)):
        return {}
    return {f"{project}_MCA_oob_tcp_if_include": interface for project in ("OMPI", "PRTE")}


def without_mpiruns_interface(command: str) -> str:
    """Remove mpirun's interface from a daemon's command, since its name may differ on this node."""
    return re.sub(r''' (?:-mca|--prtemca) oob_tcp_if_include "[^"]*"''', "", command)


def apply(settings: Mapping[str, str]) -> None:
    """Set the variables in a rank, unless the site or the config has set them."""
    # Open MPI refuses an include list together with an exclude list.
    for name, value in settings.items():
        stem = name.removesuffix("include").removesuffix("exclude")
        if not any(known.startswith(stem) for known in os.environ):
            os.environ[name] = value


def _is_in_files(setting: str, files: Iterable[Path]) -> bool:
    """Tell whether a site's file has the setting, which a variable would override."""
    return any(re.search(rf"(?m)^\s*{setting}\w*\s*=", read(file)) for file in files)


def _nccl_files(env: Mapping[str, str]) -> list[Path]:
    return [Path("/etc/nccl.conf"), Path(env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))]


def _mpi_files(env: Mapping[str, str]) -> list[Path]:
    mpirun = Path(shutil.which("mpirun", path=env.get("PATH")) or "/usr/bin/mpirun").resolve()
    folders = (Path("/etc/openmpi"), mpirun.parents[1] / "etc", Path(env.get("OPAL_PREFIX", "/"), "etc"))
    own = Path(os.path.expanduser("~/.openmpi/mca-params.conf"))
    return [own, *(folder / "openmpi-mca-params.conf" for folder in folders)]
