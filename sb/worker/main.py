"""The worker: one for each node and run, speaking JSON lines on its standard input and output."""

from __future__ import annotations

import os
import platform
import signal
import socket
import time
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path

from sb.node import network
from sb.node.gpus import count_gpus
from sb.worker import processes
from sb.worker.environment import job_environment, node_environment
from sb.worker.job import CUT_SHORT, INTERRUPTED, Job
from sb.worker.loop import Loop, Peer
from sb.worker.protocol import Message, Order, beat_interval
from sb.worker.workspace import Workspace

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def main(state: str, settings: Message) -> None:
    """Serve in a child, so that someone is left to end the ranks if the worker itself is killed."""
    processes.adopt_orphans()
    worker = os.fork()
    if worker == 0:
        processes.adopt_orphans()
        Worker(Path(state), settings).serve()
        processes.exit_now(0)
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(worker, number))
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    processes.reap()
    processes.end_descendants()


class Worker:
    def __init__(self, state: Path, settings: Message) -> None:
        self._lease: float = settings["lease"]
        self._address: str | None = settings["address"] or _address_of_login(settings["remote"])
        self._workspace = Workspace(state, settings["run"], settings["node"], settings["files"])
        self._env = node_environment(self._workspace)
        self._loop = Loop()
        self._runner = Peer(self._loop, 0, 1, self._hear_runner)
        self._job: Job | None = None
        self._heard = time.monotonic()
        self._leaving = self._dismissed = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._workspace.socket))
        self._listener.listen(socket.SOMAXCONN)
        self._loop.watch(self._listener.fileno(), self._accept)
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_leaving", True))

    def serve(self) -> None:
        self._runner.send({"type": "hello", **self._facts()})
        next_beat = 0.0
        while self._job or not self._leaving:
            now = time.monotonic()
            if now >= next_beat:
                self._runner.send({"type": "beat"})
                next_beat = now + beat_interval(self._lease)
            self._loop.turn(min(next_beat - now, self._advance()))
            self._leaving |= time.monotonic() - self._heard > self._lease
        self._runner.flush()
        if self._dismissed:
            self._workspace.remove()

    def _facts(self) -> Message:
        return {
            "hostname": socket.gethostname(),
            "python": platform.python_version(),
            "address": self._address,
            "gpus": count_gpus(),
            "guids": network.infiniband_guids(),
        }

    def _advance(self) -> float:
        """Returns the seconds for which there is nothing to do."""
        exits, job = processes.reap(), self._job
        if job is None:
            return self._lease
        if job.report is None:
            if self._leaving:
                job.stop(INTERRUPTED)
            idle = job.advance(exits)
            if job.report is None:
                return idle
        self._tell({"type": "done", "report": asdict(job.report)})
        self._job = None
        return 0

    def _hear_runner(self, _: Peer, message: Message | None) -> None:
        self._heard = time.monotonic()
        if message is None or message["type"] == "bye":
            self._leaving = True
            self._dismissed |= message is not None
        elif message["type"] == "start":
            self._start(message)
        elif self._job is None or self._job.report or message.get("job") != self._job.order.job:
            return
        elif message["type"] == "stop":
            self._job.stop(CUT_SHORT if message["failure"] else INTERRUPTED, message["grace"])
        elif message["type"] == "met":
            self._job.met(message["values"])
        elif message["type"] == "spawn":
            self._job.start_daemon(message["command"])

    def _start(self, message: Message) -> None:
        order = Order.from_json(message["order"])
        self._stamp = {"job": order.job, "attempt": message["attempt"]}
        journaled = self._workspace.finished.pop(order.job, None)
        if journaled and len(order.nodes) == 1 and journaled[-1]["attempt"] > message["recorded"]:
            for earlier in journaled:  # It was done, but the news never reached the run folder.
                self._tell(earlier)
            return
        if order.task.module.startswith("sb."):
            import_module(order.task.module)  # once here, not in every fork; plug-ins stay out of the worker
        address = self._address_toward(message["peer"]) if len(order.nodes) > 1 else network.LOOPBACK
        master = message["master"] or (address, network.free_port())
        env = job_environment(self._env, order, address, master)
        self._job = Job(order, address, env, self._loop, self._tell)
        if len(order.nodes) > 1 and order.node_rank == 0 and self._job.report is None:
            self._tell({"type": "started", "master": master})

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
        if message["type"] in ("value", "done"):
            self._workspace.journal(message)
        self._runner.send(message)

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


def _address_of_login(remote: bool) -> str | None:
    """SSH_CONNECTION reads: client address, client port, server address, server port."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return words[2].removeprefix("::ffff:") if remote and len(words) == 4 else None
