"""A page of plain text about a rejected node, with what its supplier will ask for."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from itertools import islice

from sb import __version__
from sb.accept.exports import ALL_NODES
from sb.accept.ledger import Reading
from sb.accept.record import Record, Terms, Visit
from sb.accept.state import Campaign
from sb.node.topology import Topology
from sb.plan.hosts import SLURM
from sb.plan.slurm import salloc_for
from sb.report.acceptance.parts import parts_of
from sb.results.findings import Finding, worst_first
from sb.results.folder import CONFIG
from sb.runner.session import Run
from sb.text import printable

_MOST_LINES = 8
_PEERS = 2
Row = tuple[str, object]


def evidence_for(node: str, run: Run, campaign: Campaign, topology: Topology | None, record: Record) -> str:
    docket, visits = campaign.docket, record.visits[node]
    sections = [_section(f"{node}: rejected by sb {__version__}", _about_the_node(topology, visits))]
    for finding in worst_first(docket.findings[node]):
        if finding.severity in ("reject", "warn"):
            witness = docket.witnesses.get((node, finding.reason))
            nodes = witness.nodes if witness else [node, *_peers_behind(finding, node, campaign)]
            rows = [
                *_about_the_fault(finding, topology, witness),
                ("Reproduce", _command(nodes, finding, witness, run, record.terms)),
            ]
            sections.append(_section(f"{finding.severity}: {finding.part}", rows))
    return printable(
        "\n".join([*sections, f"Run the commands in the folder {run.folder.path.resolve().name}.\n"])
    )


def _peers_behind(finding: Finding, node: str, campaign: Campaign) -> list[str]:
    """A passive check may take what it expects from like nodes, and finds nothing without them."""
    if finding.expected is None or finding.check == "part-history":
        return []
    model, rejected = campaign.nodes[node].hardware.gpu, campaign.docket.rejected
    alike = (name for name, one in campaign.nodes.items() if one.hardware.gpu == model)
    return list(islice((name for name in alike if name not in rejected), _PEERS))


def _section(title: str, rows: Sequence[Row]) -> str:
    lines = [title, "-" * len(title)]
    for name, value in rows:
        listed = value if isinstance(value, list) else [] if value in (None, "") else [value]
        lines += [f"{name if number == 0 else '':<11}{line}" for number, line in enumerate(listed)]
    return "\n".join(lines) + "\n"


def _about_the_node(topology: Topology | None, visits: Sequence[Visit]) -> list[Row]:
    platform, versions = (topology or Topology()).platform, (topology or Topology()).versions
    earlier = [
        f"{_time(one)} {one.state}: {fault.part}, {fault.reason}"
        for one in visits[:-1]
        for fault in one.faults
    ]
    return [
        ("When", _time(visits[-1])),
        ("Machine", " ".join(filter(None, [platform.manufacturer, platform.product]))),
        ("Host name", platform.hostname),
        ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("Earlier", earlier),
    ]


def _time(visit: Visit) -> str:
    return f"{visit.ended[:16].replace('T', ' ')} UTC"


def _about_the_fault(finding: Finding, topology: Topology | None, witness: Reading | None) -> Iterator[Row]:
    yield "Fault", finding.reason
    for part in parts_of(finding, topology):
        yield "Part", ", ".join(filter(None, [part.name, part.model, part.pci and f"PCI {part.pci}"]))
        yield from (("Serial", part.serial), ("UUID", part.uuid), ("Firmware", part.firmware))
    yield "Metric", finding.metric
    values = witness.values if witness else ()
    unit = next((one.unit for one in values if finding.metric in (one.name, f"{one.name}:{one.slot}")), "")
    is_count = finding.metric is None and finding.expected is None and isinstance(finding.value, int | float)
    measured = "Count" if is_count and finding.evidence else "Measured"
    for name, value in ((measured, finding.value), ("Expected", finding.expected)):
        yield name, f"{value:,.6g} {unit}".strip() if isinstance(value, float) else value
    yield "Evidence", finding.evidence[:_MOST_LINES]
    yield "Log", [*filter(None, [witness.log]), *witness.log_tail[-_MOST_LINES:]] if witness else None
    yield "Action", finding.action


def _command(nodes: Sequence[str], finding: Finding, witness: Reading | None, run: Run, terms: Terms) -> str:
    host = run.plan.hosts[run.plan.nodes[nodes[0]]]
    if host.transport == SLURM:
        sb, hosts = [*salloc_for(nodes), "sb"], ["--slurm", *(["--sudo"] if host.sudo else [])]
        where = ["--container", host.container] if host.container and run.inside == "docker" else []
    else:
        sb, hosts = ["sb"], ["-f", ALL_NODES, "--limit", ",".join(nodes)]
        where = ["--no-docker"] if run.inside != "docker" else []
    if finding.check == "part-history":
        return shlex.join([*sb, "node", "info", *hosts])
    if witness is None:
        rules = ["--rules", terms.rules] if terms.rules else []
        rules += ["--machine-type", terms.machine_type] if terms.machine_type else []
        return shlex.join([*sb, "node", "check", *hosts, *rules])
    entry = witness.check.partition("/")[0].partition("#")[0]
    is_shipped = all(entry != one.key for one in run.plan.config.entries)  # as a burn-in may be
    config = ["-c", "accept" if is_shipped else CONFIG, "-C", f"superbench.enable={entry}"]
    return shlex.join([*sb, "run", *hosts, *where, *config])
