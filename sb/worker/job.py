"""Run one node's part of a job, with its processes, barriers, deadline and report."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sb.benchmarks.distributed.team import Place
from sb.benchmarks.harness.failures import Outcome, Unavailable, outcome_of
from sb.benchmarks.harness.reduction import Reducer
from sb.masking import Mask
from sb.results.records import FAILURES, ReturnCode
from sb.worker import interfaces, prefixes, processes, rank, verbs
from sb.worker.barrier import Barrier
from sb.worker.binding import GpuAffinity
from sb.worker.environment import check_launcher
from sb.worker.log import JobLog
from sb.worker.loop import Loop, Peer, Source
from sb.worker.protocol import GRACE, JobSpec, Launch, Message, Report
from sb.worker.rank_outcomes import CUT_SHORT, DIED, RankOutcomes, exit_of_rank
from sb.worker.scratch import Scratch


@dataclass
class _Turn:
    """A turn holds the ranks that run at the same time: all of a job's, or a single one."""

    ranks: list[int]
    barrier: Barrier
    deadline: float
    at_deadline: Outcome
    peers: dict[Peer, int] = field(default_factory=dict)  # the ranks that have said hello
    running: dict[int, Launch] = field(default_factory=dict)  # by process id
    outputs: list[Source] = field(default_factory=list)
    waiting: set[int] = field(default_factory=set)  # at the barrier
    patience: float = math.inf  # when they stop waiting for the rest
    sweep: processes.Sweep | None = None  # set once the turn is over


class Job:
    def __init__(
        self,
        spec: JobSpec,
        address: str,
        env: dict[str, str],
        affinities: list[GpuAffinity],
        loop: Loop,
        send: Callable[[Message], None],
        mask: Mask,
    ) -> None:
        self.spec = spec
        self.report: Report | None = None
        self._address, self._env, self._loop, self._send = address, env, loop, send
        self._affinities = affinities
        self._log = JobLog(lambda text: send({"type": "log", "text": text}), mask, tagged=spec.proc_num > 1)
        self._scratch = Scratch(Path(env["SB_WORKSPACE"]))
        self._interfaces = interfaces.for_ranks(address, spec, env)
        self._reducer = Reducer(spec.proc_num)
        self._outcomes = RankOutcomes(spec.proc_num)
        self._stopped = False
        self._began = time.monotonic()
        ranks = list(range(spec.proc_num))
        self._turns = [ranks] if spec.parallel else [[number] for number in ranks]
        try:
            check_launcher(spec, env)
        except Unavailable as error:
            outcome = outcome_of(error, smoke=spec.task.smoke)
            self.report = Report(outcome.status, outcome.cause, outcome.reason, [outcome.code] * len(ranks))
        else:
            self._begin_turn()

    def stop(self, outcome: Outcome, grace: float = 0) -> None:
        """Give the ranks `grace` seconds; those that have not finished by then end with `outcome`."""
        self._stopped = True
        if not self.spec.launches:
            # mpirun's daemon will not come now. If it has, it outlasts mpirun, which would blame the network.
            grace = 1.5 * grace if self._turn.outputs else 0
        if time.monotonic() + grace < self._turn.deadline:
            self._turn.deadline, self._turn.at_deadline = time.monotonic() + grace, outcome

    def start_daemon(self, command: str) -> None:
        """Start mpirun's daemon, which starts this node's ranks."""
        if self._turn.sweep is None:
            self._launch(Launch(interfaces.without_mpiruns_interface(command)))

    def advance(self, exits: dict[int, int]) -> float:
        """Act on ended processes and on the time. Returns the seconds until the next call is due."""
        if self._turn.sweep is None:
            for pid in exits.keys() & self._turn.running.keys():
                self._exited(self._turn.running.pop(pid), exits[pid])
            now = time.monotonic()
            if now >= self._turn.patience:
                self._continue_without_late_ranks()
            still_going = self._turn.running or not self._turn.outputs
            if still_going and now < self._turn.deadline:
                return min(self._turn.deadline, self._turn.patience) - now
            if still_going:
                self._log.cut()
            cut_off = self._turn.at_deadline if still_going else None
            # This must come before the sweep, which makes them all look dead.
            self._outcomes.settle(self._turn.ranks, self._turn.waiting, cut_off)
            self._turn.sweep = processes.Sweep()
        if not self._turn.sweep.finished():
            return 0.05
        self._end_turn(self._turn.sweep)
        return 0

    def hear(self, peer: Peer, message: Message | None) -> None:
        """Take a message from a rank."""
        if message is not None and message["type"] == "hello":
            self._turn.peers[peer] = message["rank"]
            task, place = self.spec.task, self._place(message["rank"])
            details = {"affinities": self._affinities, "interfaces": self._interfaces}
            peer.send({"type": "task", "task": task, "place": place, **details})
        elif (number := self._turn.peers.get(peer)) is None or number in self._outcomes.by_rank:
            return
        elif message is None:
            if self.spec.mode != "local":  # In local mode, its exit status will say more.
                # A launcher answers one rank's death by killing the rest.
                self._ended(number, CUT_SHORT if self._stopped else DIED)
        elif message["type"] == "value":
            if value := self._reducer.add(number, message["value"]):
                self._send({"type": "value", "value": value})
        elif message["type"] == "meet":
            self._arrive(peer, number, message["value"])
        elif message["type"] == "end":
            self._ended(number, Outcome(**message["outcome"]))

    def met(self, values: list[Any]) -> None:
        for peer, number in self._turn.peers.items():
            if number in self._turn.waiting:
                peer.send({"type": "met", "values": values})
        self._turn.waiting, self._turn.patience = set(), math.inf

    def _arrive(self, peer: Peer, number: int, value: Any) -> None:
        turn = self._turn
        if number not in turn.barrier.present:  # The others continued without it.
            peer.send({"type": "met", "values": [value if other == number else None for other in turn.ranks]})
            return
        if not turn.waiting and not self.spec.joint:
            turn.patience = time.monotonic() + self.spec.timeout / 3
        turn.waiting.add(number)
        self._met_here(turn.barrier.arrive(number, value))

    def _continue_without_late_ranks(self) -> None:
        """Stop waiting for late ranks. Independent ranks must not lose their values to a hung GPU."""
        self._turn.patience = math.inf
        for number in self._turn.barrier.present - self._turn.waiting if self._turn.waiting else ():
            self._met_here(self._turn.barrier.leave(number))

    def _begin_turn(self) -> None:
        ranks, timeout = self._turns.pop(0), self.spec.timeout
        late = Outcome("timeout", "unknown", f"not finished after {timeout:g} s", ReturnCode.KILLED)
        self._turn: _Turn = _Turn(ranks, Barrier(ranks), time.monotonic() + timeout, late)
        for launch in self.spec.launches:
            if launch.rank is None or launch.rank in self._turn.ranks:
                self._launch(launch)

    def _launch(self, launch: Launch) -> None:
        output, log = os.pipe()
        plain = prefixes.forkable(launch.prefix, {**self.spec.env, **launch.env})
        env = {**self._env, **launch.env, **(plain.env if plain else {})}
        if self.spec.mode == "mpi":
            env |= interfaces.for_launcher(launch.command, self._address, env)
        env |= self._scratch.within(env.get("TMPDIR")) | verbs.library_path(env)

        def work() -> None:
            if (
                launch.rank is not None
                and plain
                and (not plain.placing or prefixes.apply_placing(plain.placing))
            ):
                rank.serve(self._env["SB_SOCKET"], launch.rank)
            else:  # A prefix that failed says why when it is run again.
                processes.become(launch.command)

        pid = processes.fork(work, env, log)
        os.close(log)
        self._turn.running[pid] = launch
        self._turn.outputs.append(Source(self._loop, output, partial(self._log.add, launch.rank)))

    def _place(self, number: int) -> Place:
        spec = self.spec
        if not spec.parallel:
            return Place(spec.nodes, local_rank=number, address=self._address, turns=spec.proc_num)
        size = len(spec.nodes) * spec.proc_num
        rank = spec.node_rank * spec.proc_num + number
        return Place(spec.nodes, rank, size, number, self._address, joint=spec.joint)

    def _met_here(self, values: list[Any] | None) -> None:
        if values is not None and len(self.spec.nodes) > 1:
            self._send({"type": "meet", "values": values})
        elif values is not None:
            self.met(values)

    def _exited(self, launch: Launch, status: int) -> None:
        for peer, number in list(self._turn.peers.items()):
            if launch.rank in (number, None):
                peer.source.close()  # Its last messages may still be in the socket.
        if launch.rank is not None:
            self._ended(
                launch.rank, exit_of_rank(status, said_hello=launch.rank in self._turn.peers.values())
            )
        elif status != 0:
            self._outcomes.launcher_failed("mpirun" if self.spec.mode == "mpi" else "torchrun", status)

    def _ended(self, number: int, outcome: Outcome) -> None:
        if number in self._outcomes.by_rank:
            return
        self._outcomes.by_rank[number] = outcome
        self._turn.waiting.discard(number)
        self._met_here(self._turn.barrier.leave(number))
        if len(self.spec.nodes) > 1 and not self._turn.barrier.present:
            self._send({"type": "left"})
        if outcome.status in FAILURES and self.spec.joint and not self._stopped:
            self._send({"type": "failing"})
            self.stop(CUT_SHORT, GRACE)

    def _end_turn(self, sweep: processes.Sweep) -> None:
        for source in [*self._turn.outputs, *(peer.source for peer in self._turn.peers)]:
            source.close()
        self._scratch.clear()
        if self._turns and not (sweep.survivors or self._stopped):
            self._begin_turn()
            return
        self._log.close()
        report = replace(self._outcomes.report(self._log), seconds=time.monotonic() - self._began)
        if sweep.survivors:
            reason = "; ".join(filter(None, [report.reason, sweep.complaint()]))
            status = report.status if report.status in FAILURES else "failed"
            report = replace(
                report, status=status, cause=report.cause or "unknown", reason=reason, wedged=True
            )
        self.report = report
