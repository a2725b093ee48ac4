"""The lines of results.jsonl and jobs.jsonl. Formats only gain fields; any other change raises SCHEMA."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import datetime, timezone
from enum import IntEnum
from typing import Any, Literal, TypedDict, TypeVar

from sb.errors import Exit

SCHEMA = 1
MONITOR = "monitor"  # stands where a benchmark's name does, in the values of telemetry
SUPPORT = "_support"  # ends the name of a value that says whether a case ran; its notes say how it ended
_MOST_PEERS = 16  # a larger group's members are in jobs.jsonl, and need not be on each of its values

Status = Literal["ok", "failed", "timeout", "skipped", "unreachable", "interrupted"]
Cause = Literal["hardware", "wrong-data", "setup", "unknown"]
Support = Literal["ran", "unsupported", "wrong", "out of memory", "failed"]
Better = Literal["higher", "lower"]

FAILURES: tuple[Status, ...] = ("failed", "timeout")
FAULTS: tuple[Cause, ...] = ("hardware", "wrong-data")  # These need no second sighting.
UNMEASURED: tuple[Status, ...] = ("unreachable", "interrupted")


class ReturnCode(IntEnum):
    """SuperBench's `return_code` metric. It has no code for a node that could not be reached."""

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
    """One measured value."""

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


class Gpus(TypedDict):
    model: str
    count: int | None


@dataclass(frozen=True)
class Attempt:
    """One attempt at a job."""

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
    # For each node, each rank's code; None for a rank that had nothing to do.
    return_codes: dict[str, list[int | None]] = field(default_factory=dict)
    # The `:n` after each rank's metrics in SuperBench's names; None when the entry has a single rank.
    suffixes: list[int] | None = None
    cut_short: bool = False  # one rank had failed, and the run was interrupted before the others were done
    images: list[str] | None = None  # the ids of the Docker images that it ran in
    values: int | None = None  # how many lines of results.jsonl are its own, so that a loss shows
    gpus: dict[str, Gpus] | None = None  # by node, as an imported file tells them

    @property
    def label(self) -> str:
        return label_of(self.job)

    def has_lost_values(self, lines: int) -> bool:
        """`lines` is how many of its own results.jsonl has now. An older folder cannot tell."""
        return lines < (self.values or 0)

    @property
    def has_ended(self) -> bool:
        return self.status not in UNMEASURED

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def is_fault(self) -> bool:
        """Whether it needs no second sighting, and no later pass erases it."""
        return self.failed and self.cause in FAULTS

    @property
    def unfinished(self) -> bool:
        return self.status in UNMEASURED or self.cut_short


Record = TypeVar("Record")


def to_line(record: Result | Attempt) -> dict[str, Any]:
    """The record as JSON data, without the optional fields that say nothing."""
    line: dict[str, Any] = {"schema": SCHEMA}
    for spec in fields(record):
        value = getattr(record, spec.name)
        if spec.default is MISSING or value is not spec.default:
            line[spec.name] = value
    return line


def from_line(kind: type[Record], line: Mapping[str, Any]) -> Record:
    """Fields that a later version added are passed over."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in line.items() if name in known})


def now() -> str:
    """Times in this form sort as text."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def label_of(job: str) -> str:
    """A job's id without its nodes. An entry's tag may hold `@`, and a node's name may not."""
    return job.rpartition("@")[0]


def group_name(nodes: Sequence[str]) -> str:
    """For a job's id. A mode's larger groups are disjoint, so their first node tells them apart."""
    return "+".join(nodes) if len(nodes) <= 2 else f"{nodes[0]}+{len(nodes) - 1}"


def peers_of(node: str, group: Sequence[str]) -> list[str] | None:
    return [other for other in group if other != node] if 1 < len(group) <= _MOST_PEERS + 1 else None


def last_attempts(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    return {attempt.job: attempt for attempt in attempts}


def exit_code(attempts: Iterable[Attempt]) -> Exit:
    statuses = {attempt.status for attempt in attempts}
    if statuses.intersection(FAILURES):
        return Exit.FAILED
    return Exit.INCOMPLETE if statuses.intersection(UNMEASURED) else Exit.OK
