"""The judges of failed jobs share these types, and one wording."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from sb.results.findings import Finding, Severity
from sb.results.parts import NETWORK, Part
from sb.results.records import Attempt
from sb.text import counted
from sb.verdict.messages import BETWEEN
from sb.verdict.outcome import RECHECK, Doubts

MOST_IN_VAIN = 8  # failures of a node that prove nothing, before it gets no further partner
READ_THE_LOGS = "Read that job's log on this node, and its kernel log; the same job passes on other nodes."


@dataclass
class Failures:
    """This holds the findings and doubts that follow from the failures of one check."""

    findings: list[tuple[str, Part, Finding]] = field(default_factory=list)
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    doubts: Doubts = field(default_factory=Doubts)
    excluded: set[str] = field(default_factory=set)  # These would fail other nodes' jobs.
    isolated: dict[str, Part] = field(default_factory=dict)  # These fail with others than their piece's.
    cut_off: set[str] = field(default_factory=set)  # by a dead switch, so that no partner would help
    hidden: set[str] = field(default_factory=set)  # by a switch that fails now and then
    left_out: str | None = None  # why an optional check could not start
    dead_rails: set[tuple[str, str, int]] = field(default_factory=set)  # each node, adapter and rail's number


@dataclass(frozen=True)
class Known:
    """This holds the faults that were found before a check's failures are judged."""

    rejected: frozenset[str]
    dead: frozenset[tuple[str, str]]  # nodes, each with an adapter that carries nothing
    blamed: frozenset[str] = frozenset()  # These explain the failure of any group that they were in.
    isolated: Mapping[str, Part] = field(default_factory=dict)  # by a dead part of the fabric
    explained: frozenset[tuple[str, int]] = frozenset()  # attempts, by a part that fails now and then
    broken: frozenset[frozenset[str]] = frozenset()  # the ends of each path that some check has rejected
    hidden: frozenset[str] = frozenset()  # These are under a switch that fails now and then.
    on_trial: frozenset[str] = frozenset()  # These may yet turn out to fail now and then.


def finding_of(
    part: Part, severity: Severity, attempt: Attempt, how: str, action: str, *, log: bool = True
) -> Finding:
    return Finding(
        str(part),
        severity,
        "job",
        f"{attempt.label} {'hung' if attempt.status == 'timeout' else 'failed'}{how}: {attempt.reason}",
        action,
        attempt.failure_code,
        0,
        f"{attempt.benchmark}/return_code",
        evidence=[f"log: {attempt.log}"] if attempt.log and log else [],
    )


def finding_under(switch: Part, attempt: Attempt) -> Finding:
    """Return the finding for each node under a switch that fails, which hides any fault of its own."""
    return finding_of(NETWORK, "incomplete", attempt, f" through {switch}", RECHECK)


def finding_of_the_fabric(
    part: Part, severity: Severity, attempt: Attempt, failed: int, tests: int
) -> Finding:
    how = f" in {failed:,} of the {counted(tests, 'test')} through it"
    action = BETWEEN["groups" if part.kind == "spine" else part.kind][1]  # No spine is dead by design.
    return finding_of(part, severity, attempt, how, action)
