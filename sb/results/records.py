"""These are the lines of results.jsonl and jobs.jsonl. Any change but a new field must raise SCHEMA."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, Literal, TypedDict, TypeVar

from sb.errors import Exit

SCHEMA = 1
MONITOR = "monitor"  # Telemetry values have this in place of a benchmark's name.
PARTIAL = "partial"  # A line of a trace with this field leaves out what is as in the line before.
SUPPORT = "_support"  # A value with this suffix says whether a case ran. Its notes say how it ended.
_MOST_PEERS = 16  # A larger group's nodes are listed in jobs.jsonl only, and not on each value.

Status = Literal["ok", "failed", "timeout", "skipped", "unreachable", "interrupted"]
Cause = Literal["hardware", "wrong-data", "setup", "unknown"]
Support = Literal["ran", "unsupported", "wrong", "out of memory", "failed"]
Better = Literal["higher", "lower"]

FAILURES: tuple[Status, ...] = ("failed", "timeout")
FAULTS: tuple[Cause, ...] = ("hardware", "wrong-data")  # These need no repeat to confirm them.
UNMEASURED: tuple[Status, ...] = ("unreachable", "interrupted")


class ReturnCode(IntEnum):
    """These are the values of SuperBench's `return_code` metric, plus one for an unreachable node."""

    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_RESULT = 3
    EXCEPTION = 4
    PROGRAM_NOT_FOUND = 31
    PROGRAM_FAILED = 32
    OUTPUT_NOT_PARSED = 33
    DEVICE_NOT_FOUND = 35
    KILLED = 124
    UNREACHABLE = 255


@dataclass(frozen=True)
class Result:
    """A result is one measured value."""

    job: str
    attempt: int
    node: str
    benchmark: str
    metric: str
    rank: int | None  # within the node; None when reduced over ranks
    value: float
    unit: str
    better: Better | None
    spread: float | None = None  # robust standard deviation of the samples, as a fraction of the value
    samples: int | None = None
    extremes: list[float] | None = None
    converged: bool | None = None
    peers: list[str] | None = None
    device: dict[str, Any] | None = None
    topology: dict[str, Any] | None = None
    notes: dict[str, Any] | None = None
    repeat: int | None = None  # which of `run_count` repeats, when there are several
    detail: bool = False  # one point of a sweep: it explains a headline value
    smoke: bool = False
    fingerprint: str | None = None  # of the parameters that define the workload
    tuned: dict[str, Any] | None = None  # those that may be tuned for the hardware


@dataclass(frozen=True)
class Extremes:
    """A line of telemetry.jsonl holds the worst readings of one node's GPUs during one attempt."""

    job: str
    attempt: int
    node: str
    values: dict[str, float]  # by SuperBench's name


class Gpus(TypedDict):
    model: str
    count: int | None


@dataclass(frozen=True)
class Attempt:
    """An attempt is one execution of a job."""

    job: str
    attempt: int
    benchmark: str
    nodes: list[str]
    started: str
    smoke: bool
    status: Status
    cause: Cause | None
    reason: str | None
    seconds: float
    log: str | None  # relative to the run folder
    log_tail: list[str] | None = None
    model: str | None = None
    round: int | None = None  # of a pattern
    group: int | None = None  # within that round
    # Each node has a code for each rank, which is None if the rank had nothing to do.
    return_codes: dict[str, list[int | None]] = field(default_factory=dict)
    # SuperBench's names end in `:n` for each rank. This is None when the entry has a single rank.
    suffixes: list[int] | None = None
    from_table: bool = False  # imported from a table, whose names need not be sb's
    cut_short: bool = False  # one rank had failed, and the run was interrupted before the others were done
    images: list[str] | None = None  # the ids of the Docker images that it ran in
    values: int | None = None  # how many lines of results.jsonl are its own, so that a loss shows
    gpus: dict[str, Gpus] | None = None  # by node, as an imported file tells them

    @property
    def label(self) -> str:
        return label_of(self.job)

    def has_lost_values(self, lines: int) -> bool:
        """Tell whether it wrote more than the `lines` that results.jsonl has. 0.1.0 kept no count."""
        return lines < (self.values or 0)

    @property
    def has_ended(self) -> bool:
        return self.status not in UNMEASURED

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @cached_property
    def failure_code(self) -> int:
        """Return the first code that is not 0. A job across thousands of nodes is asked once for each."""
        codes = (code for of_node in self.return_codes.values() for code in of_node if code)
        return next(codes, int(ReturnCode.EXCEPTION))

    @property
    def is_fault(self) -> bool:
        """Tell whether it failed in a way that needs no repeat, and that no later pass erases."""
        return self.failed and self.cause in FAULTS

    @property
    def unfinished(self) -> bool:
        return self.status in UNMEASURED or self.cut_short


Record = TypeVar("Record")


def to_line(record: Result | Attempt | Extremes) -> dict[str, Any]:
    """Return the record as JSON data, without the fields that have their default value."""
    line: dict[str, Any] = {"schema": SCHEMA}
    for name, default in _defaults(type(record)):  # type: ignore[arg-type]
        if (value := getattr(record, name)) is not default:
            line[name] = value
    return line


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [(spec.name, spec.default) for spec in fields(kind)]


def from_line(kind: type[Record], line: Mapping[str, Any]) -> Record:
    """Build a record without checking types. Ignore fields that a later version added."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in line.items() if name in known})


def now() -> str:
    """Return the time in UTC, in a form that sorts as text."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def label_of(job: str) -> str:
    """Return a job's id without its nodes. An entry's tag may hold `@`, and a node's name may not."""
    return job.rpartition("@")[0]


def group_name(nodes: Sequence[str]) -> str:
    """Name a group in a job's id. A mode's larger groups are disjoint, so the first node is enough."""
    return "+".join(nodes) if len(nodes) <= 2 else f"{nodes[0]}+{len(nodes) - 1}"


def peers_of(node: str, group: Sequence[str]) -> list[str] | None:
    return [other for other in group if other != node] if 1 < len(group) <= _MOST_PEERS + 1 else None


def passing_nodes(attempts: Iterable[Attempt]) -> set[str]:
    """Return the nodes that passed at least one of the attempts."""
    return set[str]().union(*(one.nodes for one in attempts if one.status == "ok"))


def last_attempts(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    return {attempt.job: attempt for attempt in attempts}


def exit_code(attempts: Iterable[Attempt]) -> Exit:
    statuses = {attempt.status for attempt in attempts}
    if statuses.intersection(FAILURES):
        return Exit.FAILED
    return Exit.INCOMPLETE if statuses.intersection(UNMEASURED) else Exit.OK
