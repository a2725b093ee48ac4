"""Every stage works on a `Campaign`.

A stage is a generator: it yields batches, and finds the judge's verdict on them when it continues. It asks
only for what the folder lacks, which is all that resuming takes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import TypeAlias

from sb.accept.budget import Budget
from sb.accept.suite import Batch, Check, JobRequest
from sb.benchmarks.distributed.patterns import Group
from sb.results.folder import RunFolder
from sb.results.records import Attempt, passing_nodes
from sb.verdict.cache import Cache
from sb.verdict.coverage.checks import cohort_of
from sb.verdict.judge import judge
from sb.verdict.load.record import Record
from sb.verdict.load.run import RunReader
from sb.verdict.outcome import Doubts
from sb.verdict.settings.criteria import Criteria

Steps: TypeAlias = Generator[Batch, None, None]


class Campaign:
    def __init__(
        self, folder: RunFolder, record: Record, checks: Sequence[Check], criteria: Criteria, budget: Budget
    ) -> None:
        assert record.invocation
        self.checks, self.criteria, self.budget = checks, criteria, budget
        self.record, self.invocation, self.burn_in = record, record.invocation, record.terms.burn_in
        self.unaffordable: set[str] = set()  # checks that the budget has no room for
        self.batches = 0  # how many it has asked for in this invocation
        self._reader, self._cache = RunReader(folder, criteria.thresholds, criteria.checks, record), Cache()
        self.fleet = self._reader.fleet
        self.update_verdict()

    def update_verdict(self) -> None:
        """Judge the folder again. Call it after each batch, once the invocation says who is unreachable."""
        self._reader.update()
        self.verdict = judge(self.fleet, self.criteria, self._cache)
        self.rejected = {node for node, state in self.verdict.states.items() if state == "reject"}
        self.absent = {*self.invocation.unreachable, *self.verdict.busy}

    def doubts(self, check: Check) -> Doubts:
        return self.verdict.doubts.get(check.name) or Doubts()

    def ended(self, check: Check) -> list[Attempt]:
        return self.fleet.ended(check.name)

    def tried(self, check: Check) -> set[str]:
        return {node for attempt in self.ended(check) for node in attempt.nodes}

    def passing(self, check: Check) -> set[str]:
        return passing_nodes(self.ended(check))

    def unfit(self, check: Check) -> set[str]:
        """Return the nodes that are not to take this check now."""
        unfit = self.verdict.waiting[check.name] | self.absent
        if check.span == "node":
            return unfit
        doubts = self.doubts(check)
        wanted = {*doubts.nodes, *(node for group in doubts.groups for node in group)}
        return unfit | (self.verdict.excluded - wanted)

    def outsiders(self, check: Check) -> set[str]:
        """Return the nodes that are not to take this check with others now."""
        return self.unfit(check).union(self.verdict.apart[check.name])

    def eligible(self, check: Check, unfit: set[str] | None = None) -> list[str]:
        unfit = self.unfit(check) if unfit is None else unfit
        return self.criteria.required_of(
            check.requirement, (node for node in self.fleet.nodes if node not in unfit)
        )

    def cohorts(self, check: Check, nodes: Iterable[str]) -> dict[Hashable, list[str]]:
        """Return the sets of nodes that may take the check together."""
        alike = defaultdict[Hashable, list[str]](list)
        for node in nodes:
            alike[cohort_of(node, check.requirement, self.fleet, self.criteria)].append(node)
        return alike

    def controls(self, check: Check, wanted: Iterable[str], taken: set[str]) -> list[str]:
        """Return a healthy node of each wanted kind, or two if speeds may drift. They stay the same."""
        if not (kinds := self.cohorts(check, wanted)):
            return []
        doubts = self.doubts(check)
        healthy = self.passing(check).difference(
            self.unfit(check), self.rejected, doubts.suspects, doubts.nodes, taken
        )
        # Only a node that was measured before a recheck shows what has changed since.
        oldest_first = sorted(self.fleet.nodes, key=lambda node: self.record.visits[node][-1].since)
        alike = self.cohorts(check, (node for node in oldest_first if node in healthy))
        count = 2 if self.record.beginnings() or doubts.needs_controls else 1
        return [node for kind in kinds for node in alike.get(kind, [])[:count]]

    def has_time_for(self, check: Check) -> bool:
        return check.name not in self.unaffordable and self.budget.seconds_left >= check.seconds

    def measure(
        self, check: Check, groups: Iterable[Group], purpose: str = ""
    ) -> Generator[Batch, None, bool]:
        """Run the check on these groups, and tell whether anything ran. Time or nodes may be lacking."""
        return (yield from self.measure_all([JobRequest(check, group) for group in groups], purpose))

    def measure_all(self, jobs: Iterable[JobRequest], purpose: str) -> Generator[Batch, None, bool]:
        timely = [job for job in jobs if self.has_time_for(job.check)]
        return (yield from self._run(timely, purpose, at_once=False))

    def burn(self, jobs: Sequence[JobRequest], purpose: str = "") -> Generator[Batch, None, bool]:
        """Run the jobs like `measure_all`, but all at once and outside the budget."""
        return not self.budget.stopped and (yield from self._run(jobs, purpose, at_once=True))

    def _run(
        self, jobs: Sequence[JobRequest], purpose: str, *, at_once: bool
    ) -> Generator[Batch, None, bool]:
        reachable = [job for job in jobs if self.absent.isdisjoint(job.nodes)]
        attempts, absent = len(self.fleet.attempts), len(self.absent)
        if reachable:
            self.batches += 1
            yield Batch(reachable, purpose, at_once)
        return len(self.absent) > absent or any(one.has_ended for one in self.fleet.attempts[attempts:])
