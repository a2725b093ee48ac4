"""Load all nodes at once, in slices of time, so that a failed node drops out and a campaign can resume."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sb.accept.stages.single_nodes import next_repeats
from sb.accept.state import Campaign, Steps
from sb.accept.suite import Check, JobRequest
from sb.verdict.coverage.burn_in import dropped_out

_LONGEST_SLICE = 3600
_LONGEST_REPEAT = 600  # A GPU reaches its full heat within minutes.


def burn(campaign: Campaign, checks: Sequence[Check]) -> Steps:
    """Burn each node in with the first check that applies to it. The time comes on top of the budget."""
    started, repeats = campaign.budget.clock(), campaign.criteria.thresholds.repeats
    slices = max(repeats.least, math.ceil(campaign.burn_in / _LONGEST_SLICE))
    seconds = campaign.burn_in / slices
    for _ in range(2 * slices + 1):  # A node that dies in its last slice begins again.
        if not (
            yield from campaign.burn(_next_slice(campaign, [check.lasting(seconds) for check in checks]))
        ):
            break
    shorter = [check.lasting(min(seconds, _LONGEST_REPEAT)) for check in checks]
    for _ in range(repeats.most):
        unfit = campaign.rejected | dropped_out(campaign.fleet, campaign.criteria)
        if not (yield from campaign.burn(next_repeats(campaign, shorter, unfit), "confirming")):
            break
    campaign.budget.deadline += campaign.budget.clock() - started


def _next_slice(campaign: Campaign, checks: Sequence[Check]) -> list[JobRequest]:
    assert campaign.verdict.acceptance
    done = {
        node
        for node, burned_in in campaign.verdict.acceptance.burned_in.items()
        if burned_in >= campaign.burn_in
    }
    taken, jobs = campaign.rejected | done | dropped_out(campaign.fleet, campaign.criteria), []
    for check in checks:
        taken.update(nodes := campaign.eligible(check, taken))
        doubted = [node for node in nodes if node in campaign.doubts(check).nodes]
        nodes += campaign.controls(check, doubted, set(nodes))  # In a recheck, no peer is in the slice.
        jobs += [JobRequest(check, (node,)) for node in nodes]
    return jobs
