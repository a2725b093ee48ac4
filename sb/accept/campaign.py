"""Run the stages in order. A campaign touches no machine and makes no finding: it only chooses jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sb.accept.stages.burn_in import burn
from sb.accept.stages.groups import run_together
from sb.accept.stages.pairs import run_pairs
from sb.accept.stages.single_nodes import first_runs, repeats
from sb.accept.state import Campaign, Steps
from sb.accept.suite import STAGES, Batch, Check


def batches(campaign: Campaign) -> Steps:
    coming = [check for check in campaign.checks if check.stage != "burn-in"]
    for stage in STAGES:
        checks, before = [check for check in campaign.checks if check.stage == stage], campaign.batches
        if stage != "burn-in":
            yield from _stage(campaign, sorted(checks, key=lambda check: -check.finds_per_second), coming)
        elif campaign.burn_in:
            yield from burn(campaign, checks)
        if campaign.batches > before:
            yield Batch(())  # An error between two jobs is in no job's telemetry.
    why = "the campaign was interrupted" if campaign.budget.stopped else "the budget had no time left"
    campaign.invocation.left_out = {
        check.name: why for check in campaign.checks if not campaign.has_time_for(check)
    }
    campaign.invocation.has_ended = True


def _stage(campaign: Campaign, checks: Sequence[Check], coming: list[Check]) -> Steps:
    """Yield one stage's batches. Pairs go before large groups, since they find a faulty node sooner."""
    singles, pairs, groups = (
        [one for one in checks if one.span == span] for span in ("node", "pair", "group")
    )
    for check in singles:
        _admit(campaign, check, coming)
        yield from first_runs(campaign, check)
        coming.remove(check)
    yield from repeats(campaign, singles)
    for check in pairs:
        _admit(campaign, check, coming)
    yield from run_pairs(campaign, pairs, coming)
    coming[:] = [check for check in coming if check not in pairs]
    for check in groups:
        _admit(campaign, check, coming)
        yield from run_together(campaign, check)
        coming.remove(check)


def _admit(campaign: Campaign, check: Check, coming: Sequence[Check]) -> None:
    """Settle whether there is time for the check."""
    remaining = {}
    for one in coming:
        nodes = set(campaign.eligible(one)) - campaign.tried(one)
        is_required = one.required or not nodes.isdisjoint(campaign.record.suspected_by(one.entry.key))
        remaining[one.name] = replace(one, required=is_required), len(nodes)
    if remaining[check.name][1] and not campaign.budget.affords(check, remaining):
        campaign.unaffordable.add(check.name)
