"""Read the tables and the CSV lines of CUDA's sample bandwidthTest."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sb.benchmarks.harness.failures import BenchmarkError
from sb.benchmarks.harness.metric import Metric
from sb.benchmarks.tools.log_text import DECIMAL, cause_in, failure, parse_error, runs_in
from sb.benchmarks.tools.tool import Reading, reads
from sb.results.records import Gpus

_CSV = re.compile(
    rf"bandwidthTest-([HD]2[HD])(?:-(\w+))?, Bandwidth = ({DECIMAL}) (\S+), .* NumDevsUsed = ([1-9]\d*)"
)
_CAPTION = re.compile(r"(Host|Device) to (Host|Device) Bandwidth, ([1-9]\d*) Device\(s\)")
_MEMORY = re.compile(r"(PINNED|PAGEABLE) Memory Transfers")
_HEADING = re.compile(r"Transfer Size \(Bytes\)\s+Bandwidth ?\((\S+)\)")
_ROW = re.compile(rf"\d+\s+({DECIMAL})")
_ERROR = re.compile(r"(CUDA error at|cudaGetDeviceCount returned|Result = FAIL).*")
_TO_GB_PER_S = {"GB/s": 1.0, "MB/s": 2**20 / 1e9}  # The versions that print MB/s divide by 2^20.


@dataclass(frozen=True)
class _Copy:
    direction: str
    memory: str
    devices: int


@reads("bandwidthTest", "Bandwidth Test]", "Device(s)", "bandwidthTest-")
def read_bandwidth_test(log: str) -> list[Reading]:
    runs = runs_in(log, r"\[CUDA Bandwidth Test\]")
    return [
        _reading(run) for index, run in enumerate(runs) if index or _CSV.search(run) or _CAPTION.search(run)
    ]


def _reading(run: str) -> Reading:
    if said := _ERROR.search(run):
        return Reading("mem-bw", error=failure(f"bandwidthTest: {said[0].strip()}", cause_in(run)))
    rates: dict[_Copy, list[float]] = defaultdict(list)
    try:
        for copy, rate, unit in _rows(run):
            if unit not in _TO_GB_PER_S:
                raise parse_error(f"bandwidthTest's figures are in an unknown unit, {unit}")
            rates[copy].append(float(rate) * _TO_GB_PER_S[unit])
    except BenchmarkError as error:
        return Reading("mem-bw", error=error)
    if not rates or "Result = PASS" not in run:
        return Reading("mem-bw", error=parse_error("bandwidthTest's output is cut off"))
    models = dict(re.findall(r"^ *Device (\d{1,4}): (.*)", run, re.MULTILINE))
    reading = Reading(
        "mem-bw", [_metric(copy, max(found), ",".join(models)) for copy, found in rates.items()]
    )
    if models:  # The log lists only the GPUs that the tool used.
        reading.gpus[""] = Gpus(model=next(iter(models.values())).strip(), count=None)
        reading.gpu = int(*models) if len(models) == 1 else None
    return reading


def _rows(run: str) -> Iterator[tuple[_Copy, str, str]]:
    direction, memory, devices, unit = "", "", 1, ""
    for line in map(str.strip, run.split("\n")):
        if csv := _CSV.search(line):
            yield _Copy(csv[1].lower(), (csv[2] or "").lower(), int(csv[5])), csv[3], csv[4]
        elif caption := _CAPTION.search(line):
            direction, devices = f"{caption[1][0]}2{caption[2][0]}".lower(), int(caption[3])
            memory = unit = ""
        elif kind := _MEMORY.search(line):
            memory = kind[1].lower()
        elif heading := _HEADING.search(line):
            unit = heading[1]
        elif row := _ROW.fullmatch(line):
            if not (direction and memory and unit):
                raise parse_error("bandwidthTest's table has no heading")
            yield _Copy(direction, memory, devices), row[1], unit
        elif not line:
            direction = direction if not unit else ""  # The next table needs its own caption.
        elif "NumDevsUsed" in line or line.startswith("bandwidthTest-") or (direction and line[0].isdigit()):
            raise parse_error("bandwidthTest's output is cut off or garbled")


def _metric(copy: _Copy, total: float, gpus: str) -> Metric:
    """Return the mean for one GPU. The tool measures GPUs in turn and adds them, but limits are per GPU."""
    notes = {"tool": "bandwidthTest", "memory": copy.memory, "gpus": gpus}
    notes["mean_of"] = f"{copy.devices} GPUs" if copy.devices > 1 else ""
    given = {key: text for key, text in notes.items() if text}
    # The CPU makes a pageable copy much slower. A copy within the GPU is the same either way.
    kind = "_pageable" if copy.memory == "pageable" and copy.direction != "d2d" else ""
    return Metric(f"{copy.direction}{kind}_bw", total / copy.devices, "GB/s", "higher", notes=given)
