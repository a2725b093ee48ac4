"""Runner, worker and ranks exchange JSON lines, each with a `type`.

runner to worker   start (a JobSpec), stop, met, spawn, survey, beat, bye; and packed, which holds a long one
worker to runner   hello, survey, started, values, log, trace, seen, watched, meet, left, failing, spawn,
                   done (a Report), beat, note, lost
rank to worker     hello, value, meet, end; and spawn, from mpirun's agent
worker to rank     task, met

A worker speaks to the one in its container as the runner does, but says halt (an Outcome) for stop. That one
sends each value by itself.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sb.benchmarks.harness.task import Task
from sb.results.records import Cause, Status

Message = dict[str, Any]
Inside = Literal["host", "docker", "venv", "container"]
"""Jobs run here. `venv` is the one that deploy made, if any. `container` marks the inner worker."""

RANK_PROGRAM = '"$SB_PYTHON" "$SB_CODE" rank "$SB_SOCKET"'
MPI_AGENT = "mpi-agent"  # a script in the workspace
GRACE = 10.0  # seconds that ranks get to finish after another rank of the job has failed
BEATS_IN_A_LEASE = 5
_MARK = b"sb-message:"
_LONGEST_LINE = 64 << 20
_LONGEST_PLAIN = 8192


def beat_interval(lease: float) -> float:
    """Return the seconds between heartbeats."""
    # Three fit in the 25 s of silence that free a node's partners. More would burden the runner.
    return min(8.0, lease / BEATS_IN_A_LEASE)


@dataclass(frozen=True)
class WorkerSettings:
    """A worker gets these settings when it starts."""

    run: str  # the same when a run is resumed, which is how a node finds its journal
    lease: float = 60.0
    files: dict[str, str] = field(default_factory=dict)  # for its workspace
    probe_seconds: float = 10.0
    programs: bool = False  # whether its survey includes what only programs can tell
    kernel_log: bool = False
    needs_kernel_log: bool = False  # whether to warn at once if a pod may not read it
    sysroot: str | None = None
    capture: bool = False  # whether it sends all that its survey read
    inside: Inside = "host"
    paths: list[str] = field(default_factory=list)  # disks and files that jobs name, and a container needs
    folders: list[str] = field(default_factory=list)  # the same, of those that jobs write in
    prefix: str | None = None  # a command that stands for Docker, such as Apptainer's
    holder: str | None = None  # who is to hold the node, in words; a mere survey does not
    nodes: list[str] = field(default_factory=list)  # of the run; a JobSpec names its group by places here
    node: str = ""
    address: str | None = None
    remote: bool = False
    secrets: list[str] = field(default_factory=list, repr=False)  # those that jobs may print


@dataclass(frozen=True)
class Launch:
    """The worker starts this process, which is one rank or a launcher of several."""

    program: str  # bash text
    prefix: str = ""
    env: dict[str, str] = field(default_factory=dict)
    rank: int | None = None

    @property
    def command(self) -> str:
        return f"{self.prefix} {self.program}".strip()


@dataclass(frozen=True)
class JobSpec:
    """It describes one node's part of a job."""

    job: str
    task: Task
    mode: str
    nodes: Sequence[str]
    node_rank: int
    proc_num: int
    parallel: bool
    joint: bool  # the ranks may wait for each other, so one's failure ends them all
    timeout: float
    bind: bool  # ranks go to their GPU's NUMA node
    monitor: float | None  # seconds between samples of telemetry
    env: dict[str, str]
    launches: list[Launch]  # none on the nodes where mpirun starts a daemon
    host_program: str | None = None  # If the host has it, the job runs there and not in the container.

    @property
    def turns(self) -> int:
        """Ranks that run one after the other each have the whole timeout."""
        return 1 if self.parallel else self.proc_num

    @classmethod
    def from_json(cls, data: Message, all_nodes: Sequence[str]) -> JobSpec:
        """Read a spec whose `nodes` are in the form that `spans_of` returns."""
        nodes = [node for first, end in data["nodes"] for node in all_nodes[first:end]]
        launches = [Launch(**launch) for launch in data["launches"]]
        return cls(**{**data, "task": Task(**data["task"]), "nodes": nodes, "launches": launches})


def spans_of(places: Iterable[int]) -> list[list[int]]:
    """Return the places as [first, end) ranges, so that a group of thousands takes a few numbers."""
    spans: list[list[int]] = []
    for place in places:
        if spans and spans[-1][1] == place:
            spans[-1][1] += 1
        else:
            spans.append([place, place + 1])
    return spans


@dataclass(frozen=True)
class Report:
    """It tells how one node's part of a job ended."""

    status: Status
    cause: Cause | None
    reason: str | None
    codes: list[int | None]
    tail: list[str] = field(default_factory=list)
    seconds: float = 0
    wedged: bool = False  # a process survived SIGKILL, so later numbers from this node would be false


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), default=vars).encode() + b"\n"


def packed(line: bytes) -> bytes:
    """Compress a long line. The barrier values of thousands of ranks are alike, and go to every node."""
    if len(line) <= _LONGEST_PLAIN:
        return line
    return encode({"type": "packed", "data": base64.b64encode(zlib.compress(line)).decode()})


def unpacked(message: Message) -> Message:
    if message["type"] == "packed":
        message = json.loads(zlib.decompress(base64.b64decode(message["data"])))
    return message


class Damaged(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "other output damaged its worker's messages; stop what a start-up script leaves printing"
        )


class Checksums:
    """A worker shares its output with whatever a login script or an entrypoint left running.

    So each message starts a new line, and bears a checksum of all so far. Each end has one of these.
    """

    def __init__(self) -> None:
        self._sum = 0

    @staticmethod
    def marks(line: bytes) -> bool:
        return line.startswith(_MARK)

    def add(self, line: bytes) -> bytes:
        return b"\n%s%s" % (self._head(line.removesuffix(b"\n")), line)

    def remove(self, line: bytes) -> bytes | None:
        """Return the message, or None for other output. Raise Damaged if one was changed or lost."""
        if not self.marks(line):
            return None
        message = line.partition(b" ")[2]
        if not line.startswith(self._head(message)):
            raise Damaged
        return message

    def _head(self, message: bytes) -> bytes:
        self._sum = zlib.crc32(message, self._sum)
        return b"%s%08x " % (_MARK, self._sum)


class Lines:
    """It cuts a stream into lines, wherever its chunks happen to end."""

    def __init__(self) -> None:
        self.partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        *lines, self.partial = (self.partial + data).split(b"\n")
        if len(self.partial) > _LONGEST_LINE:
            raise ValueError("a line is too long")
        return lines
