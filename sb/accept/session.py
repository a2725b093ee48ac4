"""Run a campaign on real nodes: connect, run the batches that it asks for, and write the outcome."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from sb.accept.budget import Budget
from sb.accept.campaign import batches
from sb.accept.health import Health
from sb.accept.outcome import Outcome, conclude, outcome_files
from sb.accept.preparation import prepare
from sb.accept.state import Campaign
from sb.accept.storage import with_storage
from sb.accept.suite import Batch
from sb.health.annotate import stored_topology
from sb.health.checks import Surveyed
from sb.node.topology import Topology
from sb.plan.config import Monitor
from sb.plan.jobs import Job, Plan
from sb.runner.progress import Progress
from sb.runner.runner import Runner
from sb.runner.session import Run, Settings, named, prepared, save_plan
from sb.superbench.results_summary import write_results_summary
from sb.text import counted, duration
from sb.verdict.load.record import Invocation, Record, Terms, save_record
from sb.verdict.settings.criteria import save_criteria

_MOST_ANNOUNCED = 8


def seconds_to_sum_up(nodes: int) -> float:
    """Return the time for ending the jobs, and for the report."""
    return 10 + nodes / 50


def readable_topologies(surveys: dict[str, Surveyed]) -> dict[str, Topology]:
    return {node: one.topology for node, one in surveys.items() if "the node" not in one.topology.unread}


def accept(
    run: Run,
    record: Record,
    given: Terms,
    settings: Settings,
    progress: Progress,
    *,
    seconds: float | None,
    recheck: bool,
    chosen: Collection[str] = (),
) -> Outcome:
    """Run one invocation of `sb accept`.

    `given` has the options of this command line, and `seconds` is the budget, which counts from now. A
    recheck is of the `chosen` nodes, if there are any.
    """
    started = time.monotonic()
    to_sum_up = seconds_to_sum_up(len(run.plan.hosts))
    budget = Budget(time.monotonic, started + (seconds or math.inf) - to_sum_up, settings.concurrency)
    record.update_terms(given)
    run = with_storage(run, record.terms.storage)
    config, folder, preparation = run.plan.config, run.folder, prepare(run, record.terms, given)
    if (contract := preparation.criteria.contract) and contract.burn_seconds > record.terms.burn_in:
        if given.burn_in:
            progress.warn(
                f"--burn-in is shorter than the contract's {contract.burn_in}, which is used instead"
            )
        record.update_terms(Terms(contract.burn_seconds))
    assert preparation.criteria.rules
    # Throttling and counters that rise are half of the evidence, whatever the config says.
    watched = config if config.monitor.enable else replace(config, monitor=Monitor(enable=True))
    for warning in config.warnings:
        progress.warn(warning)
    settings, files = replace(settings, rules=preparation.criteria.rules), outcome_files(run.plan.nodes)
    with prepared(run, progress, settings, is_acceptance=True, files=files) as runner:
        record.invocation = Invocation()
        save_record(folder, record)  # first, since it must know every node of the plan
        save_plan(run, run.plan, [])
        progress.note(f"Inspecting {named(run.plan.hosts)}, into {folder.path}")
        with runner:
            plan, surveys = replace(run.plan, config=watched, facts=runner.facts()), _surveys(run, runner)
            topologies, unreachable = readable_topologies(surveys), runner.unreachable()
            record.begin(
                {node: one for node, one in topologies.items() if node not in unreachable},
                folder,
                recheck=recheck,
                chosen=chosen,
                waivers=preparation.criteria.new_waivers(),
            )
            save_criteria(folder, criteria := preparation.for_nodes(list(plan.nodes), topologies))
            health = Health(folder, record, preparation.criteria.rules)
            health.read(surveys, is_first=True)
            campaign = Campaign(folder, record, preparation.checks, criteria, budget)
            _drive(campaign, plan, runner, health, progress)
        save_plan(run, plan, _jobs_so_far(campaign, plan))
        write_results_summary(folder)
        return conclude(run, record, criteria, time.monotonic() - started, was_stopped=budget.stopped)


def _surveys(run: Run, runner: Runner) -> dict[str, Surveyed]:
    """Return each node's survey. For one that does not answer now, take what an earlier invocation saw."""
    surveys = dict(runner.recorder.surveys)
    for node in run.plan.nodes.keys() - surveys.keys():
        if topology := stored_topology(run.folder, node):
            surveys[node] = Surveyed(topology, is_absent=True)
    return {node: surveys[node] for node in run.plan.nodes if node in surveys}


def _drive(campaign: Campaign, plan: Plan, runner: Runner, health: Health, progress: Progress) -> None:
    budget, invocation, announced, launched = campaign.budget, campaign.invocation, set[str](), 0

    def catch_up() -> None:
        invocation.unreachable, invocation.undeployed = dict(runner.unreachable()), list(runner.undeployed())
        budget.stopped = runner.interruptions > 0
        campaign.update_verdict()

    catch_up()
    for batch in batches(campaign):
        if batch.jobs:
            for node in sorted(campaign.rejected - announced)[:_MOST_ANNOUNCED]:
                worst = next(one for one in campaign.verdict.findings[node] if one.severity == "reject")
                progress.note(f"Rejected {node}, {worst.part}: {worst.reason}")
            announced |= campaign.rejected
            progress.note(_announcement(batch, budget))
            progress.expect(launched := launched + len(batch.jobs))
            deadline = progress.deadline = math.inf if batch.at_once else budget.deadline
            runner.run(plan, _jobs(batch, plan, campaign), deadline=deadline, at_once=batch.at_once)
        else:
            health.read(runner.survey_again(), is_first=False)
        catch_up()


def _announcement(batch: Batch, budget: Budget) -> str:
    check, nodes = batch.jobs[0].check, sum(len(job.nodes) for job in batch.jobs)
    names = " and ".join(dict.fromkeys(job.check.name for job in batch.jobs))
    what, takes = ", ".join(filter(None, [names, batch.purpose])), budget.cost_of(batch)
    left = (
        f"; {duration(budget.seconds_left)} left" if budget.deadline < math.inf and not batch.at_once else ""
    )
    return f"{check.stage.capitalize()}: {what}, on {counted(nodes, 'node')} (about {duration(takes)}{left})"


def _jobs(batch: Batch, plan: Plan, campaign: Campaign) -> list[Job]:
    """Return the batch's jobs."""
    # A round is numbered by the attempts before it, which keeps the summary's names apart.
    groups = defaultdict(list)
    for job in batch.jobs:
        groups[job.check.name].append(job)
    jobs = []
    for requests in groups.values():
        check, nodes = requests[0].check, [request.nodes for request in requests]
        earlier = None if check.span == "node" else len(campaign.ended(check))
        jobs += plan.jobs(check.entry, check.workload, check.mode_index, nodes, earlier)
    return jobs


def _jobs_so_far(campaign: Campaign, plan: Plan) -> Iterator[list[Job]]:
    for check in campaign.checks:
        groups = list(dict.fromkeys(tuple(attempt.nodes) for attempt in campaign.ended(check)))
        yield plan.jobs(
            check.entry, check.workload, check.mode_index, groups, None if check.span == "node" else 0
        )
