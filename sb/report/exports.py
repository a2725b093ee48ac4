"""Export the verdict to Ansible, Slurm, Prometheus and CI servers. Text from nodes is escaped."""

from __future__ import annotations

import json
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import get_args
from xml.etree import ElementTree

import numpy as np

from sb.plan.hosts import KUBERNETES, SLURM, Host
from sb.results.findings import Finding, State, state_of, worst_first
from sb.results.units import UNITS
from sb.text import printable, some
from sb.verdict.load.fleet import Fleet
from sb.verdict.outcome import SHARED, UNDEPLOYED, Verdict

ALL_NODES = "nodes.ini"
_LONGEST_REASON = 200
_MOST_SPEEDS = 100_000  # Each is a time series of its own for the server, and about 115 bytes of the file.
# Each quantity has a gauge's name and its help text.
_SPEEDS = {
    "bytes": ("sb_speed_bytes_per_second", "A part's measured bandwidth."),
    "flops": ("sb_speed_flops", "A part's measured floating-point operations in a second."),
    "operations": ("sb_speed_operations_per_second", "A part's measured rate of integer or disk operations."),
    "time": ("sb_latency_seconds", "A part's measured latency, or its time for a step."),
    "": ("sb_speed", "A part's measured speed in any other unit."),
}
_NOT_XML = re.compile("[\ufffe\uffff]")


def inventory(hosts: Sequence[Host]) -> str:
    """Return an Ansible inventory with each host's connection settings and groups, and no secrets."""
    groups = defaultdict(list)
    for host in hosts:
        for group in host.groups:
            groups[group].append(host.name)
    public = [host.without_secrets() for host in hosts]
    lines = [" ".join([host.name, *_variables(host)]) for host in public]
    if lacking := [host.name for host in public if host.withheld]:
        lines.insert(0, f"# Settings that hold a secret are left out for {some(lacking)}.")
    lines += [line for group, names in groups.items() for line in ("", f"[{group}]", *names)]
    return "".join(f"{line}\n" for line in lines)


def _variables(host: Host) -> Iterator[str]:
    if host.transport in (SLURM, KUBERNETES):  # An inventory outlives the run, and is for SSH.
        address = None if host.address == host.name else host.address
        host = replace(host, transport=None, address=address, peer_address=None)
    variables = {
        "ansible_connection": "local" if host.local else None,
        "ansible_host": host.address,
        "ansible_user": host.user,
        "ansible_port": host.port,
        "ansible_ssh_private_key_file": host.key,
        "ansible_ssh_common_args": shlex.join(host.ssh_args),
        "ansible_python_interpreter": host.python,
        "ansible_become": "true" if host.sudo else None,
        "sb_transport": host.transport,
        "sb_address": host.peer_address,
        "sb_container": host.container,
    }
    return (f"{name}={shlex.quote(str(value))}" for name, value in variables.items() if value)


def summary_of(finding: Finding) -> str:
    reason = " ".join(printable(finding.reason).split())
    return reason if finding.part == "node" else f"{printable(finding.part)}: {reason}"


def to_drain(verdict: Verdict) -> dict[str, str]:
    """Return why each node should be drained. That includes nodes that were not fully tested."""
    reasons = {}
    for wanted in ("reject", "incomplete"):
        for node, found in verdict.findings.items():
            findings = [one for one in found if one.check != SHARED]  # It would drain the whole fleet.
            never_tried = wanted == "incomplete" and any(one.check == UNDEPLOYED for one in findings)
            if state_of(findings) == wanted and not never_tried:
                reasons[node] = f"sb {wanted}: {summary_of(worst_first(findings)[0])}"[:_LONGEST_REASON]
    return reasons


def prometheus(verdict: Verdict, fleet: Fleet | None = None) -> str:
    """Return the file for node_exporter's textfile collector."""
    states, burned_in = verdict.states, verdict.acceptance.burned_in if verdict.acceptance else {}
    of_nodes = Counter(
        _labels(node=node, part=one.part, check=one.check, severity=one.severity)
        for node, found in verdict.findings.items()
        for one in found
    )
    gauges: dict[str, tuple[str, Mapping[str, float]]] = {
        "sb_state": (
            "1 for the state of the whole: the worst of the nodes and the fabric.",
            {_labels(state=one): int(one == verdict.state) for one in get_args(State)},
        ),
        "sb_node_state": (
            "1 for the state that the node is in.",
            {
                _labels(node=node, state=one): int(one == state)
                for node, state in states.items()
                for one in get_args(State)
            },
        ),
        "sb_node_findings": ("Findings about a node's part.", of_nodes),
        "sb_fabric_findings": (
            "Findings about switches and paths.",
            Counter(_labels(part=one.part, severity=one.severity) for _, one in verdict.fabric),
        ),
        "sb_node_burn_in_seconds": (
            "For how long the node was burned in.",
            {_labels(node=node): round(burned_in.get(node, 0)) for node in states},
        ),
        "sb_verdict_timestamp_seconds": ("When the verdict was reached.", {"": round(time.time())}),
        **(_speeds(fleet) if fleet else {}),
    }
    lines = []
    for name, (meaning, samples) in gauges.items():
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
        lines += [f"{name}{labels} {value:.12g}" for labels, value in samples.items()]
    return "".join(f"{line}\n" for line in lines)


def _speeds(fleet: Fleet) -> dict[str, tuple[str, Mapping[str, float]]]:
    """Return gauges of the deciding metrics. In a fleet with too many parts, each node gives its slowest."""
    speeds = [series for series in fleet.series() if not series.is_count]
    are_few = sum(np.count_nonzero(one.is_valid(one.values)) for one in speeds) <= _MOST_SPEEDS
    samples: dict[str, dict[str, float]] = defaultdict(dict)
    for series in speeds:
        quantity, size = UNITS.get(series.unit, ("", 1))
        unit = {} if quantity in _SPEEDS and quantity else {"unit": series.unit}
        slowest_first = np.argsort(series.scores(series.values), axis=1)[:, : None if are_few else 1]
        is_valid = series.is_valid(series.values)
        for row, columns in enumerate(slowest_first.tolist()):
            for column in (column for column in columns if is_valid[row, column]):
                part, value = str(series.part(row, column)), series.values[row, column] * size
                labels = _labels(node=fleet.nodes[row], part=part, metric=series.name, **unit)
                samples["" if unit else quantity].setdefault(labels, float(f"{value:.6g}"))
    note = "" if are_few else " Only each node's slowest part is given."
    return {name: (text + note, samples[key]) for key, (name, text) in _SPEEDS.items() if key in samples}


def _labels(**labels: str) -> str:
    return "{" + ",".join(f"{name}={_quoted(value)}" for name, value in labels.items()) + "}"


@cache
def _quoted(text: str) -> str:
    """Quote a label. In printable text without tabs, JSON escapes the same characters as Prometheus."""
    return json.dumps(printable(text).replace("\t", " "), ensure_ascii=False)


def junit(verdict: Verdict, seconds: float) -> str:
    """Return a test case for each node and each finding between nodes.

    `incomplete` is an error, not a skip.
    """
    cases = [("nodes", node, found) for node, found in verdict.findings.items()]
    cases += [("fabric", f"{one.part} ({some(nodes)})", [one]) for nodes, one in verdict.fabric]
    tags = {"reject": "failure", "incomplete": "error"}
    counts = Counter(state_of(found) for _, _, found in cases)
    totals = {
        "tests": len(cases),
        "failures": counts["reject"],
        "errors": counts["incomplete"],
        "time": round(seconds),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {"name": "sb accept", **{k: str(v) for k, v in totals.items()}}
    )
    for group, name, found in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=f"sb.{group}", name=printable(name))
        text = "\n".join(
            f"{one.severity}: {summary_of(one)}\n  {printable(one.action)}" for one in worst_first(found)
        )
        if tag := tags.get(state_of(found)):
            ElementTree.SubElement(case, tag, message=summary_of(worst_first(found)[0])).text = text
        elif found:
            ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    return _NOT_XML.sub(
        "", '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
    )
