"""Set the limits of the control process for a run."""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sb.errors import UsageError
from sb.text import counted

_FILES_A_NODE = 3  # two pipes to ssh and one for its password, or a pod's stream and its two local ends
_FILES_TO_CONNECT, _CONNECTING_AT_ONCE = 6, 128
_TASKS_A_NODE = 3  # a thread while it connects, and Fabric's own or the ssh of the node and of its jump host
_SPARE = 64
_OBJECTS_A_NODE = 50
_SWITCH_SECONDS_A_NODE = 0.001
_LEAST_SWITCH_SECONDS, _MOST_SWITCH_SECONDS = 0.001, 4
_PR_FUTEX_HASH, _SET_SLOTS = 78, 1
_FEW_NODES = 16


def make_room_for(nodes: int) -> None:
    """Raise the soft limits, and fail early if a hard limit is too low for so many nodes."""
    files = _FILES_A_NODE * nodes + _FILES_TO_CONNECT * min(nodes, _CONNECTING_AT_ONCE) + _SPARE
    limits = [(resource.RLIMIT_NOFILE, files, "open files", "ulimit -Hn; nofile")]
    if os.getuid() != 0:  # This limit does not apply to root.
        limits += [(resource.RLIMIT_NPROC, _TASKS_A_NODE * nodes + _SPARE, "threads", "ulimit -Hu; nproc")]
    for limit, needed, what, where in limits:
        soft, hard = resource.getrlimit(limit)
        if hard != resource.RLIM_INFINITY and hard < needed:
            raise UsageError(
                f"this machine allows a process {hard:,} {what}, but sb needs {needed:,} to reach "
                f"{counted(nodes, 'node')}; raise the limit ({where} in /etc/security/limits.conf), "
                "or use --limit to run on fewer nodes at a time"
            )
        if soft != resource.RLIM_INFINITY:
            with suppress(ValueError, OSError):
                resource.setrlimit(limit, (max(soft, needed, min(hard, 65536)), hard))
    # Each thread that waits for the interpreter's lock wakes once an interval. At the usual 5 ms, thousands
    # of them leave no time for anything else, and never clear.
    sys.setswitchinterval(
        max(sys.getswitchinterval(), min(_SWITCH_SECONDS_A_NODE * nodes, _MOST_SWITCH_SECONDS))
    )
    if sys.platform == "linux" and nodes > _FEW_NODES:
        # Newer kernels size a process's table of sleeping threads by its CPUs, and search it at each wake-up.
        slots = 1 << (_TASKS_A_NODE * nodes).bit_length()
        ctypes.CDLL(None).prctl(_PR_FUTEX_HASH, *map(ctypes.c_ulong, (_SET_SLOTS, slots, 0, 0)))
    # Otherwise queued messages would survive a collection, and soon trigger a scan of all objects.
    gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_A_NODE * nodes))


@contextmanager
def switching_often() -> Iterator[None]:
    """Let a thread make many system calls. After each, it waits a switch interval for a busy thread."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_LEAST_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
