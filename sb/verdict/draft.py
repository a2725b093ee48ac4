"""Put a verdict together: first the facts, then the losses of speed, and last what is still missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

from sb.health.drift import find_drift
from sb.node.fabric import fabric_of, is_up, own_adapters
from sb.results.findings import Finding
from sb.results.parts import NETWORK, NODE, Part
from sb.text import some
from sb.verdict.blame.consequences import without_consequences
from sb.verdict.blame.fabric_parts import confine, pieces
from sb.verdict.cache import Cache
from sb.verdict.coverage.burn_in import depth_of, dropped_out, seconds_burned_in, unburned
from sb.verdict.coverage.checks import (
    left_out_notes,
    unanswered,
    uncrossed,
    unfinished_checks,
    unfinished_jobs,
    untested_paths,
    untested_uplinks,
)
from sb.verdict.coverage.postponed import Postponed, adapter_of, is_dead
from sb.verdict.coverage.values import ValueCoverage
from sb.verdict.events.corruption import count_votes
from sb.verdict.events.failed_checks import judge_failed_checks
from sb.verdict.events.failures import Failures, Known
from sb.verdict.events.health import health_and_events
from sb.verdict.events.intermittent import Intermittent
from sb.verdict.events.interruptions import judge_interruptions
from sb.verdict.events.part_history import earlier_faults_of_groups
from sb.verdict.load.fleet import Fleet
from sb.verdict.load.record import Invocation, Record
from sb.verdict.messages import findings_of_a_node, findings_of_groups, waiver_of
from sb.verdict.outcome import RESUME, Acceptance, Doubts
from sb.verdict.references.workloads import WorkloadMismatches, missed_cases
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.series import Evidence
from sb.verdict.speeds.shortfalls import Shortfall, explained_by


class Draft:
    """A draft collects the findings of a verdict. No waiver is applied to them yet."""

    def __init__(self, fleet: Fleet, criteria: Criteria, cache: Cache) -> None:
        self.fleet, self.criteria, self.cache = fleet, criteria, cache
        self.waivers = criteria.new_waivers()
        self.findings, self.busy = health_and_events(fleet, self.waivers)
        self.fabric: list[tuple[list[str], Finding]] = []
        self.notes: list[str] = []
        self.doubts: dict[str, Doubts] = defaultdict(Doubts)
        self.excluded: set[str] = set()
        self.isolated: dict[str, Part] = {}
        self.left_out: dict[str, str] = {}
        self.slow_entries = defaultdict[str, set[str]](set)
        self._interrupted = judge_interruptions(fleet.events, len(fleet.nodes), criteria.thresholds.outage)
        self._broken: list[list[str]] = []  # the nodes of each path on which a job fails
        self._blamed: set[str] = set()  # These were shown to fail or slow jobs across nodes.
        self._dead_rails = defaultdict[str, set[tuple[str, int]]](set)  # by node: entries and rails' numbers
        # By check, the nodes that are not to take it, and those that a waived fault keeps from others in it.
        self.waiting: dict[str, set[str]] = {}
        self.apart: dict[str, Collection[str]] = {}

    def _add(self, findings: Iterable[tuple[str, Finding]]) -> None:
        for node, finding in findings:
            if finding not in self.findings[node]:
                self.findings[node].append(finding)

    def _add_between(self, nodes: list[str], finding: Finding, of_each: Finding | None = None) -> None:
        self.fabric.append((nodes, finding))
        self._add((node, of_each) for node in nodes if of_each)

    def nodes_with(self, severity: str) -> set[str]:
        return {
            node
            for node, found in self.findings.items()
            if found
            and any(one.severity == severity == self.waivers.apply([node], one).severity for one in found)
        }

    def with_dead_rails(self, entry: str) -> set[str]:
        return {node for node, rails in self._dead_rails.items() if any(own == entry for own, _ in rails)}

    def waived(self) -> tuple[dict[str, list[Finding]], list[tuple[list[str], Finding]]]:
        findings = {
            node: [self.waivers.apply([node], one) for one in found] for node, found in self.findings.items()
        }
        return findings, [(nodes, self.waivers.apply(nodes, finding)) for nodes, finding in self.fabric]

    def add_facts(self, evidence: Sequence[Evidence]) -> None:
        """Add what needs no reference: reboots, wrong bits and failed jobs."""
        fleet = self.fleet
        outvoted, notes = self.cache.get("votes", len(fleet.votes), partial(count_votes, fleet.votes))
        self._add([*self._interrupted.findings, *outvoted])
        self.fabric += [*self._interrupted.shared, *earlier_faults_of_groups(fleet)]
        self.notes += [*self._interrupted.notes, *notes]
        intermittent, of_checks = judge_failed_checks(
            fleet, self.criteria, evidence, self._known(evidence), self.cache
        )
        self._add_intermittent(intermittent)
        self._add_failures(of_checks)
        if not fleet.record:
            self._add(unfinished_jobs(fleet))

    def _known(self, evidence: Sequence[Evidence]) -> Known:
        fleet = self.fleet
        slow = {
            fleet.nodes[one.rows[0]]
            for each in evidence
            for one in each.comparison.shortfalls
            if (one.scope, one.severity) == ("own", "reject")
            and not waiver_of(one, fleet.nodes, self.waivers)
        }
        carry_nothing = frozenset(
            (node, adapter_of(one))
            for node, found in self.findings.items()
            for one in found
            if is_dead(node, one, self.waivers)
        )
        blamed = frozenset(
            held.nodes[0]
            for held in (fleet.record.held if fleet.record else ())
            if held.is_of_a_failed_job and not self.waivers.covering(held.nodes, held.finding)
        )
        return Known(frozenset(self.nodes_with("reject") | slow), carry_nothing, blamed)

    def _add_intermittent(self, found: Intermittent) -> None:
        self._add(found.findings.items())
        self.fabric += found.fabric
        self.excluded |= found.blamed
        self._blamed |= {node for node, one in found.findings.items() if one.severity == "reject"}
        confine(self.isolated, found.isolated)
        for name, doubts in found.doubts.items():
            self.doubts[name].add(doubts)

    def _add_failures(self, of_checks: Mapping[str, Failures]) -> None:
        fleet, rails = self.fleet, defaultdict[str, set[Part]](set)
        for name, failures in of_checks.items():
            for node, _, rail in failures.dead_rails:
                self._dead_rails[node].add((fleet.attempts[fleet.of_checks[name][0]].benchmark, rail))
            for node, part, finding in failures.findings:
                rails[node] |= {part} if part.kind == "nic" else set()
                finding = replace(finding, part=str(part))
                if part == NETWORK and len(rails[node]) == 1:
                    of_rail = replace(finding, part=str(next(iter(rails[node]))))
                    finding = finding if self.waivers.covering([node], of_rail) else of_rail
                self._add([(node, finding)])
            self.fabric += failures.fabric
            self._broken += [nodes for nodes, finding in failures.fabric if finding.severity == "reject"]
            self.doubts[name].add(failures.doubts)
            self.excluded |= failures.excluded
            confine(self.isolated, failures.isolated)
            self._blamed |= failures.excluded & {
                node for node, _, one in failures.findings if one.severity == "reject"
            }
            self.left_out |= {name: failures.left_out} if failures.left_out else {}

    def add_shortfalls(self, shortfalls: Sequence[Shortfall], evidence: Sequence[Evidence]) -> None:
        nodes, own = self.fleet.nodes, defaultdict(list)
        for one in evidence:
            self.doubts[one.check].add(one.comparison.doubts)
            for members, finding in one.decays:
                self._add((node, finding) for node in members)
                self.fabric += [(members, finding)] if members[1:] else []
        shortfalls = [one for one in shortfalls if not self._is_explained(one)]
        for slow in (one for one in shortfalls if not waiver_of(one, nodes, self.waivers)):
            for row in slow.rows:
                self.slow_entries[nodes[row]].add(slow.metric.partition("/")[0])
        slow_in_groups = {
            nodes[one.rows[0]]
            for one in shortfalls
            if (one.part, one.severity) == (NODE, "reject")
            and self.criteria.is_of_groups(one.metric)
            and one.scope == "own"
        }
        self._blamed |= slow_in_groups
        self.excluded |= slow_in_groups
        shortfalls = without_consequences(shortfalls, self.fleet, self.criteria, self.waivers)
        shortfalls = self._without_crossings(shortfalls)
        for shortfall in (one for one in shortfalls if one.scope == "own"):
            own[shortfall.rows[0]].append(shortfall)
        for row, found in own.items():
            known = self.findings[nodes[row]]
            new = list(findings_of_a_node(found, known, nodes, self.waivers))
            if any(self.waivers.apply([nodes[row]], one).severity == "reject" for one in (*known, *new)):
                # What a rejected node had no chance to settle is left for its recheck.
                unsettled = (
                    one for one in found if one.doubt != "unconfirmed" or (one.runs > 1 and not one.pairs)
                )
                new = list(findings_of_a_node(list(unsettled), known, nodes, self.waivers))
            self.findings[nodes[row]] = [*new, *known]
        self._add_groups([one for one in shortfalls if one.scope != "own"])

    def _is_explained(self, slow: Shortfall) -> bool:
        """Tell whether someone else's work explains this loss, or a port that is rejected for its rate."""
        # An acceptance does not load a busy node, so its values are from before.
        if not self.fleet.record and slow.scope == "own" and self.fleet.nodes[slow.rows[0]] in self.busy:
            return True
        return slow.part.kind in ("nic", "network") and all(
            any(
                (one.check, one.severity) == ("port-rate", "reject")
                and (adapter_of(one) == str(slow.part) or (slow.part, slow.scope) == (NETWORK, "own"))
                and slow.is_within(1 - float(one.value or 0) / float(one.expected or 1))
                for one in self.findings[self.fleet.nodes[row]]
            )
            for row in slow.rows
        )

    def _without_crossings(self, shortfalls: Sequence[Shortfall]) -> list[Shortfall]:
        """Confine the nodes to the pieces of a split fabric, and drop what only tests across it showed."""
        nodes = self.fleet.nodes
        splits = [
            one
            for one in shortfalls
            if one.pairs and one.severity != "warn" and (one.part.kind == "uplinks" or one.groups)
        ]
        for one in splits:
            cut_off = [nodes[row] for row in one.rows] if one.part.kind == "uplinks" else []
            confine(self.isolated, pieces(cut_off, one.groups, nodes, self.criteria))
        reach = explained_by(max((one.gap for one in splits), default=0.0), self.criteria.thresholds)

        def is_of_the_split(one: Shortfall) -> bool:
            is_path = one.part.kind == "path" and len(one.rows) == 2
            is_placed = (one.scope, one.part) == ("own", NETWORK) and nodes[one.rows[0]] in self.isolated
            if not (one.pairs and one.gap <= reach and (is_path or (is_placed and one.slow < one.runs))):
                return False
            return all(self.isolated.get(nodes[a]) != self.isolated.get(nodes[b]) for a, b, _ in one.pairs)

        return [one for one in shortfalls if not is_of_the_split(one)]

    def _add_groups(self, shortfalls: Sequence[Shortfall]) -> None:
        nodes, rejected = self.fleet.nodes, self.nodes_with("reject")

        def is_explained(one: Shortfall) -> bool:
            ends = [nodes[row] for row in one.rows]
            if one.part.kind == "group":  # With a rejected member, it will never be run again.
                return one.doubt == "unconfirmed" and not rejected.isdisjoint(ends)
            return one.part.kind == "path" and len(ends) == 2 and not rejected.isdisjoint(ends)

        unexplained = [one for one in shortfalls if not is_explained(one)]
        for members, finding, of_each in findings_of_groups(unexplained, nodes, self.waivers):
            self._add_between(members, finding, of_each)
        held = self.nodes_with("incomplete")
        for one in (one for one in shortfalls if one.pairs and one.severity != "warn"):
            is_open = one.scope == "shared" and not waiver_of(one, nodes, self.waivers)
            if one.part.kind in ("switch", "domain") or is_open:
                self.excluded |= held.intersection(nodes[row] for row in one.rows)

    def add_held(self, record: Record) -> None:
        """Add the rejections that are kept from before a recheck, unless a shortfall has found them again."""
        for held in record.held:
            if held.is_between:
                known = [one for nodes, one in self.fabric if set(nodes).intersection(held.nodes)]
            else:
                known = self.findings[held.nodes[0]]
            if any((one.part, one.severity) == (held.finding.part, "reject") for one in known):
                continue
            if held.is_between:
                self._add_between(held.nodes, held.finding)
            else:
                known.append(held.finding)

    def add_coverage(self, record: Record, acceptance: Acceptance) -> set[str]:
        """Add a finding for each missing check, and return the nodes that are missing one."""
        fleet, criteria, invocation = self.fleet, self.criteria, record.invocation or Invocation()
        rejected, asked = self.nodes_with("reject"), criteria.burn_in(record.terms.burn_in)
        absent = {*invocation.unreachable, *self.busy}
        # A node that has passed need not answer, but only for what it has already done.
        excused = absent - set(invocation.passed_before)
        waiting = Postponed(fleet, self.waivers, self.findings, self.fabric, self._blamed)
        for check in criteria.checks:
            self.waiting[check.name], self.apart[check.name] = waiting.of(check), waiting.apart(check)
        self.excluded -= waiting.never_with_others
        coverage = unfinished_checks(
            fleet,
            criteria,
            self.cache,
            waiting=waiting,
            absent=excused,
            excluded=self.excluded,
            broken=self._broken,
            isolated=self.isolated,
        )
        explained = self.excluded & self.nodes_with("incomplete")
        missing = [
            *(item for item in coverage.findings if item[0] not in explained),
            *((node, one) for node, one in unanswered(invocation) if node not in rejected),
        ]
        for ends, checks in untested_paths(fleet, criteria, waiting, record.paths):
            names = some(dict.fromkeys(name for name, _ in checks))
            reason = f"it was rejected, and its ends have not taken {names} together since"
            self._add_between(ends, Finding(str(Part("path")), "incomplete", "left-out", reason, RESUME))
            for name, pair in checks:
                coverage.again[name].append(pair)
        for leaf, nodes, across in untested_uplinks(fleet, criteria, waiting, {*absent, *self.excluded}):
            self._add_between(nodes, uncrossed(leaf, can_cross=bool(across)))
            if across:
                self.doubts[across].crossing.update(nodes)
        for name, groups in coverage.again.items():
            self.doubts[name].groups |= dict.fromkeys(groups)
        acceptance.burn_in, acceptance.left_out = asked, coverage.left_out | self.left_out
        acceptance.waived_out = waiting.waived_out(criteria)
        acceptance.burned_in = burned_in = seconds_burned_in(fleet, criteria, asked, self._interrupted.died)
        dropped = dropped_out(fleet, criteria)
        for node in fleet.nodes if asked else ():
            if burned_in.get(node, 0) < asked and node in rejected:
                coverage.untaken[node].append("the burn-in")
            elif burned_in.get(node, 0) < asked and node not in excused:
                missing.append(
                    (
                        node,
                        unburned(
                            node, criteria, burned_in.get(node, 0), asked, has_dropped_out=node in dropped
                        ),
                    )
                )
        self._add(missing)
        self.notes[:0] = [*left_out_notes(acceptance.left_out), *waiting.notes(coverage.untaken, criteria)]
        return {
            node for node, one in missing if self.waivers.apply([node], one).severity == "incomplete"
        } | excused

    def add_gaps(self, proof: ValueCoverage, evidence: Sequence[Evidence], explained: set[str]) -> None:
        """Add a finding for each node whose values prove nothing, unless that is already `explained`."""
        fleet, odd = self.fleet, WorkloadMismatches(self.fleet)
        for one in evidence:
            odd.add(one.odd)
        unlike = defaultdict(list)
        for node, finding in (
            *odd.findings(),
            *missed_cases(fleet, [then.ran_on(fleet) for then in self.criteria.history]),
        ):
            unlike[node].append(finding)
        for row, node in enumerate(fleet.nodes):
            if node not in explained:
                self.findings[node] += unlike.get(node) or filter(
                    None, [proof.gap(row, self._dead_rails.get(node, ()))]
                )
        for members, finding in proof.models_without_floors():
            self._add_between(members, finding, finding)
        self.notes += odd.notes()

    def sum_up(self, record: Record, acceptance: Acceptance) -> None:
        """Add each node's earlier visits, and the notes about the acceptance as a whole."""
        fleet, rejected = self.fleet, self.nodes_with("reject")
        acceptance.depth = depth_of(
            acceptance.burned_in, acceptance.burn_in, [node for node in fleet.nodes if node not in rejected]
        )
        repaired, incomplete = [], self.nodes_with("incomplete")
        for node, (*earlier, _) in record.visits.items():
            if earlier:
                acceptance.history[node] = [
                    {"ended": one.ended, "state": one.state, "faults": list(map(asdict, one.faults))}
                    for one in earlier
                ]
            parts = dict.fromkeys(fault.part for visit in earlier for fault in visit.rejections())
            repaired += [f"{node} ({some(parts)})"] if parts and node not in incomplete else []
        # These come first, since a terminal shows only so many notes.
        self.notes[:0] = [
            f"The nodes were {acceptance.depth}.",
            *([f"Rejected earlier, and tested again since: {some(repaired, 24)}."] if repaired else []),
        ]
        self.notes += self.cache.get(
            "setting", None, lambda: list(_notes_on_the_cluster(fleet, self.criteria))
        )


def _notes_on_the_cluster(fleet: Fleet, criteria: Criteria) -> Iterator[str]:
    for rows in fleet.cohorts.values():
        alike = {
            node: fleet.topologies[node] for row in rows if (node := fleet.nodes[row]) in fleet.topologies
        }
        yield from (f"Drift: {drift}." for drift in find_drift(alike))
        for node, topology in list(alike.items())[:1] if len(fleet.nodes) > 1 else ():
            rails = fabric_of(topology).adapters
            if others := [nic.name for nic in own_adapters(topology) if is_up(nic) and nic not in rails]:
                yield (
                    f"On {node} and its peers, these adapters are not in the GPUs' fabric, and are tested "
                    f"only if IB_DEVICES names them: {some(others, 8)}."
                )
    if criteria.leaves_from:
        leaves = len({place.leaf for place in criteria.places.values()} - {None})
        unplaced = [node for node in fleet.topologies if criteria.place_of(node).leaf is None]
        missing = f" It has no leaf switch for {some(unplaced)}." if unplaced else ""
        switches = "1 leaf switch" if leaves == 1 else f"{leaves:,} leaf switches"
        yield f"The fabric has {switches}, according to {criteria.leaves_from}.{missing}"
    if len(fleet.nodes) > 1 and all(check.span == "node" for check in criteria.checks):
        yield "The config has no check across nodes, so the fabric was not tested."
    elif len(fleet.cohorts) > 1 and not criteria.leaves_from:
        yield "Only peers meet, so links that join nothing but nodes of different hardware were not tested."
