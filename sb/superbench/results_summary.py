"""Write SuperBench's results-summary.jsonl, which maps metric names to numbers for each node."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import cache

from sb.results.folder import NODE_SUMMARY, SUMMARY, RunFolder, encoded, node_folder
from sb.results.records import MONITOR, Attempt, Better, Extremes, last_attempts
from sb.superbench.names import Named, full_name, qualified
from sb.text import natural_key


def write_results_summary(folder: RunFolder) -> None:
    """Write the run's results-summary.jsonl, and each node's results-summary.json."""
    rows = summary_of(folder)
    with folder.replacing(SUMMARY) as file:
        for node, row in rows.items():
            file.write(encoded({**row, "node": node}, row.values()).decode() + "\n")
    for node, row in rows.items():
        with folder.replacing(f"{node_folder(node)}/{NODE_SUMMARY}") as file:
            file.write(encoded(row, row.values(), indent=2).decode() + "\n")


def summary_of(folder: RunFolder) -> dict[str, dict[str, float]]:
    return summarise(last_attempts(folder.attempts()), folder.results_as(Named), folder.extremes())


def summarise(
    attempts: Mapping[str, Attempt], results: Iterable[Named], extremes: Iterable[Extremes] = ()
) -> dict[str, dict[str, float]]:
    """Return each node's row. `attempts` has each job's last attempt. Of two values, the worse is kept."""
    rows: dict[str, dict[str, float]] = {node: {} for attempt in attempts.values() for node in attempt.nodes}

    def add(node: str, name: str, value: float, better: Better | None = None) -> None:
        row = rows[node]
        if (known := row.get(name)) is None:
            row[sys.intern(name)] = value  # Nodes share their metrics' names.
        elif known != value:
            is_floor = better == "higher" or name.startswith(f"{MONITOR}/gpu_power_limit")
            row[name] = (min if is_floor else max)(value, known)

    def counts(one: Named | Extremes) -> bool:
        return one.job in attempts and attempts[one.job].attempt == one.attempt and one.node in rows

    for attempt in attempts.values():
        for node, codes in attempt.return_codes.items():
            for rank, code in enumerate(codes):
                if code is not None:
                    add(node, qualified("return_code", rank, attempt), code)
    for result in filter(counts, results):
        add(result.node, full_name(result, attempts[result.job]), result.value, result.better)
    for one in filter(counts, extremes):
        for name, value in one.values.items():
            add(one.node, f"{MONITOR}/{name}", value)
    order_of = cache(natural_key)
    return {
        node: {name: row[name] for name in sorted(row, key=order_of)}
        for node in sorted(rows, key=natural_key)
        for row in [rows.pop(node)]
    }
