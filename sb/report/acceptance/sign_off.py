"""Write the pages that are signed, and their appendix of serial numbers, in HTML and in Markdown."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from sb import __version__
from sb.health.identity import all_parts
from sb.report.acceptance.data import ReportData, as_minute
from sb.report.pages import render
from sb.results.findings import Finding, with_their_nodes
from sb.tables.markup import markdown_table, markdown_text
from sb.text import counted, natural_key, some
from sb.verdict.load.fitted_parts import replacements
from sb.verdict.outcome import Clause, name_between, state_of_clause

_MET = {True: "✓ Met", False: "✕ Broken", None: "? Undecided"}
_CLAUSES = ("Clause", "Required", "Measured", "Met")
_WORDS = {
    "nodes": "Nodes",
    "gpu_model": "GPU model",
    "gpus": "GPUs in a node",
    "rdma_ports": "RDMA ports",
    "rdma_rate": "RDMA rate",
    "driver": "GPU driver",
    "burn_in": "Burn-in",
    "fabric": "Fabric",
}
_VERSIONS = {
    "driver": "GPU driver",
    "cuda": "CUDA",
    "rocm": "ROCm",
    "nccl": "NCCL",
    "ofed": "OFED",
    "os": "System",
    "kernel": "Kernel",
    "bios": "BIOS",
}
_SIGNERS, _BLANKS = ("For the customer", "For the supplier"), ("Name", "Date", "Signature")
_MOST_ROWS, _MOST_NAMES = 12, 12  # These keep it to two pages. The findings have the rest.


@dataclass(frozen=True)
class _Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    otherwise: str  # what is said if it has no rows


def as_html(report: ReportData) -> Markup:
    if not report.has_sign_off:
        return Markup()
    clauses = report.verdict.contract.clauses if report.verdict.contract else []
    return render(
        "sign_off.html",
        report=report,
        title=_title(report),
        clause_titles=_CLAUSES,
        clauses=[(state_of_clause(one.met), _cells(one)) for one in clauses],
        exceptions=_exceptions(report),
        dates_and_versions=_dates_and_versions(report),
        statement=_statement(report),
        signers=_SIGNERS,
        blanks=_BLANKS,
    )


def appendix_html(report: ReportData) -> Markup:
    is_open = len(report.accepted) <= _MOST_NAMES
    return render("serials.html", report=report, tables=_appendix(report), is_open=is_open)


def as_markdown(report: ReportData) -> Iterator[str]:
    if not report.has_sign_off:
        return
    yield f"\n## {markdown_text(_title(report))}\n"
    if contract := report.verdict.contract:
        yield from ("\n", *markdown_table(_CLAUSES, map(_cells, contract.clauses)))
    yield from _in_markdown(_exceptions(report))
    yield "\n### Dates and versions\n\n"
    yield from (f"- {name}: {markdown_text(value)}\n" for name, value in _dates_and_versions(report) if value)
    yield f"\n### Signatures\n\n{markdown_text(_statement(report))}\n\n"
    yield from markdown_table(("", *_BLANKS), ((signer, *[""] * len(_BLANKS)) for signer in _SIGNERS))


def appendix_markdown(report: ReportData) -> Iterator[str]:
    if tables := _appendix(report):
        yield from ("\n## Appendix: serial numbers\n", *_in_markdown(tables))


def _in_markdown(tables: Sequence[_Table]) -> Iterator[str]:
    for one in tables:
        yield f"\n### {one.title}\n\n"
        yield from markdown_table(one.header, one.rows) if one.rows else [f"{one.otherwise}\n"]


def _title(report: ReportData) -> str:
    contract = report.verdict.contract
    return f"Sign-off: {contract.name}" if contract and contract.name else "Sign-off"


def _cells(clause: Clause) -> tuple[str, ...]:
    return _WORDS.get(clause.clause, clause.clause), clause.required, clause.measured, _MET[clause.met]


def _statement(report: ReportData) -> str:
    contract = report.verdict.contract
    order = f"{contract.name}: " if contract and contract.name else ""
    accepted = f"{len(report.accepted):,} of {counted(len(report.states), 'node')}"
    return (
        f"{order}{report.headline}. The appendix lists the parts of the {accepted} that passed. "
        f"We confirm this outcome of the results '{report.name}', with the exceptions above."
    )


def _exceptions(report: ReportData) -> list[_Table]:
    return [
        _Table("Not accepted", ("What", "Outcome", "Why"), _capped(list(_not_accepted(report))), "Nothing."),
        _Table("Waived", ("What", "Found", "Reason", "Until"), list(_waived(report)), "Nothing."),
        _Table(
            "Not tested",
            ("What", "Why"),
            _capped(list(_not_tested(report))),
            "Every check that applies ran.",
        ),
    ]


def _capped(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    if len(rows) <= _MOST_ROWS:
        return list(rows)
    blanks = [""] * (len(rows[0]) - 2)
    return [*rows[: _MOST_ROWS - 1], (f"{len(rows) - _MOST_ROWS + 1:,} more", *blanks, "See the findings.")]


def _not_accepted(report: ReportData) -> Iterator[tuple[str, ...]]:
    words, alike = {"reject": "rejected", "incomplete": "incomplete"}, defaultdict(list)
    for nodes, one in report.verdict.fabric:
        if one.severity in words:
            yield name_between(nodes, one), words[one.severity], one.reason
    for node, state in report.states.items():
        if state in words:
            worst, *others = (one for one in report.findings(node) if one.severity == state)
            why = worst.reason if worst.part == "node" else f"{worst.part}: {worst.reason}"
            more = f" Also {some(dict.fromkeys(one.part for one in others))}." if others else ""
            alike[words[state], f"{why}.{more}"].append(node)
    yield from ((some(nodes, _MOST_NAMES), *said) for said, nodes in alike.items())


def _waived(report: ReportData) -> Iterator[tuple[str, ...]]:
    for waiver, covered in report.verdict.waived.items():
        parts = sorted((f"{node} {part}".removesuffix(" node") for node, part in covered), key=natural_key)
        kinds = defaultdict[str, dict[str, None]](dict)  # No sort of fault may hide behind another.
        for check, reason in (item for own in covered.values() for item in own.items()):
            kinds[check][reason] = None
        found = ". Also: ".join(some(reasons, 1) for reasons in kinds.values())
        yield some(parts, _MOST_NAMES), found, waiver.reason, waiver.until or "no end"


def _not_tested(report: ReportData) -> Iterator[tuple[str, ...]]:
    verdict, record, checks = report.verdict, report.fleet.record, defaultdict(list)
    if verdict.contract and verdict.contract.unlisted:
        yield counted(verdict.contract.unlisted, "ordered node"), "not among the hosts"
    for check, why in verdict.acceptance.left_out.items() if verdict.acceptance else ():
        checks[why].append(check)
    yield from ((", ".join(names), why) for why, names in checks.items())
    apart = defaultdict[str, dict[str, str]](dict)
    for node, (what, untaken) in verdict.acceptance.waived_out.items() if verdict.acceptance else ():
        apart[", ".join(untaken)][node] = what
    for names, nodes in apart.items():
        what = some(dict.fromkeys(nodes.values()))
        yield f"On {some(nodes, _MOST_NAMES)}: {names}", f"the waived {what} would slow these jobs"
    unread = {
        node: list(filter(_is_a_gap, verdict.unwaived.get(node) or verdict.findings[node]))
        for node in report.accepted
    }
    yield from ((some(nodes), one.reason) for one, nodes in with_their_nodes(unread))
    if not (verdict.acceptance and verdict.acceptance.burn_in):
        yield "Burn-in", "none was asked for"
    if len(report.states) > 1 and all(len(attempt.nodes) == 1 for attempt in report.fleet.attempts):
        yield "The fabric", "no job ran across nodes"
    if record and not any(attempt.benchmark.startswith("disk-benchmark") for attempt in report.attempts):
        yield "Storage", "no disk or folder was measured"


def _is_a_gap(finding: Finding) -> bool:
    """What a node owes is still untested once it is waived."""
    is_owed = finding.severity == "incomplete" and finding.value is None
    return is_owed or finding.check in ("unchecked", "unjudged")


def _dates_and_versions(report: ReportData) -> Iterator[tuple[str, str]]:
    record, acceptance = report.fleet.record, report.verdict.acceptance
    ended = max((own[-1].ended for own in record.visits.values()), default="") if record else ""
    yield "Tested", " to ".join(filter(None, (report.started, as_minute(ended))))
    yield "Depth", f"The nodes were {acceptance.depth}." if acceptance else ""
    yield "sb", __version__
    topologies = [
        report.topologies[node] for node in report.accepted or report.states if node in report.topologies
    ]
    for key, name in _VERSIONS.items():
        yield name, _tally([one.versions[key] for one in topologies if key in one.versions], "node")
    yield (
        "GPU firmware",
        _tally([gpu.firmware for one in topologies for gpu in one.gpus if gpu.firmware], "GPU"),
    )
    yield (
        "NIC firmware",
        _tally([nic.firmware for one in topologies for nic in one.nics if nic.firmware], "NIC"),
    )


def _tally(values: Sequence[str], noun: str) -> str:
    counts = Counter(values).most_common()
    return counts[0][0] if len(counts) == 1 else some(f"{value} ({counted(n, noun)})" for value, n in counts)


def _appendix(report: ReportData) -> list[_Table]:
    if not report.has_sign_off:
        return []
    return [
        _Table(
            "Replaced parts", ("Node", "Part", "Was", "Is"), list(_replaced(report)), "None was replaced."
        ),
        _Table(
            "Accepted parts", ("Node", "Model", "Part and serial"), list(_serials(report)), "None is known."
        ),
    ]


def _serials(report: ReportData) -> Iterator[tuple[str, ...]]:
    """Yield a row for each model in a node, which keeps a large fleet's appendix printable."""
    for node in sorted(report.topologies.keys() & report.accepted, key=natural_key):
        models, platform = defaultdict(list), report.topologies[node].platform
        models[platform.product or ""].append(f"chassis: {platform.serial or 'not read'}")
        for part in all_parts(report.topologies[node]):
            if part.model or part.serial or part.uuid:
                models[part.model or ""].append(f"{part.name}: {part.serial or part.uuid or 'not read'}")
        yield from ((node, model, ", ".join(parts)) for model, parts in models.items())


def _replaced(report: ReportData) -> Iterator[tuple[str, ...]]:
    for node, visits in report.fleet.record.visits.items() if report.fleet.record else ():
        yield from (
            (node, one.new.name, f"{one.old.serial}", f"{one.new.serial}") for one in replacements(visits)
        )
