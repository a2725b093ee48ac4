"""A rank asks its node's worker for the task, runs it, and reports to that worker."""

from __future__ import annotations

import json
import os
import select
import socket
import sys
from functools import partial
from typing import Any

from sb.benchmarks.distributed.team import Place
from sb.benchmarks.harness.task import Task, run_task
from sb.worker import interfaces
from sb.worker.binding import GpuAffinity, bind
from sb.worker.processes import exit_now
from sb.worker.protocol import Message, encode


class WorkerConnection:
    """It connects a rank to the worker, which also provides the ranks' barrier."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._replies = self._socket.makefile("rb")

    def send(self, message: Message) -> None:
        self._socket.sendall(encode(message))

    def receive(self) -> Message:
        line = self._replies.readline()
        if not line:
            exit_now(1)  # The worker is gone, and with it anyone who wants the result.
        reply: Message = json.loads(line)
        return reply

    def arrive(self, value: Any) -> None:
        self.send({"type": "meet", "value": value})

    def everyone(self, *, wait: bool) -> list[Any] | None:
        if not wait and not select.select([self._socket], [], [], 0)[0]:
            return None
        return list(self.receive()["values"])


def serve(path: str, local_rank: int | None = None) -> None:
    if local_rank is None:
        local_rank = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ["LOCAL_RANK"])
    sys.stdout.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
    worker = WorkerConnection(path)
    worker.send({"type": "hello", "rank": local_rank})
    spec = worker.receive()
    task, place = Task(**spec["task"]), Place(**spec["place"])
    affinities = [GpuAffinity(**affinity) for affinity in spec["affinities"]]
    interfaces.apply(spec["interfaces"])
    outcome = run_task(
        task,
        place,
        worker,
        lambda value: worker.send({"type": "value", "value": value}),
        partial(bind, affinities),
    )
    worker.send({"type": "end", "outcome": outcome})
    if outcome.status == "failed":
        # Status 0, because the failure is reported; with any other, a launcher would kill the ranks
        # that can still finish.
        exit_now(0)


def mpi_agent(path: str, arguments: list[str]) -> None:
    """Replace ssh for mpirun: have the runner pass the command to that host's worker."""
    host, *command = arguments
    WorkerConnection(path).send({"type": "spawn", "host": host, "command": " ".join(command)})


def main(arguments: list[str]) -> None:
    """Run the node-side archive as a program."""
    role, path, *rest = arguments
    if role == "mpi-agent":
        mpi_agent(path, rest)
    else:
        serve(path, int(rest[0]) if rest else None)
