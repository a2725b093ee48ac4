"""All nodes under full load at once, in slices: a node that fails drops out, and a campaign can resume."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import median

from sb.accept.ledger import Reading
from sb.accept.singles import conclude
from sb.accept.speeds import LOOKS, Speeds
from sb.accept.state import Campaign, Steps
from sb.accept.suite import Check
from sb.results.findings import Finding

_LONGEST_SLICE = 3600
_DECAY = 0.08  # of its first speed; a healthy GPU loses a few percent as it warms


def slices_of(seconds: float) -> int:
    """At least as many as it takes to confirm a slow one."""
    return max(LOOKS, math.ceil(seconds / _LONGEST_SLICE))


def burn(campaign: Campaign, burns: Sequence[tuple[Check, Sequence[str]]]) -> Steps:
    """`burns` has a check for each kind of node, with its nodes."""
    slices = slices_of(campaign.burn_in)
    burns = [(check.lasting(campaign.burn_in / slices), nodes) for check, nodes in burns]
    for _ in range(slices + 1):
        owing = [(check, _owing(campaign, check, nodes)) for check, nodes in burns]
        if not (yield from campaign.load(owing)):
            break
    for check, nodes in burns:
        conclude(campaign, check, nodes, Speeds(campaign, check, slices))
        campaign.miss(check, _owing(campaign, check, nodes))
        for node, readings in campaign.ledger.by_node(check).items():
            for finding in _decay(readings, campaign.thresholds.gross):
                campaign.docket.charge(node, finding, readings[-1])


def _owing(campaign: Campaign, check: Check, nodes: Sequence[str]) -> list[str]:
    campaign.hear_findings(check)
    readings = campaign.ledger.by_node(check)

    def owes(node: str) -> bool:
        failures = [reading for reading in readings[node] if reading.failed]
        is_out = len(failures) > 1 or any(reading.cause != "unknown" for reading in failures)
        loaded = sum(_seconds_loaded(reading) for reading in readings[node] if not reading.failed)
        return not is_out and node not in campaign.docket.rejected and loaded < 0.999 * campaign.burn_in

    return list(filter(owes, nodes))


def _seconds_loaded(reading: Reading) -> float:
    return max((value.value for value in reading.values if value.name.endswith("/time")), default=math.inf)


def _decay(readings: Sequence[Reading], gross: float) -> Iterator[Finding]:
    """Against the part's own start, which peers that all fade alike would not show."""
    rates: dict[tuple[str, int | None, int | None], list[float]] = {}
    for value in (value for reading in readings if not reading.failed for value in reading.values):
        if "sustained" in value.name and value.value > 0:
            rates.setdefault((value.name, value.slot, value.gpu), []).append(value.value)
    for (name, _, gpu), found in rates.items():
        first, last = found[0], median(found[-2:])
        if len(found) >= LOOKS and max(found[-2:]) < (1 - _DECAY) * first:
            yield Finding(
                "CPU" if gpu is None else f"GPU {gpu}",
                "reject" if max(found[-2:]) < (1 - gross) * first else "warn",
                "decay",
                f"it lost {1 - last / first:.0%} of its speed during the burn-in",
                "Check its cooling and its power supply under full load.",
                last,
                first,
                name,
            )
