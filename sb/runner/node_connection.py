"""A node connection tracks whether one node of a run can be reached.

A node whose connection has closed or gone silent has an outage: its jobs wait, and sb reconnects. If it is
not back when the lease has run out, it is lost.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sb.benchmarks.harness.failures import Outcome
from sb.plan.jobs import Facts
from sb.runner.link import Link
from sb.runner.running_attempt import RunningAttempt

_SECONDS_TO_NOTICE = 25.0  # Even with a long lease, partners must not wait for a dead node.
_SECONDS_BETWEEN_TRIES = 2.0
_LEAST_SECONDS_TO_RECONNECT = 5.0


@dataclass
class Outage:
    reason: str
    deadline: float
    next_try: float | None = None  # none while a link is open


@dataclass
class NodeConnection:
    connect: Callable[[], Link]
    lease: float
    link: Link = field(init=False)
    facts: Facts | None = None
    address: str | None = None
    running: RunningAttempt | None = None
    quiet: bool = False  # silent for long enough to free its partners
    report_pending: bool = False  # A job was given up while it was quiet, and it has not reported its end.
    outage: Outage | None = None
    lost: Outcome | None = None
    undeployed: bool = False  # It answered, and has nothing to run jobs in.
    offered: bool = False  # The schedule knows that it is free.

    def __post_init__(self) -> None:
        self.link = self.connect()

    @property
    def settled(self) -> bool:
        return self.facts is not None or self.lost is not None

    @property
    def in_doubt(self) -> bool:
        return not self.lost and bool(self.quiet or self.report_pending or self.outage)

    @property
    def is_silent(self) -> bool:
        return self.link.silence > min(self.lease / 2, _SECONDS_TO_NOTICE)

    @property
    def needs_new_link(self) -> bool:
        # TCP backs off for so long that an old connection may stay silent when a new one would answer.
        return self.link.silence > self.lease * 5 / 6

    def forgive(self, seconds: float) -> None:
        """Do not count a time in which the runner could neither listen nor reconnect."""
        self.link.forgive_silence(seconds)
        if self.outage:
            self.outage.deadline += seconds

    def disconnect(self, reason: str, *, silent: bool) -> None:
        now = time.monotonic()
        left = max(self.lease - self.link.silence, _LEAST_SECONDS_TO_RECONNECT) if silent else self.lease
        self.outage, self.quiet, self.report_pending = Outage(reason, now + left), False, False
        self.close_link(retry_in=0)

    def close_link(self, retry_in: float = _SECONDS_BETWEEN_TRIES) -> None:
        assert self.outage
        self.link.close()
        self.outage.next_try = time.monotonic() + retry_in

    def keep_reconnecting(self) -> bool:
        """Reconnect if a try is due, and return False once it is time to give up."""
        # A worker that has started gets as much time as on the first connection.
        assert self.outage
        now, next_try = time.monotonic(), self.outage.next_try
        if next_try is None and self.link.reached:
            return not self.link.overdue()
        if next_try is not None and next_try <= now <= self.outage.deadline:
            self.link, self.outage.next_try = self.connect(), None
        return now <= self.outage.deadline
