"""Find the nodes whose values were invalid, missing, or never compared with a reference."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from sb.health.peers import Hardware, usual
from sb.results.findings import Finding
from sb.text import counted, some
from sb.verdict.cache import Cache
from sb.verdict.load.fleet import Fleet
from sb.verdict.load.missing_values import lacks, no_valid_value
from sb.verdict.outcome import RECHECK, RESUME, SHARED
from sb.verdict.references.history import unused_history
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.limits import Floor
from sb.verdict.speeds.series import Evidence


class ValueCoverage:
    def __init__(self, fleet: Fleet, criteria: Criteria, evidence: Sequence[Evidence], cache: Cache) -> None:
        self._fleet, self._criteria, self._evidence = fleet, criteria, evidence
        self._silent = cache.get("silent", len(fleet.votes), partial(_with_a_silent_device, fleet))
        self._measured, self._by_peers, self._by_level, self._by_history = np.zeros(
            (4, len(fleet.nodes)), bool
        )
        self._has_gpu_speeds = self._measured.copy()
        self._floors: dict[Floor, NDArray[np.bool_]] = defaultdict(self._by_peers.copy)
        self._invalid, self._lacking, self._lost, self._unproven = (
            defaultdict[int, list[str]](list) for _ in range(4)
        )
        for one in evidence:
            self._measured[one.measured] = True
            self._has_gpu_speeds[one.measured] |= one.is_of_gpus
            for basis, floor, rows in one.held:
                (self._by_history if basis == "history" else self._by_level)[rows] = True
                if floor:
                    self._floors[floor][rows] = True
            unproven = {row: [one.check] for row in one.comparison.unproven}
            for known, more in zip(
                (self._invalid, self._lacking, self._lost, self._unproven),
                (one.invalid, one.lacking, one.lost, unproven),
                strict=True,
            ):
                for row, names in more.items():
                    known[row] += names
        self._floors = dict(self._floors)
        self._by_peers[list(set[int]().union(*(one.comparison.compared for one in evidence)))] = True

    def unmeasured(self) -> set[str]:
        return {self._fleet.nodes[row] for row in np.flatnonzero(~self._measured)}

    def gap(self, row: int, dead_rails: Collection[tuple[str, int]]) -> Finding | None:
        """Return the first reason for which this node's values are no proof.

        It needs no value for its `dead_rails`, each an entry and a rail's number, since those have a finding.
        """
        fleet = self._fleet

        def needed(metrics: Sequence[str]) -> list[str]:
            return [
                name
                for name in metrics
                if not any(name.startswith(f"{entry}/") and name.endswith(f":{n}") for entry, n in dead_rails)
            ]

        if row in self._invalid:
            return no_valid_value(self._invalid[row], RECHECK if fleet.record else "")
        if unmet := self._unmet_floors(row):
            return unmet
        if not (self._measured[row] or fleet.record or row in fleet.joined):
            return Finding(
                "node", "incomplete", "missing", "no speed was measured on it", "Run benchmarks on it."
            )
        if lacking := needed(self._lacking.get(row, ())):
            return self._fewer_gpus(row) or lacks(lacking)
        if row in self._silent:
            reason = "results were compared on fewer of its devices than on its peers"
            return Finding(
                "node", "incomplete", "missing", reason, "Run that benchmark again, and read its log."
            )
        if lost := needed(self._lost.get(row, ())):
            return lacks(lost, "it had in earlier runs")
        if row in self._unproven:
            reason = f"{self._unproven[row][0]} has not yet shown all its links to be fast, both ways"
            action = RESUME if fleet.record else "Measure it with a partner that is known to be good."
            if any(row in one.comparison.tried_in_vain for one in self._evidence):
                action = "Repair what slows its tests, and recheck; or test it in another way, and waive it."
            return Finding("network", "incomplete", "left-out", reason, action)
        if not (self._by_peers[row] or self._by_level[row] or self._by_history[row]):
            reason = "it has no peers, limits or history, so its overall level could not be judged"
            return Finding(
                "node",
                "warn",
                "unjudged",
                reason,
                "Give --limits or --history, or measure it together with nodes that have the same hardware.",
            )
        return None

    def _fewer_gpus(self, row: int) -> Finding | None:
        """Return a finding if an imported log used fewer GPUs than its peers'. The node may have more."""
        own = self._fleet.hardware[row]
        most = self._usual_gpus[own]
        if self._fleet.topologies or not (own.gpus and most and own.gpus < most):
            return None
        reason = f"it ran on {counted(own.gpus, 'GPU')}, and its peers on {most}"
        action = "Run 'sb node check' to see whether a GPU is missing, and run it again on all GPUs."
        return Finding("GPUs", "incomplete", "missing", reason, action, own.gpus, most, self._lacking[row][0])

    @cached_property
    def _usual_gpus(self) -> dict[Hardware, int | None]:
        hardware = self._fleet.hardware
        return {
            kind: usual(hardware[row].gpus or 0 for row in rows) for kind, rows in self._fleet.cohorts.items()
        }

    def _unmet_floors(self, row: int) -> Finding | None:
        """Return a finding if one of the site's own floors was never applied to the node."""
        limits, gpu = self._criteria.limits, self._fleet.hardware[row].gpu
        if not limits.are_own:
            return None
        if limits.type_of(gpu) is None:
            reason = f"no type in the limits file matches its GPU, {gpu or 'which is not known'}"
            return Finding("node", "incomplete", "limits", reason, "Add a type for it, or one without `gpu`.")
        if unmet := [
            one.metrics
            for one in limits.own_floors(gpu)
            if one not in self._floors or not self._floors[one][row]
        ]:
            reason = f"no metric that sb judges was measured for the floor on {some(unmet, 3)}"
            return Finding(
                "node",
                "incomplete",
                "limits",
                reason,
                "Run that benchmark, or fix the floor's `metrics` or `gpus`.",
            )
        return None

    def models_without_floors(self) -> Iterator[tuple[list[str], Finding]]:
        for hardware, members in self._fleet.cohorts.items():
            rows = members[(self._has_gpu_speeds & self._by_peers & ~self._by_history)[members]]
            if hardware.gpu and len(rows) and not self._criteria.limits.chosen(hardware.gpu):
                reason = (
                    f"sb has no floors for {hardware.gpu}, so a loss that all these GPUs share would pass"
                )
                action = "Give the speeds that were ordered in --limits, or an earlier delivery in --history."
                yield (
                    [self._fleet.nodes[row] for row in rows],
                    Finding("all GPUs", "warn", SHARED, reason, action),
                )

    def notes(self) -> Iterator[str]:
        fleet, evidence = self._fleet, self._evidence
        yield from self._unused_limits()
        yield from (
            unlike := list(
                unused_history([(one.name, why) for one in evidence for why in one.unused_history])
            )
        )
        for hardware, rows in fleet.cohorts.items():
            which = f"{counted(len(rows), 'node')} ({some((fleet.nodes[row] for row in rows), 2)})"
            if len(fleet.cohorts) > 1:
                yield f"Judged among themselves, as {hardware}: {which}."
            if self._by_peers[rows].any() and not (self._by_level | self._by_history)[rows].any():
                yield f"No limits apply to {which}, so a fault that all share would pass; see --limits."
        if self._criteria.history and not unlike and not self._by_history.any():
            yield "The earlier runs have none of these nodes' metrics, so history was not used."
        if unjudged := dict.fromkeys(one.name for one in evidence if not one.is_judged):
            yield f"These have no peers or limits, so they were not judged: {some(unjudged, 6)}."
        slots = {name: loss for one in evidence for name, loss in one.slow_by_design.items()}
        if names := sorted(slots, key=lambda name: -slots[name]):
            most = slots[names[0]]
            yield f"Slower on every node, by up to {most:.0%}, so assumed to be by design: {some(names)}."
        for one in sorted(evidence, key=lambda one: -one.comparison.visible_loss):
            if loss := one.comparison.visible_loss:
                yield f"{one.name} is noisy: only a loss of {loss:.0%} or more would be seen."

    def _unused_limits(self) -> Iterator[str]:
        limits = self._criteria.limits
        used = {limits.type_of(hardware.gpu) for hardware in self._fleet.cohorts}
        if limits.are_own and (unused := [name for name in limits.types if name not in used]):
            yield f"No node matches these types of the limits file, so they were not used: {some(unused, 8)}."
        floors = (floor for name, kind in limits.types.items() if name in used for floor in kind.floors)
        unmet = [floor.metrics for floor in floors if floor.measured_with and floor not in self._floors]
        if limits.from_a_file and unmet:
            why = (
                "one with `measured_with` holds only for a single node's metric, with the default parameters"
            )
            yield f"These floors of the limits file were not applied: {some(unmet, 8)}; {why}."


def _with_a_silent_device(fleet: Fleet) -> set[int]:
    """Return the rows with a device that gave no digest of its results."""
    voters = Counter(node for node, _ in {(one.node, one.part) for one in fleet.votes})
    counts, silent = np.array([voters[node] for node in fleet.nodes]), set[int]()
    for rows in fleet.cohorts.values():
        voted = rows[counts[rows] > 0]
        silent.update(voted[counts[voted] < (usual(counts[voted].tolist()) or 0)].tolist())
    return silent
