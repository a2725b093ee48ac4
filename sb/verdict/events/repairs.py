"""Judge the lines that stay in a kernel log after a repair that needed no reboot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sb.health.checks import Surveyed
from sb.health.kernel_log import KernelRules, judge_log
from sb.node.kernel_log import uptime_of
from sb.results.findings import Finding
from sb.verdict.load.visits import Visit

# These checks find a state that a new cable, transceiver or fan ends.
_STATES = ("link-flap", "nic-temperature", "gpu-temperature")


def log_end(survey: Surveyed) -> float:
    return max(filter(None, map(uptime_of, survey.kernel_log or ())), default=0)


def after_repairs(
    findings: Iterable[Finding], visits: Sequence[Visit], survey: Surveyed, rules: KernelRules
) -> Iterator[Finding]:
    """Yield the findings. An earlier rejection only warns if it may be repaired and is not logged again."""
    for one in findings:
        if one.severity == "reject" and _may_be_repaired(one, visits):
            end = visits[-1].log_end or 0
            lines = (line for line in survey.kernel_log or () if (uptime_of(line) or end + 1) > end)
            since = {(new.part, new.check) for new in judge_log(lines, rules, survey.topology)}
            if (one.part, one.check) not in since:
                reason, action = f"before the recheck: {one.reason}", "Nothing, if that was repaired."
                one = replace(one, severity="warn", reason=reason, action=action)
        yield one


def _may_be_repaired(finding: Finding, visits: Sequence[Visit]) -> bool:
    """Tell whether these lines rejected an earlier visit, for a state or for a part that is now replaced."""
    *earlier, last = visits
    return any(
        finding.check in _STATES
        or (fault.serials and all(last.has_replaced(serial, visit) for serial in fault.serials))
        for visit in earlier
        for old in visit.health
        if old.check == finding.check and not set(old.evidence).isdisjoint(finding.evidence)
        for fault in visit.rejections()
        if (fault.part, fault.check) == (old.part, old.check)
    )
