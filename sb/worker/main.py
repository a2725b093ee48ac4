"""Each node has one worker for each run. It speaks JSON lines on its standard input and output."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import time
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from sb.benchmarks.harness.failures import Outcome, SetupError
from sb.masking import Mask, secrets_of
from sb.node import network
from sb.node.capture import replaying
from sb.node.gpus import count_gpus, has_gpus
from sb.node.machine import Machine, this_machine
from sb.node.pods import NEEDS_PRIVILEGE
from sb.worker import processes, verbs
from sb.worker.binding import GpuAffinity, affinities_in
from sb.worker.container_worker import ContainerJob, ContainerWorker, Recipe, recipe_for
from sb.worker.docker import site_of
from sb.worker.environment import job_environment, node_environment
from sb.worker.job import Job
from sb.worker.loop import Peer
from sb.worker.node_lock import lock_node
from sb.worker.protocol import GRACE, JobSpec, Message, Report, WorkerSettings
from sb.worker.rank_outcomes import CUT_SHORT, INTERRUPTED
from sb.worker.runner_channel import RunnerChannel
from sb.worker.watching import surveyed, watched
from sb.worker.workspace import Workspace, clear_after_worker, workspace_path

_TOLD_TO_END = replace(
    INTERRUPTED, reason="its worker lost its connection to the control machine, or was told to end"
)
_SECONDS_BETWEEN_SIGNALS = 1
_SECONDS_TO_START_CONTAINER = 180  # GPUs without persistence mode take a minute to wake


def main(state: str, settings: Message) -> None:
    """Serve in a child, so that someone is left to end the ranks if the worker itself is killed."""
    processes.leave_inherited_children()
    processes.adopt_orphans()
    worker = os.fork()
    if worker == 0:
        processes.adopt_orphans()
        Worker(Path(state), WorkerSettings(**settings)).serve()
        processes.exit_now(0)
    for number in processes.ENDING_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(worker, number))
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    for number in processes.ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    processes.reap()
    processes.end_descendants()
    clear_after_worker(workspace_path(Path(state), settings["run"], settings["node"]))
    processes.exit_now(0)


class Worker:
    def __init__(self, state: Path, settings: WorkerSettings) -> None:
        self._settings, self._state = settings, state
        self._address = settings.address or (_address_of_login() if settings.remote else None)
        self._machine = Machine(Path(settings.sysroot or this_machine().root), settings.probe_seconds)
        files = {**settings.files, "hostfile": "".join(f"{node}\n" for node in settings.nodes)}
        self._workspace = Workspace(state, settings.run, settings.node, files)
        self._env = node_environment(self._workspace)
        self._mask = Mask([*settings.secrets, *secrets_of(self._env)])
        self._channel = RunnerChannel(settings.lease, self._beat_for_container)
        self._loop, self._runner = self._channel.loop, self._channel.runner
        self._job: Job | None = None
        self._affinities: list[GpuAffinity] = []
        self._recipe: Recipe | None = None
        self._container: ContainerWorker | None = None
        self._stamp: Message = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._workspace.socket))
        self._listener.listen(socket.SOMAXCONN)
        self._loop.watch(self._listener.fileno(), self._accept)

    def serve(self) -> None:
        in_container = self._settings.inside == "container"
        if not in_container and (refusal := self._lock_node()):
            self._runner.send({"type": "lost", "reason": refusal, "cause": "setup"})
            self._channel.leaving, self._channel.dismissed = True, not self._workspace.finished
        else:
            hello = {"rdma": verbs.choice_in(self._env)} if in_container else self._prepare()
            self._runner.send({**hello, "type": "hello"})
        while not self._channel.leaving:
            if not self._channel.inbox:
                self._channel.wait(self._settings.lease)
            elif (message := self._channel.inbox.popleft())["type"] == "start":
                self._run(message)
            elif message["type"] == "survey":
                brief = replace(self._settings, programs=False)
                self._runner.send(surveyed(self._machine, brief, self._env, self._channel) | message)
        self._close_container()
        self._runner.flush()
        if self._channel.dismissed:
            self._workspace.remove()

    def _lock_node(self) -> str | None:
        """Lock the node. Several nodes that all point to the control machine may share it."""
        return lock_node(self._settings, self._channel, may_be_shared=not self._is_remote)

    @property
    def _is_remote(self) -> bool:
        return self._settings.remote and not network.is_loopback(_address_of_login() or network.LOOPBACK)

    def _prepare(self) -> Message:
        """Survey the node while its container starts, and return the hello message."""
        unusable = None
        try:
            self._recipe = recipe_for(self._settings, self._state, self._machine)
        except SetupError as error:
            unusable = {"reason": str(error), "cause": "setup"}
        self._open_container()
        survey = surveyed(self._machine, self._settings, self._env, self._channel)
        self._affinities = affinities_in(topology := survey["info"]["topology"])
        is_needed = self._settings.needs_kernel_log and (self._affinities or topology.get("nics"))
        if is_needed and topology["unread"].get("kernel log") == NEEDS_PRIVILEGE:
            text = f"it cannot be accepted without its kernel log, and {NEEDS_PRIVILEGE}"
            self._runner.send({"type": "note", "text": text})
        if (container := self._started_container()) and not container.ready:
            unusable = {"reason": container.complaint(), "cause": "unknown"}
        image = self._recipe and self._recipe.image
        if image and container and container.rdma:
            image = {**image, "from_host": ", ".join(container.rdma["used"])}
            for problem in container.rdma["problems"]:
                self._runner.send({"type": "note", "text": problem})
        return survey | {
            "address": self._address,
            "gpus": count_gpus(self._machine.root),
            "captured": self._settings.sysroot is not None and not replaying(self._machine).is_replayed,
            "is_remote": self._is_remote,
            "image": image,
            "unusable": unusable,
            "site": asdict(site_of(self._state, self._machine)),
        }

    def _open_container(self) -> None:
        if self._recipe:
            settings = replace(self._settings, address=self._address)
            self._container = ContainerWorker(
                self._recipe, settings, {**os.environ, "SB_CACHE": self._env["SB_CACHE"]}, self._loop
            )

    def _started_container(self) -> ContainerWorker | None:
        if container := self._container:
            self._channel.wait_until(
                lambda: container.ready or container.ended or container.damage or self._channel.leaving,
                _SECONDS_TO_START_CONTAINER,
            )
        return container

    def _close_container(self) -> bool:
        """End the container, and return False if something in it could not be ended."""
        container, self._container = self._container, None
        if container is None:
            return True
        container.send({"type": "bye"})
        self._channel.wait_until(lambda: not container.healthy, GRACE)
        if container.recipe.remove and not container.ended:
            container.remove()
            self._channel.wait_until(lambda: container.ended, 3 * GRACE)
        gone = container.ended or not container.recipe.remove
        container.discard()
        sweep = processes.Sweep()
        while not sweep.finished():
            self._channel.wait(0.02)
            processes.reap()
        return gone and not sweep.survivors

    def _reopen_container(self) -> bool:
        """Start a new container, so that a crash costs only one job. If that fails, the node is lost."""
        self._close_container()
        self._open_container()
        container = self._started_container()
        if container and not container.ready and not self._channel.leaving:
            self._runner.send({"type": "lost", "reason": container.complaint(), "cause": "unknown"})
            self._channel.leaving = True
        return not self._channel.leaving

    def _beat_for_container(self) -> None:
        if self._container:
            self._container.send({"type": "beat"})

    def _run(self, start: Message) -> None:
        spec = JobSpec.from_json(start["order"], self._settings.nodes)
        self._stamp = {"job": spec.job, "attempt": start["attempt"]}
        journaled = self._workspace.finished.pop(spec.job, None)
        if journaled and len(spec.nodes) == 1 and journaled[-1]["attempt"] > start["recorded"]:
            for earlier in journaled:  # It was done, but its results never reached the run folder.
                self._tell(earlier)
            return
        in_container = self._recipe is not None and not self._host_has(spec.host_program)
        if not in_container:
            self._close_container()  # A job here would end it, with all of this worker's descendants.
        elif not (self._container and self._container.healthy) and not self._reopen_container():
            return
        vendor = self._affinities[0].vendor if self._affinities else None
        with watched(self._machine, vendor, spec.monitor, self._env, self._channel, self._tell):
            job = self._begin_in_container(spec, start) if in_container else self._begin(spec, start)
            idle = 0.0
            while job.report is None:
                self._channel.wait(idle)
                self._handle_messages(job)
                idle = job.advance(processes.reap())
        report = replace(job.report, reason=self._mask(job.report.reason))
        if self._was_ended_from_outside(report):
            report = Report("interrupted", None, _TOLD_TO_END.reason, report.codes, seconds=report.seconds)
        if self._container and not self._container.healthy and not self._close_container():
            report = replace(report, wedged=True)
        self._tell({"type": "done", "report": vars(report)})

    def _host_has(self, program: str | None) -> bool:
        return bool(program and shutil.which(os.path.expanduser(program), path=self._env.get("PATH")))

    def _was_ended_from_outside(self, report: Report) -> bool:
        """Tell whether the job failed because the worker was told to terminate."""
        # Slurm or a shutdown signals all processes, and the ranks may die before the worker gets its signal.
        if report.status != "failed":
            return False
        if "SLURM_STEP_ID" in os.environ or "SIGTERM" in (report.reason or ""):
            self._channel.wait_until(lambda: self._channel.terminated, _SECONDS_BETWEEN_SIGNALS)
        return self._channel.terminated

    def _begin(self, spec: JobSpec, start: Message) -> Job:
        # What all ranks need is done once here, and not in every fork. Plug-ins stay out of the worker.
        has_gpus()
        if spec.task.module.startswith("sb."):
            import_module(spec.task.module)
        address = self._address_toward(start["peer"]) if len(spec.nodes) > 1 else network.LOOPBACK
        master = start["master"] or (address, network.free_port())
        env = job_environment(self._env, spec, master)
        affinities = (
            [GpuAffinity(**affinity) for affinity in start["affinities"]]
            if "affinities" in start
            else self._affinities
        )
        affinities = affinities if spec.bind else []
        job = self._job = Job(spec, address, env, affinities, self._loop, self._tell, self._mask)
        if len(spec.nodes) > 1 and spec.node_rank == 0 and job.report is None:
            self._tell({"type": "started", "master": master})
        return job

    def _begin_in_container(self, spec: JobSpec, start: Message) -> ContainerJob:
        assert self._container
        return ContainerJob(
            self._container, spec, {**start, "affinities": list(map(asdict, self._affinities))}, self._tell
        )

    def _handle_messages(self, job: Job | ContainerJob) -> None:
        if self._channel.leaving:
            job.stop(_TOLD_TO_END)
        while self._channel.inbox:
            message = self._channel.inbox.popleft()
            if message["type"] == "stop":
                job.stop(CUT_SHORT if message["failure"] else INTERRUPTED, message["grace"])
            elif message["type"] == "halt":
                job.stop(Outcome(**message["outcome"]), message["grace"])
            elif message["type"] == "met":
                job.met(message["values"])
            elif message["type"] == "spawn":
                job.start_daemon(message["command"])

    def _address_toward(self, peer: str | None) -> str:
        """Return the address that the node was reached at, unless the peer could not use it."""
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
        message = {**message, "leaving": True} if self._channel.leaving else message
        if self._settings.inside == "container":
            self._runner.send(message)
        else:
            self._channel.outbox.add(message, time.monotonic())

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
