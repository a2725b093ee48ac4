"""Run one benchmark in this process. Only here does an exception become a recorded failure."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any

from sb.benchmarks.definition import params
from sb.benchmarks.definition.registry import REGISTRY
from sb.benchmarks.distributed.team import Place, Team
from sb.benchmarks.harness.context import Context
from sb.benchmarks.harness.failures import BenchmarkError, NotApplicable, Outcome, outcome_of
from sb.benchmarks.harness.metric import Metric
from sb.node.placement import Claim, claim
from sb.results.findings import Finding
from sb.results.records import ReturnCode
from sb.text import counted

Value = dict[str, Any]
"""This is a metric as JSON data, with a result's field names and `reduce`; or else one `finding`."""

# A value of another type would make the run folder unreadable.
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "unit": (str,),
    "detail": (bool,),
    "peers": (list, tuple),
    "spread": (float, int),
    "samples": (int,),
    "extremes": (list, tuple),
    "converged": (bool,),
}


@dataclass(frozen=True)
class Task:
    """A task is what each rank of a job runs: a benchmark with its checked parameters."""

    name: str
    module: str  # importing it registers the benchmark
    parameters: dict[str, Any] = field(default_factory=dict)
    smoke: bool = False
    extensions: Sequence[str] = ()  # the modules of the plug-ins that the parameters name


def run_task(
    task: Task,
    place: Place,
    team: Team,
    report: Callable[[Value], None],
    bind: Callable[[Claim], bool] = lambda _: False,
) -> Outcome:
    """Run the task and `report` each value. `bind` moves the process near its GPU, and returns if it did."""
    try:
        for value in _values(task, place, team, bind):
            report(value)
    except (BenchmarkError, NotApplicable, ModuleNotFoundError) as error:
        return outcome_of(error, smoke=task.smoke, needed_by=task.module)
    except (Exception, SystemExit) as error:
        traceback.print_exc()  # This goes to the job's log.
        return outcome_of(error, smoke=task.smoke)
    return Outcome()


def _values(task: Task, place: Place, team: Team, bind: Callable[[Claim], bool]) -> Iterator[Value]:
    for module in (task.module, *task.extensions):
        import_module(module)
    benchmark = REGISTRY[task.name]
    if place.size < benchmark.min_ranks:
        raise NotApplicable(f"it needs {counted(benchmark.min_ranks, 'rank')}, and there is {place.size}")
    common = params.build(params.Common, task.parameters, smoke=task.smoke)
    ctx = Context(common, place, team, smoke=task.smoke)
    own = benchmark.params_from(task.parameters, smoke=task.smoke, on_cpu=ctx.on_cpu)
    fingerprint, tuned = params.fingerprint(task.name, own), params.with_role(own, "tunable")
    tuned |= {name: value for name, value in params.with_role(common, "tunable").items() if value}
    kind = "unknown" if benchmark.gpu is None else "gpu" if benchmark.gpu and ctx.on_gpu else "cpu"
    claimed = claim(kind, place.local_rank, place.ranks_per_node)
    claimed["bound"] = bind(claimed)  # Bind before any memory is allocated.
    for repeat in range(common.run_count):
        for metric in _checked(benchmark.function(own, ctx)):
            if isinstance(metric, Finding):
                yield {"finding": asdict(metric)}
                continue
            value = asdict(metric)
            value.update(
                metric=value.pop("name"),
                value=float(metric.value),
                notes={**ctx.notes, **(metric.notes or {})} or metric.notes,
                device=_device(claimed, ctx.device_description),
                repeat=repeat if common.run_count > 1 else None,
                fingerprint=fingerprint,
                tuned=tuned or None,
            )
            yield value


def _device(claimed: Claim, opened: Claim | None) -> Claim:
    if opened is not None:
        return {**claimed, **opened} if opened["kind"] in ("cuda", "rocm", "gpu") else opened
    return claimed if claimed["kind"] == "unknown" else {"kind": "cpu"}


def _checked(metrics: Iterable[Metric | Finding] | None) -> Iterator[Metric | Finding]:
    names = {"return_code"}
    for metric in metrics or ():
        if isinstance(metric, Finding):
            yield metric
            continue
        if not isinstance(metric, Metric):
            raise TypeError(f"a benchmark yields Metric objects, not {type(metric).__name__}")
        for name, types in _FIELD_TYPES.items():
            if not isinstance(given := getattr(metric, name), types) and given is not getattr(
                Metric, name, ""
            ):
                raise TypeError(
                    f"{metric.name}: {name} must be of type {types[0].__name__}, not {given!r:.80}"
                )
        if not math.isfinite(metric.value):
            raise BenchmarkError(
                f"{metric.name} is {metric.value}, which is not a valid result", ReturnCode.INVALID_RESULT
            )
        if metric.better not in ("higher", "lower", None):
            raise ValueError(
                f"{metric.name}: better must be 'higher', 'lower' or None, not {metric.better!r}"
            )
        if metric.name in names:
            raise ValueError(f"the metric name {metric.name} is already taken")
        names.add(metric.name)
        yield metric
