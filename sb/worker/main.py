"""The worker: one for each node and run, speaking JSON lines on its standard input and output."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from sb.benchmarks.failures import Outcome, SetupError
from sb.node import network
from sb.node.gpus import count_gpus
from sb.node.machine import Machine, this_machine
from sb.node.survey import longest_survey, survey
from sb.node.telemetry import Watched, watch
from sb.worker import processes
from sb.worker.binding import Seat, seats_in
from sb.worker.claim import try_to_claim
from sb.worker.docker import site_of
from sb.worker.enclosure import EnclosedJob, Enclosure, Recipe, recipe_for
from sb.worker.endings import CUT_SHORT, INTERRUPTED
from sb.worker.environment import job_environment, node_environment
from sb.worker.job import Job
from sb.worker.loop import Loop, Peer
from sb.worker.observer import Observer
from sb.worker.protocol import GRACE, Message, Order, Report, Welcome, beat_interval
from sb.worker.workspace import Workspace

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_TOLD_TO_END = replace(
    INTERRUPTED, reason="its worker lost touch with the control machine, or was told to end"
)
_SECONDS_BETWEEN_SIGNALS = 1
_SECONDS_TO_VACATE = 45
_SECONDS_TO_ENCLOSE = 180  # GPUs without persistence mode take a minute to wake


def main(state: str, welcome: Message) -> None:
    """Serve in a child, so that someone is left to end the ranks if the worker itself is killed."""
    processes.adopt_orphans()
    worker = os.fork()
    if worker == 0:
        processes.adopt_orphans()
        Worker(Path(state), Welcome(**welcome)).serve()
        processes.exit_now(0)
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(worker, number))
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    processes.reap()
    processes.end_descendants()


class Worker:
    def __init__(self, state: Path, welcome: Welcome) -> None:
        self._welcome, self._state = welcome, state
        self._address = welcome.address or (_address_of_login() if welcome.remote else None)
        self._machine = Machine(Path(welcome.sysroot or this_machine().root), welcome.probe_seconds)
        self._workspace = Workspace(state, welcome.run, welcome.node, welcome.files)
        self._env = node_environment(self._workspace)
        self._loop = Loop()
        self._runner = Peer(self._loop, 0, 1, self._hear_runner)
        self._inbox: deque[Message] = deque()
        self._job: Job | None = None
        self._seats: list[Seat] = []
        self._recipe: Recipe | None = None
        self._enclosure: Enclosure | None = None
        self._stamp: Message = {}
        self._heard, self._next_beat = time.monotonic(), 0.0
        self._leaving = self._dismissed = self._terminated = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._workspace.socket))
        self._listener.listen(socket.SOMAXCONN)
        self._loop.watch(self._listener.fileno(), self._accept)
        for number in _ENDING_SIGNALS:
            signal.signal(number, self._hear_signal)

    def serve(self) -> None:
        is_enclosed = self._welcome.inside == "enclosed"
        if not is_enclosed and (refusal := self._claim_the_node()):
            self._runner.send({"type": "lost", "reason": refusal, "cause": "setup"})
            self._leaving, self._dismissed = True, not self._workspace.finished
        else:
            self._runner.send({**({} if is_enclosed else self._arrive()), "type": "hello"})
        while not self._leaving:
            if not self._inbox:
                self._wait(self._welcome.lease)
            elif (message := self._inbox.popleft())["type"] == "start":
                self._run(message)
        self._close_enclosure()
        self._runner.flush()
        if self._dismissed:
            self._workspace.remove()

    def _claim_the_node(self) -> str | None:
        """Or says why not. It waits for a holder that is on its way out."""
        welcome, deadline = self._welcome, time.monotonic() + _SECONDS_TO_VACATE
        own = {"run": welcome.run, "node": welcome.node, "who": welcome.holder}
        while welcome.holder and not self._leaving:
            holder = try_to_claim(self._loop, lambda: {**own, "leaving": self._leaving})
            if holder is None:
                break
            if holder.get("run") == welcome.run and holder.get("node") != welcome.node:
                return self._two_names(str(holder.get("node")))
            is_staying = holder.get("leaving") is False and holder.get("run") != welcome.run
            if is_staying or time.monotonic() > deadline:
                return f"it is held by {holder.get('who') or 'another run of sb'}; wait for that, or end it"
            self._wait_until(lambda: self._leaving, 0.2)
        return None

    def _two_names(self, other: str) -> str | None:
        """Whoever reaches several nodes on this very machine means to play them there."""
        said = f"it is the same machine as {other} ({socket.gethostname()})"
        if network.is_loopback(_address_of_login() or network.LOOPBACK) or not self._welcome.remote:
            self._runner.send({"type": "note", "text": f"{said}, so they disturb each other"})
            return None
        return f"{said}; mend the address of one, or some machine goes untested"

    def _arrive(self) -> Message:
        """Surveys the node while its container starts."""
        unusable = None
        try:
            self._recipe = recipe_for(self._welcome, self._state, self._machine)
        except SetupError as error:
            unusable = {"reason": str(error), "cause": "setup"}
        self._open_enclosure()
        surveyed = self._survey()
        self._seats = seats_in(surveyed["info"]["topology"])
        if (enclosure := self._started_enclosure()) and not enclosure.ready:
            unusable = {"reason": enclosure.complaint(), "cause": "unknown"}
        return surveyed | {
            "address": self._address,
            "gpus": count_gpus(self._machine.root),
            "captured": self._welcome.sysroot is not None,
            "image": self._recipe and self._recipe.image,
            "unusable": unusable,
            "site": asdict(site_of(self._state, self._machine)),
        }

    def _open_enclosure(self) -> None:
        if self._recipe:
            welcome = replace(self._welcome, address=self._address)
            self._enclosure = Enclosure(
                self._recipe, welcome, {**os.environ, "SB_CACHE": self._env["SB_CACHE"]}, self._loop
            )

    def _started_enclosure(self) -> Enclosure | None:
        if enclosure := self._enclosure:
            self._wait_until(lambda: enclosure.ready or enclosure.ended or self._leaving, _SECONDS_TO_ENCLOSE)
        return enclosure

    def _close_enclosure(self) -> bool:
        """False if something of it could not be ended."""
        enclosure, self._enclosure = self._enclosure, None
        if enclosure is None:
            return True
        enclosure.send({"type": "bye"})
        self._wait_until(lambda: not enclosure.sound, GRACE)
        if enclosure.recipe.remove and not enclosure.ended:
            enclosure.remove()
            self._wait_until(lambda: enclosure.ended, 3 * GRACE)
        gone = enclosure.ended or not enclosure.recipe.remove
        enclosure.discard()
        sweep = processes.Sweep()
        while not sweep.finished():
            self._wait(0.02)
            processes.reap()
        return gone and not sweep.survivors

    def _reopen_enclosure(self) -> bool:
        """A container's death costs only one job. If no other starts, the node is out."""
        self._close_enclosure()
        self._open_enclosure()
        enclosure = self._started_enclosure()
        if enclosure and not enclosure.ready and not self._leaving:
            self._runner.send({"type": "lost", "reason": enclosure.complaint(), "cause": "unknown"})
            self._leaving = True
        return not self._leaving

    def _wait(self, seconds: float) -> None:
        """Until something happens. All waiting goes through here, so that heartbeats never stop."""
        now = time.monotonic()
        if now >= self._next_beat:
            self._runner.send({"type": "beat", "time": time.time()})
            if self._enclosure:
                self._enclosure.send({"type": "beat"})
            self._next_beat = now + beat_interval(self._welcome.lease)
        self._loop.turn(min(seconds, self._next_beat - now))
        self._leaving |= time.monotonic() - self._heard > self._welcome.lease

    def _wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (remaining := deadline - time.monotonic()) > 0:
            self._wait(remaining)

    def _survey(self) -> Message:
        welcome, answers = self._welcome, list[Message]()
        work = partial(survey, self._machine, programs=welcome.programs, kernel_log=welcome.kernel_log)
        observer = Observer(
            lambda _, emit: emit({"type": "survey", **work()}), self._env, self._loop, answers.append
        )
        self._wait_until(
            lambda: answers or not observer.running or self._leaving, longest_survey(self._machine)
        )
        why = observer.last_words or ("it gave no answer" if observer.running else "it crashed")
        observer.abandon()
        return (
            answers[0]
            if answers
            else {"info": {"topology": {"unread": {"the node": why}}}, "kernel_log": None}
        )

    def _run(self, start: Message) -> None:
        order = Order.from_json(start["order"])
        self._stamp = {"job": order.job, "attempt": start["attempt"]}
        journaled = self._workspace.finished.pop(order.job, None)
        if journaled and len(order.nodes) == 1 and journaled[-1]["attempt"] > start["recorded"]:
            for earlier in journaled:  # It was done, but the news never reached the run folder.
                self._tell(earlier)
            return
        if self._recipe and not (self._enclosure and self._enclosure.sound) and not self._reopen_enclosure():
            return
        with self._watched(order.monitor):
            job = self._begin_enclosed(order, start) if self._recipe else self._begin(order, start)
            idle = 0.0
            while job.report is None:
                self._wait(idle)
                self._obey(job)
                idle = job.advance(processes.reap())
        report = job.report
        if self._was_ended_from_outside(report):
            report = Report("interrupted", None, _TOLD_TO_END.reason, report.codes, seconds=report.seconds)
        if self._enclosure and not self._enclosure.sound and not self._close_enclosure():
            report = replace(report, wedged=True)
        self._tell({"type": "done", "report": asdict(report)})

    def _was_ended_from_outside(self, report: Report) -> bool:
        """Slurm, or a shutdown, signals all processes, and the ranks may die before our own signal comes."""
        if report.status != "failed":
            return False
        if "SLURM_STEP_ID" in os.environ or "SIGTERM" in (report.reason or ""):
            self._wait_until(lambda: self._terminated, _SECONDS_BETWEEN_SIGNALS)
        return self._terminated

    def _begin(self, order: Order, start: Message) -> Job:
        if order.task.module.startswith("sb."):
            import_module(order.task.module)  # once here, not in every fork; plug-ins stay out of the worker
        address = self._address_toward(start["peer"]) if len(order.nodes) > 1 else network.LOOPBACK
        master = start["master"] or (address, network.free_port())
        env = job_environment(self._env, order, address, master)
        seats = [Seat(**seat) for seat in start["seats"]] if "seats" in start else self._seats
        job = self._job = Job(order, address, env, seats if order.bind else [], self._loop, self._tell)
        if len(order.nodes) > 1 and order.node_rank == 0 and job.report is None:
            self._tell({"type": "started", "master": master})
        return job

    def _begin_enclosed(self, order: Order, start: Message) -> EnclosedJob:
        assert self._enclosure
        return EnclosedJob(
            self._enclosure, order, {**start, "seats": list(map(asdict, self._seats))}, self._tell
        )

    def _obey(self, job: Job | EnclosedJob) -> None:
        if self._leaving:
            job.stop(_TOLD_TO_END)
        while self._inbox:
            message = self._inbox.popleft()
            if message["type"] == "stop":
                job.stop(CUT_SHORT if message["failure"] else INTERRUPTED, message["grace"])
            elif message["type"] == "halt":
                job.stop(Outcome(**message["outcome"]), message["grace"])
            elif message["type"] == "met":
                job.met(message["values"])
            elif message["type"] == "spawn":
                job.start_daemon(message["command"])

    @contextmanager
    def _watched(self, interval: float | None) -> Iterator[None]:
        """The job starts once the counters have been read, and ends once they have been read again."""
        if interval is None:
            yield
            return
        heard = set()

        def hear(message: Message) -> None:
            heard.add(message["type"])
            if message["type"] != "watching":
                self._tell(message)

        vendor, patience = self._seats[0].vendor if self._seats else None, 4 * self._machine.deadline
        observer = Observer(partial(watch, self._machine, vendor, interval), self._env, self._loop, hear)
        self._wait_until(lambda: heard or not observer.running or self._leaving, patience)
        yield
        observer.ask_to_finish()
        self._wait_until(lambda: "watched" in heard or not observer.running, 1 if self._leaving else patience)
        observer.abandon()
        if "watched" not in heard:
            unread = {"telemetry": observer.last_words or "the monitor gave no answer"}
            self._tell({"type": "watched", "watched": asdict(Watched(unread=unread))})

    def _address_toward(self, peer: str | None) -> str:
        """The address that we were reached at, unless the peer could not use it."""
        if peer and not network.is_loopback(peer) and network.is_loopback(self._address or network.LOOPBACK):
            try:
                return network.address_toward(peer)
            except OSError:
                pass  # The job then fails to connect, and says to what.
        return self._address or network.LOOPBACK

    def _tell(self, message: Message) -> None:
        message = {**message, **self._stamp}
        if message["type"] in ("value", "watched", "done"):
            self._workspace.journal(message)
        self._runner.send({**message, "leaving": True} if self._leaving else message)

    def _hear_signal(self, number: int, _: object) -> None:
        self._leaving = True
        self._terminated |= number == signal.SIGTERM

    def _hear_runner(self, _: Peer, message: Message | None) -> None:
        self._heard = time.monotonic()
        if message is None or message["type"] == "bye":
            self._leaving = True
            self._dismissed |= message is not None
        elif message["type"] != "beat":
            self._inbox.append(message)

    def _accept(self) -> None:
        descriptor = self._listener.accept()[0].detach()
        Peer(self._loop, descriptor, descriptor, partial(self._hear_rank, self._job))

    def _hear_rank(self, job: Job | None, peer: Peer, message: Message | None) -> None:
        if job is None or job.report is not None:
            return
        if message is not None and message["type"] == "spawn":
            self._tell(message)
        else:
            job.hear(peer, message)


def _address_of_login() -> str | None:
    """SSH_CONNECTION reads: client address, client port, server address, server port."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return words[2].removeprefix("::ffff:") if len(words) == 4 else None
