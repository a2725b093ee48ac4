"""The verdict for other programs: Ansible, Slurm, Prometheus and CI servers. What a node said stays text."""

from __future__ import annotations

import json
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args
from xml.etree import ElementTree

from sb.plan.hosts import SLURM, Host
from sb.results.findings import Finding, State, state_of, worst_first
from sb.text import printable, some
from sb.verdict.outcome import SHARED, UNDEPLOYED, Verdict

ALL_NODES = "nodes.ini"
_LONGEST_REASON = 200
_NOT_XML = re.compile("[\ufffe\uffff]")


def inventory(hosts: Sequence[Host]) -> str:
    """With how to reach each and its groups, and without secrets."""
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
    if host.transport == SLURM:  # An inventory outlives the allocation, and is for SSH.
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


def drain_commands(verdict: Verdict) -> Iterator[str]:
    """A node that was not fully tested is no fitter for jobs than one that failed."""
    for wanted in ("reject", "incomplete"):
        for node, found in verdict.findings.items():
            findings = [one for one in found if one.check != SHARED]  # It would drain the whole fleet.
            never_tried = wanted == "incomplete" and any(one.check == UNDEPLOYED for one in findings)
            if state_of(findings) == wanted and not never_tried:
                reason = f"sb {wanted}: {summary_of(worst_first(findings)[0])}"[:_LONGEST_REASON]
                yield f"scontrol update NodeName={shlex.quote(node)} State=DRAIN Reason={shlex.quote(reason)}"


def prometheus(verdict: Verdict) -> str:
    """For node_exporter's textfile collector."""
    states, burned_in = verdict.states, verdict.acceptance.burned_in if verdict.acceptance else {}
    of_nodes = Counter(
        _labels(node=node, part=one.part, check=one.check, severity=one.severity)
        for node, found in verdict.findings.items()
        for one in found
    )
    gauges = {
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
    }
    lines = []
    for name, (meaning, samples) in gauges.items():
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
        lines += [f"{name}{labels} {value}" for labels, value in samples.items()]
    return "".join(f"{line}\n" for line in lines)


def _labels(**labels: str) -> str:
    """Of printable text without tabs, JSON escapes just what Prometheus does."""
    plain = {name: printable(value).replace("\t", " ") for name, value in labels.items()}
    return (
        "{"
        + ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in plain.items())
        + "}"
    )


def junit(verdict: Verdict, seconds: float) -> str:
    """A case for each node and each finding between nodes. An incomplete one is an error, never a skip."""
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
