"""Read the contract file, which states what was ordered."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from sb.benchmarks.definition.params import option
from sb.errors import UsageError
from sb.plan.document import Problem, check_regex, load_document
from sb.results.units import converted
from sb.text import seconds_in, user_path
from sb.verdict.load.fleet import Span
from sb.verdict.settings.reading import read_settings
from sb.verdict.settings.thresholds import without_tag

_AMOUNT = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?(?:[eE]\+?\d{1,2})?)\s*([^\d\s.,].*)?")
_SIZE = re.compile(r"\d{4,}")


@dataclass(frozen=True)
class Measurable:
    """This is a metric that can decide a verdict. Its unit is empty if the results give none."""

    name: str
    unit: str
    span: Span
    is_open: bool = False  # It stands for all of an entry's metrics, whose names only a run will tell.


@dataclass(frozen=True)
class OrderedNodes:
    ordered: int | None = option(None, "", minimum=1)
    accepted: int | None = option(None, "", minimum=1)


@dataclass(frozen=True)
class OrderedHardware:
    gpu_model: str | None = None  # a regular expression
    gpus: int | None = option(None, "", minimum=1)
    rdma_ports: int | None = option(None, "", minimum=1)
    rdma_rate: float | None = option(None, "Gb/s", minimum=1)
    driver: str | None = None  # a regular expression


@dataclass(frozen=True)
class OrderedFloor:
    metrics: str = ""
    least: str = ""  # a number and its unit

    @property
    def amount(self) -> tuple[float, str]:
        found = _AMOUNT.fullmatch(self.least.strip())
        return (float(found[1].replace(",", "")), found[2] or "") if found else (0, "")

    def is_for(self, name: str, span: Span) -> bool:
        """Tell whether it applies to this metric."""
        # A metric across nodes must match with its tag, or a floor for `nccl-bw` would reach `nccl-bw:fleet`.
        names = (name, without_tag(name)) if span == "node" else (name,)
        return any(re.fullmatch(self.metrics, one) for one in names)

    def may_be_for(self, metric: Measurable) -> bool:
        if not metric.is_open:
            return self.is_for(metric.name, metric.span)
        entry = self.metrics.partition("/")[0]
        try:
            return OrderedFloor(entry).is_for(metric.name.partition("/")[0], metric.span)
        except re.error:  # The slash is within brackets, so the entry cannot be told from the rest.
            return True

    def least_in(self, unit: str) -> float | None:
        return converted(*self.amount, unit)


@dataclass(frozen=True)
class Contract:
    name: str = ""
    nodes: OrderedNodes = OrderedNodes()
    hardware: OrderedHardware = OrderedHardware()
    burn_in: str | None = None
    floors: tuple[OrderedFloor, ...] = ()

    @property
    def burn_seconds(self) -> float:
        return seconds_in(self.burn_in or "") or 0


@dataclass(frozen=True)
class _File:
    contract: Contract | None = None


def load_contract(path: Path) -> Contract:
    document = load_document(user_path(path), "contract file")
    contract = read_settings(document, _File).contract
    if contract:
        document.problems.extend(_mistakes(contract))
    elif all(problem.key != ("contract",) for problem in document.problems):
        document.problems.append(Problem(("contract",), "missing; everything goes under this key"))
    document.refuse_any_problem()
    assert contract
    return contract


def _mistakes(contract: Contract) -> Iterator[Problem]:
    nodes = contract.nodes
    if nodes.ordered and nodes.accepted and nodes.accepted > nodes.ordered:
        yield Problem(
            ("contract", "nodes", "accepted"), f"is more than the {nodes.ordered} ordered; lower it"
        )
    for key in ("gpu_model", "driver"):
        yield from check_regex(getattr(contract.hardware, key), ("contract", "hardware", key))
    if contract.burn_in is not None and not contract.burn_seconds:
        advice = "write it with its unit, such as 30m or 8h"
        yield Problem(("contract", "burn_in"), f"'{contract.burn_in}' is not a length of time; {advice}")
    for index, floor in enumerate(contract.floors):
        where = ("contract", "floors", index)
        yield from check_regex(floor.metrics, (*where, "metrics"))
        if not floor.metrics:
            yield Problem(where, "needs `metrics`, such as gemm-flops/bf16_tc_flops")
        if not floor.amount[0]:
            yield Problem(
                (*where, "least"), "needs a number above 0 with its unit, such as 650 TFLOPS or 360 GB/s"
            )


def refuse_unmeasurable(contract: Contract, metrics: Sequence[Measurable], source: object) -> None:
    """Raise an error for each floor that none of the metrics fits. `source` names the contract's file."""
    problems = [
        f"{source}: contract.floors[{index}].{problem}"
        for index, floor in enumerate(contract.floors)
        if (problem := why_unmeasurable(floor, metrics))
    ]
    if problems:
        raise UsageError(*problems)


def why_unmeasurable(floor: OrderedFloor, metrics: Sequence[Measurable]) -> str | None:
    matching = [one for one in metrics if floor.may_be_for(one)]
    if not matching:
        problem = f"metrics: no check measures and judges '{floor.metrics}'"
        if not metrics:
            return problem
        nearest = max(metrics, key=lambda one: _likeness(floor.metrics, one.name))
        is_a_size = _SIZE.sub("", nearest.name) == _SIZE.sub("", floor.metrics)
        why = ", since only the largest size of a sweep is judged" if is_a_size else ""
        return f"{problem}{why}; the nearest metric is {nearest.name}" + (
            nearest.unit and f", in {nearest.unit}"
        )
    for one in matching:
        if not one.is_open and floor.least_in(one.unit) is None:
            fix = "write it in that unit or a multiple of it" if one.unit else "give only the number"
            has = f"is in {one.unit}" if one.unit else "has no unit in these results"
            return f"least: '{floor.least}' does not fit {one.name}, which {has}; {fix}"
    return None


def _likeness(written: str, name: str) -> tuple[int, float]:
    """Return a sort key. Whole words count first, since `bf16` is nearer to `bf16_tc` than to `fp16`."""
    written, name = _SIZE.sub("", written), _SIZE.sub("", name)
    words = set(re.split("[/:_]", written)) & set(re.split("[/:_]", name))
    return len(words), SequenceMatcher(None, written, name).ratio()
