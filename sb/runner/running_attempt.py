"""The runner's side of an attempt relays messages between its nodes and merges their reports."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sb.benchmarks.harness.failures import Outcome, precedence
from sb.plan.jobs import Job, Plan
from sb.plan.launch import mpi_node_rank, spec_for
from sb.results.folder import log_name
from sb.results.records import FAILURES, Attempt, Result, ReturnCode, now, peers_of
from sb.results.typed import from_json
from sb.text import printable, some
from sb.worker.barrier import Barrier
from sb.worker.protocol import GRACE, Message, Report, spans_of
from sb.worker.rank_outcomes import CUT_SHORT


@lru_cache(maxsize=4096)
def _metric_name(model: str | None, metric: str) -> str:
    return "/".join(filter(None, [model, printable(metric)]))


@dataclass(frozen=True)
class Origin:
    """All values of an attempt have these fields in common."""

    job: str
    attempt: int
    benchmark: str
    model: str | None
    smoke: bool

    def line(self, node: str, value: Message) -> Message:
        """Return the fields of the value's result."""
        metric = _metric_name(self.model, value["metric"])
        return {**value, **vars(self), "node": node, "metric": metric, "value": float(value["value"])}


class RunningAttempt:
    def __init__(
        self, plan: Plan, job: Job, number: int, send: Callable[[Iterable[str], Message], None]
    ) -> None:
        self.job, self.number = job, number
        self.origin = Origin(job.id, number, job.entry.key, job.workload.model, plan.smoke)
        self.logged: set[str] = set()
        self._plan, self._send = plan, send
        self._started, self._began = now(), time.monotonic()
        self._sent_to: set[str] = set()
        self._reports: dict[str, Report] = {}
        self._barrier = Barrier(range(len(job.nodes)))
        self._node_ranks = {node: rank for rank, node in enumerate(job.nodes)}
        self._stopping = self._interrupted = False
        self._first_to_fail: str | None = None

    @property
    def is_finished(self) -> bool:
        return len(self._reports) == len(self.job.nodes)

    @cached_property
    def _spans(self) -> list[list[int]]:
        return spans_of(self._plan.nodes[node] for node in self.job.nodes)

    def awaits(self, node: str) -> bool:
        """Tell whether the node has got the job and has not yet reported its end."""
        return node in self._sent_to and node not in self._reports

    def start(self, addresses: list[str | None], recorded: int) -> None:
        """Send the job to the first node. The others get it once that node has found a free port.

        `recorded` is the last attempt whose end is in the run folder: a journal may hold a later one.
        """
        peer = next(filter(None, addresses[1:]), None)
        self._send_spec(0, {"master": None, "peer": peer, "recorded": recorded})

    def settle(self, node: str, outcome: Outcome) -> None:
        """End the part of a node that cannot report for itself."""
        codes = [outcome.code] * self.job.proc_num
        self._finish_node(node, Report(outcome.status, outcome.cause, outcome.reason, codes), grace=0)

    def stop(self, *, failure: bool, grace: float = 0) -> None:
        self._stopping = True
        self._interrupted |= not failure
        for node in self.job.nodes:
            if self.awaits(node):
                self._send([node], {"type": "stop", "job": self.job.id, "failure": failure, "grace": grace})
            elif node not in self._reports:
                self._reports[node] = Report(
                    "interrupted", None, CUT_SHORT.reason, [CUT_SHORT.code] * self.job.proc_num
                )

    def hear(self, node: str, message: Message) -> None:
        kind, nodes = message["type"], self.job.nodes
        if kind == "done":
            report = Report(**message["report"])
            precedence(report.status, report.cause)  # This raises for an unknown status.
            if len(report.codes) != self.job.proc_num:
                raise ValueError("the report has the wrong number of ranks")
            self._finish_node(node, report, GRACE)
        elif kind == "started" and not self._stopping:
            for rank in range(1, len(nodes)):
                self._send_spec(
                    rank, {"master": message["master"], "peer": message["master"][0], "recorded": 0}
                )
        elif kind == "failing" and not self._stopping:
            self._first_to_fail = node
            self.stop(failure=True, grace=GRACE)
        elif kind == "spawn":
            daemon = {"type": "spawn", "job": self.job.id, "command": message["command"]}
            self._send([nodes[mpi_node_rank(message["host"])]], daemon)
        elif kind == "meet":
            self._met(self._barrier.arrive(self._node_ranks[node], list(message["values"])))
        elif kind == "left":
            self._met(self._barrier.leave(self._node_ranks[node]))

    def result(self, node: str, value: Message) -> Result:
        job = self.job
        if value["rank"] not in (None, *range(job.proc_num)):
            raise ValueError("a value came from an unknown rank")
        # An empty list stays: that value is the node's own, and not its group's.
        peers = peers_of(node, job.nodes) if value["peers"] is None else value["peers"]
        return from_json(Result, self.origin.line(node, {**value, "peers": peers}))

    def attempt(self) -> Attempt:
        job = self.job
        by_blame = sorted(self._reports.items(), key=self._blame)
        culprit, worst = by_blame[0]
        codes = {node: self._reports[node].codes for node in job.nodes}
        if worst.status in FAILURES and not any(map(any, codes.values())):  # It was the launcher.
            codes = {node: [ReturnCode.EXCEPTION] * job.proc_num for node in job.nodes}
        alike = [
            (node, report)
            for node, report in by_blame
            if (report.status, report.cause) == (worst.status, worst.cause)
        ]
        logged = next((node for node, _ in by_blame if node in self.logged), None)
        return Attempt(
            job=job.id,
            attempt=self.number,
            benchmark=job.entry.key,
            nodes=list(job.nodes),
            started=self._started,
            smoke=self._plan.smoke,
            status=worst.status,
            cause=worst.cause,
            reason=self._reason([item for item in alike if any(item[1].codes)] or alike),
            seconds=round(max(time.monotonic() - self._began, worst.seconds), 3),  # a replay takes no time
            log=log_name(logged, job.id, self.number) if logged else None,
            log_tail=self._reports[logged or culprit].tail or None,
            model=job.workload.model,
            round=job.round,
            group=job.group,
            return_codes=codes,
            suffixes=job.suffixes,
            cut_short=self._interrupted and worst.status in FAILURES,
        )

    def _blame(self, item: tuple[str, Report]) -> tuple[int, bool, bool]:
        """Return a sort key that puts the node most likely at fault first."""
        # A node that only waited is not at fault. A later failure is often caused by the first one.
        node, report = item
        only_waited = report.cause is None or not any(report.codes)
        return precedence(report.status, report.cause), only_waited, node != self._first_to_fail

    def _reason(self, reports: list[tuple[str, Report]]) -> str | None:
        nodes_by_reason: dict[str, list[str]] = {}
        for node, report in reports:
            if report.reason:
                nodes_by_reason.setdefault(printable(str(report.reason)), []).append(node)
        parts = [
            reason
            if len(nodes) == len(self.job.nodes) and reports[0][1].status != "unreachable"
            else f"{some(nodes)}: {reason}"
            for reason, nodes in nodes_by_reason.items()
        ]
        return "; ".join(parts[:3]) or None

    def _send_spec(self, rank: int, details: Message) -> None:
        node, benchmark = self.job.nodes[rank], self.job.workload.benchmark
        assert benchmark
        spec = {**vars(spec_for(self._plan, self.job, benchmark, rank)), "nodes": self._spans}
        self._sent_to.add(node)
        self._send([node], {"type": "start", "order": spec, "attempt": self.number, **details})

    def _finish_node(self, node: str, report: Report, grace: float) -> None:
        if node in self._reports and node in self._sent_to:
            return
        self._reports[node] = report
        self._met(self._barrier.leave(self._node_ranks[node]))
        if report.status != "ok" and not (self._stopping and (grace or not self._sent_to)):
            self.stop(failure=True, grace=grace)

    def _met(self, values: list[list[object] | None] | None) -> None:
        if values is not None:
            ranks = [value for of_node in values for value in of_node or [None] * self.job.proc_num]
            present = [self.job.nodes[rank] for rank in self._barrier.present]
            self._send(present, {"type": "met", "job": self.job.id, "values": ranks})
