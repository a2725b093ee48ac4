"""Decide which prefixes a fork of the worker can honour. Forking is much faster than starting Python."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from sb.node.placement import cpus_in

_PLAIN_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=([\w,./:+=@%^-]*)(?: +|$)", re.ASCII)
# The loader, libc and the interpreter read these when a program starts, and never again.
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ")
_SUM = r"\$\(\([\d +*/%-]+\)\)"
_NUMBERS = rf"(?:[\d,-]|{_SUM})+"
_COMPUTED_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*)=(?:[\w,./:+=@%^-]|{_SUM})*", re.ASCII)
_NUMACTL_OPTION = rf"(?:-[NCcm] *|--(?:cpunodebind|physcpubind|cpubind|membind)[= ]){_NUMBERS}"
# These words set only the variables, CPUs, memory nodes or priority of the command that follows them.
_PLACING = re.compile(
    rf"(?:(?:{_COMPUTED_ASSIGNMENT.pattern}|env|numactl(?: +{_NUMACTL_OPTION})+"
    rf"|taskset +(?:-c|--cpu-list) +{_NUMBERS}|nice(?: +-n *{_NUMBERS})?)(?: +|$))*",
    re.ASCII,
)
_SEEN_BY_CAT = re.compile(
    r"(?s)\d+ \(cat\) (?:\S+ ){16}(?P<nice>-?\d+) .*?\nCpus_allowed_list:\s*(?P<cpus>\S+)\n[^\0]*\0"
)


class Forkable(NamedTuple):
    env: dict[str, str]
    placing: str  # the rest of the prefix


def forkable(prefix: str, env: Mapping[str, str]) -> Forkable | None:
    """Return the effect of a prefix and `env`, or None if they need a new program."""
    merged, rest = dict(env), prefix.strip(" ")
    while match := _PLAIN_ASSIGNMENT.match(rest):
        merged[match[1]], rest = match[2], rest[match.end() :]
    names = [*merged, *_assigned_in(rest)]
    if _PLACING.fullmatch(rest) and not any(name.startswith(_READ_AT_START) for name in names):
        return Forkable(merged, rest)
    return None


def apply_placing(placing: str) -> bool:
    """Run the prefix on `cat`, and give this process the variables, CPUs, memory and priority that it got."""
    names, binds_memory = _assigned_in(placing), " -m" in placing or " --membind" in placing
    # The first NUL of `cmdline` ends the text, and `environ` follows.
    files = ["stat", "status", *(["numa_maps"] if binds_memory else []), "cmdline", "environ"]
    cat = " ".join([placing, "cat", *(f"/proc/self/{name}" for name in files)])
    said = os.fsdecode(
        subprocess.run(cat, shell=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    )
    if not (found := _SEEN_BY_CAT.match(said)):
        return False
    try:
        if binds_memory and not _bind_memory(found[0]):
            return False
        os.sched_setaffinity(0, cpus_in(found["cpus"]))
        os.setpriority(os.PRIO_PROCESS, 0, int(found["nice"]))
    except OSError:
        return False
    variables = (entry.partition("=") for entry in said[found.end() :].split("\0"))
    os.environ.update({name: value for name, _, value in variables if name in names})
    return True


def _assigned_in(placing: str) -> list[str]:
    return re.findall(r"(?:^| )([A-Za-z_]\w*)=", placing)


def _bind_memory(numa_maps: str) -> bool:
    """Take over the memory policy with numactl's own library."""
    if not (policy := re.search(r"(?m)^[0-9a-f]+ bind:([\d,-]+)", numa_maps)):
        return False
    libnuma = ctypes.CDLL("libnuma.so.1")
    libnuma.numa_parse_nodestring.restype = ctypes.c_void_p
    if nodes := libnuma.numa_parse_nodestring(policy[1].encode()):
        libnuma.numa_set_membind(ctypes.c_void_p(nodes))
    return bool(nodes)
