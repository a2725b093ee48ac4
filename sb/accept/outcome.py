"""What a campaign leaves in its folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sb.accept.reproduce import reproducing
from sb.errors import Exit
from sb.report import exports
from sb.report.acceptance.subject import Subject
from sb.report.acceptance.write import write_report
from sb.report.evidence import Dossier
from sb.results.folder import EVIDENCE, OUTCOME, VERDICT, file_name
from sb.runner.session import Run
from sb.verdict.criteria import Criteria
from sb.verdict.judge import judge
from sb.verdict.load.source import load
from sb.verdict.load.visits import Record, save_record
from sb.verdict.outcome import Verdict

_INVENTORIES = {
    "accepted.ini": ("accept", "warn"),
    "rejected.ini": ("reject",),
    "incomplete.ini": ("incomplete",),
    exports.ALL_NODES: ("accept", "warn", "reject", "incomplete"),
}


@dataclass(frozen=True)
class Outcome:
    run: Run
    record: Record
    verdict: Verdict
    exit_code: Exit


def outcome_files(nodes: Iterable[str]) -> list[str]:
    other_reports = ("report.md", "report.csv", "report.xlsx")
    return [
        *(name for name in OUTCOME if name not in other_reports),
        exports.ALL_NODES,
        *map(_evidence, nodes),
    ]


def _evidence(subject: str) -> str:
    return f"{EVIDENCE}/{file_name(subject)}.txt"


def conclude(run: Run, record: Record, criteria: Criteria, seconds: float, *, was_stopped: bool) -> Outcome:
    """Judge the folder from the disk, just as anyone who is sent it would."""
    folder = run.folder
    save_record(folder, record)
    fleet = load(folder.path, criteria.thresholds, criteria.checks)
    verdict = judge(fleet, criteria)
    record.end(verdict, fleet.topologies)
    save_record(folder, record)
    folder.write_json(VERDICT, verdict.as_json())
    states = verdict.states
    texts = {
        name: exports.inventory([host for host in run.plan.hosts if states[host.name] in kept])
        for name, kept in _INVENTORIES.items()
    }
    texts["drain.sh"] = "".join(f"{line}\n" for line in exports.drain_commands(verdict))
    texts["metrics.prom"] = exports.prometheus(verdict)
    texts["junit.xml"] = exports.junit(verdict, seconds)
    dossier = Dossier(folder.path, fleet, verdict, record, reproducing(run, record.terms))
    texts |= {_evidence(node): dossier.of_node(node) for node, state in states.items() if state == "reject"}
    for part in dict.fromkeys(one.part for _, one in verdict.fabric if one.severity == "reject"):
        name = "fabric@" + re.sub(r"[^\w.]+", "-", part).strip("-")[:200]  # No node has `@` in its name.
        texts[_evidence(name)] = dossier.of_group(part)
    for name, text in texts.items():
        with folder.replacing(name) as out:
            out.write(text)
    write_report(Subject(folder.path, fleet, verdict, criteria.thresholds), folder)
    return Outcome(run, record, verdict, Exit.INTERRUPTED if was_stopped else verdict.exit_code)
