"""Find the jobs and checks that each node is still missing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

from sb.results.findings import Finding
from sb.results.parts import NETWORK, NVLINK, Part
from sb.results.records import Attempt, label_of, last_attempts
from sb.text import counted, some
from sb.verdict.cache import Cache
from sb.verdict.coverage.postponed import Postponed
from sb.verdict.load.fleet import Fleet
from sb.verdict.load.record import Invocation
from sb.verdict.outcome import RECHECK, RESUME, UNDEPLOYED
from sb.verdict.settings.criteria import Criteria, Requirement

_IN_DOUBT = "its network may be faulty"
_IF_SKIPPED = f"If it does not apply to this node, give it `needs` or `required: false`. {RECHECK}"
_IF_SKIPPED_SINCE = f"It found a problem before, so make it run, or turn it off in the config. {RECHECK}"
_UNTESTED_FABRIC = Finding(
    str(NETWORK),
    "incomplete",
    "untested",
    "its RDMA fabric is of a kind that sb cannot test",
    "Test it with its vendor's tools, and then waive the check `untested`.",
)


@dataclass
class Coverage:
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # checks, and why
    # By node, the checks that its faults kept it from.
    untaken: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    again: dict[str, list[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(list))  # by check


def cohort_of(node: str, check: Requirement, fleet: Fleet, criteria: Criteria) -> Hashable:
    """Return a key that is equal for the nodes that may take the check together."""
    domain = criteria.place_of(node).nvlink_domain if check.is_over_nvlink else None
    return fleet.hardware[fleet.rows[node]], domain


def unfinished_jobs(fleet: Fleet) -> Iterator[tuple[str, Finding]]:
    """Yield a finding for each node on which a planned job of `sb run` did not finish."""
    last, untried = last_attempts(fleet.attempts), defaultdict[str, list[str]](list)
    for job, nodes in {**fleet.planned, **{job: attempt.nodes for job, attempt in last.items()}}.items():
        if job not in last or last[job].unfinished:
            for node in nodes:
                untried[node].append(job)
    for node, jobs in untried.items():
        why = next((last[job].reason for job in jobs if job in last), None) or "the run ended first"
        names = some(dict.fromkeys(map(label_of, jobs)))
        reason = f"{counted(len(jobs), 'job')} did not run ({names}): {why.removeprefix(f'{node}: ')}"
        yield (
            node,
            Finding("node", "incomplete", "job", reason, "Run what is missing with 'sb run --resume .'."),
        )
    if any(attempt.smoke for attempt in fleet.attempts):
        reason = "this was a smoke run, whose numbers say nothing about the hardware"
        finding = Finding("node", "incomplete", "smoke", reason, "Run again without --smoke.")
        yield from ((node, finding) for node in fleet.nodes)


def unfinished_checks(
    fleet: Fleet,
    criteria: Criteria,
    cache: Cache,
    *,
    waiting: Postponed,
    absent: Collection[str],
    excluded: Collection[str],
    broken: Sequence[Sequence[str]],
    isolated: Mapping[str, Part],
) -> Coverage:
    """Find what an acceptance is missing. `broken` has the nodes of each path on which a job fails."""
    coverage, out = Coverage(), {*waiting.rejected, *absent}
    for check in criteria.turned_off:
        if check.stage != "burn-in" and criteria.required_of(check, fleet.nodes):
            coverage.left_out[check.name] = "the config turns it off"
    covered = set[str]()
    for check in (check for check in criteria.checks if check.stage != "burn-in"):
        nodes = criteria.required_of(check, fleet.nodes)
        covered.update(nodes if check.required else ())
        if "dcgm" in check.needs:
            without_dcgm = replace(check, needs=tuple(need for need in check.needs if need != "dcgm"))
            if without := sorted({*criteria.required_of(without_dcgm, fleet.nodes)} - {*nodes}):
                coverage.left_out["DCGM"] = f"there is no dcgmi on {some(without)}"
        postponed = waiting.of(check)
        faulty = postponed.union(waiting.rejected)
        required = _Check(fleet, criteria, cache, check, coverage, waiting.apart(check))
        required.require_of(nodes, faulty, postponed.union(absent), excluded)
        if check.span == "group":
            required.require_whole_group({*out, *excluded, *required.apart}, broken, isolated)
    reason, action = "no required check applies to its hardware", "Add a check for it to the config."
    for node in (node for node in fleet.nodes if node not in covered and node not in out):
        coverage.findings.append((node, Finding("node", "incomplete", "missing", reason, action)))
    for node in fleet.nodes if len(fleet.nodes) > 1 else ():
        if "unknown-fabric" in criteria.place_of(node).traits and node not in out:
            coverage.left_out["RDMA"] = "sb cannot test this kind of fabric"
            coverage.findings.append((node, _UNTESTED_FABRIC))
    return coverage


@dataclass
class _Taken:
    """This sorts the nodes by how their attempts at one check ended."""

    tried: set[str] = field(default_factory=set)
    proven: set[str] = field(default_factory=set)
    empty: set[str] = field(default_factory=set)  # It passed, but gave no value.
    skipped: dict[str, str | None] = field(default_factory=dict)  # with the reason
    damaged: dict[str, Attempt] = field(default_factory=dict)  # by job


def _taken(fleet: Fleet, check: Requirement) -> _Taken:
    taken = _Taken()
    for place in fleet.of_checks.get(check.name, ()):
        attempt = fleet.attempts[place]
        if place in fleet.damaged:
            taken.damaged[attempt.job] = attempt
        elif attempt.has_ended:
            taken.damaged.pop(attempt.job, None)
            taken.tried.update(attempt.nodes)
            if attempt.status == "skipped" or (attempt.cause == "setup" and not check.required):
                taken.skipped |= dict.fromkeys(attempt.nodes, attempt.reason)
            elif attempt.failed or place in fleet.with_values or not check.gives_values:
                taken.proven.update(attempt.nodes)  # A failure has a finding of its own.
            else:
                taken.empty.update(attempt.nodes)
    return taken


def _without_partners(
    fleet: Fleet, criteria: Criteria, check: Requirement, apart: Collection[str]
) -> set[str]:
    cohorts = {node: cohort_of(node, check, fleet, criteria) for node in fleet.nodes if node not in apart}
    sizes = Counter(cohorts.values())
    return {node for node, cohort in cohorts.items() if sizes[cohort] == 1}


@dataclass(frozen=True)
class _Check:
    fleet: Fleet
    criteria: Criteria
    cache: Cache
    check: Requirement
    coverage: Coverage
    apart: Collection[str]  # A waived fault keeps these from taking it with others.

    @cached_property
    def _lone(self) -> set[str]:
        """Return the nodes that have no possible partner for the check."""
        compute = partial(_without_partners, self.fleet, self.criteria, self.check, self.apart)
        return self.cache.get(("lone", self.check.name), frozenset(self.apart), compute)

    @cached_property
    def _suspected(self) -> set[str]:
        assert self.fleet.record
        compute = partial(self.fleet.record.suspected_by, self.check.entry)
        return self.cache.get(("suspected", self.check.name), None, compute)

    def require_of(
        self, nodes: Sequence[str], faulty: Collection[str], unable: set[str], excluded: Collection[str]
    ) -> None:
        """Find the nodes that are missing the check.

        The `faulty` nodes need not take it. Unless they are `unable` too, they can serve as partners.
        """
        fleet, check, out = self.fleet, self.check, unable.union(faulty)
        attempts = len(fleet.of_checks.get(check.name, ()))
        taken = self.cache.get(("taken", check.name), attempts, partial(_taken, fleet, check))
        tried, proven, skipped = taken.tried, taken.proven, taken.skipped
        if skipped and not proven:
            self.coverage.left_out.setdefault(check.name, next(iter(skipped.values())) or "it was skipped")
        for attempt in taken.damaged.values():
            if unable.isdisjoint(attempt.nodes) and (lacking := set(attempt.nodes) - out):
                self.coverage.again[check.name].append(tuple(attempt.nodes))
                self._add(lacking & tried, "missing", f"{check.name}: {attempt.reason}", RESUME)
        not_run = []
        for node in (node for node in nodes if node not in proven):
            if node in out:
                if node in faulty and node not in tried:
                    self.coverage.untaken[node].append(check.name)
            elif node in taken.empty:
                self._add([node], "missing", f"{check.name} gave no value", f"Read its log. {RECHECK}")
            elif node in skipped and check.span == "group" and node in self._lone:
                continue  # One node with one GPU has nothing to run a collective with.
            elif node in skipped:
                action = _IF_SKIPPED if check.required else _IF_SKIPPED_SINCE
                self._add([node], "missing", f"{check.name} was skipped: {skipped[node]}", action)
            elif check.span == "pair" and node in self._lone:
                self._has_no_partner(node)
            else:
                not_run.append(node)
        self._did_not_run(not_run, () if check.span == "node" else excluded)

    def _has_no_partner(self, node: str) -> None:
        check = self.check
        partners, part = (
            ("nodes of one NVLink domain", NVLINK)
            if check.is_over_nvlink
            else ("nodes with the same hardware", NETWORK)
        )
        self.coverage.left_out.setdefault(check.name, f"it needs two {partners}")
        if len(self.fleet.nodes) == 1:
            return
        reason = f"it has no peer to pair with, so {check.name} did not test its {part}"
        action = "Test it together with a node that has the same hardware."
        finding = Finding(str(part), "warn", "unjudged", reason, action)
        # A node may be its own NVLink domain by design, and a waiver that takes its peers away is on record.
        is_unique = len(self.fleet.cohorts[self.fleet.hardware[self.fleet.rows[node]]]) == 1
        if is_unique and check.required and not check.is_over_nvlink:
            action = "Add a node like it; or test it in another way, and waive the check `untested`."
            finding = Finding(str(part), "incomplete", "untested", reason, action)
        self.coverage.findings.append((node, finding))

    def _did_not_run(self, nodes: Sequence[str], in_doubt: Collection[str]) -> None:
        record, check = self.fleet.record, self.check
        assert record
        otherwise = (
            "it had no partner that could be used" if check.span == "pair" else "its job was interrupted"
        )
        why = (record.invocation or Invocation()).left_out.get(check.name, otherwise)

        def reason(node: str) -> str:
            if self.criteria.are_new and record.visits[node][-1].state == "reject":
                return "the node was rejected at the time"
            return _IN_DOUBT if node in in_doubt else why

        for said, alike in groupby(nodes, reason):
            self._leave_out(list(alike), said)

    def require_whole_group(
        self, unfit: set[str], broken: Sequence[Sequence[str]], isolated: Mapping[str, Part]
    ) -> None:
        """Require a pass across all remaining nodes of a failed group, since its pieces prove nothing."""
        ended = self.fleet.ended(self.check.name)
        passes = [set(one.nodes) for one in ended if one.status == "ok"]
        for left in dict.fromkeys(frozenset(one.nodes) - unfit for one in ended if one.failed):
            is_settled = any(left <= nodes for nodes in passes) or any(
                left.issuperset(path) for path in broken
            )
            if passes and not is_settled and len({*map(isolated.get, left)}) <= 1:
                why = "it passed only on subsets of the remaining nodes, and never across them all"
                self._leave_out(sorted(left), why)
                return

    def _leave_out(self, nodes: Sequence[str], why: str) -> None:
        self.coverage.left_out.setdefault(self.check.name, why)
        self._add(nodes, "left-out", f"{self.check.name} did not run: {why}", RESUME)

    def _add(self, nodes: Collection[str], name: str, reason: str, action: str) -> None:
        finding = Finding("node", "incomplete", name, reason, action)
        owing = nodes if self.check.required else sorted(self._suspected.intersection(nodes))
        self.coverage.findings += [(node, finding) for node in owing]


def untested_paths(
    fleet: Fleet, criteria: Criteria, waiting: Postponed, paths: Sequence[list[str]]
) -> Iterator[tuple[list[str], list[tuple[str, tuple[str, ...]]]]]:
    """Yield each of these paths that is missing pair tests, with the check and the direction of each."""
    missing = defaultdict[tuple[str, str], list[tuple[str, tuple[str, ...]]]](list)
    for check in (check for check in criteria.checks if paths and check.span == "pair" and check.required):
        out = waiting.of(check).union(waiting.rejected)
        done = {tuple(attempt.nodes) for attempt in fleet.ended(check.name)}
        for first, second in paths:
            kinds = {cohort_of(node, check, fleet, criteria) for node in (first, second)}
            if len({*criteria.required_of(check, (first, second))} - out) == 2 and len(kinds) == 1:
                pairs = (first, second), (second, first)
                missing[first, second] += [(check.name, pair) for pair in pairs if pair not in done]
    yield from ((list(ends), checks) for ends, checks in missing.items() if checks)


def untested_uplinks(
    fleet: Fleet, criteria: Criteria, waiting: Postponed, out: Collection[str]
) -> Iterator[tuple[str, list[str], str | None]]:
    """Yield each leaf whose nodes have met only each other, with those nodes and the check to take across.

    There is no such check if no other leaf has their hardware.
    """
    within = _uncrossed_leaves(fleet, criteria) if criteria.leaves_from else {}
    for check in {one.name: one for one in within.values()}.values():
        cohorts = defaultdict[Hashable, dict[str | None, list[str]]](lambda: defaultdict(list))
        unfit = waiting.of(check).union(waiting.rejected, out)
        for node in (node for node in criteria.required_of(check, fleet.nodes) if node not in unfit):
            cohorts[cohort_of(node, check, fleet, criteria)][criteria.place_of(node).leaf].append(node)
        can_cross = {leaf: nodes for one in cohorts.values() if len(one) > 1 for leaf, nodes in one.items()}
        leaves = {leaf: nodes for one in cohorts.values() for leaf, nodes in one.items()} | can_cross
        for leaf, nodes in leaves.items() if len(leaves) > 1 else ():
            if leaf and within.get(leaf) is check:
                yield leaf, nodes, check.name if leaf in can_cross else None


def uncrossed(leaf: str, *, can_cross: bool) -> Finding:
    part, reason = str(Part("uplinks", (leaf,))), "its nodes have been tested only with each other"
    if can_cross:
        return Finding(part, "incomplete", "left-out", reason, RESUME)
    action = "If jobs are to cross them, test them with 'sb run'; then waive the check `untested`."
    return Finding(
        part, "incomplete", "untested", f"{reason}, since no other leaf has their hardware", action
    )


def _uncrossed_leaves(fleet: Fleet, criteria: Criteria) -> dict[str | None, Requirement]:
    """Return the leaves that pair tests have never left, each with the first check that ran within it."""
    leaf_of = {node: place.leaf for node, place in criteria.places.items()}
    within, crossed = dict[str | None, Requirement](), set[str | None]()
    count = len(set(leaf_of.values()))
    for check in criteria.checks:
        if check.span != "pair" or not check.required or check.is_over_nvlink:
            continue
        for attempt in (one for one in fleet.ended(check.name) if one.status != "skipped"):
            if len(crossed) == count:
                return {}
            leaves = {leaf_of.get(node) for node in attempt.nodes}
            if len(leaves) > 1:
                crossed |= leaves
            else:
                within.setdefault(leaves.pop(), check)
    return {leaf: check for leaf, check in within.items() if leaf not in crossed}


def unanswered(invocation: Invocation) -> Iterator[tuple[str, Finding]]:
    passed = set(invocation.passed_before)
    for node, why in invocation.unreachable.items():
        if node in passed:
            action = "Find out why, unless it was taken away on purpose."
            yield (
                node,
                Finding(
                    "node",
                    "warn",
                    "unreachable",
                    f"it passed earlier, but does not answer now: {why}",
                    action,
                ),
            )
        elif node in invocation.undeployed:
            action = "Run 'sb deploy', or add --no-docker to use the node's own Python."
            yield node, Finding("node", "incomplete", UNDEPLOYED, why, action)
        else:
            yield node, Finding("node", "incomplete", "unreachable", why, RESUME)


def left_out_notes(left_out: Mapping[str, str]) -> Iterator[str]:
    for why in dict.fromkeys(left_out.values()):
        names = ", ".join(name for name, reason in left_out.items() if reason == why)
        yield f"Left out, on some nodes or all: {names} ({why})."
