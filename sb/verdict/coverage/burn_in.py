"""Count how long each node was burned in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from sb.results.findings import Finding
from sb.results.records import Attempt
from sb.text import duration
from sb.verdict.load.fleet import Fleet
from sb.verdict.noise.failures import failures_to_blame
from sb.verdict.outcome import RECHECK, RESUME
from sb.verdict.settings.criteria import Criteria

NEARLY_ALL = 0.999  # The slices add up to the whole only within rounding.


def _slices(fleet: Fleet, criteria: Criteria) -> Iterator[tuple[int, Attempt]]:
    for check in (check for check in criteria.checks if check.stage == "burn-in"):
        yield from ((place, fleet.attempts[place]) for place in fleet.of_checks.get(check.name, ()))


def seconds_burned_in(
    fleet: Fleet, criteria: Criteria, asked: float, died: Mapping[str, str]
) -> dict[str, float]:
    """Return each node's seconds under load since it last died, up to the time that was asked for."""
    burned_in: dict[str, float] = defaultdict(float)
    for place, one in _slices(fleet, criteria):
        if one.status == "ok" and place in fleet.loads and one.started >= died.get(one.nodes[0], ""):
            burned_in[one.nodes[0]] += fleet.loads[place].seconds
    return {node: asked if seconds >= NEARLY_ALL * asked else seconds for node, seconds in burned_in.items()}


def with_a_failed_slice(fleet: Fleet, criteria: Criteria) -> set[str]:
    return {one.nodes[0] for _, one in _slices(fleet, criteria) if one.failed}


def dropped_out(fleet: Fleet, criteria: Criteria) -> set[str]:
    """Return the nodes that get no more slices. Failures that chance may explain are tried again."""
    causes, checks = defaultdict(list), {check.name: check for check in criteria.checks}
    for place, one in _slices(fleet, criteria):
        if one.has_ended and (one.status != "ok" or place not in fleet.loads):
            causes[one.nodes[0], one.label].append(one.cause)
    most = {
        name: failures_to_blame(fleet.ended(name), checks[name], criteria.thresholds)
        for name in {name for _, name in causes}
    }
    return {node for (node, name), own in causes.items() if {*own} != {"unknown"} or len(own) >= most[name]}


def unburned(
    node: str, criteria: Criteria, burned_in: float, asked: float, *, has_dropped_out: bool
) -> Finding:
    reason = f"it was burned in for {duration(burned_in)} of the {duration(asked)} that were asked for"
    action = RECHECK if has_dropped_out else RESUME
    if not any(check.stage == "burn-in" and criteria.required_of(check, [node]) for check in criteria.checks):
        action = "Add a burn-in for its hardware to the config."
    return Finding("node", "incomplete", "left-out", reason, action)


def depth_of(burned_in: Mapping[str, float], asked: float, left: list[str]) -> str:
    """Return how deeply the remaining nodes were tested, as the end of "The nodes were ..."."""
    burned = sum(burned_in.get(node, 0) >= asked > 0 for node in left)
    if not burned:
        return "screened, not burned in"
    who = "" if burned == len(left) else f"only {burned:,} of {len(left):,} "
    return f"screened, and {who}burned in for {duration(asked)}"
