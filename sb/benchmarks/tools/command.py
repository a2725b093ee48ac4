from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Optional, TypedDict

from sb.benchmarks.definition.params import option
from sb.benchmarks.definition.registry import benchmark
from sb.benchmarks.harness.context import Context
from sb.benchmarks.harness.failures import BenchmarkError, SetupError
from sb.benchmarks.harness.metric import Metric
from sb.benchmarks.harness.program_output import describe_exit, run_program
from sb.results.records import Better, ReturnCode
from sb.text import last_lines, regex_mistake

_CANNOT_RUN = (126, 127)  # sh exits with these for "not executable" and "not found".
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")


class Pattern(TypedDict, total=False):
    regex: str
    unit: str
    better: Optional[Better]  # noqa: UP045 - evaluated on nodes, where `|` may not exist yet


@dataclass(frozen=True)
class Params:
    run: str = option("", "The command, as text for `sh -c`.")
    metrics: dict[str, Pattern] = option(
        {}, "For each metric: a `regex` with one group, whose last match counts; `unit`; `better`."
    )

    def __post_init__(self) -> None:
        problems = [] if self.run.strip() else ["run: missing; give the command to run"]
        for name, pattern in self.metrics.items():
            if mistake := regex_mistake(pattern.get("regex", "")):
                problems.append(f"metrics.{name}.regex: {mistake}")
            elif re.compile(pattern.get("regex", "")).groups != 1:
                problems.append(f"metrics.{name}: needs a regex with one group, as in 'rate: ([0-9.]+)'")
        if problems:
            raise ValueError(*problems)


@benchmark("command", gpu=None)
def command(params: Params, ctx: Context) -> Iterator[Metric]:
    """Run your own program, and read metrics from its output. Each rank gives its own values."""
    ctx.gather()
    status, output = run_program(["sh", "-c", params.run])
    if status != 0:
        reason = ": ".join([f"the command {describe_exit(status)}", *last_lines(output[-4096:], 1)])
        if status in _CANNOT_RUN:
            raise SetupError(reason, ReturnCode.PROGRAM_NOT_FOUND)
        raise BenchmarkError(reason, ReturnCode.PROGRAM_FAILED)
    yield from parse(output, params.metrics)


def parse(output: str, patterns: dict[str, Pattern]) -> Iterator[Metric]:
    output = output.replace("\r\n", "\n").replace("\r", "\n")
    problems = []
    for name, pattern in patterns.items():
        matches = re.findall(pattern["regex"], output, re.MULTILINE)
        if not matches:
            problems.append(f"{name}: the output has no match for '{pattern['regex']}'")
            continue
        text = matches[-1].strip()
        try:
            # "1,234.5" has one meaning. "1,234" is ambiguous, and is refused.
            value = float(text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text)
        except ValueError:
            problems.append(f"{name}: '{text[:80]}' is not a plain number")
        else:
            yield Metric(name, value, pattern.get("unit", ""), pattern.get("better"))
    if problems:
        raise BenchmarkError("; ".join(problems), ReturnCode.OUTPUT_NOT_PARSED)
