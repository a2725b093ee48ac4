"""The runner stays open and takes batches of jobs, so that a caller can choose each from the last."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import TracebackType

from sb.benchmarks.definition.unsupported import why_unsupported
from sb.benchmarks.harness.failures import Outcome, Unavailable, outcome_of
from sb.health.checks import Surveyed
from sb.interrupts import on_interrupt
from sb.plan.hosts import Host
from sb.plan.jobs import Facts, Job, Plan
from sb.results.records import UNMEASURED, Attempt
from sb.runner.archive import Archive
from sb.runner.node_pool import Listener, NodePool, unreachable
from sb.runner.process import make_room_for
from sb.runner.progress import Progress
from sb.runner.recorder import Recorder
from sb.runner.running_attempt import RunningAttempt
from sb.runner.schedule import Schedule
from sb.runner.transport.route import require_transports
from sb.worker.protocol import Message, WorkerSettings
from sb.worker.rank_outcomes import INTERRUPTED

_SECONDS_TO_STOP = 15.0
_SECONDS_TO_CLOSE = 5.0
_NO_ANSWER = unreachable("it does not answer")


class Runner:
    """While it is open, it shows its progress, and Ctrl-C makes it end the work on all nodes."""

    def __init__(
        self,
        hosts: Sequence[Host],
        recorder: Recorder,
        settings: WorkerSettings,
        archive: Archive,
        progress: Progress,
        concurrency: int | None = None,
    ) -> None:
        require_transports(hosts)
        make_room_for(len(hosts))
        self.interruptions, self.recorder = 0, recorder
        self._hosts, self._progress, self._concurrency = hosts, progress, concurrency
        self._running: set[RunningAttempt] = set()
        self._schedule = Schedule([])
        self._finished: list[Attempt] = []
        self._numbers = recorder.folder.attempts_used()
        past = recorder.folder.attempts()
        self._recorded = {
            attempt.job: attempt.attempt for attempt in past if attempt.status not in UNMEASURED
        }
        self._pool = NodePool(
            hosts, recorder, settings, archive, progress, Listener(self._offer, self._settle, self._hear)
        )
        self._nodes = self._pool.connections
        self._cleanup = ExitStack()

    def __enter__(self) -> Runner:
        self._cleanup.enter_context(on_interrupt(self.interrupt))
        self._cleanup.enter_context(self._progress.shown(len(self._hosts)))
        self._cleanup.callback(self._pool.close)
        self._pool.open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Dismiss the workers. After an error only disconnect, so that they keep their journals."""
        self._pool.stopping = self._pool.closing = True
        with self._cleanup:
            if error is None:
                working = [
                    node for node in self._nodes.values() if node.facts and not (node.lost or node.in_doubt)
                ]
                for node in working:
                    node.link.send({"type": "bye"})
                self._wait_until(lambda: all(node.lost for node in working), _SECONDS_TO_CLOSE)

    def interrupt(self) -> None:
        """Stop the work. A second call stops waiting for nodes. This is safe in a signal handler."""
        self.interruptions += 1
        self._pool.stopping = True
        self._pool.wake()

    def facts(self) -> dict[str, Facts]:
        """Wait until each node has answered or failed, and return the facts of those that answered."""
        self._wait_for_each(self._nodes, lambda name: self._nodes[name].settled)
        return {name: node.facts for name, node in self._nodes.items() if node.facts}

    def survey_again(self) -> dict[str, Surveyed]:
        """Survey the nodes between batches. A node that does not come back from an outage is left out."""
        before, latest = dict(self.recorder.latest), self.recorder.latest
        asked = [name for name, node in self._nodes.items() if node.facts and not node.lost]
        self._pool.send((name for name in asked if not self._nodes[name].outage), {"type": "survey"})
        self._wait_for_each(
            asked, lambda name: latest[name] is not before[name] or bool(self._nodes[name].lost)
        )
        return {name: latest[name] for name in asked if latest[name] is not before[name]}

    def unreachable(self) -> dict[str, str]:
        return {name: node.lost.reason or "" for name, node in self._nodes.items() if node.lost}

    def undeployed(self) -> list[str]:
        return [name for name, node in self._nodes.items() if node.undeployed]

    def run(
        self, plan: Plan, jobs: Sequence[Job], *, deadline: float = math.inf, at_once: bool = False
    ) -> list[Attempt]:
        """Return when every job of the batch has ended, at the deadline, or when interrupted.

        A job that failed through a lost connection is tried once more, if all its nodes have come back.
        A worker that had finished it answers from its journal.
        """
        most = len(jobs) if at_once else self._concurrency or len(jobs)

        def is_over() -> bool:
            return self.interruptions > 0 or time.monotonic() >= deadline

        attempts = self._run_batch(plan, jobs, most, is_over)
        unmeasured = {attempt.job for attempt in attempts if attempt.status in UNMEASURED}
        again = [job for job in jobs if job.id in unmeasured] if unmeasured else []
        connections = [self._nodes[name] for name in {name for job in again for name in job.nodes}]
        self._wait_until(lambda: is_over() or not any(node.in_doubt for node in connections))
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
            if len(self._running) < most and (index := self._schedule.take()) is not None:
                self._start_attempt(plan, jobs[index])
            else:
                self._pool.handle_next()
        if self._running:
            self._stop_everything()
        return self._finished

    def _offer(self, name: str) -> None:
        """Tell the schedule if the node is free. A lost node is, so that its jobs end as unreachable."""
        node = self._nodes[name]
        if node.settled and not (node.offered or node.running or node.in_doubt):
            node.offered = True
            self._schedule.offer(name)

    def _start_attempt(self, plan: Plan, job: Job) -> None:
        self._numbers[job.id] += 1
        running = RunningAttempt(plan, job, self._numbers[job.id], self._pool.send)
        self._running.add(running)
        nodes = {name: self._nodes[name] for name in job.nodes}
        for node in nodes.values():
            node.running, node.offered = running, False
        # A node may have disconnected while it waited for the others.
        obstacles = {
            name: node.lost or _NO_ANSWER for name, node in nodes.items() if node.lost or node.in_doubt
        }
        if job.workload.benchmark is None:
            unsupported = outcome_of(Unavailable(why_unsupported(job.workload.name)), smoke=plan.smoke)
            obstacles = dict.fromkeys(nodes, unsupported) | obstacles
        for name, outcome in obstacles.items():
            running.settle(name, outcome)
        if not obstacles:
            self._progress.started(job)
            addresses = [node.address for node in nodes.values()]
            running.start(addresses, self._recorded.get(job.id, 0))
        self._record_if_finished(running)

    def _stop_everything(self) -> None:
        self._progress.note(
            f"{'Interrupted' if self.interruptions else 'Out of time'}: ending the work on all nodes."
        )
        for running in self._running:
            running.stop(failure=False)
        self._wait_until(lambda: not self._running or self.interruptions > 1, _SECONDS_TO_STOP)
        for running in list(self._running):
            for name in running.job.nodes:
                running.settle(name, INTERRUPTED)
            self._record_if_finished(running)

    def _wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._pool.handle_next()

    def _wait_for_each(self, names: Iterable[str], condition: Callable[[str], bool]) -> None:
        for name in names:
            while not (condition(name) or self.interruptions):
                self._pool.handle_next()

    def _hear(self, name: str, message: Message) -> None:
        running, kind = self._nodes[name].running, message["type"]
        if not running or (message["job"], message["attempt"]) != (running.origin.job, running.number):
            return
        if kind == "values":
            self.recorder.values(running, name, message["values"])
        elif kind == "log":
            running.logged.add(name)
            self.recorder.log(running.origin, name, message["text"])
        elif kind == "trace":
            self.recorder.trace(running.origin, name, message["text"])
        elif kind == "seen":
            self.recorder.seen(running.origin, name, message["watched"])
        elif kind == "watched":
            self.recorder.watched(running.origin, name, message["watched"])
        else:
            running.hear(name, message)
            if kind == "done" and message["report"]["wedged"]:
                self._pool.lose(name, f"it is stuck: a process of {running.job.label} could not be ended")
            elif kind == "done" and message.get("leaving"):  # It must not be sent another job.
                self._pool.disconnect(name, "its worker has ended")
            self._record_if_finished(running)

    def _settle(self, name: str, outcome: Outcome) -> None:
        """End the node's part in its current job, which frees its partners."""
        if running := self._nodes[name].running:
            running.settle(name, outcome)
            self._record_if_finished(running)

    def _record_if_finished(self, running: RunningAttempt) -> None:
        if not running.is_finished or running not in self._running:
            return
        attempt = self.recorder.attempt(running.attempt())
        if attempt.status not in UNMEASURED:
            self._recorded[attempt.job] = attempt.attempt
        self._running.remove(running)
        self._finished.append(attempt)
        self._progress.finished(attempt)
        for name in running.job.nodes:
            self._nodes[name].running = None
            self._offer(name)
