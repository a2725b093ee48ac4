"""Run the checks that each node takes by itself."""

from __future__ import annotations

from collections.abc import Sequence

from sb.accept.state import Campaign, Steps
from sb.accept.suite import Check, JobRequest


def first_runs(campaign: Campaign, check: Check) -> Steps:
    tried = campaign.tried(check)
    nodes = [node for node in campaign.eligible(check) if node not in tried]
    # Without a control, a cooler day would pass for a repair.
    rechecked = sorted(campaign.record.suspected_by(check.entry.key).intersection(nodes))
    yield from campaign.measure(
        check, [(node,) for node in (*nodes, *campaign.controls(check, rechecked, set()))]
    )


def repeats(campaign: Campaign, checks: Sequence[Check]) -> Steps:
    """Measure again what the judge is unsure of. Different nodes may take different checks at once."""
    for _ in range(2 * campaign.criteria.thresholds.repeats.most * len(checks)):
        if not (
            yield from campaign.measure_all(
                next_repeats(campaign, [one for one in checks if campaign.has_time_for(one)], set()),
                "confirming",
            )
        ):
            break


def next_repeats(campaign: Campaign, checks: Sequence[Check], unfit: set[str]) -> list[JobRequest]:
    taken, wanted = set(unfit), []
    for check in checks:
        doubts, barred = campaign.doubts(check), campaign.unfit(check)
        nodes = [
            node
            for node in dict.fromkeys([*doubts.nodes, *(one[0] for one in doubts.groups)])
            if node not in taken and node not in barred
        ]
        taken.update(nodes)
        wanted.append((check, nodes))
    for check, nodes in wanted:
        nodes += campaign.controls(check, nodes, taken) if nodes else []
        taken.update(nodes)
    return [JobRequest(check, (node,)) for check, nodes in wanted for node in nodes]
