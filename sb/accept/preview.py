"""Show what a campaign would run on these nodes, and how long it would take. It only inspects them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

from sb.accept.budget import Budget
from sb.accept.preparation import prepare
from sb.accept.session import readable_topologies, seconds_to_sum_up
from sb.accept.storage import with_storage
from sb.accept.suite import STAGES
from sb.health.peers import hardware_of
from sb.runner.progress import Progress
from sb.runner.session import Run, Settings, named, prepared
from sb.verdict.contract.file import why_unmeasurable
from sb.verdict.contract.measured import hardware_seen
from sb.verdict.load.record import Terms

# Doubts are measured again, and a budget that just fits the first runs has no room for that.
_FOR_REPEATS = 1.5


@dataclass(frozen=True)
class Planned:
    check: str
    stage: str
    nodes: int
    seconds: float
    required: bool


@dataclass(frozen=True)
class Preview:
    checks: list[Planned]
    seconds: float  # if no node is in doubt
    budget: float
    burn_in: float
    unreachable: dict[str, str]  # nodes, and why
    against_the_contract: list[str]


def preview(run: Run, terms: Terms, settings: Settings, progress: Progress) -> Preview:
    """Inspect the nodes, and return the checks that they need. The run's folder is a temporary one."""
    run = with_storage(run, terms.storage)
    preparation = prepare(run, terms, terms)
    for warning in run.plan.config.warnings:
        progress.warn(warning)
    with prepared(
        run, progress, replace(settings, rules=preparation.criteria.rules), is_acceptance=True
    ) as runner:
        progress.note(f"Inspecting {named(run.plan.hosts)}")
        with runner:
            runner.facts()
            surveys, unreachable = dict(runner.recorder.surveys), dict(runner.unreachable())
    topologies = readable_topologies(surveys)
    unreachable = (
        dict.fromkeys(run.plan.nodes.keys() - topologies.keys(), "it could not be read") | unreachable
    )
    nodes = [node for node in run.plan.nodes if node in topologies]
    criteria, contract = preparation.for_nodes(nodes, topologies), preparation.criteria.contract
    burn_in = criteria.burn_in(terms.burn_in)
    budget, planned, burning = Budget(lambda: 0, concurrency=settings.concurrency), [], set[str]()
    hardware = dict(zip(nodes, hardware_of(nodes, topologies), strict=True))
    for check in sorted(preparation.checks, key=lambda check: STAGES.index(check.stage)):
        takers = criteria.required_of(check.requirement, nodes)
        if check.stage == "burn-in":  # A node takes the first that applies to it.
            takers = [node for node in takers if burn_in and node not in burning]
            burning.update(takers)
        elif check.span == "pair":
            alike = Counter(hardware[node] for node in takers)
            takers = [node for node in takers if alike[hardware[node]] > 1]
        if takers:
            seconds = burn_in if check.stage == "burn-in" else budget.cost_of_screening(check, len(takers))
            if check.is_collective and check.span == "group" and len(takers) > 2:
                seconds *= len(takers).bit_length()  # It also runs in groups of each doubling size.
            planned.append(Planned(check.name, check.stage, len(takers), seconds, check.required))
    seconds = sum(one.seconds for one in planned if one.stage != "burn-in")
    problems = []
    if contract:
        entries = {
            one.entry.key for one in preparation.checks if any(one.name == kept.check for kept in planned)
        }
        metrics = [one for one in criteria.measurable if one.name.partition("/")[0] in entries]
        problems += [
            f"on these nodes, {why.partition(': ')[2]}"
            for one in contract.floors
            if (why := why_unmeasurable(one, metrics))
        ]
        problems += dict.fromkeys(
            f"{node}: {seen.finding.reason}"
            for node in nodes
            for seen in hardware_seen(contract.hardware, topologies[node]).values()
            if seen.finding
        )
    enough = 60.0 * math.ceil((_FOR_REPEATS * seconds + seconds_to_sum_up(len(nodes))) / 60)
    return Preview(planned, seconds, enough, burn_in, unreachable, problems)
