"""The runner stays open and takes batches of jobs, so that a caller can choose each from the last."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from types import TracebackType

from sb.benchmarks.absent import why_absent
from sb.benchmarks.failures import Outcome, Unavailable, outcome_of
from sb.plan.hosts import Host
from sb.plan.jobs import Facts, Job, Plan
from sb.plan.secrets import Mask
from sb.results.folder import RUN_LOG, RunFolder, log_name
from sb.results.records import UNMEASURED, Attempt, Cause, ReturnCode
from sb.runner.archive import Archive
from sb.runner.flight import Flight, now
from sb.runner.link import Link
from sb.runner.progress import Progress
from sb.runner.schedule import Schedule
from sb.runner.transport import Dialler
from sb.text import last_lines, printable
from sb.worker.job import INTERRUPTED
from sb.worker.protocol import Message

_SECONDS_TO_STOP = 15.0
_SECONDS_TO_PART = 5.0
_WATCH_INTERVAL = 0.25


@dataclass(frozen=True)
class Settings:
    run: str  # the same when a run is resumed, which is how a node finds its journal
    archive: Archive
    lease: float
    concurrency: int | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # for each node's workspace
    mask: Mask = field(default_factory=Mask)


@dataclass
class _Node:
    link: Link
    hello: Message | None = None
    lost: Outcome | None = None
    flight: Flight | None = None

    @property
    def settled(self) -> bool:
        return self.hello is not None or self.lost is not None


class Runner:
    def __init__(
        self, hosts: Sequence[Host], folder: RunFolder, settings: Settings, progress: Progress
    ) -> None:
        self.interruptions = 0
        self._hosts, self._folder, self._settings, self._progress = hosts, folder, settings, progress
        self._events: SimpleQueue[tuple[str, Message] | None] = SimpleQueue()
        self._nodes: dict[str, _Node] = {}
        self._flights: set[Flight] = set()
        self._schedule = Schedule([])
        self._finished: list[Attempt] = []
        self._next_watch = 0.0
        self._parting = False
        self._numbers = folder.attempts_used()
        self._recorded = {
            past.job: past.attempt for past in folder.attempts() if past.status not in UNMEASURED
        }

    def __enter__(self) -> Runner:
        settings, dialler = self._settings, Dialler()
        for host in self._hosts:
            worker = {
                "run": settings.run,
                "node": host.name,
                "lease": settings.lease,
                "address": host.peer_address,
                "remote": not host.local,
                "files": settings.files,
            }
            link = Link(host, worker, settings.archive, dialler, partial(self._deliver, host.name))
            self._nodes[host.name] = _Node(link)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """After an error the workers are only cut off, so that they keep their journals."""
        self._parting = True
        try:
            if error is None:
                working = [node for node in self._nodes.values() if node.hello and not node.lost]
                for node in working:
                    node.link.send({"type": "bye"})
                self._wait_until(lambda: all(node.lost for node in working), _SECONDS_TO_PART)
        finally:
            for node in self._nodes.values():
                node.link.close()

    def interrupt(self) -> None:
        """Safe in a signal handler. The second call stops waiting for nodes to confirm."""
        self.interruptions += 1
        self._events.put(None)

    def facts(self) -> dict[str, Facts]:
        """Waits for each node to answer or fail."""
        unsettled = list(self._nodes.values())

        def all_settled() -> bool:
            while unsettled and unsettled[-1].settled:
                unsettled.pop()
            return not unsettled or self.interruptions > 0

        self._wait_until(all_settled)
        hellos = {name: node.hello for name, node in self._nodes.items() if node.hello}
        return {name: Facts(hello["gpus"], hello["guids"]) for name, hello in hellos.items()}

    def run(self, plan: Plan, jobs: Sequence[Job]) -> list[Attempt]:
        """Returns when every job of the batch has ended, or the run was interrupted."""
        self._schedule, self._finished = Schedule([job.nodes for job in jobs]), []
        for name, node in self._nodes.items():
            if node.settled:
                self._schedule.offer(name)
        most = self._settings.concurrency or len(jobs)
        while len(self._finished) < len(jobs) and not self.interruptions:
            if len(self._flights) < most and (index := self._schedule.take()) is not None:
                self._take_off(plan, jobs[index])
            else:
                self._handle_next()
        if self._flights:
            self._stop_everything()
        return self._finished

    def _take_off(self, plan: Plan, job: Job) -> None:
        self._numbers[job.id] += 1
        flight = Flight(plan, job, self._numbers[job.id], self._send)
        self._flights.add(flight)
        nodes = {name: self._nodes[name] for name in job.nodes}
        for node in nodes.values():
            node.flight = flight
        hindrances = {name: node.lost for name, node in nodes.items() if node.lost}
        if job.workload.benchmark is None:
            absent = outcome_of(Unavailable(why_absent(job.workload.name)), smoke=plan.smoke)
            hindrances = dict.fromkeys(nodes, absent) | hindrances
        for name, outcome in hindrances.items():
            flight.settle(name, outcome)
        if not hindrances:
            self._progress.started(job)
            addresses = [node.hello["address"] for node in nodes.values() if node.hello]
            flight.start(addresses, self._recorded.get(job.id, 0))
        self._record_if_landed(flight)

    def _stop_everything(self) -> None:
        self._progress.note("Interrupted: ending the work on all nodes.")
        for flight in self._flights:
            flight.stop(failure=False)
        self._wait_until(lambda: not self._flights or self.interruptions > 1, _SECONDS_TO_STOP)
        for flight in list(self._flights):
            for name in flight.job.nodes:
                flight.settle(name, INTERRUPTED)
            self._record_if_landed(flight)

    def _deliver(self, name: str, message: Message) -> None:
        self._events.put((name, message))

    def _send(self, name: str, message: Message) -> None:
        self._nodes[name].link.send(message)

    def _wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._handle_next()

    def _handle_next(self) -> None:
        try:
            event = self._events.get(timeout=_WATCH_INTERVAL)
        except Empty:
            event = None
        if event is not None and not self._nodes[event[0]].lost:
            try:
                self._handle(*event)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                self._lose(event[0], f"its worker sent nonsense ({type(error).__name__}: {error})")
        if time.monotonic() > self._next_watch:
            self._next_watch = time.monotonic() + _WATCH_INTERVAL
            for name, node in self._nodes.items():
                if not node.lost and (silence := node.link.overdue()):
                    self._lose(name, f"no sign of life for {silence:g} s")

    def _handle(self, name: str, message: Message) -> None:
        node, kind = self._nodes[name], message["type"]
        flight = node.flight
        if kind == "lost":
            self._lose(name, message["reason"], message["cause"])
        elif kind == "note":
            self._progress.warn(f"{name}: {message['text']}")
        elif kind == "hello" and node.hello is None:
            self._log(name + ": connected by {transport}; Python {python} on {hostname}".format_map(message))
            node.hello = {**message, "gpus": int(message["gpus"])}
            self._progress.connected()
            self._schedule.offer(name)
        elif flight is None or (message["job"], message["attempt"]) != (flight.job.id, flight.number):
            return
        elif kind == "value":
            self._folder.add_results([flight.result(name, message["value"])])
        elif kind == "log":
            flight.logged.add(name)
            self._folder.add_log(
                log_name(name, flight.job.id, flight.number), self._settings.mask(message["text"])
            )
        else:
            flight.hear(name, message)
            if kind == "done" and message["report"]["wedged"]:
                self._lose(name, "it is wedged: a process there survived SIGKILL; reboot it")
            self._record_if_landed(flight)

    def _lose(self, name: str, reason: str, cause: Cause = "unknown") -> None:
        node, reason = self._nodes[name], self._settings.mask(printable(reason))
        was_settled = node.settled
        node.lost = Outcome("unreachable", cause, reason, ReturnCode.UNREACHABLE)
        node.link.close()
        if not self._parting:
            self._log(f"{name}: {reason}")
            self._progress.lost(name, reason)
        if not was_settled:
            self._schedule.offer(name)
        elif node.flight:
            node.flight.settle(name, node.lost)
            self._record_if_landed(node.flight)

    def _record_if_landed(self, flight: Flight) -> None:
        if not flight.landed or flight not in self._flights:
            return
        attempt, mask = flight.attempt(), self._settings.mask
        if attempt.status != "ok" and attempt.log and not attempt.log_tail:  # Its node could not say.
            text = (self._folder.path / attempt.log).read_text(encoding="utf-8", errors="replace")
            attempt = replace(attempt, log_tail=last_lines(text[-8192:], 20))
        attempt = replace(attempt, reason=mask(attempt.reason), log_tail=mask(attempt.log_tail))
        self._folder.add_attempt(attempt)
        if attempt.status not in UNMEASURED:
            self._recorded[attempt.job] = attempt.attempt
        self._flights.remove(flight)
        self._finished.append(attempt)
        self._progress.finished(attempt)
        for name in flight.job.nodes:
            self._nodes[name].flight = None
            self._schedule.offer(name)

    def _log(self, text: str) -> None:
        self._folder.add_log(RUN_LOG, f"{now()} {printable(text)}\n")
