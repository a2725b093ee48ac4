"""Read what perftest's programs print, such as `ib_write_bw` and `ib_read_lat`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from sb.benchmarks.harness.failures import BenchmarkError, SetupError, WrongData
from sb.benchmarks.harness.metric import GB_PER_S, MICROSECONDS, Metric
from sb.benchmarks.tools.tool import Reading, reads
from sb.results.records import ReturnCode
from sb.text import printable

_TITLE = re.compile(r"\b(?:RDMA_)?(Write|Read|Send|Atomic)[\w ]* (?:BW|Latency) Test\b")
_DEVICE = re.compile(r"\bDevice\s+: (\S+)")
_END = re.compile(r"(local|remote) address:.* (QPN \w+ PSN \w+)")
_COLUMN = re.compile(r"#\w+|tps average|\S[^\[\]]*\[[^\[\]]+\]")
_NUMBER = re.compile(r"\d+(\.\d+)?([eE][-+]?\d\d?)?")
_NO_DEVICE = re.compile(r"Did not detect devices|IB device \S+ not found|Unable to find the Infiniband/RoCE")
# These mean a build without GPU support, or a test that cannot use GPU memory.
_REFUSED = re.compile(
    r"ib_\w+: unrecognized option|Parser function exited with Error|Unsupported memory type"
    r"|Perftest supports .*\bonly\b|Perftest doesn't support"
)
_UNREGISTERED = re.compile(
    r"Couldn't allocate MR|DMA-BUF is not supported|does not support DMA-BUF|failed to export dmabuf"
    r"|cuMemGetHandleForAddressRange error"
)
_WRONG_DATA = re.compile(r"VALIDATION: FAILED")
_FAILURE = re.compile(
    r"Completion with error|Failed status \d+|Failed to (complete|exchange|modify QP)|Couldn't connect to"
    r"|Unable to (init the socket|open file descriptor for socket|Connect the HCA)|Port number \d+ state is"
    r"|Couldn't (create IB resources|get context for|listen to port|read remote address)"
)
_STATUS = re.compile(r"Failed status (\d+)")
_STATUSES = {"4": "a memory protection fault", "12": "the peer never answered"}

# This maps a column to its metric's suffix and the factor to GB/s or us. perftest's MB is 2^20 bytes.
_BANDWIDTHS = {
    "BW average[Gb/sec]": ("", 1 / 8),
    "BW average[MB/sec]": ("", 2**20 / 1e9),
    "BW average[MiB/sec]": ("", 2**20 / 1e9),
}
_LATENCIES = {
    "t_avg[usec]": ("", 1.0),
    "t_typical[usec]": ("_50", 1.0),
    "99% percentile[usec]": ("_99", 1.0),
    "99.9% percentile[usec]": ("_99.9", 1.0),
}


@dataclass
class _Run:
    test: str = ""  # such as ib_write or ib_send_bidirectional
    device: str = ""
    ends: dict[str, str] = field(default_factory=dict)  # queue pairs, which both ends print: local or remote
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, float]] = field(default_factory=list)
    garbled: set[int] = field(default_factory=set)  # sizes
    closed: bool = False  # a line of dashes follows the last row
    failures: list[str] = field(default_factory=list)


@reads("perftest", "BW Test", "Latency Test", "#bytes")
def read_perftest(log: str) -> list[Reading]:
    """Read a log. The averages are named `ib_<verb>[_bidirectional]_<bw|lat>_<bytes>`."""
    runs = [_Run()]
    for line in printable(log).split("\n"):
        if title := _TITLE.search(line):
            test = f"ib_{title[1].lower()}{'_bidirectional' * ('Bidirectional' in title[0])}"
            if runs[-1].columns or runs[-1].failures or runs[-1].test != test:
                runs.append(_Run(test))
        else:
            _take(runs[-1], line.strip())
    begun = [run for run in _joined(runs) if run.test or run.columns or run.failures]
    return [replace(_reading(run), ends=_ends(run)) for run in begun]


def is_average(metric: Metric) -> bool:
    """Return whether a metric is a size's average, and not a percentile."""
    return re.search(r"_(bw|lat)_\d+$", metric.name) is not None


def _take(run: _Run, line: str) -> None:
    cells = line.split()
    if line.startswith("#bytes"):
        run.columns = _COLUMN.findall(line)
    elif any(kind.search(line) for kind in (_FAILURE, _NO_DEVICE, _REFUSED, _UNREGISTERED, _WRONG_DATA)):
        run.failures.append(line[:200])
    elif device := _DEVICE.search(line):
        run.device = device[1]
    elif end := _END.search(line):
        run.ends[end[2]] = end[1]
    elif line.startswith("-----"):
        run.closed = bool(run.rows)
    elif run.columns and cells and cells[0].isdecimal():
        if len(cells) == len(run.columns) and all(map(_NUMBER.fullmatch, cells)):
            run.rows.append(dict(zip(run.columns, map(float, cells))))
            run.closed = False
        else:
            run.garbled.add(int(cells[0]))


def _joined(runs: list[_Run]) -> list[_Run]:
    """Merge the server's and the client's output of each run."""
    joined: list[_Run] = []
    for run in runs:
        if not run.closed and run.rows:
            run.garbled.add(int(run.rows.pop()["#bytes"]))  # The row may end in the middle of a number.
        twin = next((other for other in joined if _are_one_run(run, other)), None)
        if twin is None:
            joined.append(run)
            continue
        twin.columns = twin.columns or run.columns
        twin.rows += run.rows
        twin.garbled |= run.garbled
        twin.failures += run.failures
    return joined


def _are_one_run(run: _Run, other: _Run) -> bool:
    """Tell whether both printed the same queue pairs. Only opposite ends can differ in their device."""
    is_other_end = run.ends != other.ends
    return (
        bool(run.ends)
        and run.ends.keys() == other.ends.keys()
        and (is_other_end or run.device == other.device)
    )


def _ends(run: _Run) -> tuple[str, str] | None:
    local, remote = (
        " ".join(sorted(pair for pair, end in run.ends.items() if end == side))
        for side in ("local", "remote")
    )
    return (local, remote) if local and remote else None


def _reading(run: _Run) -> Reading:
    if run.failures:
        # One end may have printed a row before the other found the transfer broken.
        return Reading("perftest", error=_failure(run.failures, run.device))
    metrics = _metrics(run)
    lost = run.garbled - {row["#bytes"] for row in run.rows}
    if lost:
        problem = f"perftest's table is cut off or garbled at {min(lost)} bytes"
    elif run.rows and not {*_BANDWIDTHS, *_LATENCIES}.intersection(run.columns):
        problem = f"perftest's table has no average in a known unit: {', '.join(run.columns)}"
    elif not metrics:
        problem = "perftest printed no result"
    else:
        return Reading("perftest", metrics)
    return Reading("perftest", metrics, BenchmarkError(problem, ReturnCode.OUTPUT_NOT_PARSED))


def _metrics(run: _Run) -> list[Metric]:
    is_latency = not _LATENCIES.keys().isdisjoint(run.columns)
    stem = f"{run.test or 'ib'}_{'lat' if is_latency else 'bw'}"
    # Where both ends print a size, the worse figure counts.
    worse = max if is_latency else min
    values: dict[tuple[int, str], float] = {}
    for row in run.rows:
        for column, (ending, factor) in (_LATENCIES if is_latency else _BANDWIDTHS).items():
            if row.get(column):  # 0.00 is too small to print, or was not measured.
                key, value = (int(row["#bytes"]), ending), row[column] * factor
                values[key] = worse(value, values.get(key, value))
    sizes = [size for size, _ in values] + list(run.garbled)
    headline = (min if is_latency else max)(sizes, default=0), ""
    return [
        Metric(
            f"{stem}_{size}{ending}",
            value,
            (MICROSECONDS if is_latency else GB_PER_S).symbol,
            "lower" if is_latency else "higher",
            detail=(size, ending) != headline,
            notes={"adapter": run.device} if run.device else None,
        )
        for (size, ending), value in values.items()
    ]


def _failure(lines: list[str], device: str) -> BenchmarkError:
    where = f"perftest on {device}" if device else "perftest"
    if wrong := next(filter(_WRONG_DATA.search, lines), None):
        return WrongData(f"{where}: {wrong}")
    if refusals := dict.fromkeys(filter(_UNREGISTERED.search, lines)):
        return SetupError(
            f"{where}: {'; '.join(list(refusals)[:2])} (memory registration failed: check "
            "'ulimit -l', and for GPU memory that the driver has DMA-BUF or its peer-memory module)"
        )
    reason = f"perftest: {'; '.join(list(dict.fromkeys(lines))[:2])}"
    if _NO_DEVICE.search(reason):
        return SetupError(reason, ReturnCode.DEVICE_NOT_FOUND)
    if _REFUSED.search(reason):
        return SetupError(f"{reason} (this build of perftest cannot run such a test)")
    status = _STATUS.search(reason)
    meaning = f" ({_STATUSES[status[1]]})" if status and status[1] in _STATUSES else ""
    return BenchmarkError(reason + meaning, ReturnCode.PROGRAM_FAILED)
