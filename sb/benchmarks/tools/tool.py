"""Wrapped tools share this code. Each tool has a function for its arguments, and a pure output reader."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Optional

from sb.benchmarks.definition.params import ignored, option
from sb.benchmarks.harness.failures import BenchmarkError, Unavailable
from sb.benchmarks.harness.metric import Metric
from sb.benchmarks.harness.program_output import describe_exit, run_program
from sb.benchmarks.tools.log_text import parse_error
from sb.benchmarks.tools.prefixes import Source, by_source, is_not_host, shape, short_name
from sb.results.findings import Finding
from sb.results.records import Gpus, ReturnCode
from sb.text import last_lines

_ANSIBLE_MESSAGE = re.compile(r'"msg": "(.{1,300})"')


@dataclass(frozen=True)
class ToolParams:
    bin_dir: str = option(
        "", "The folder that holds the tool; by default it is looked for on the PATH.", role="method"
    )
    tolerant_fail: bool = option(
        False, "Continue after one of the tool's runs fails. The job still fails.", role="method"
    )
    numa: Optional[int] = ignored(None, "a mode's prefix can bind the tool.")  # noqa: UP045


@dataclass
class Reading:
    """A reading is one run of a tool, parsed from its output. A failed run keeps only its valid values."""

    benchmark: str
    metrics: list[Metric] = field(default_factory=list)
    error: BenchmarkError | None = None
    hosts: list[str] = field(default_factory=list)  # where it ran, if the output says
    findings: list[Finding] = field(default_factory=list)
    ranks: int = 0  # 0 if the output does not say
    gpus: dict[str, Gpus] = field(default_factory=dict)  # by host, or under "" if it names none
    of_gpus: dict[int, Metric] = field(default_factory=dict)  # a value that each GPU has, by its index
    gpu: int | None = None  # the only one that it ran on, if the output says
    machines: int = 1  # how many share each host's name, as far as the output shows
    ends: tuple[str, str] | None = (
        None  # its own and its partner's queue pairs, which the partner prints swapped
    )
    source: Source = field(default_factory=Source)


Reader = Callable[[str], "list[Reading]"]
"""A reader returns the runs in a log, or none if the log is not from its tool."""

READERS: dict[str, Reader] = {}
MARKS: dict[str, Sequence[str]] = {}


def reads(tool: str, *marks: str) -> Callable[[Reader], Reader]:
    """Make a reader available to `sb result import --tool`. `marks` find its output among other text."""

    def register(reader: Reader) -> Reader:
        @wraps(reader)
        def read(log: str) -> list[Reading]:
            return read_each_source(log, marks, reader)

        READERS[tool], MARKS[tool] = read, marks
        return read

    return register


def read_each_source(log: str, marks: Sequence[str], reader: Reader) -> list[Reading]:
    """Read each source's text, without line prefixes.

    A silent host or task fails if similar ones have output.
    """
    texts = by_source(log, marks)
    readings = [replace(one, source=source) for source, text in texts.items() for one in reader(text)]
    heard = {one.source[:2] for one in readings}
    ran = {short_name(host) for one in readings for host in one.hosts}
    spoke = {one.source.host for one in readings}
    like = {(shape(one.source.host), shape(one.source.task)): one.benchmark for one in readings}
    # Hosts count as similar whatever their names, unless one only launched the run for silent workers.
    of_hosts = next((one.benchmark for one in readings if one.source.host and not _is_launchers(one)), None)
    has_capitals = any(host[:1].isupper() for host in spoke)
    for source, text in texts.items():
        host, task, _ = source
        if (host, task) in heard or (not task and short_name(host) in ran):
            continue
        is_word = is_not_host(host) or (host.isalpha() and host.istitle() and not has_capitals)
        is_host = host and host not in spoke and not is_word
        if benchmark := like.get((shape(host), shape(task))) or (is_host and of_hosts):
            said = _ANSIBLE_MESSAGE.findall(text) or last_lines(text[-4096:].rstrip("}\n "), 1)
            error = parse_error(": ".join(["the log has no output from it", *said[:1]]))
            readings.append(Reading(benchmark, error=error, source=source))
    return readings


def _is_launchers(reading: Reading) -> bool:
    return len(reading.hosts) > 1 and short_name(reading.source.host) not in map(short_name, reading.hosts)


def find_program(name: str, params: ToolParams, package: str) -> str:
    path = shutil.which(name, path=os.path.expanduser(params.bin_dir) or None)
    if path is None:
        raise Unavailable(
            f"{name} is not in {params.bin_dir or 'the PATH'}; install {package}, or set bin_dir"
        )
    return path


def run_tool(arguments: Sequence[str], read: Reader) -> Reading:
    """Run a tool and read its output. Prefer its own error to its exit status, and require a result."""
    status, output = run_program(arguments)
    name, readings = os.path.basename(arguments[0]), read(output)
    reading = readings[-1] if readings else Reading(name)
    if reading.error is None and status != 0:
        reason = ": ".join([f"{name} {describe_exit(status)}", *last_lines(output[-4096:], 1)])
        reading.error = BenchmarkError(reason, ReturnCode.PROGRAM_FAILED)
    elif reading.error is None and not reading.metrics:
        reading.error = BenchmarkError(f"{name} printed no result", ReturnCode.OUTPUT_NOT_PARSED)
    return reading


def reported(readings: Iterator[Reading], params: ToolParams) -> Iterator[Metric | Finding]:
    """Yield the readings' values, then raise the first error. Pass a lazy iterator, so an error stops it."""
    errors = []
    for reading in readings:
        yield from reading.metrics
        yield from reading.findings
        errors += [reading.error] if reading.error else []
        if errors and not params.tolerant_fail:
            break
    if errors:
        raise errors[0]
