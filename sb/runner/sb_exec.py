"""`sb exec` runs benchmarks in this process, which may be one rank of the user's own launcher."""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from sb.benchmarks.definition.unsupported import why_unsupported
from sb.benchmarks.harness.failures import Outcome, Unavailable, outcome_of
from sb.benchmarks.harness.reduction import Reducer
from sb.benchmarks.harness.task import Value, run_task
from sb.errors import UsageError
from sb.masking import Mask, secrets_of
from sb.plan.config import Config
from sb.plan.entries import Entry, Workload
from sb.results.findings import Finding
from sb.results.folder import CONFIG, PLAN, RunFolder, dated_folder
from sb.results.records import Attempt, Result, ReturnCode, from_line, now
from sb.runner.launchers import Launcher, detect_launcher
from sb.runner.progress import Progress
from sb.runner.recorder import masked_finding, masked_result
from sb.runner.running_attempt import Origin
from sb.superbench.results_summary import write_results_summary
from sb.text import user_path
from sb.worker.processes import adopt_orphans, end_descendants, leave_inherited_children
from sb.worker.rank_outcomes import INTERRUPTED

_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM)


class _OutOfTime(BaseException):
    """This is not an Exception, because a benchmark might catch that."""


def execute_here(
    config: Config, output: Path | None, progress: Progress, *, smoke: bool
) -> tuple[RunFolder, list[Attempt]]:
    """Run each workload. Ranks share the folder by appending their own jobs under a lock."""
    launcher = detect_launcher()
    folder = RunFolder(user_path(output or dated_folder(launcher.started)))
    if (folder.path / PLAN).exists():
        raise UsageError(f"{folder.path}: already holds a run of 'sb run'; choose another --output-dir")
    folder.create()
    with folder.locked(wait=True):
        saved = folder.path / CONFIG
        if saved.exists() and saved.read_text(encoding="utf-8") != config.as_yaml():
            raise UsageError(f"{folder.path}: holds results of another config; choose another --output-dir")
        if not saved.exists():
            if folder.holds_a_run():
                raise UsageError(f"{folder.path}: already holds a run; choose another --output-dir")
            with folder.replacing(CONFIG) as out:
                out.write(config.as_yaml())
        folder.forget_outcome()
        folder.prepare_to_append()
    for warning in config.warnings:
        progress.warn(warning)
    work = [(entry, workload) for entry in config.entries for workload in entry.workloads]
    progress.expect(len(work))
    leave_inherited_children()
    attempts, mask = [], Mask([*config.secrets, *secrets_of(os.environ)])
    for entry, workload in work:
        attempts.append(_attempt(entry, workload, launcher, folder, mask, smoke))
        progress.finished(attempts[-1])
        if attempts[-1].status == "interrupted":
            break
    with folder.locked(wait=True):
        write_results_summary(folder)
    return folder, attempts


def _attempt(
    entry: Entry, workload: Workload, launcher: Launcher, folder: RunFolder, mask: Mask, smoke: bool
) -> Attempt:
    node, rank = socket.gethostname().partition(".")[0], launcher.local_rank
    job = (
        "/".join(filter(None, [entry.key, workload.model]))
        + f"@{node}"
        + (f":{rank}" if launcher.numbered else "")
    )
    with folder.locked(wait=True):
        number = folder.attempts_used()[job] + 1
    origin = Origin(job, number, entry.key, workload.model, smoke)
    reducer = Reducer(1)  # The summary takes the worst of the ranks' values.

    def record(value: Value) -> None:
        with folder.locked(wait=True):
            if "finding" in value:
                folder.add_findings(job, number, node, [masked_finding(Finding(**value["finding"]), mask)])
            elif reduced := reducer.add(rank, value):
                folder.add_results([masked_result(from_line(Result, origin.line(node, reduced)), mask)])

    started, began, benchmark = now(), time.monotonic(), workload.benchmark
    if benchmark is None:
        outcome = outcome_of(Unavailable(why_unsupported(workload.name)), smoke=smoke)
    else:
        task = workload.task(smoke=smoke)
        timeout = entry.timeout or benchmark.timeout_for(workload.parameters)
        try:
            with _deadline(timeout), redirect_stdout(sys.stderr):
                outcome = run_task(task, *launcher.join(benchmark), record)
        except _OutOfTime:
            outcome = Outcome("timeout", "unknown", f"not finished after {timeout:g} s", ReturnCode.KILLED)
        except KeyboardInterrupt:
            outcome = INTERRUPTED
        except Unavailable as error:
            outcome = outcome_of(error, smoke=smoke)
    attempt = Attempt(
        job=job,
        attempt=number,
        benchmark=entry.key,
        nodes=[node],
        started=started,
        smoke=smoke,
        status=outcome.status,
        cause=outcome.cause,
        reason=mask(outcome.reason),
        seconds=round(time.monotonic() - began, 3),
        log=None,
        model=workload.model,
        return_codes={node: [*[None] * rank, outcome.code]},
        suffixes=list(range(rank + 1)) if launcher.numbered else None,
    )
    with folder.locked(wait=True):
        folder.add_attempt(attempt)
    return attempt


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _OutOfTime

    def interrupt(*_: object) -> None:
        for number in _INTERRUPTIONS:  # A second signal must not interrupt the cleanup.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, expire)
    for number in _INTERRUPTIONS:
        signal.signal(number, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    adopt_orphans()
    try:
        yield
    except (_OutOfTime, KeyboardInterrupt):
        end_descendants()
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
