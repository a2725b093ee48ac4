"""How a deploy ended: as an exit code, as JSON, and for a person, with like nodes together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb.deploy.fleet import Node
from sb.errors import Exit
from sb.report.terminal import make_console, say
from sb.results.records import SCHEMA
from sb.text import counted, some

LOG = "sb-deploy.log"
SUMMARY = "deploy.json"
STYLES = {
    "ready": "green",
    "unchanged": "green",
    "removed": "green",
    "failed": "red",
    "unreachable": "yellow",
}


@dataclass(frozen=True)
class Outcome:
    nodes: Sequence[Node]
    folder: Path

    @property
    def exit_code(self) -> Exit:
        states = {node.state for node in self.nodes}
        return Exit.FAILED if "failed" in states else Exit.INCOMPLETE if "unreachable" in states else Exit.OK

    def as_json(self) -> dict[str, Any]:
        nodes = {
            node.name: {
                "state": node.state,
                "detail": node.detail,
                "warnings": node.warnings,
                "image": (node.found.get("inspected") or {}).get("Id"),
            }
            for node in self.nodes
        }
        return {"schema": SCHEMA, "nodes": nodes}


def print_outcome(outcome: Outcome) -> None:
    console = make_console()
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in outcome.nodes:
        alike[node.state, node.detail].append(node.name)
        for warning in node.warnings if node.state != "failed" else ():
            alike["warning", warning].append(node.name)
    for (state, detail), names in sorted(alike.items(), key=lambda item: STYLES.get(item[0][0]) != "green"):
        say(console, f"{state}: {some(names, 8)}", STYLES.get(state, "yellow"))
        say(console, detail, indent="  ")
    counts = Counter(node.state for node in outcome.nodes)
    tally = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    say(console, f"\n{counted(len(outcome.nodes), 'node')}: {tally}. Log: {outcome.folder / LOG}")
