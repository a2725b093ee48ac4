"""The runner stays open and takes batches of jobs, so that a caller can choose each from the last."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from types import TracebackType

from sb.benchmarks.absent import why_absent
from sb.benchmarks.failures import Outcome, Unavailable, outcome_of
from sb.node.locality import rails_of
from sb.plan.hosts import Host
from sb.plan.jobs import Facts, Job, Plan
from sb.results.records import UNMEASURED, Attempt, Cause, ReturnCode
from sb.runner.archive import Archive
from sb.runner.flight import Flight
from sb.runner.link import Link
from sb.runner.member import Member
from sb.runner.process import allow_many_files, on_interrupt
from sb.runner.progress import Progress
from sb.runner.recorder import Recorder
from sb.runner.schedule import Schedule
from sb.runner.transport import Dialler, require_transports
from sb.text import printable
from sb.worker.endings import INTERRUPTED
from sb.worker.protocol import Message, Welcome

_SECONDS_TO_STOP = 15.0
_SECONDS_TO_PART = 5.0
_WATCH_INTERVAL = 0.25
_AWAY = Outcome("unreachable", "unknown", "it does not answer", ReturnCode.UNREACHABLE)


class Runner:
    """While it is open, it shows its progress, and Ctrl-C makes it end the work on all nodes."""

    def __init__(
        self,
        hosts: Sequence[Host],
        recorder: Recorder,
        welcome: Welcome,
        archive: Archive,
        progress: Progress,
        concurrency: int | None = None,
    ) -> None:
        require_transports(hosts)
        self.interruptions = 0
        self._hosts, self.recorder, self._welcome, self._archive = hosts, recorder, welcome, archive
        self._progress, self._concurrency = progress, concurrency
        self._events: SimpleQueue[tuple[str, int, Message] | None] = SimpleQueue()
        self._nodes: dict[str, Member] = {}
        self._images: dict[str, dict[str, str]] = {}  # by platform and identity, the first node that had it
        self._flights: set[Flight] = set()
        self._schedule = Schedule([])
        self._finished: list[Attempt] = []
        self._watched = time.monotonic()
        self._parting = False
        self._numbers = recorder.folder.attempts_used()
        past = recorder.folder.attempts()
        self._recorded = {
            attempt.job: attempt.attempt for attempt in past if attempt.status not in UNMEASURED
        }
        self._cleanup = ExitStack()

    def __enter__(self) -> Runner:
        allow_many_files()
        self._cleanup.enter_context(on_interrupt(self.interrupt))
        self._cleanup.enter_context(self._progress.shown(len(self._hosts)))
        dialler = Dialler()
        for host in self._hosts:
            self._nodes[host.name] = Member(partial(self._dial, host, dialler), self._welcome.lease)
            self._cleanup.callback(partial(self._hang_up, host.name))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """After an error the workers are only cut off, so that they keep their journals."""
        self._parting = True
        with self._cleanup:
            if error is None:
                working = [
                    node for node in self._nodes.values() if node.facts and not (node.lost or node.in_doubt)
                ]
                for node in working:
                    node.link.send({"type": "bye"})
                self._wait_until(lambda: all(node.lost for node in working), _SECONDS_TO_PART)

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
        return {name: node.facts for name, node in self._nodes.items() if node.facts}

    def unreachable(self) -> dict[str, str]:
        return {name: node.lost.reason or "" for name, node in self._nodes.items() if node.lost}

    def run(
        self, plan: Plan, jobs: Sequence[Job], *, deadline: float = math.inf, at_once: bool = False
    ) -> list[Attempt]:
        """Returns when every job of the batch has ended, at the deadline, or when interrupted.

        A job that a lost connection cost is tried once more, if all its nodes have come back. A worker that
        had finished it answers from its journal.
        """
        most = len(jobs) if at_once else self._concurrency or len(jobs)

        def is_over() -> bool:
            return self.interruptions > 0 or time.monotonic() >= deadline

        attempts = self._run_batch(plan, jobs, most, is_over)
        unmeasured = {attempt.job for attempt in attempts if attempt.status in UNMEASURED}
        again = [job for job in jobs if job.id in unmeasured] if unmeasured else []
        members = [self._nodes[name] for name in {name for job in again for name in job.nodes}]
        self._wait_until(lambda: is_over() or not any(node.in_doubt for node in members))
        again = [job for job in again if not is_over() and not any(self._nodes[n].lost for n in job.nodes)]
        self._progress.expect_more(len(again))
        return attempts + self._run_batch(plan, again, most, is_over) if again else attempts

    def _run_batch(
        self, plan: Plan, jobs: Sequence[Job], most: int, is_over: Callable[[], bool]
    ) -> list[Attempt]:
        self._schedule, self._finished = Schedule([job.nodes for job in jobs]), []
        for name, node in self._nodes.items():
            node.offered = False
            self._offer(name)
        while len(self._finished) < len(jobs) and not is_over():
            if len(self._flights) < most and (index := self._schedule.take()) is not None:
                self._take_off(plan, jobs[index])
            else:
                self._handle_next()
        if self._flights:
            self._stop_everything()
        return self._finished

    def _offer(self, name: str) -> None:
        """A lost node is free too: its jobs are to be recorded as unreachable."""
        node = self._nodes[name]
        if node.settled and not (node.offered or node.flight or node.in_doubt):
            node.offered = True
            self._schedule.offer(name)

    def _take_off(self, plan: Plan, job: Job) -> None:
        self._numbers[job.id] += 1
        flight = Flight(plan, job, self._numbers[job.id], self._send)
        self._flights.add(flight)
        nodes = {name: self._nodes[name] for name in job.nodes}
        for node in nodes.values():
            node.flight, node.offered = flight, False
        # One may have gone away while it waited for the others.
        hindrances = {name: node.lost or _AWAY for name, node in nodes.items() if node.lost or node.in_doubt}
        if job.workload.benchmark is None:
            absent = outcome_of(Unavailable(why_absent(job.workload.name)), smoke=plan.smoke)
            hindrances = dict.fromkeys(nodes, absent) | hindrances
        for name, outcome in hindrances.items():
            flight.settle(name, outcome)
        if not hindrances:
            self._progress.started(job)
            addresses = [node.address for node in nodes.values()]
            flight.start(addresses, self._recorded.get(job.id, 0))
        self._record_if_landed(flight)

    def _stop_everything(self) -> None:
        self._progress.note(
            f"{'Interrupted' if self.interruptions else 'Out of time'}: ending the work on all nodes."
        )
        for flight in self._flights:
            flight.stop(failure=False)
        self._wait_until(lambda: not self._flights or self.interruptions > 1, _SECONDS_TO_STOP)
        for flight in list(self._flights):
            for name in flight.job.nodes:
                flight.settle(name, INTERRUPTED)
            self._record_if_landed(flight)

    def _dial(self, host: Host, dialler: Dialler, number: int) -> Link:
        welcome = replace(
            self._welcome,
            node=host.name,
            address=host.peer_address,
            remote=not host.local,
            prefix=host.container,
        )
        return Link(
            host, welcome, self._archive, dialler, lambda said: self._events.put((host.name, number, said))
        )

    def _hang_up(self, name: str) -> None:
        self._nodes[name].link.close()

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
        if event is not None:
            name, number, message = event
            try:
                if number == self._nodes[name].dials and not self._nodes[name].lost:
                    self._handle(name, message)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                self._lose(name, f"its worker sent nonsense ({type(error).__name__}: {error})")
        if (pause := time.monotonic() - self._watched) > _WATCH_INTERVAL:
            self._watched = time.monotonic()
            for name, node in self._nodes.items():
                if pause > self._welcome.lease / 3:  # It was this process that stood still, as after Ctrl-Z.
                    node.link.forgive_silence()
                elif not node.lost:
                    self._watch(name, node)

    def _watch(self, name: str, node: Member) -> None:
        if node.absence:
            if not node.keep_dialling():
                self._lose(name, node.absence.reason)
        elif node.facts is None:
            if silence := node.link.overdue():
                self._lose(name, f"no sign of life for {silence:g} s")
        elif node.is_beyond_waiting:
            self._go_away(name, f"no sign of life for {node.lease:g} s", silent=True)
        elif node.is_silent and not node.quiet:
            node.quiet, reason = True, f"no sign of life for {node.link.silence:.0f} s"
            self._tell(f"{name}: {reason}; it has {node.lease:g} s in all to answer")
            if node.flight and len(node.flight.job.nodes) > 1 and node.flight.awaits(name):
                node.owes = node.flight.job.label
                self._send(name, {"type": "stop", "job": node.flight.job.id, "failure": False, "grace": 0})
            if node.flight and len(node.flight.job.nodes) > 1:
                self._settle(name, replace(_AWAY, reason=reason))
        elif node.quiet and not node.is_silent:
            node.quiet = False
            self._tell(f"{name} answers again")
            self._offer(name)

    def _go_away(self, name: str, reason: str, *, silent: bool = False) -> None:
        if self._parting or self.interruptions:
            self._lose(name, reason)
            return
        self._nodes[name].go_away(reason, silent=silent)
        if not silent:
            self._tell(f"{name}: {reason}; dialling again for {self._welcome.lease:g} s")
        self._settle(name, replace(_AWAY, reason=reason))

    def _tell(self, text: str) -> None:
        text = self.recorder.mask(printable(text))
        self.recorder.note(text)
        self._progress.warn(text)

    def _handle(self, name: str, message: Message) -> None:
        node, kind = self._nodes[name], message["type"]
        flight = node.flight
        if kind == "lost" and message.get("by_link") and node.absence:
            node.hang_up()
        elif kind == "lost" and message.get("by_link") and node.facts:
            self._go_away(name, message["reason"])
        elif kind == "lost":
            self._lose(name, message["reason"], message["cause"])
        elif kind == "note":
            self._progress.warn(f"{name}: {message['text']}")
        elif kind == "hello" and (node.facts is None or node.absence):
            self._greet(name, message)
        elif kind == "done" and node.owes:
            node.owes = None
            self._offer(name)
        elif (
            flight
            and not node.owes
            and (message["job"], message["attempt"]) == (flight.job.id, flight.number)
        ):
            self._hear_of(flight, name, message)

    def _greet(self, name: str, message: Message) -> None:
        node, before = self._nodes[name], self.recorder.surveys.get(name)
        topology = self.recorder.hello(name, message)
        if unusable := message["unusable"]:
            self._lose(name, unusable["reason"], unusable["cause"])
            return
        self._compare_image(name, message["image"])
        node.address = message["address"]
        if node.absence and before:
            self._tell(f"{name} is back")
            if before.topology.platform.boot_id != topology.platform.boot_id:
                self.recorder.rebooted(name, node.absence.during)
        else:
            guids = [nic.guid for nic in topology.nics if nic.guid]
            node.facts = Facts(int(message["gpus"]), guids, rails_of(topology))
            self._progress.connected()
        node.absence = None
        self._offer(name)

    def _hear_of(self, flight: Flight, name: str, message: Message) -> None:
        kind = message["type"]
        if kind == "value" and "finding" in message["value"]:
            self.recorder.finding(flight.origin, name, message["value"]["finding"])
        elif kind == "value":
            self.recorder.result(flight.result(name, message["value"]))
        elif kind == "log":
            flight.logged.add(name)
            self.recorder.log(flight.origin, name, message["text"])
        elif kind == "sample":
            self.recorder.sample(flight.origin, name, message["sample"])
        elif kind == "watched":
            self.recorder.watched(flight.origin, name, message["watched"])
        else:
            flight.hear(name, message)
            if kind == "done" and message["report"]["wedged"]:
                self._lose(name, f"it is wedged: a process of {flight.job.label} could not be ended")
            elif kind == "done" and message.get("leaving"):  # The next job is not to be sent after it.
                self._go_away(name, "its worker has ended")
            self._record_if_landed(flight)

    def _compare_image(self, name: str, image: Message | None) -> None:
        """Another image has other libraries, whose speed would be taken for the hardware's."""
        if image:
            first_with = self._images.setdefault(image["for"], {})
            if first_with and image["identity"] not in first_with:
                other = next(iter(first_with.values()))
                self._progress.warn(f"{name} has another image than {other}; run 'sb deploy' on all nodes")
            first_with.setdefault(image["identity"], name)

    def _lose(self, name: str, reason: str, cause: Cause = "unknown") -> None:
        node, reason = self._nodes[name], self.recorder.mask(printable(reason))
        node.lost = Outcome("unreachable", cause, reason, ReturnCode.UNREACHABLE)
        node.link.close()
        if not self._parting:
            self.recorder.note(f"{name}: {reason}")
            self._progress.lost(name, reason)
        self._settle(name, node.lost)
        self._offer(name)

    def _settle(self, name: str, outcome: Outcome) -> None:
        """Ends its part in the job that it is in, which frees its partners."""
        if flight := self._nodes[name].flight:
            flight.settle(name, outcome)
            self._record_if_landed(flight)

    def _record_if_landed(self, flight: Flight) -> None:
        if not flight.landed or flight not in self._flights:
            return
        attempt = self.recorder.attempt(flight.attempt())
        if attempt.status not in UNMEASURED:
            self._recorded[attempt.job] = attempt.attempt
        self._flights.remove(flight)
        self._finished.append(attempt)
        self._progress.finished(attempt)
        for name in flight.job.nodes:
            self._nodes[name].flight = None
            self._offer(name)
