"""The run folder: append-only records, logs, and the summaries derived from them."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO, Any, TypeVar

import jsonlines

from sb.errors import Exit, UsageError
from sb.results import findings
from sb.results.findings import Finding
from sb.results.records import SCHEMA, Attempt, Record, Result, exit_code, from_line, last_attempts, to_line
from sb.results.summary import summarise

Loaded = TypeVar("Loaded")

CONFIG = "sb.config.yaml"
PLAN = "plan.json"
JOBS = "jobs.jsonl"
RESULTS = "results.jsonl"
SUMMARY = "results-summary.jsonl"
FINDINGS = "findings.jsonl"
CAMPAIGN = "campaign.json"
VERDICT = "verdict.json"
SYS_INFO = "sys_info.json"
RUN_LOG = "sb-run.log"

_BUFFER = 1 << 16
_WHOLE_NUMBERS = {"attempt", "rank", "repeat", "round", "group", "return_codes", "suffixes"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in (PLAN, JOBS, RESULTS, SUMMARY))

    def create(self, log: str = RUN_LOG) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / log).touch()
        except OSError as error:
            raise UsageError(
                f"{self.path}: cannot write the output folder: {error.strerror}; choose another --output-dir"
            ) from None

    @contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """One writer at a time."""
        with (self.path / RUN_LOG).open("a") as handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise UsageError(f"{self.path}: another sb is writing to this folder") from None
            except OSError:
                pass  # Lustre and some NFS mounts have no locks, which is no reason not to run.
            yield

    def add_results(self, results: Iterable[Result]) -> None:
        self.append(RESULTS, map(to_line, results))

    def add_attempt(self, attempt: Attempt) -> None:
        self.append(JOBS, [to_line(attempt)])

    def add_findings(self, job: str, attempt: int, node: str, found: Iterable[Finding]) -> None:
        origin = {"schema": SCHEMA, "job": job, "attempt": attempt, "node": node}
        self.append(FINDINGS, ({**origin, **asdict(finding)} for finding in found))

    def findings(self) -> dict[str, list[Finding]]:
        """By node, from every attempt: a later pass does not erase a hardware error."""
        by_node: dict[str, list[Finding]] = {}
        for node, finding in self._read(FINDINGS, lambda line: (line["node"], from_line(Finding, line))):
            by_node.setdefault(node, []).append(finding)
        return by_node

    def add_log(self, name: str, text: str) -> None:
        with self._appending(name) as log:
            log.write(text.encode(errors="replace"))

    def attempts(self) -> list[Attempt]:
        return list(filter(None, self._read(JOBS, partial(_record, Attempt))))

    def all_results(self) -> Iterator[Result]:
        """Every value, those of attempts that never finished included."""
        return filter(None, self._read(RESULTS, partial(_record, Result)))

    def results(self, attempts: Iterable[Attempt]) -> Iterator[Result]:
        """The values of these attempts."""
        wanted = {(attempt.job, attempt.attempt) for attempt in attempts}
        return (result for result in self.all_results() if (result.job, result.attempt) in wanted)

    def exit_code(self) -> Exit:
        of_jobs = exit_code(last_attempts(self.attempts()).values())
        codes = {of_jobs, findings.exit_code(chain.from_iterable(self.findings().values()))}
        return Exit.FAILED if Exit.FAILED in codes else max(codes)

    def attempts_used(self) -> Counter[str]:
        """For each job, the highest attempt number so far. One that left only values has used its number."""
        used: Counter[str] = Counter()
        records: Iterable[Attempt | Result] = chain(self.attempts(), self.all_results())
        for record in records:
            used[record.job] = max(used[record.job], record.attempt)
        return used

    def prepare_to_append(self) -> None:
        """Drop a last line that was cut off, which would otherwise corrupt the next one."""
        for name in (JOBS, RESULTS, FINDINGS):
            with (self.path / name).open("a+b") as handle:
                handle.seek(max(0, handle.seek(0, os.SEEK_END) - (1 << 24)))
                last = handle.read().rpartition(b"\n")[2]
                if _is_json(last):
                    handle.write(b"\n")
                else:
                    handle.truncate(handle.tell() - len(last))

    def write_summary(self) -> None:
        rows = summarise(last_attempts(self.attempts()), self.all_results())
        with self.replacing(SUMMARY) as handle:
            jsonlines.Writer(handle).write_all({**row, "node": node} for node, row in rows.items())
        for node, row in rows.items():
            self.write_json(f"{node_folder(node)}/results-summary.json", row)

    def write_json(self, name: str, data: Any) -> None:
        with self.replacing(name) as handle:
            handle.write(json.dumps(data, indent=2) + "\n")

    @contextmanager
    def replacing(self, name: str) -> Iterator[IO[str]]:
        """Write a file so that a reader sees the old one or the new one, never a part."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.part")
        with draft.open("w", encoding="utf-8") as handle:
            yield handle
        draft.replace(path)

    def append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with self._appending(name) as handle:
            jsonlines.Writer(handle, dumps=json.dumps).write_all(lines)

    def _appending(self, name: str) -> IO[bytes]:
        """In few system calls: each hands the interpreter's lock to one of a large fleet's threads."""
        path = self.path / name
        try:
            return path.open("ab", _BUFFER)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("ab", _BUFFER)

    def lines(self, name: str, start: int = 0) -> Iterator[dict[str, Any]]:
        """`start` is the size that the file had when it was last read."""
        return self._read(name, dict, start)

    def _read(self, name: str, load: Callable[[dict[str, Any]], Loaded], start: int = 0) -> Iterator[Loaded]:
        path = self.path / name
        if not path.exists():
            return
        with path.open(encoding="utf-8-sig", errors="replace") as handle:
            handle.seek(start)
            for number, text in enumerate(handle, start=1):
                if not text.strip() or not (text.endswith("\n") or _is_json(text)):
                    continue  # blank, or cut off when its writer was killed
                try:
                    line = json.loads(text)
                    if float(line.get("schema", SCHEMA)) > SCHEMA:
                        raise UsageError(f"{path}: written by a newer sb; upgrade to read it")
                    yield load(line)
                except (ValueError, TypeError, AttributeError, KeyError, OverflowError) as error:
                    why = re.sub(r".*__init__\(\) missing .*?: ", "it lacks ", str(error))
                    raise UsageError(f"{path}:{number}: damaged line ({why}); mend or delete it") from None


def _record(kind: type[Record], line: dict[str, Any]) -> Record | None:
    """Other programs may have rewritten it: jq writes null for NaN, and pandas 0.0 for a rank."""
    for name in _WHOLE_NUMBERS & line.keys():
        line[name] = _whole(line[name])
    if kind is Result and not isinstance(line["value"], (int, float)):
        if line["value"] is None:
            return None
        line["value"] = float(line["value"])
    return from_line(kind, line)


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _whole(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return None if value is None else int(value)


def dated_folder(when: datetime | None = None) -> Path:
    return Path("outputs", (when or datetime.now()).strftime("%Y-%m-%d_%H-%M-%S"))


def fresh_folder() -> Path:
    stem = dated_folder()
    candidates = (stem.with_name(f"{stem.name}_{number}") if number else stem for number in count())
    return next(path for path in candidates if not path.exists())


def node_folder(node: str) -> str:
    return f"nodes/{file_name(node)}"


def log_name(node: str, job: str, attempt: int) -> str:
    return f"{node_folder(node)}/logs/{file_name(job)}.{attempt}.log"


def trace_name(node: str, job: str, attempt: int) -> str:
    return f"{node_folder(node)}/telemetry/{file_name(job)}.{attempt}.jsonl"


def file_name(name: str) -> str:
    """Escapes what could leave the folder, in a way that keeps different names different."""
    return re.sub(r"^\.|[^\w.@+#:-]", lambda match: f"%{ord(match[0]):02X}", name)


def _is_json(text: str | bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
