"""How a run's entries were set up, since a figure at another size or rank count is another figure."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from sb.errors import UsageError
from sb.plan.document import load_document
from sb.results.folder import CONFIG, PLAN
from sb.text import read_text

Settings = dict[str, dict[str, set[str]]]  # by ENTRY or ENTRY/MODEL, every value that each key had

_WITHOUT_EFFECT = {"run_count", "bin_dir", "log_raw_data", "log_flushing", "log_n_steps"}
# sb sets these for each job, and they follow from its nodes.
_OF_THE_LAUNCH = {"NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE"}


class _Job(msgspec.Struct):
    benchmark: str
    nodes: list[str]
    model: str | None = None
    mode: str = "local"
    proc_num: int = 1
    parallel: bool = True
    parameters: dict[str, Any] = {}
    env: dict[str, str] = {}


class _Plan(msgspec.Struct):
    jobs: list[_Job] = []


@dataclass(frozen=True)
class Setup:
    planned: Settings
    configured: Settings  # all that SuperBench and `sb exec` leave
    environment: Settings

    def differences(self, other: Setup, metric: str) -> list[str]:
        planned = self.planned and other.planned
        ours, theirs = (self.planned, other.planned) if planned else (self.configured, other.configured)
        return [
            f"{key} {old} -> {new}"
            for entry in ours
            if entry in theirs and metric.startswith(f"{entry}/")
            for key, old, new in changed(ours[entry], theirs[entry])
        ]


def changed(old: Mapping[str, set[str]], new: Mapping[str, set[str]]) -> list[tuple[str, str, str]]:
    def shown(values: set[str] | None) -> str:
        return " and ".join(sorted(values)) if values else "unset"

    keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return [(key, shown(old.get(key)), shown(new.get(key))) for key in keys]


def read_setup(folder: Path) -> Setup:
    planned: Settings = {}
    environment: Settings = {}
    for job in _jobs(folder / PLAN):
        entry = f"{job.benchmark}/{job.model}" if job.model else job.benchmark
        # Local ranks work alone, so one fewer is a missing value and not another experiment.
        ranks = {"parallel": job.parallel} if job.mode == "local" else {"ranks a node": job.proc_num}
        _add(planned, entry, {**job.parameters, **ranks, "nodes in a group": len(job.nodes)})
        _add(environment, entry, {name: job.env[name] for name in job.env if name not in _OF_THE_LAUNCH})
    return Setup(planned, _configured(folder / CONFIG), environment)


def _jobs(path: Path) -> list[_Job]:
    try:
        return msgspec.json.decode(read_text(path, "plan"), type=_Plan).jobs if path.is_file() else []
    except msgspec.MsgspecError as error:
        raise UsageError(f"{path}: damaged ({error}); restore it, or delete it to compare without") from None


def _configured(path: Path) -> Settings:
    def section(data: Any, key: str) -> dict[str, Any]:
        found = data.get(key) if isinstance(data, dict) else None
        return found if isinstance(found, dict) else {}

    settings: Settings = {}
    config = load_document(path, "config").data if path.is_file() else {}
    for entry, given in section(section(config, "superbench"), "benchmarks").items():
        _add(settings, entry, section(given, "parameters"))
    return settings


def _add(settings: Settings, entry: str, given: Mapping[str, Any]) -> None:
    values = settings.setdefault(entry, defaultdict(set))
    for key, value in given.items():
        if key not in _WITHOUT_EFFECT and value is not None:
            values[key].add(
                value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
            )
