"""Judge the lines that stay in a kernel log after a repair that needed no reboot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sb.health.checks import Surveyed
from sb.health.identity import Device, parts_among
from sb.health.kernel_log import KernelRules, judge_log
from sb.node.kernel_log import uptime_of
from sb.results.findings import Finding
from sb.verdict.load.fitted_parts import first_seen, replacements
from sb.verdict.load.visits import Visit

# These checks find a state that a new cable, transceiver or fan ends.
_STATES = ("link-flap", "nic-temperature", "gpu-temperature")


def note_log_end(visit: Visit, survey: Surveyed) -> None:
    end = max(filter(None, map(uptime_of, survey.kernel_log or ())), default=0.0)
    visit.log_ends = (visit.log_ends[0] if visit.log_ends else end, end)


def after_repairs(
    findings: Iterable[Finding], visits: Sequence[Visit], survey: Surveyed, rules: KernelRules
) -> Iterator[Finding]:
    """Yield the findings, less severe where they rest on lines that a repair may have outdated."""
    last, boot_id = visits[-1], survey.topology.platform.boot_id
    in_this_boot = {at: one for at, one in enumerate(visits[:-1]) if boot_id and one.boot_id == boot_id}

    def is_logged_after(finding: Finding, stamp: float) -> bool:
        lines = (line for line in survey.kernel_log or () if (uptime_of(line) or math.inf) > stamp)
        again = (one for one in judge_log(lines, rules, survey.topology) if one.severity == "reject")
        return any((one.part, one.check) == (finding.part, finding.check) for one in again)

    def judged(one: Finding, arrival: float) -> Finding:
        if one.check in _STATES:
            faults = (fault for visit in in_this_boot.values() for fault in visit.rejections())
            was_known = any((fault.part, fault.check) == (one.part, one.check) for fault in faults)
            return _outdated(one) if was_known and not is_logged_after(one, arrival) else one
        for number, new, old in sorted(_new_parts(visits), key=lambda found: -found[0]):
            before, after = in_this_boot.get(number - 1), visits[number]
            if before and before.log_ends and after.log_ends and parts_among(one, [new, old]):
                if is_logged_after(one, after.log_ends[0]):
                    return one
                is_unclear = parts_among(one, [new]) and is_logged_after(one, before.log_ends[1])
                return _of_either_part(one) if is_unclear else _outdated(one)
        return one

    for one in findings:
        is_in_doubt = in_this_boot and one.evidence and one.severity == "reject"
        yield judged(one, last.log_ends[0]) if is_in_doubt and last.log_ends else one


def _new_parts(visits: Sequence[Visit]) -> Iterator[tuple[int, Device, Device]]:
    """Yield each with its visit and its predecessor. One that never showed a serial is known by its place."""
    yield from ((one.visit, one.new, one.old) for one in replacements(visits))
    for number, visit in enumerate(visits[1:], 1):
        yield from ((number, part, part) for part in first_seen(visits[:number], visit))


def _outdated(finding: Finding) -> Finding:
    reason, action = f"before the recheck: {finding.reason}", "Nothing, if that was repaired."
    return replace(finding, severity="warn", reason=reason, action=action)


def _of_either_part(finding: Finding) -> Finding:
    reason = f"it, or the part that it replaced, logged this since the last visit: {finding.reason}"
    action = "See in the kernel log which one did. If it was the old one, reboot and recheck."
    return replace(finding, severity="incomplete", reason=reason, action=action)
