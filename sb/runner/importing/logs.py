"""Turn logs that other tools wrote into a run folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from sb.benchmarks.harness.failures import BenchmarkError, Outcome, outcome_of
from sb.benchmarks.tools import nccl_tests
from sb.benchmarks.tools.prefixes import by_file, without_docker_json
from sb.benchmarks.tools.tool import MARKS, READERS, Reading, read_each_source
from sb.errors import UsageError, collecting
from sb.masking import Mask
from sb.plan.clush_output import unfolded
from sb.plan.hosts import is_host_name
from sb.plan.plugins import load_installed
from sb.results.folder import RunFolder, fresh_folder, log_name
from sb.results.records import Attempt, Gpus, Result, ReturnCode, from_line, group_name, peers_of
from sb.runner.importing import csv_tables
from sb.runner.importing.log_nodes import NODE_FROM, Placed, named_like, place, with_ends_joined
from sb.superbench.results_summary import write_results_summary
from sb.text import counted, did_you_mean, last_lines, natural_key, some, user_path
from sb.user_files import read_text
from sb.verdict.settings.thresholds import load_thresholds

CSV = "csv"

_MOST_BYTES = 256 << 20
_EXCERPT = 32 << 10
_LONGEST_LINE = 400


@dataclass(frozen=True)
class Log:
    path: Path
    text: str
    written: str
    readings: list[Reading]


class _UnusableLog(UsageError):
    """The file is a log of the tool, so this error is never skipped."""


def import_logs(
    tool: str,
    paths: Sequence[Path],
    nodes: Sequence[str],
    operation: str | None,
    output_dir: Path | None,
    *,
    node_from: str | None = None,
    rdma: bool = True,
    warn: Callable[[str], None] = lambda _: None,
) -> RunFolder:
    """Write the logs' results into a run folder. Nothing is written unless every file can be read."""
    load_installed()
    folder = RunFolder(user_path(output_dir or fresh_folder()))
    unique = {path.resolve(): path for path in paths}.values()
    read = partial(_read, tool, operation=operation, rdma=rdma, warn=warn)
    with collecting() as attempt:
        attempt(partial(_check_flags, tool, nodes, operation, node_from, rdma))
        attempt(partial(_check_unused, folder))
        found = [attempt(partial(_read_all, path, read, warn)) for path in unique if tool != CSV]
        tables = [
            attempt(partial(csv_tables.read_rows, path, load_thresholds())) for path in unique if tool == CSV
        ]
    rows = [row for table in tables for row in table]
    csv_tables.check_alike(rows)
    logs = {log.path: log for log in {log.path.resolve(): log for own in found for log in own}.values()}
    runs = [Placed(log.path, reading) for log in logs.values() for reading in log.readings]
    for remark in place(runs, nodes, node_from):
        warn(remark)
    folder.create()
    with folder.locked():
        _check_unused(folder)
        folder.forget_outcome()
        csv_tables.record(folder, rows)
        _record_runs(folder, with_ends_joined(runs), logs)
        write_results_summary(folder)
    return folder


def _record_runs(folder: RunFolder, runs: Sequence[Placed], logs: dict[Path, Log]) -> None:
    seen: Counter[tuple[str, str]] = Counter()
    _share_headlines([run.reading for run in runs if not run.reading.error])
    usual, copies = _usual_sizes(runs), dict[Path, str]()
    for run in runs:
        reading, log = run.reading, logs[run.path]
        if reading.ranks and _size(run) != usual[reading.benchmark]:
            hosts, ranks = _size(run)
            reading.benchmark += f":{hosts}x{ranks // hosts}"
        job = _job(reading.benchmark, run.nodes, seen)
        if run.path not in copies:  # One file may hold a thousand nodes.
            copies[run.path] = log_name(run.nodes[0], job, 1)
            folder.add_log(copies[run.path], log.text)
        _record(folder, job, run, log, copies[run.path])


def _share_headlines(readings: Sequence[Reading]) -> None:
    """Keep the size at which others end their sweep, so that a longer one can be compared with them."""
    headlines = {(one.benchmark, each.name) for one in readings for each in one.metrics if not each.detail}
    for one in readings:
        one.metrics = [
            replace(each, detail=False) if each.detail and (one.benchmark, each.name) in headlines else each
            for each in one.metrics
        ]


def _size(run: Placed) -> tuple[int, int]:
    return max(len(run.reading.hosts), len(run.nodes)), run.reading.ranks


def _usual_sizes(runs: Sequence[Placed]) -> dict[str, tuple[int, int]]:
    """Return each benchmark's most common size. Runs of other sizes get a tag to keep them apart."""
    counts = Counter((run.reading.benchmark, _size(run)) for run in runs if run.reading.ranks)
    return dict(sorted(counts, key=lambda key: (counts[key], key[1][1], key[1][0])))


def _check_flags(
    tool: str, nodes: Sequence[str], operation: str | None, node_from: str | None, rdma: bool
) -> None:
    problems = [f"--node: '{node}' is not a host name" for node in nodes if not is_host_name(node)]
    tools = sorted([*READERS, CSV])
    if (nodes or node_from) and tool == CSV:
        problems.append(
            f"--node{'' if nodes else '-from'}: a table names its nodes in the column `node`; remove the flag"
        )
    elif node_from and nodes:
        problems.append("--node-from: --node names the nodes already; remove one of the two")
    elif node_from and node_from not in NODE_FROM:
        problems.append(f"--node-from: '{node_from}' is not one of {', '.join(NODE_FROM)}")
    if tool not in tools:
        hint = did_you_mean(tool, tools) or f"; choose from {', '.join(tools)}"
        problems.append(f"--tool: sb cannot read the logs of '{tool}'{hint}")
    elif (operation or not rdma) and tool not in nccl_tests.BENCHMARKS:
        flag = "--operation" if operation else "--no-rdma"
        problems.append(f"{flag}: applies only to {' and '.join(nccl_tests.BENCHMARKS)}; remove the flag")
    if operation and operation not in nccl_tests.PROGRAMS:
        hint = (
            did_you_mean(operation, nccl_tests.PROGRAMS) or f"; choose from {', '.join(nccl_tests.PROGRAMS)}"
        )
        problems.append(f"--operation: '{operation}' is not a collective{hint}")
    if problems:
        raise UsageError(*problems)


def _check_unused(folder: RunFolder) -> None:
    if folder.holds_a_run():
        raise UsageError(f"{folder.path}: holds a run; choose another --output-dir")


def _read_all(path: Path, read: Callable[[Path], list[Log]], warn: Callable[[str], None]) -> list[Log]:
    if not path.is_dir():
        return read(path)
    files = sorted(filter(Path.is_file, path.rglob("*")), key=lambda file: natural_key(str(file)))
    return _read_each(path, files, read, warn)


def _read_each(
    path: Path, files: Iterable[Path], read: Callable[[Path], list[Log]], warn: Callable[[str], None]
) -> list[Log]:
    """Read the logs and skip other files, except one that is named like a node's log."""
    logs, others = list[Log](), dict[Path, UsageError]()
    for file in files:
        try:
            logs += read(file)
        except UsageError as error:
            others[file] = error
    of_nodes = named_like([log.path for log in logs], others)
    problems = [
        str(error)
        for file, error in others.items()
        if not logs or isinstance(error, _UnusableLog) or file in of_nodes
    ]
    if problems or not logs:
        raise UsageError(*problems[:20] or [f"{path}: this folder holds no log"])
    if others:
        listed = some(str(file.relative_to(path)) for file in others)
        warn(f"{path}: skipped {counted(len(others), 'file')} without the tool's output: {listed}")
    return logs


def _read(
    tool: str, path: Path, *, operation: str | None, rdma: bool, warn: Callable[[str], None]
) -> list[Log]:
    """Read one file. Files that were joined into it are read as if it were their folder."""
    text = read_text(path, "log", most_bytes=_MOST_BYTES, returns=True)
    if tool not in READERS:
        return []
    written = datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat(timespec="milliseconds")
    joined = {path / name.lstrip("/"): own for name, own in by_file(text).items()}

    def read(file: Path) -> list[Log]:
        own = without_docker_json(joined.get(file, text))
        readings = _readings(tool, file, unfolded(own, str(file)), operation, rdma)
        return [Log(file, Mask()(own.replace("\r", "\n")), written, readings)]

    return _read_each(path, joined, read, warn) if joined else read(path)


def _readings(tool: str, path: Path, text: str, operation: str | None, rdma: bool) -> list[Reading]:
    try:
        if len(text) > _EXCERPT and not _looks_like(tool, text):
            readings = []
        elif tool in nccl_tests.BENCHMARKS:
            operation = operation or nccl_tests.collective_in(path.name)
            reader = partial(nccl_tests.read, tool, operation=operation, rdma=rdma)
            readings = read_each_source(text, MARKS[tool], reader)
        else:
            readings = READERS[tool](text)
        if not readings:
            other = next((name for name in READERS if name != tool and _looks_like(name, text)), None)
            hint = f"; it looks like that of {other}, so use --tool {other}" if other else ""
            raise UsageError(f"{path}: holds no output of {tool}{hint}")
    except RecursionError:
        raise UsageError(f"{path}: its JSON is nested too deeply to be the output of {tool}") from None
    for reading in readings:
        if isinstance(reading.error, nccl_tests.UnnamedCollective):
            raise _UnusableLog(f"{path}: {reading.error}; say which with --operation")
    return readings


def _looks_like(tool: str, text: str) -> bool:
    """Tell whether the text is the tool's output. Readers are slow, so they get only excerpts."""
    found = (place for mark in MARKS[tool] for place in (text.find(mark), text.rfind(mark)) if place >= 0)
    starts = {0, *(max(0, place - _EXCERPT // 2) for place in (*found, len(text)))}
    excerpts = (text[start : start + _EXCERPT].splitlines() for start in sorted(starts))
    return any(READERS[tool]("\n".join(_shortened(line, tool) for line in lines)) for lines in excerpts)


def _shortened(line: str, tool: str) -> str:
    """Cut a long line, on which patterns are slow. One with a mark stays: it may be a JSON report."""
    return line if any(mark in line for mark in MARKS[tool]) else line[:_LONGEST_LINE]


def _job(benchmark: str, nodes: Sequence[str], seen: Counter[tuple[str, str]]) -> str:
    where = group_name(nodes)
    seen[benchmark, where] += 1
    number = seen[benchmark, where]
    return f"{benchmark}#{number}@{where}" if number > 1 else f"{benchmark}@{where}"


def _record(folder: RunFolder, job: str, run: Placed, log: Log, copy: str) -> None:
    nodes, reading = run.nodes, run.reading
    whole, of_gpus = reading.metrics, list(reading.of_gpus.items())
    if run.gpu is not None:  # A tool calls the only GPU that it sees 0.
        whole, of_gpus = [], [(run.gpu, metric) for metric in (*whole, *reading.of_gpus.values())]
    origin = {"job": job, "attempt": 1, "benchmark": reading.benchmark, "rank": None}
    values = [{**asdict(metric), **origin, "metric": metric.name} for metric in whole]
    device = {"kind": "gpu", "model": next((gpus["model"] for gpus in reading.gpus.values()), "GPU")}
    values += [
        {**asdict(metric), **origin, "metric": f"{metric.name}:{gpu}", "device": {**device, "index": gpu}}
        for gpu, metric in of_gpus
    ]
    for node in nodes:
        folder.add_results(
            from_line(Result, {**value, "node": node, "peers": value["peers"] or peers_of(node, nodes)})
            for value in values
        )
        if reading.findings:
            folder.add_findings(job, 1, node, reading.findings)
    error = reading.error
    if error is None and not values and not reading.findings:
        error = BenchmarkError("the log holds no result", ReturnCode.OUTPUT_NOT_PARSED)
    outcome = outcome_of(error, smoke=False) if error else Outcome()
    folder.add_attempt(
        Attempt(
            job=job,
            attempt=1,
            benchmark=reading.benchmark,
            nodes=nodes,
            started=log.written,
            smoke=False,
            status=outcome.status,
            cause=outcome.cause,
            reason=Mask()(outcome.reason),
            seconds=0.0,
            log=copy,
            # The end of a file with several runs may be another's.
            log_tail=last_lines(log.text[-8192:], 20) if error and len(log.readings) == 1 else None,
            return_codes={node: [outcome.code] for node in nodes},
            gpus=_gpus(reading, nodes) or None,
        )
    )


def _gpus(reading: Reading, nodes: Sequence[str]) -> dict[str, Gpus]:
    """Return each node's GPUs. If the log uses other host names, its hosts must all have the same."""
    told = list(reading.gpus.values())
    if told and all(gpus == told[0] for gpus in told) and reading.gpus.keys().isdisjoint(nodes):
        return dict.fromkeys(nodes, told[0])
    return {node: reading.gpus[node] for node in nodes if node in reading.gpus}
