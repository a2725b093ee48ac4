"""Write the files that a campaign leaves in its folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sb.accept.leaf_switches import Leaves, read_leaves
from sb.accept.reproduce import reproducing
from sb.errors import Exit, UsageError
from sb.plan.draining import drain_command, resume_command
from sb.report import exports
from sb.report.acceptance.data import ReportData
from sb.report.acceptance.write import write_report
from sb.report.evidence import EvidencePages
from sb.report.locator import Locator
from sb.results.folder import DRAINED, EVIDENCE, OUTCOME, VERDICT, RunFolder, file_name, read_json
from sb.runner.session import Run
from sb.verdict.judge import judge
from sb.verdict.load.record import Record, save_record
from sb.verdict.load.source import load
from sb.verdict.outcome import Verdict
from sb.verdict.settings.criteria import Criteria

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
    to_drain: list[str]  # commands
    to_resume: list[str]  # for those that an earlier invocation drained, and that now pass


def outcome_files(nodes: Iterable[str]) -> list[str]:
    other_reports = ("report.md", "report.csv", "report.xlsx")
    return [
        *(name for name in OUTCOME if name not in other_reports),
        exports.ALL_NODES,
        DRAINED,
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
    drained = frozenset({*_drained_before(folder, record), *exports.to_drain(verdict)})
    folder.write_json(DRAINED, sorted(drained))
    record.end(verdict)
    save_record(folder, record)
    folder.write_json(VERDICT, verdict.as_json())
    states = verdict.states
    texts = {
        name: exports.inventory([host for host in run.plan.hosts if states[host.name] in kept])
        for name, kept in _INVENTORIES.items()
    }
    hosts = {host.name: host for host in run.plan.hosts}
    to_drain = [drain_command(hosts[node], reason) for node, reason in exports.to_drain(verdict).items()]
    passed = (hosts[node] for node, state in states.items() if state in _INVENTORIES["accepted.ini"])
    to_resume = [resume_command(host) for host in passed if host.name in drained]
    for name, lines in ("drain.sh", to_drain), ("resume.sh", to_resume):
        texts[name] = "".join(f"{line}\n" for line in lines)
    texts["metrics.prom"] = exports.prometheus(verdict, fleet)
    shown = verdict.in_folder(folder.path.resolve().name)  # These files are sent to others.
    texts["junit.xml"] = exports.junit(shown, seconds)
    locator = Locator(fleet, criteria, _leaves(run, record).switch_ports)
    pages = EvidencePages(folder, fleet, shown, record, locator, reproducing(run, record.terms))
    texts |= {_evidence(node): pages.of_node(node) for node, state in states.items() if state == "reject"}
    for part in dict.fromkeys(one.part for _, one in verdict.fabric if one.severity == "reject"):
        name = "fabric@" + re.sub(r"[^\w.]+", "-", part).strip("-")[:200]  # No node has `@` in its name.
        texts[_evidence(name)] = pages.of_group(part)
    for name, text in texts.items():
        with folder.replacing(name) as out:
            out.write(text)
    write_report(ReportData(folder.path, fleet, verdict, criteria.thresholds), folder)
    return Outcome(
        run, record, verdict, Exit.INTERRUPTED if was_stopped else verdict.exit_code, to_drain, to_resume
    )


def _drained_before(folder: RunFolder, record: Record) -> list[str]:
    """Return the nodes that an earlier drain.sh named. A folder of 0.1.0 has only its visits to tell."""
    if (path := folder.path / DRAINED).is_file():
        return read_json(path, list[str], "delete it")
    unfit = ("reject", "incomplete")
    return [node for node, visits in record.visits.items() if any(one.state in unfit for one in visits)]


def _leaves(run: Run, record: Record) -> Leaves:
    """Read the topology again. If its file is gone, the criteria still know each adapter's switch."""
    try:
        return read_leaves(record.terms.topology, run.plan.hosts)
    except UsageError:
        return Leaves()
