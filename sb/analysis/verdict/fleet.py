"""What a verdict is made from, whichever kind of file it was read from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb.analysis.verdict.settings import Kind, Thresholds
from sb.results.findings import Finding
from sb.results.records import Better

Values: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = NDArray[np.intp]

_GPU_IN_NAME = re.compile(r"gpu_?(\d+)")


@dataclass(frozen=True)
class Pairing:
    """One value of a group, as one of its members recorded it."""

    row: int
    others: tuple[int, ...]
    value: float


@dataclass
class Series:
    """A metric that decides: a row for each node, and a column for each slot, such as a GPU."""

    name: str  # ENTRY/METRIC
    kind: Kind
    better: Better
    slots: list[int | None]
    values: Values  # the best, where there are several; NaN where there is none
    unit: str = ""
    worst: Values | None = None  # of repeats and attempts
    gpus: NDArray[np.int16] | None = None  # the index of each value's GPU, or -1
    shared: bool = False  # measured by groups of nodes
    pairings: list[Pairing] = field(default_factory=list)
    standard: bool = True  # measured with the sizes and settings that published floors assume

    @property
    def bare_name(self) -> str:
        return without_tag(self.name)

    @property
    def least_gap(self) -> float:
        return self.kind.least_gap(self.better, shared=self.shared)

    def scores(self, values: Values) -> Values:
        """Logarithms, in which higher is always better. A rate of 0 is very low, not infinitely."""
        logarithms = np.log(np.maximum(values, 1e-300))
        return logarithms if self.better == "higher" else -logarithms

    def value_of(self, score: float) -> float:
        return float(np.exp(score if self.better == "higher" else -score))

    def full_name(self, column: int) -> str:
        return self.name if self.slots[column] is None else f"{self.name}:{self.slots[column]}"

    def part(self, row: int, column: int) -> str:
        slot, metric, sort = self.slots[column], self.name.rpartition("/")[2], self.kind.part
        if self.gpus is not None and self.gpus[row, column] >= 0 and sort in ("gpu", "node"):
            return f"GPU {self.gpus[row, column]}" if sort == "gpu" or slot is not None else "node"
        if sort == "gpu" and self.gpus is not None:
            return "CPU"
        if sort == "gpu":
            named = list(dict.fromkeys(_GPU_IN_NAME.findall(metric))) or [str(slot or 0)]
            return f"GPU {named[0]}" if len(named) == 1 else f"GPUs {' and '.join(named)}"
        if sort == "disk":
            return metric.partition("_")[0]
        return f"adapter {slot or 0}" if sort == "adapter" else sort


@dataclass(frozen=True)
class Hardware:
    """Nodes are peers if this is equal."""

    gpu: str | None = None
    gpus: int | None = field(default=None, compare=False)  # A node that has lost one is still a peer.
    rest: str = ""


@dataclass
class Fleet:
    nodes: list[str]
    series: Callable[[], Iterator[Series]]  # one at a time, since together they may be as large as the file
    hardware: list[Hardware]
    findings: dict[str, list[Finding]]  # those that need no comparing
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def cohorts(self) -> dict[Hardware, Rows]:
        rows: dict[Hardware, list[int]] = {}
        for row, hardware in enumerate(self.hardware):
            rows.setdefault(hardware, []).append(row)
        return {hardware: np.array(members) for hardware, members in rows.items()}


def without_tag(name: str) -> str:
    return re.sub(r"^([^/:]*):[^/]*", r"\1", name)


def deciding(names: Iterable[str], thresholds: Thresholds) -> dict[str, Kind]:
    """The kind of each, less the smaller sizes of a sweep, which only explain the largest."""
    largest: dict[str, tuple[int, str, Kind]] = {}
    for name in names:
        if found := thresholds.kind_of(without_tag(name)):
            kind, match = found
            size = match.groupdict().get("size")
            family = f"{name.partition('/')[0]} {match[0].replace(size, '', 1)}" if size else name
            if int(size or 0) >= largest.get(family, (0,))[0]:
                largest[family] = int(size or 0), name, kind
    return {name: kind for _, name, kind in largest.values()}


def rows_by_name(nodes: Sequence[str]) -> dict[str, int]:
    return {node: row for row, node in enumerate(nodes)}
