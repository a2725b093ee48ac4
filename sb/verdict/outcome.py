"""The judge returns a `Verdict`. Every command takes its states, verdict.json and exit code from it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sb.errors import Exit
from sb.results.findings import Finding, Severity, State, exit_code_of, state_of, worst_first
from sb.results.parts import Part
from sb.results.records import SCHEMA
from sb.text import some
from sb.verdict.settings.waivers import Covered, Waiver

# These checks mark findings that other code must recognise.
SHARED = "shared"  # a loss that a group shares, which says nothing against any one member
GROUPS = "groups"  # Its nodes are listed group by group.
UNDEPLOYED = "not-deployed"
ABSENT = ("unreachable", UNDEPLOYED)  # A waiver for these does not make the node a tested one.

# A verdict is the same wherever its folder lies, so its commands call that folder `.`. See `in_folder`.
RESUME = "Test what is missing with 'sb accept --resume .'."
WAIT = "Once they have ended, test it with 'sb accept --resume .'."
RECHECK = "Fix that, then run 'sb accept --resume . --recheck'."
_OWN_FOLDER = re.compile(r"(?<=--resume )(\.|DIR)(?=[ '])")  # A verdict.json of 0.1.0 has DIR.


@dataclass
class Doubts:
    """The doubts of a check say which further runs would settle something."""

    nodes: dict[str, bool | None] = field(default_factory=dict)  # and whether it must be a pair's first end
    groups: dict[tuple[str, ...], None] = field(default_factory=dict)  # to be run again as they are
    crossing: set[str] = field(default_factory=set)  # These need a partner in another leaf.
    suspects: set[str] = field(default_factory=set)  # These are no controls, and no good partners.
    needs_controls: bool = False
    spine_is_slow: bool = False  # A test across leaves then says little about its ends.
    intermittent: set[str] = field(default_factory=set)  # Each may spoil a group's job now and then.

    def ask_for(self, node: str, is_first: bool | None) -> None:
        """Ask for another run of the node. An earlier request for one end of a pair stays."""
        if self.nodes.get(node) is None:
            self.nodes[node] = is_first

    def add(self, other: Doubts) -> None:
        for node, is_first in other.nodes.items():
            self.ask_for(node, is_first)
        self.groups |= other.groups
        self.crossing |= other.crossing
        self.suspects |= other.suspects
        self.intermittent |= other.intermittent
        self.needs_controls |= other.needs_controls
        self.spine_is_slow |= other.spine_is_slow


@dataclass
class Acceptance:
    """This is what a verdict says in addition when its folder is an acceptance's."""

    depth: str = ""  # "The nodes were ..."
    burn_in: float = 0
    left_out: dict[str, str] = field(default_factory=dict)  # checks, and why
    burned_in: dict[str, float] = field(default_factory=dict)  # the seconds of load that each node ran under
    history: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # each node's earlier visits
    # By node, what is waived on it, and the checks that this kept it from.
    waived_out: dict[str, tuple[str, list[str]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Clause:
    clause: str
    required: str
    measured: str
    met: bool | None  # None is undecided.


@dataclass(frozen=True)
class ContractResult:
    """This tells whether the delivery meets each clause of its contract."""

    name: str
    clauses: list[Clause]
    unlisted: int = 0  # the ordered nodes that sb was not given

    @property
    def met(self) -> bool | None:
        outcomes = {clause.met for clause in self.clauses}
        return False if False in outcomes else None if None in outcomes else True

    @property
    def state(self) -> State:
        return state_of_clause(self.met)

    @property
    def headline(self) -> str:
        if self.met:
            return "The contract is met"
        deciding = some((clause.clause for clause in self.clauses if clause.met is self.met), 3)
        return f"The contract is {'undecided' if self.met is None else 'broken'}: {deciding}"


def state_of_clause(met: bool | None) -> State:
    return "incomplete" if met is None else "accept" if met else "reject"


def name_between(nodes: Sequence[str], finding: Finding) -> str:
    """Return a name for the part that tells it from others of its kind."""
    return f"path {' + '.join(nodes)}" if finding.part == "path" and len(nodes) == 2 else finding.part


@dataclass(frozen=True)
class Verdict:
    findings: dict[str, list[Finding]]
    fabric: list[tuple[list[str], Finding]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    acceptance: Acceptance | None = None
    # The rest is for a campaign and the report. Of it, only the contract is stored.
    doubts: Mapping[str, Doubts] = field(default_factory=dict)  # by check
    unwaived: Mapping[str, list[Finding]] = field(default_factory=dict)
    busy: frozenset[str] = frozenset()  # Someone else is using these nodes.
    excluded: frozenset[str] = frozenset()  # These would fail or slow any job across nodes.
    isolated: Mapping[str, Part] = field(default_factory=dict)  # nodes that are fast only within a piece
    waiting: Mapping[str, set[str]] = field(default_factory=dict)  # by check, the nodes not to take it
    apart: Mapping[str, Collection[str]] = field(default_factory=dict)  # and those not to take it with others
    contract: ContractResult | None = None
    waived: Mapping[Waiver, Covered] = field(default_factory=dict)
    slow_entries: Mapping[str, set[str]] = field(default_factory=dict)  # A finding names only the worst one.

    @property
    def states(self) -> dict[str, State]:
        return {node: state_of(found) for node, found in self.findings.items()}

    @property
    def state(self) -> State:
        """Return the worst state of the nodes, and of what lies between them."""
        of_nodes = (finding for found in self.findings.values() for finding in found)
        return state_of([*of_nodes, *(finding for _, finding in self.fabric)])

    @property
    def exit_code(self) -> Exit:
        return exit_code_of(self.outcome)

    @property
    def outcome(self) -> State:
        """Return the state that the headline and the exit code follow."""
        return self.contract.state if self.contract else self.state

    @property
    def needs_repair(self) -> bool:
        return self.state == "reject" or self._advises(RECHECK)

    @property
    def can_resume(self) -> bool:
        """Tell whether resuming, with no repair, would settle some finding."""
        return self._advises(RESUME) or self._advises(WAIT)

    def _advises(self, advice: str) -> bool:
        return any(one.action.endswith(advice) for found in self.findings.values() for one in found)

    @property
    def own_findings(self) -> dict[str, list[Finding]]:
        """Return each node's findings, without its copies of those that a group shares."""
        shared = {(one.part, one.reason) for _, one in self.fabric if one.check == SHARED}
        return {
            node: [one for one in found if (one.part, one.reason) not in shared]
            for node, found in self.findings.items()
        }

    def parts_between(self, severity: Severity) -> list[str]:
        """Return the switches, rails and paths with such a finding, by names that tell them apart."""
        names = (
            name_between(nodes, finding)
            for nodes, finding in self.fabric
            if finding.severity == severity and finding.check != SHARED
        )
        return list(dict.fromkeys(names))

    @property
    def about_groups(self) -> str:
        """Return a headline for the findings about groups, where the nodes' states would not tell."""
        if parts := self.parts_between("reject"):
            return f"The fabric is rejected: {some(parts, 3)}"
        if state_of(one for found in self.findings.values() for one in found) == self.state:
            return ""
        if parts := list(dict.fromkeys(one.part for _, one in self.fabric if one.severity == "reject")):
            return f"A shared loss is rejected: {some(parts, 3)}"
        parts = self.parts_between("incomplete")
        return f"The fabric is in doubt: {some(parts, 3)}" if parts else ""

    def in_folder(self, folder: object) -> Verdict:
        """Return a copy for people to read, in which each command names the folder."""
        quoted = shlex.quote(str(folder))

        def named(finding: Finding) -> Finding:
            action, count = _OWN_FOLDER.subn(lambda _: quoted, finding.action)
            return replace(finding, action=action) if count else finding

        findings = {node: list(map(named, found)) for node, found in self.findings.items()}
        return replace(self, findings=findings, fabric=[(nodes, named(one)) for nodes, one in self.fabric])

    def as_json(self) -> dict[str, Any]:
        nodes: dict[str, dict[str, Any]] = {
            node: {"state": state_of(found), "findings": list(map(asdict, worst_first(found)))}
            for node, found in self.findings.items()
        }
        fabric = [{**asdict(finding), "nodes": members} for members, finding in self.fabric]
        data: dict[str, Any] = {
            "schema": SCHEMA,
            "state": self.state,
            "nodes": nodes,
            "fabric": fabric,
            "notes": self.notes,
        }
        if terms := self.acceptance:
            for node, own in nodes.items():
                own["burned_in"] = round(terms.burned_in.get(node, 0), 3)
                if node in terms.history:
                    own["history"] = terms.history[node]
            data["campaign"] = {"depth": terms.depth, "burn_in": terms.burn_in, "left_out": terms.left_out}
        if self.contract:
            data["contract"] = {"met": self.contract.met, "clauses": list(map(asdict, self.contract.clauses))}
        return data
