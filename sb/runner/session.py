"""Carry out a whole run, from a checked plan to a finished run folder."""

from __future__ import annotations

import errno
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from sb.errors import Exit, UsageError
from sb.health.of_runs import save_rules, stored_rules
from sb.health.rules import Rules
from sb.plan.describe import Phases, mask_for, write_plan
from sb.plan.hosts import Host
from sb.plan.jobs import Job, Plan
from sb.plan.secrets import checksums
from sb.results.folder import CAMPAIGN, CONFIG, PLAN, RULES, RunFolder, files_of_nodes, fresh_folder
from sb.results.records import FAILURES, Attempt, last_attempts
from sb.runner.archive import build_archive
from sb.runner.progress import Progress
from sb.runner.recorder import Recorder
from sb.runner.runner import Runner
from sb.superbench.results_summary import write_results_summary
from sb.text import counted, some, user_path
from sb.worker.protocol import Inside, WorkerSettings


@dataclass(frozen=True)
class Run:
    plan: Plan
    folder: RunFolder
    id: str
    inventory: Path | None = None  # where a resumed run finds the passwords that were not saved
    full_info: bool = False  # sys_info.json includes what only programs can tell
    inside: Inside = "host"
    resumed: bool = False
    only_failed: bool = False

    def wants(self, job: Job, last: Attempt | None) -> bool:
        if self.only_failed:
            return last is not None and last.status in FAILURES
        return last is None or last.unfinished or last.nodes != list(job.nodes)


def new_run(
    plan: Plan,
    output: Path | None,
    inventory: Path | None = None,
    *,
    full_info: bool = False,
    inside: Inside = "host",
) -> Run:
    folder = RunFolder(user_path(output or fresh_folder()))
    return Run(plan, folder, uuid.uuid4().hex, inventory and inventory.absolute(), full_info, inside)


def where_jobs_run(*, has_hosts: bool, no_docker: bool) -> Inside:
    """Choose where jobs run. Without hosts, they use the Python that runs sb."""
    return "host" if not has_hosts else "venv" if no_docker else "docker"


@dataclass(frozen=True)
class Settings:
    concurrency: int | None = None
    lease: float = WorkerSettings.lease
    probe_seconds: float = WorkerSettings.probe_seconds
    rules: Rules | None = None


def execute(run: Run, progress: Progress, **settings: Any) -> tuple[Exit, list[str]]:
    """Return the exit code, and the nodes on which nothing is deployed."""
    plan, folder = run.plan, run.folder
    if (folder.path / CAMPAIGN).exists() and run.resumed:
        raise UsageError(f"{folder.path}: 'sb accept' began this; continue with 'sb accept --resume'")
    for warning in (*plan.config.warnings, *plan.check()):
        progress.warn(warning)
    given = Settings(**settings)
    kept = replace(given, rules=given.rules or (stored_rules(folder) if run.resumed else None))
    with prepared(run, progress, kept, files=[RULES]) as runner:
        if given.rules:
            save_rules(folder, given.rules)
        if not (run.resumed and plan.needs_facts):  # That one is saved once the nodes have answered.
            save_plan(run, plan)
        verb = "Resuming" if run.resumed else "Running"
        progress.note(f"{verb} {Path(plan.config.name).name} on {named(plan.hosts)}, into {folder.path}")
        with runner:
            complete = _run_phases(run, runner, progress)
            write_results_summary(folder)
    code = Exit.INTERRUPTED if runner.interruptions else folder.exit_code()
    return Exit.INCOMPLETE if code == Exit.OK and not complete else code, runner.undeployed()


@contextmanager
def prepared(
    run: Run,
    progress: Progress,
    settings: Settings,
    *,
    is_acceptance: bool = False,
    files: Sequence[str] = (),
) -> Iterator[Runner]:
    """Lock the folder, and yield a runner that is not yet open. The caller will also write `files`.

    An acceptance keeps its nodes' health itself.
    """
    plan, folder = run.plan, run.folder
    _refuse_to_overwrite(run)
    folder.create(for_files=[CONFIG, *files, *files_of_nodes(plan.nodes)])
    with folder.locked():
        _refuse_to_overwrite(run)  # Another run may have ended meanwhile.
        worker_settings = WorkerSettings(
            run.id,
            settings.lease,
            {CONFIG: plan.config.as_yaml()},
            settings.probe_seconds,
            programs=run.full_info,
            kernel_log=True,
            needs_kernel_log=is_acceptance,
            inside=run.inside,
            paths=_paths_named(plan),
            folders=folders_named(plan),
            holder=_holder(folder),
            nodes=list(plan.nodes),
            secrets=plan.config.secrets,
        )
        recorder = Recorder(folder, mask_for(plan), settings.rules, keeps_health=not is_acceptance)
        archive = build_archive(_modules(plan))
        runner = Runner(plan.hosts, recorder, worker_settings, archive, progress, settings.concurrency)
        folder.forget_outcome()
        folder.prepare_to_append()
        if not (run.resumed and (folder.path / CONFIG).exists()):
            with folder.replacing(CONFIG) as out:
                out.write(plan.config.as_yaml())
        try:
            yield runner
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            advice = (
                "; the nodes have stopped and keep what they measured. Free some space, then use --resume"
            )
            raise OSError(error.errno, f"{error.strerror}{advice}", str(folder.path)) from None


def _holder(folder: RunFolder) -> str:
    user = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"user {os.getuid()}"
    since = time.strftime("%Y-%m-%d %H:%M %Z")
    process = f"process {os.getpid()}, since {since}, into {folder.path}"
    return f"a run of {user} on {socket.gethostname()} ({process})"


def _run_phases(run: Run, runner: Runner, progress: Progress) -> bool:
    """Run the jobs. Return False if part of the config, or one of the nodes, was not even tried."""
    plan, complete = run.plan, True
    if plan.needs_facts or not plan.config.entries:
        known = set(plan.check())
        plan = replace(plan, facts=runner.facts())
        if not runner.interruptions:
            save_plan(run, plan)
            try:
                news = [warning for warning in plan.check() if warning not in known]
            except UsageError as error:
                news, complete = list(error.problems), False
            for warning in news:
                progress.warn(warning)
    if not plan.config.entries:
        return not runner.unreachable()
    last = last_attempts(run.folder.attempts())
    idle, wanted = dict(plan.nodes), 0
    for job in chain.from_iterable(plan.phases()):
        if run.wants(job, last.get(job.id)):
            wanted += 1
        elif job.id not in last:
            complete = False
        for node in job.nodes:
            idle.pop(node, None)
    progress.expect(wanted)
    for jobs in plan.phases():
        if runner.interruptions:
            break
        runner.run(plan, [job for job in jobs if run.wants(job, last.get(job.id))])
    if idle and not plan.smoke:
        progress.warn(f"nothing was measured on {some(idle)}, which did not fit into any group")
    return complete and (plan.smoke or not idle)


def _refuse_to_overwrite(run: Run) -> None:
    if not run.resumed and run.folder.holds_a_run():
        path = run.folder.path
        raise UsageError(
            f"{path}: already holds a run; choose another --output-dir, or continue with --resume {path}"
        )


def save_plan(run: Run, plan: Plan, phases: Phases = None) -> None:
    with run.folder.replacing(PLAN) as out:
        write_plan(
            plan,
            out,
            phases=phases,
            run=run.id,
            checksums=checksums(plan.config.withheld, run.id),
            full_info=run.full_info,
            inside=run.inside,
            inventory=run.inventory and str(run.inventory),
        )


def _paths_named(plan: Plan) -> list[str]:
    """Return the host's disks and files that a container needs, besides GPUs and adapters."""
    entries = plan.config.entries
    envs = [plan.config.env, *(mode.env for entry in entries for mode in entry.modes)]
    files = [env.get(name) for env in envs for name in ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")]
    workloads = [workload for entry in entries for workload in entry.workloads]
    disks = [disk for workload in workloads for disk in workload.parameters.get("block_devices", ())]
    data = [workload.parameters.get(name) for workload in workloads for name in ("data_dir", "model")]
    return sorted({path for path in (*files, *disks, *data) if path and path.startswith("/")})


def folders_named(plan: Plan) -> list[str]:
    """Return the folders that a container must be able to write in."""
    workloads = (one for entry in plan.config.entries for one in entry.workloads)
    folders = (one.parameters.get("folder") for one in workloads if one.name == "disk-benchmark")
    return sorted(set(filter(None, folders)))


def _modules(plan: Plan) -> set[str]:
    workloads = (workload for entry in plan.config.entries for workload in entry.workloads)
    tasks = [workload.task(smoke=plan.smoke) for workload in workloads if workload.benchmark]
    return {module for task in tasks for module in (task.module, *task.extensions)}


def named(hosts: Sequence[Host]) -> str:
    return hosts[0].name if len(hosts) == 1 else counted(len(hosts), "node")
