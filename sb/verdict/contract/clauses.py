"""Add a contract's findings to a verdict, and decide each clause from the nodes that are accepted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from sb.results.findings import Finding, State
from sb.text import counted, duration, some
from sb.verdict.contract.file import Contract, OrderedFloor
from sb.verdict.contract.measured import FloorSpeeds, HardwareFound, hardware_seen, topologies_of
from sb.verdict.coverage.burn_in import with_a_failed_slice
from sb.verdict.draft import Draft
from sb.verdict.messages import BETWEEN
from sb.verdict.outcome import ABSENT, RECHECK, RESUME, SHARED, Clause, ContractResult, Verdict, name_between

_NOBODY = "no node is accepted"
_MORE_RUNS = "Congestion may have slowed it. Measure it three times, as 'sb accept' does."
_OUTCOMES = {"reject": "rejected for it:", "incomplete": "in doubt:"}
_REQUIRED = {"rdma_rate": "{:g} Gb/s", "gpu_model": "matches {}", "driver": "matches {}"}


class Clauses:
    def __init__(self, contract: Contract, draft: Draft, speeds: Sequence[FloorSpeeds]) -> None:
        self._contract, self._draft, self._nodes = contract, draft, draft.fleet.nodes
        # One floor may be for both kinds of value, and then it is two clauses.
        self._of_nodes, self._across = (dict[OrderedFloor, list[FloorSpeeds]]() for _ in range(2))
        for one in speeds:
            (self._across if one.is_of_groups else self._of_nodes).setdefault(one.floor, []).append(one)
        for floor in set(contract.floors).difference(self._of_nodes, self._across):
            spans = {one.span for one in draft.criteria.measurable if floor.may_be_for(one)}
            (self._across if spans == {"group"} else self._of_nodes)[floor] = []
        self._hardware: Mapping[str, Mapping[str, HardwareFound]] = draft.cache.get(
            "hardware",
            None,
            lambda: {
                node: hardware_seen(contract.hardware, topology)
                for node, topology in topologies_of(draft.fleet).items()
            },
        )
        self._needed = contract.nodes.accepted or contract.nodes.ordered or len(self._nodes)
        self._unlisted = max(0, (contract.nodes.ordered or self._needed) - len(self._nodes))
        self._slow_groups: dict[OrderedFloor, tuple[list[str], Finding]] = {}

    def add_hardware(self) -> None:
        """Add the findings about missing hardware, unless passive health has found the same."""
        for node, seen in self._hardware.items():
            found = self._draft.findings[node]
            for finding in filter(None, (one.finding for one in seen.values())):
                same = (finding.part, finding.check, finding.severity, finding.value, finding.expected)
                if all((one.part, one.check, one.severity, one.value, one.expected) != same for one in found):
                    found.append(finding)

    def add_floors(self) -> None:
        """Add the findings about slow groups and unmeasured floors. Call it after all other findings."""
        draft = self._draft
        rejected = draft.nodes_with("reject")
        settled = rejected | draft.nodes_with("incomplete") | draft.busy
        for floor in self._across:
            self._add_slow_group(floor, set(self._nodes) - rejected - self._apart(self._across[floor]))
        for floor in filter(self._of_nodes.__contains__, dict.fromkeys(self._contract.floors)):
            speeds = self._of_nodes[floor]
            reason = f"nothing was measured on it for the contract's floor on {floor.metrics}"
            action = (
                f"Make sure that a check measures this metric, in a unit that fits '{floor.least}'. {RECHECK}"
            )
            excused = settled | self._apart(speeds)
            for node in self._nodes:
                if node not in excused and all(node not in one.of_nodes for one in speeds):
                    draft.findings[node].append(Finding("node", "incomplete", "limits", reason, action))

    def _apart(self, speeds: Sequence[FloorSpeeds]) -> set[str]:
        """Return the nodes that a waived fault keeps out of the jobs that give these values."""
        return set[str]().union(*(self._draft.apart.get(one.check, ()) for one in speeds))

    def _add_slow_group(self, floor: OrderedFloor, left: set[str]) -> None:
        draft = self._draft
        for speeds in self._across[floor]:
            for group in speeds.slow_groups(left)[:1]:
                runs, best = speeds.of_groups[group], speeds.best(group)
                is_open = len(runs) < draft.criteria.thresholds.repeats.least
                if is_open:
                    draft.doubts[speeds.check].groups[group] = None
                finding = Finding(
                    "group",
                    "incomplete" if is_open else "reject",
                    SHARED,
                    f"{speeds.name} is {_stated(best, floor)} across {counted(len(group), 'node')}, "
                    f"but the contract requires {floor.least}; measured {counted(len(runs), 'time')}",
                    (RESUME if draft.fleet.record else _MORE_RUNS) if is_open else BETWEEN["group"][1],
                    best,
                    floor.amount[0],
                    speeds.name,
                )
                self._slow_groups[floor] = list(group), finding
                draft.fabric.append((list(group), finding))

    def decide(self, verdict: Verdict, unmeasured: Collection[str]) -> ContractResult:
        """Decide each clause. No waiver makes a node count that was absent, or gave no speed."""
        states = verdict.states
        for node in (node for node, state in states.items() if state == "warn"):
            waived = [one.check for one in verdict.unwaived[node] if one.severity == "incomplete"]
            if any(check in ABSENT or node in unmeasured for check in waived):
                states[node] = "incomplete"
        accepted = [node for node in self._nodes if states[node] in ("accept", "warn")]
        clauses = [
            self._count(Counter(states.values()), len(accepted)),
            *self._of_hardware(verdict, accepted),
        ]
        if seconds := self._contract.burn_seconds:
            clauses.append(Clause("burn_in", duration(seconds), *self._burn_in(seconds, verdict, accepted)))
        for floor in dict.fromkeys(self._contract.floors):
            for speeds, decide in (self._of_nodes, self._on_nodes), (self._across, self._across_groups):
                if floor in speeds:
                    bound = "most" if any(one.is_a_time for one in speeds[floor]) else "least"
                    outcome = decide(floor, verdict, accepted)
                    clauses.append(Clause(floor.metrics, f"at {bound} {floor.least}", *outcome))
        return ContractResult(
            self._contract.name, [*clauses, *self._of_fabric(verdict, accepted)], self._unlisted
        )

    def _count(self, counts: Counter[State], accepted: int) -> Clause:
        ordered = self._contract.nodes.ordered
        warned = f" ({counts['warn']:,} with a warning)" if counts["warn"] else ""
        others = {
            "rejected": counts["reject"],
            "not fully tested": counts["incomplete"],
            "not in the inventory": self._unlisted,
        }
        measured = ", ".join(
            [f"{accepted:,} accepted{warned}", *(f"{n:,} {what}" for what, n in others.items() if n)]
        )
        required = f"{self._needed:,}{f' of {ordered:,}' if ordered else ''} accepted"
        met = True if accepted >= self._needed else False if self._too_many(counts["reject"]) else None
        return Clause("nodes", required, measured, met)

    def _burn_in(self, seconds: float, verdict: Verdict, accepted: Sequence[str]) -> tuple[str, bool | None]:
        if not accepted:
            return _NOBODY, None
        burned_in = verdict.acceptance.burned_in if verdict.acceptance else {}
        if short := [node for node in accepted if burned_in.get(node, 0) < seconds]:
            return f"only {duration(min(burned_in.get(node, 0) for node in short))} on {some(short)}", None
        failed = with_a_failed_slice(self._draft.fleet, self._draft.criteria)
        again = [node for node in accepted if node in failed]
        remark = f"; a slice failed and was repeated on {some(again)}" if again else ""
        return f"{duration(seconds)} on {_each(accepted)}{remark}", True

    def _too_many(self, rejected: int) -> bool:
        return len(self._nodes) + self._unlisted - rejected < self._needed

    def _of_hardware(self, verdict: Verdict, accepted: Sequence[str]) -> Iterator[Clause]:
        states = verdict.states
        for key, wanted in vars(self._contract.hardware).items():
            if not wanted:
                continue
            seen = {node: own[key] for node, own in self._hardware.items()}
            lacking = [node for node, one in seen.items() if one.finding and one.finding.severity == "reject"]
            rejected = [node for node in lacking if states[node] == "reject"]
            unknown = [
                node for node in accepted if node not in seen or (seen[node].finding and node not in lacking)
            ]
            met = False if self._too_many(len(rejected)) else None if unknown or not accepted else True
            shown = accepted if met is not False and accepted else list(seen)
            texts = Counter(seen[node].text if node in seen else "not known" for node in shown)
            measured = (
                some((f"{text} on {counted(n, 'node')}" for text, n in texts.most_common())) or "not known"
            )
            required = _REQUIRED.get(key, "{}").format(wanted)
            waived = [node for node in lacking if node in accepted]
            yield Clause(key, required, measured + _remarks(waived, rejected), met)

    def _on_nodes(
        self, floor: OrderedFloor, verdict: Verdict, accepted: Sequence[str]
    ) -> tuple[str, bool | None]:
        speeds, states = self._of_nodes[floor], verdict.states
        if not any(one.of_nodes for one in speeds):
            return "not measured", None
        worst, values = max if speeds[0].is_a_time else min, dict[str, float]()
        for node, value in (item for one in speeds for item in one.of_nodes.items()):
            values[node] = worst(value, values.get(node, value))
        slow = [node for node, value in values.items() if speeds[0].misses(value)]
        rejected, passed = [node for node in slow if states[node] == "reject"], set(accepted)
        # A slow node may also be accepted with a mere warning, where its runs did not agree.
        excused = self._apart(speeds).union(filter(self._is_waived, [*slow, *passed - values.keys()]))
        excused.update(*(self._draft.with_dead_rails(one.name.partition("/")[0]) for one in speeds))
        waived = [node for node in accepted if node in excused]
        is_proven = accepted and passed - excused <= values.keys() - slow
        met = False if self._too_many(len(rejected)) else True if is_proven else None
        shown = [node for node in accepted if node in values and met is not False] or list(values)
        figures, remarks = [values[node] for node in shown], _remarks(waived, rejected)
        of_pairs = [item for item in verdict.fabric if not self._draft.criteria.is_of_groups(item[1].metric)]
        for members, value in (link for one in speeds for link in one.of_links):
            for nodes, one in of_pairs:
                if set(nodes) == set(members) and one.value is not None and passed.intersection(nodes):
                    figures.append(value)
                    met = {"reject": False, "incomplete": met and None}.get(one.severity, met)
                    said = f"; {_OUTCOMES.get(one.severity, 'waived:')} {name_between(nodes, one)}"
                    remarks += "" if said in remarks else said
        names = dict.fromkeys(one.name.partition("/")[2] for one in speeds)
        # A pattern may fit fewer metrics than its writer meant.
        covered = "" if [floor.metrics] == [one.name for one in speeds] else f", in {some(names, 6)}"
        figure = _stated(worst(figures), floor)
        return f"{figure}, the slowest on {counted(len(shown), 'node')}{covered}{remarks}", met

    def _is_waived(self, node: str) -> bool:
        draft = self._draft
        return any(
            draft.waivers.covering([node], one)
            for one in draft.findings[node]
            if one.severity != "warn" and one.check in ("limits", "port-rate")
        )

    def _across_groups(
        self, floor: OrderedFloor, _: Verdict, accepted: Sequence[str]
    ) -> tuple[str, bool | None]:
        """Decide a floor by one job across all accepted peers. A fast job with more nodes also counts."""
        fleet, apart = (
            self._draft.fleet,
            list(filter(self._apart(self._across[floor]).__contains__, accepted)),
        )
        everyone, figures = set(accepted).difference(apart), []
        without = f", without {some(apart)} because of a waived fault" if apart else ""
        kinds = (everyone.intersection(fleet.nodes[row] for row in rows) for rows in fleet.cohorts.values())
        groups = [one for one in kinds if len(one) > 1 and fleet.record] or list(filter(None, [everyone]))
        without += ", each kind of node by itself" if groups and everyone not in groups else ""
        if floor in self._slow_groups:
            nodes, finding = self._slow_groups[floor]
            measured = f"{_stated(float(finding.value or 0), floor)} across {counted(len(nodes), 'node')}"
            if not self._draft.waivers.covering(nodes, finding):
                return measured, False if finding.severity == "reject" else None
            if not (groups := [one for one in groups if not one.issubset(nodes)]):
                return f"{measured}; waived", True
        for speeds, wanted in product(self._across[floor], groups):
            whole = min((one for one in speeds.of_groups if wanted.issubset(one)), key=len, default=None)
            if whole is None or speeds.misses(value := speeds.best(whole)):
                return (
                    f"not measured across exactly the {counted(len(wanted), 'accepted node')}{without}",
                    None,
                )
            figures.append((-value if speeds.is_a_time else value, len(whole)))
        if not figures:
            return "not measured" if accepted else _NOBODY, None
        value, size = min(figures)
        return f"{_stated(abs(value), floor)} across {counted(size, 'node')}{without}", True

    def _of_fabric(self, verdict: Verdict, accepted: Sequence[str]) -> Iterator[Clause]:
        """Yield a clause that fails on a faulty switch or path, which no node's state would show."""
        passed, known = set(accepted), [finding for _, finding in self._slow_groups.values()]
        between = [
            (nodes, one)
            for nodes, one in verdict.fabric
            if one not in known
            and (passed.intersection(nodes) or (one.severity == "reject" and one.check != SHARED))
        ]
        for severity, word, met in (("reject", "rejected", False), ("incomplete", "in doubt", None)):
            if parts := {
                name_between(nodes, one): None for nodes, one in between if one.severity == severity
            }:
                yield Clause("fabric", "no faulty switch, rail or path", f"{word}: {some(parts)}", met)
                return


def _stated(value: float, floor: OrderedFloor) -> str:
    """Format the value with as many digits as it takes to tell it from the floor."""
    least, unit = floor.amount
    digits = next((n for n in range(4, 12) if (float(f"{value:.{n}g}") == least) == (value == least)), 12)
    return f"{float(f'{value:.{digits}g}'):,.12g} {unit}".rstrip()


def _each(nodes: Sequence[str]) -> str:
    return f"each of {len(nodes):,} nodes" if len(nodes) > 1 else "1 node"


def _remarks(waived: Sequence[str], rejected: Sequence[str]) -> str:
    named = (("waived on", waived), ("rejected for it:", rejected))
    return "".join(f"; {words} {some(nodes)}" for words, nodes in named if nodes)
