"""The order of a campaign. It touches no machine: it yields batches, and reads their results."""

from __future__ import annotations

from collections.abc import Sequence

from sb.accept.budget import priority
from sb.accept.burn_in import burn
from sb.accept.fabric import run_pairs
from sb.accept.groups import run_together
from sb.accept.singles import examine
from sb.accept.state import RESUME, Campaign, Steps
from sb.accept.suite import STAGES, Check
from sb.results.findings import Finding

_BY_SPAN = {"node": examine, "pair": run_pairs, "group": run_together}


def batches(campaign: Campaign) -> Steps:
    """Call it with the findings of passive health in the docket."""
    coming = [check for check in campaign.checks if check.stage != "burn-in"]
    for stage in STAGES:
        checks = sorted((one for one in campaign.checks if one.stage == stage), key=_order)
        if stage == "burn-in":
            if campaign.burn_in:
                yield from _burn(campaign, checks)
            continue
        # All of a node's devices are looked at, so that one repair mends all that is wrong with them.
        spared = campaign.docket.rejected.copy() if stage == "device" else None
        for check in checks:
            yield from _take(campaign, check, coming, spared)
            coming.remove(check)
    _close(campaign)


def _order(check: Check) -> tuple[bool, float]:
    """Pairs name a culprit in fewer steps than a large group does."""
    return check.span == "group", priority(check)[1]


def _entrants(campaign: Campaign, check: Check, out: set[str] | None = None) -> list[str]:
    out = campaign.docket.rejected if out is None else out
    return [name for name, node in campaign.nodes.items() if name not in out and check.applies_to(node)]


def _take(campaign: Campaign, check: Check, coming: Sequence[Check], out: set[str] | None) -> Steps:
    nodes = _entrants(campaign, check, out)
    if check.span != "node":
        campaign.miss(check, campaign.docket.benched.intersection(nodes), "its network is in doubt")
        nodes = [node for node in nodes if node not in campaign.docket.benched]
    if not nodes:
        return
    remaining = {one.name: (one, _untested(campaign, one)) for one in coming}
    # Without the time to measure, what an earlier sitting measured is still judged.
    campaign.is_idle = remaining[check.name][1] > 0 and not campaign.budget.affords(check, remaining)
    yield from _BY_SPAN[check.span](campaign, check, nodes)
    campaign.is_idle = False


def _untested(campaign: Campaign, check: Check) -> int:
    tested = {node for reading in campaign.ledger.of(check) for node in reading.nodes}
    return len(set(_entrants(campaign, check)) - tested - campaign.ledger.lost.keys())


def _burn(campaign: Campaign, checks: Sequence[Check]) -> Steps:
    """Its time comes on top of the budget."""
    started, taken, burns = campaign.budget.clock(), set[str](), []
    for check in checks:
        nodes = [node for node in _entrants(campaign, check) if node not in taken]
        taken.update(nodes)
        burns += [(check, nodes)] if nodes else []
    yield from burn(campaign, burns)
    campaign.budget.deadline += campaign.budget.clock() - started


def _close(campaign: Campaign) -> None:
    docket = campaign.docket
    for name, node in campaign.nodes.items():
        if name in docket.rejected:
            continue
        required = [one for one in campaign.checks if one.required and one.applies_to(node)]
        if name in campaign.ledger.lost and name not in campaign.passed_before:
            reason = campaign.ledger.lost[name]
            docket.charge(name, Finding("node", "incomplete", "unreachable", reason, RESUME))
        elif any(finding.severity == "incomplete" for finding in docket.findings[name]):
            continue
        elif not any(check.stage != "burn-in" for check in required):
            reason, action = "no required check applies to its hardware", "Give the config an entry for it."
            docket.charge(name, Finding("node", "incomplete", "missing", reason, action))
        elif name not in docket.judged:
            reason = "it has no peers or limits, so its overall level could not be judged"
            action = "Give --limits, or test it beside like nodes."
            docket.charge(name, Finding("node", "warn", "unjudged", reason, action))
    for why in dict.fromkeys(docket.left_out.values()):
        names = ", ".join(name for name, reason in docket.left_out.items() if reason == why)
        docket.note(f"Left out, on some nodes or all: {names} ({why}).")
