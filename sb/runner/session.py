"""A whole run: from a checked plan to a finished run folder."""

from __future__ import annotations

import json
import resource
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NoReturn

from sb.errors import Exit, UsageError
from sb.plan.config import load_config
from sb.plan.describe import mask_for, write_plan
from sb.plan.hosts import Host, Login
from sb.plan.inventory import find_hosts
from sb.plan.jobs import Job, Plan
from sb.results.folder import CONFIG, PLAN, RunFolder
from sb.results.records import FAILURES, SCHEMA, UNMEASURED, Attempt, exit_code, last_attempts
from sb.runner.archive import build_archive
from sb.runner.progress import Progress
from sb.runner.runner import Runner, Settings
from sb.text import counted, read_text, some

DEFAULT_LEASE = 60.0


@dataclass(frozen=True)
class Run:
    plan: Plan
    folder: RunFolder
    id: str
    inventory: Path | None = None  # where a resumed run finds the passwords that were not saved
    resumed: bool = False
    only_failed: bool = False

    def wants(self, job: Job, last: Attempt | None) -> bool:
        if self.only_failed:
            return last is not None and last.status in FAILURES
        return last is None or last.status in UNMEASURED or last.nodes != list(job.nodes)


def refuse_containers() -> NoReturn:
    raise UsageError("sb cannot run in containers yet; add --no-docker to use the nodes' own Python")


def default_folder(when: datetime | None = None) -> Path:
    return Path("outputs", (when or datetime.now()).strftime("%Y-%m-%d_%H-%M-%S"))


def new_run(plan: Plan, output: Path | None, inventory: Path | None = None) -> Run:
    if output is None:
        stem = default_folder()
        candidates = (stem.with_name(f"{stem.name}_{number}") if number else stem for number in count())
        output = next(path for path in candidates if not path.exists())
    return Run(plan, RunFolder(output.expanduser()), uuid.uuid4().hex, inventory and inventory.absolute())


def resumed_run(
    path: Path,
    *,
    config: str | None = None,
    overrides: Sequence[str] = (),
    hosts: Sequence[Host] | None = None,
    login: Login | None = None,
    only_failed: bool = False,
) -> Run:
    """The folder says what to run. `hosts` may say anew how to reach its nodes."""
    folder = RunFolder(path.expanduser())
    if not (folder.path / PLAN).is_file():
        raise UsageError(f"{path}: holds no {PLAN}; --resume takes the output folder of 'sb run'")
    try:
        saved = json.loads(read_text(folder.path / PLAN, "plan"))
        if saved["schema"] > SCHEMA:
            raise UsageError(f"{folder.path / PLAN}: written by a newer sb; upgrade to resume it")
        run_id, digest, smoke = saved["run"], saved["config"], saved["smoke"]
        planned = [Host.from_saved(host) for host in saved["hosts"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{folder.path / PLAN}: damaged ({error}); start a new run") from None
    loaded = load_config(config or folder.path / CONFIG, overrides)
    if loaded.digest != digest:
        raise UsageError(
            f"{loaded.name}: differs from the config that this run began with, and results of the two would "
            "not compare; resume without changing it, or start a new run"
        )
    inventory = Path(saved["inventory"]) if saved.get("inventory") else None
    if (
        hosts is None
        and inventory
        and inventory.exists()
        and any(host.get("secrets") for host in saved["hosts"])
    ):
        hosts = find_hosts(inventory)
    given = {host.name: host for host in hosts or planned}
    if missing := [host.name for host in planned if host.name not in given]:
        raise UsageError(
            f"{path}: this run also has {some(missing)}; resume it with its own hosts, or with none"
        )
    reachable = [(login or Login()).apply(_with_saved_login(given[host.name], host)) for host in planned]
    return Run(
        Plan(loaded, reachable, smoke), folder, run_id, inventory, resumed=True, only_failed=only_failed
    )


def _with_saved_login(host: Host, saved: Host) -> Host:
    return Login(saved.user, saved.key, sudo=saved.sudo).apply(host)


def execute(
    run: Run, progress: Progress, *, concurrency: int | None = None, lease: float = DEFAULT_LEASE
) -> Exit:
    plan, folder = run.plan, run.folder
    if not shutil.which("ssh") and not all(host.local for host in plan.hosts):
        raise UsageError("the ssh program is not installed on this machine; install the OpenSSH client")
    for warning in (*plan.config.warnings, *plan.check()):
        progress.warn(warning)
    _refuse_to_overwrite(run)
    folder.create()
    with folder.locked():
        _refuse_to_overwrite(run)  # another run may have ended in between
        folder.prepare_to_append()
        with folder.replacing(CONFIG) as out:
            out.write(plan.config.as_yaml())
        if not run.resumed:
            _save_plan(run, plan)
        verb = "Resuming" if run.resumed else "Running"
        progress.note(f"{verb} {Path(plan.config.name).name} on {_named(plan.hosts)}, into {folder.path}")
        _allow_many_files()
        runner = Runner(plan.hosts, folder, _settings(run, concurrency, lease), progress)
        with _on_interrupt(runner.interrupt), progress.shown(len(plan.hosts)):
            with runner:
                complete = _run_phases(run, runner, progress)
            folder.write_summary()
    if runner.interruptions:
        return Exit.INTERRUPTED
    code = exit_code(last_attempts(folder.attempts()).values())
    return Exit.INCOMPLETE if code == Exit.OK and not complete else code


def _run_phases(run: Run, runner: Runner, progress: Progress) -> bool:
    """False if part of the config was not even tried."""
    plan, complete = run.plan, True
    if plan.needs_facts:
        known = set(plan.check())
        plan = replace(plan, facts=runner.facts())
        if not runner.interruptions:
            _save_plan(run, plan)
            try:
                news = [warning for warning in plan.check() if warning not in known]
            except UsageError as error:
                news, complete = list(error.problems), False
            for warning in news:
                progress.warn(warning)
    last = last_attempts(run.folder.attempts())

    def batches() -> Iterator[list[Job]]:
        return ([job for job in jobs if run.wants(job, last.get(job.id))] for jobs in plan.phases())

    progress.expect(sum(map(len, batches())))
    for jobs in batches():
        if runner.interruptions:
            break
        runner.run(plan, jobs)
    return complete and not (
        run.only_failed and any(job.id not in last for jobs in plan.phases() for job in jobs)
    )


def _refuse_to_overwrite(run: Run) -> None:
    if not run.resumed and run.folder.holds_a_run():
        path = run.folder.path
        raise UsageError(
            f"{path}: already holds a run; choose another --output-dir, or go on with --resume {path}"
        )


def _save_plan(run: Run, plan: Plan) -> None:
    with run.folder.replacing(PLAN) as out:
        write_plan(plan, out, run=run.id, inventory=run.inventory and str(run.inventory))


def _settings(run: Run, concurrency: int | None, lease: float) -> Settings:
    plan = run.plan
    benchmarks = [workload.benchmark for entry in plan.config.entries for workload in entry.workloads]
    archive = build_archive({benchmark.module for benchmark in benchmarks if benchmark})
    files = {"hostfile": "".join(f"{host.name}\n" for host in plan.hosts), CONFIG: plan.config.as_yaml()}
    return Settings(run.id, archive, lease, concurrency, files, mask_for(plan))


def _named(hosts: Sequence[Host]) -> str:
    return hosts[0].name if len(hosts) == 1 else counted(len(hosts), "node")


def _allow_many_files() -> None:
    """Each connection takes descriptors, and the usual soft limit of 1,024 is only a default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


@contextmanager
def _on_interrupt(interrupt: Callable[[], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it is meant to go on
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, lambda *_: interrupt()) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
