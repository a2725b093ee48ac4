"""The run folder holds append-only records, logs, and the files derived from them."""

from __future__ import annotations

import fcntl
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from functools import cached_property, lru_cache, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from sb.errors import Exit, UsageError
from sb.results import findings
from sb.results.findings import Event, Finding
from sb.results.manifest import Manifest, without_following
from sb.results.records import (
    PARTIAL,
    SCHEMA,
    Attempt,
    Extremes,
    Result,
    exit_code,
    last_attempts,
    now,
    to_line,
)
from sb.results.typed import decode

Loaded = TypeVar("Loaded")

CONFIG = "sb.config.yaml"
PLAN = "plan.json"
JOBS = "jobs.jsonl"
RESULTS = "results.jsonl"
SUMMARY = "results-summary.jsonl"
DATED = "%Y-%m-%d_%H-%M-%S"  # the name of a run's folder
FINDINGS = "findings.jsonl"
EXTREMES = "telemetry.jsonl"
HEALTH = "health.jsonl"
RULES = "rules.json"
CAMPAIGN = "campaign.json"
CRITERIA = "criteria.json"
VERDICT = "verdict.json"
SYS_INFO = "sys_info.json"
RUN_LOG = "sb-run.log"
EVIDENCE = "evidence"
DRAINED = "drained.json"  # the nodes that any drain.sh of this folder has named
# These files say which nodes are good. Programs act on the inventories, so those are removed first.
OUTCOME = (
    *("accepted.ini", "rejected.ini", "incomplete.ini", "junit.xml", "metrics.prom", "drain.sh", "resume.sh"),
    *(VERDICT, "report.html", "report.md", "report.csv", "report.xlsx"),
)

NODE_SUMMARY = "results-summary.json"
_DAMAGE = (ValueError, OverflowError, RecursionError)
_LINES_AT_ONCE = 1000


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest(self.path)

    def holds_a_run(self) -> bool:
        return any(
            (self.path / name).exists() for name in (PLAN, JOBS, RESULTS, FINDINGS, HEALTH, SUMMARY, CAMPAIGN)
        )

    def create(self, log: str = RUN_LOG, *, for_files: Iterable[str] = ()) -> None:
        """Create the folder. Refuse before any work if a name in `for_files` is taken by a user's file."""
        self.manifest.require_free(for_files)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.manifest.begin()
            self.add_log(log, "")
        except OSError as error:
            where = error.filename or self.path
            raise UsageError(
                f"{where}: cannot write the output folder: {error.strerror}; choose another --output-dir"
            ) from None

    @contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Lock the folder, so that only one sb writes to it."""
        with open(self._appending(RUN_LOG), "ab") as handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise UsageError(f"{self.path}: another sb is writing to this folder") from None
            except OSError:
                pass  # Lustre and some NFS mounts have no locks, which is no reason not to run.
            vars(self).pop("manifest", None)  # The last writer may have added to it.
            yield

    def forget_outcome(self) -> None:
        """Delete the verdict and its files. Call this before adding results, which make them stale."""
        evidence = [name for name in self.manifest.names() if name.startswith(f"{EVIDENCE}/")]
        self.manifest.remove([*OUTCOME, *evidence])

    def add_results(self, results: Iterable[Result]) -> None:
        self._add_lines(
            RESULTS, (encoded(to_line(one), (one.value, *(one.extremes or ()))) for one in results)
        )

    def add_attempt(self, attempt: Attempt) -> None:
        self.append(JOBS, [to_line(attempt)])

    def add_extremes(self, extremes: Extremes) -> None:
        self._add(EXTREMES, encoded(to_line(extremes), extremes.values.values()) + b"\n")

    def extremes(self) -> Iterator[Extremes]:
        return self.records(EXTREMES, Extremes)

    def trace(self, node: str, attempt: Attempt) -> Iterator[dict[str, Any]]:
        """Yield each sample in full."""
        sample: dict[str, Any] = {}
        for line in self.lines(trace_name(node, attempt.job, attempt.attempt)):
            sample = {**sample, **line} if line.pop(PARTIAL, False) else line
            yield sample

    def add_findings(self, job: str, attempt: int, node: str, found: Iterable[Finding]) -> None:
        self.add_events(Event(job, attempt, node, finding, now()) for finding in found)

    def add_events(self, events: Iterable[Event]) -> None:
        def line(event: Event) -> dict[str, Any]:
            origin = {"job": event.job, "attempt": event.attempt, "node": event.node, "time": event.time}
            return {"schema": SCHEMA, **origin, **asdict(event.finding)}

        self.append(FINDINGS, map(line, events))

    def findings(self) -> dict[str, list[Finding]]:
        """Return each node's findings from every attempt, since a later pass does not erase an error."""
        by_node: dict[str, list[Finding]] = {}
        for event in findings.without_explained_losses(list(self.events())):
            by_node.setdefault(event.node, []).append(event.finding)
        return by_node

    def events(self, start: int = 0) -> Iterator[Event]:
        """Yield the lines of findings.jsonl from byte `start` on."""
        return self.read(FINDINGS, _event, start)

    def add_log(self, name: str, text: str) -> None:
        self._add(name, text.encode(errors="replace"))

    def attempts(self, start: int = 0) -> list[Attempt]:
        return list(self.read(JOBS, _attempt, start))

    def all_results(self) -> Iterator[Result]:
        """Yield every value, including those of attempts that never finished."""
        return self.results_as(Result)

    def results_as(self, kind: type[Loaded]) -> Iterator[Loaded]:
        """Yield the same with only the fields of `kind`. The others are skipped several times faster."""
        return self.records(RESULTS, kind)

    def results(self, attempts: Iterable[Attempt]) -> Iterator[Result]:
        """Yield the values of these attempts."""
        wanted = {(attempt.job, attempt.attempt) for attempt in attempts}
        return (result for result in self.all_results() if (result.job, result.attempt) in wanted)

    def exit_code(self, attempts: Iterable[Attempt] | None = None) -> Exit:
        """Return the exit code for the findings and `attempts`, by default each job's last attempt."""
        of_jobs = exit_code(last_attempts(self.attempts()).values() if attempts is None else attempts)
        codes = {of_jobs, findings.exit_code(chain.from_iterable(self.findings().values()))}
        return Exit.FAILED if Exit.FAILED in codes else max(codes)

    def attempts_used(self) -> Counter[str]:
        """Return each job's highest attempt number, counting attempts that left only values."""
        used: Counter[str] = Counter()
        records: Iterable[Attempt | Result] = chain(self.attempts(), self.all_results())
        for record in records:
            used[record.job] = max(used[record.job], record.attempt)
        return used

    def prepare_to_append(self) -> None:
        """Remove a last line that was cut off, which would otherwise corrupt the next one."""
        for name in (JOBS, RESULTS, FINDINGS, EXTREMES, *([HEALTH] if (self.path / HEALTH).exists() else [])):
            with open(self.path / name, "a+b", opener=without_following) as handle:
                handle.seek(max(0, handle.seek(0, os.SEEK_END) - (1 << 24)))
                last = handle.read().rpartition(b"\n")[2]
                if _is_json(last):
                    handle.write(b"\n")
                else:
                    handle.truncate(handle.tell() - len(last))

    def write_json(self, name: str, data: Any) -> None:
        with self.replacing(name) as handle:
            handle.write(_indented(data) + "\n")

    @contextmanager
    def replacing(self, name: str) -> Iterator[IO[str]]:
        with self.manifest.replacing(name) as draft, draft.open("w", encoding="utf-8") as handle:
            yield handle

    def append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        self._add_lines(name, (json.dumps(line).encode() for line in lines))

    def _add_lines(self, name: str, lines: Iterator[bytes]) -> None:
        while some := list(islice(lines, _LINES_AT_ONCE)):
            self._add(name, b"\n".join(some) + b"\n")

    def _add(self, name: str, data: bytes) -> None:
        # This makes few system calls, since each one hands the GIL to one of a large fleet's many threads.
        descriptor = self._appending(name)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)

    def _appending(self, name: str) -> int:
        path, flags = f"{self.path}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            return without_following(path, flags)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return without_following(path, flags)

    def records(self, name: str, kind: type[Loaded]) -> Iterator[Loaded]:
        return self.read(name, partial(_record, kind))

    def lines(self, name: str, start: int = 0) -> Iterator[dict[str, Any]]:
        return self.read(name, partial(decode, dict), start)

    def read(self, name: str, load: Callable[[bytes], Loaded], start: int = 0) -> Iterator[Loaded]:
        """Yield each line of a file from byte `start` on. `load` raises ValueError for a damaged line."""
        path = self.path / name
        if not path.exists():
            return
        with path.open("rb", buffering=1 << 20) as file:
            file.seek(start)
            for number, line in enumerate(file, start=1):
                try:
                    yield load(line)
                except _NewerSchema:
                    raise UsageError(f"{path}: written by a newer sb; upgrade to read it") from None
                except _DAMAGE as error:
                    is_cut_off = not (line.endswith(b"\n") or _is_json(line))  # Its writer was killed.
                    # A crash leaves NUL bytes. The attempt's count of values then shows the loss.
                    if is_cut_off or not line.strip() or (name in (RESULTS, EXTREMES) and b"\0" in line):
                        continue
                    file.seek(0)
                    where = number + file.read(start).count(b"\n")
                    problem = f"damaged line ({_why(error)}); fix or delete it"
                    raise UsageError(f"{path}:{where}: {problem}") from None


def encoded(data: dict[str, Any], numbers: Iterable[float], indent: int = 0) -> bytes:
    """Return the JSON of data that holds these numbers. msgspec is faster, but would write NaN as null."""
    with suppress(TypeError, ValueError):
        if all(map(math.isfinite, numbers)):
            return msgspec.json.format(msgspec.json.encode(data), indent=indent)
    return json.dumps(data, indent=indent or None).encode()


def _indented(data: Any) -> str:
    """json indents in pure Python, several times slower. But only it takes NaN."""
    try:
        return msgspec.json.format(json.dumps(data), indent=2)
    except msgspec.MsgspecError:
        return json.dumps(data, indent=2)


def read_json(path: Path, kind: type[Loaded], fix: str) -> Loaded:
    """Read one of sb's own files. `fix` tells the user what to do if it is missing or damaged."""
    try:
        return decode(kind, path.read_bytes())
    except FileNotFoundError:
        raise UsageError(f"{path}: missing; {fix}") from None
    except _DAMAGE as error:
        raise UsageError(f"{path}: damaged ({_why(error)}); {fix}") from None


def _why(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]


class _NewerSchema(Exception):
    pass


class _Versioned(msgspec.Struct):
    schema: int = SCHEMA


class _EventOrigin(msgspec.Struct):
    job: str
    attempt: int
    node: str
    time: datetime | None = None


def _record(kind: type[Loaded], line: bytes) -> Loaded:
    if decode(_Versioned, line).schema > SCHEMA:
        raise _NewerSchema
    return decode(kind, line)


def _attempt(line: bytes) -> Attempt:
    attempt = _record(Attempt, line)
    if not attempt.nodes or not attempt.return_codes.keys() <= set(attempt.nodes):
        raise ValueError("its `nodes` do not match its `return_codes`")
    return attempt


def _event(line: bytes) -> Event:
    origin = _record(_EventOrigin, line)
    time = origin.time.astimezone(timezone.utc).isoformat(timespec="milliseconds") if origin.time else None
    return Event(origin.job, origin.attempt, origin.node, decode(Finding, line), time)


def dated_folder(when: datetime | None = None) -> Path:
    return Path("outputs", (when or datetime.now()).strftime(DATED))


def fresh_folder() -> Path:
    stem = dated_folder()
    candidates = (stem.with_name(f"{stem.name}_{number}") if number else stem for number in count())
    return next(path for path in candidates if not path.exists())


def node_folder(node: str) -> str:
    return f"nodes/{file_name(node)}"


def files_of_nodes(nodes: Iterable[str]) -> Iterator[str]:
    return (f"{node_folder(node)}/{name}" for node in nodes for name in (SYS_INFO, NODE_SUMMARY))


def log_name(node: str, job: str, attempt: int) -> str:
    return f"{node_folder(node)}/logs/{file_name(job)}.{attempt}.log"


def trace_name(node: str, job: str, attempt: int) -> str:
    return f"{node_folder(node)}/telemetry/{file_name(job)}.{attempt}.jsonl"


@lru_cache(maxsize=1 << 13)
def file_name(name: str) -> str:
    """Escape the characters that could lead out of the folder. Different names stay different."""
    return re.sub(r"^\.|[^\w.@+#:-]", lambda match: f"%{ord(match[0]):02X}", name)


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
