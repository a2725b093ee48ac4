"""Judge reboots and losses of contact. One that many nodes share blames none of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from sb.results.findings import CONTACT, REBOOT, Event, Finding, without_explained_losses
from sb.results.records import label_of
from sb.text import counted, natural_key, some
from sb.verdict.settings.thresholds import Outage


@dataclass
class Interrupted:
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    shared: list[tuple[list[str], Finding]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    died: dict[str, str] = field(default_factory=dict)  # when each node last died under load


def judge_interruptions(events: Iterable[Event], nodes: int, outage: Outage) -> Interrupted:
    interruptions = without_explained_losses([event for event in events if event.is_interruption])
    reboots = [event for event in interruptions if event.finding.check == REBOOT]
    harmless = [event for event in interruptions if event.finding.severity == "info"]
    losses = [one for one in interruptions if one.is_loss_of_contact]
    result = Interrupted([(one.node, one.finding) for one in harmless])
    deaths: dict[str, list[Event]] = defaultdict(list)
    for kind in (losses, [event for event in reboots if event.finding.severity != "info"]):
        for together in _at_once(kind, outage.seconds):
            names = sorted({event.node for event in together}, key=natural_key)
            if len(names) >= min(outage.nodes, max(2, nodes)):
                _add_outage(result, names, together[0])
                continue
            for event in together:
                if event.finding.check == REBOOT and event.job:
                    deaths[event.node].append(event)
                else:
                    result.findings.append((event.node, event.finding))
    for node, own in deaths.items():
        result.findings.append((node, _death(own)))
        result.died[node] = str(own[-1].time)
    return result


def _at_once(events: Sequence[Event], seconds: float) -> Iterator[list[Event]]:
    together: list[Event] = []
    for event in sorted(events, key=_time):
        if together and (_time(event) - _time(together[0])).total_seconds() > seconds:
            yield together
            together = []
        together.append(event)
    if together:
        yield together


def _add_outage(result: Interrupted, names: list[str], first: Event) -> None:
    who, when = f"{counted(len(names), 'node')} ({some(names)})", f"{_time(first):%Y-%m-%d %H:%M} UTC"
    if first.finding.check == CONTACT:
        result.notes.append(f"Contact with {who} was lost at once, at {when}; none of them is blamed for it.")
    else:
        action = "No node is at fault: check the power and the cooling that they share."
        finding = Finding(f"outage of {when}", "warn", REBOOT, f"{who} rebooted at once", action)
        result.shared.append((names, finding))


def _death(deaths: Sequence[Event]) -> Finding:
    evidence = [f"{_time(event):%Y-%m-%d %H:%M:%S} UTC: {event.finding.reason}" for event in deaths]
    if len(deaths) == 1:
        return replace(deaths[0].finding, evidence=evidence)
    jobs = some(dict.fromkeys(label_of(event.job) for event in deaths))
    reason = f"it died under load {len(deaths)} times, during {jobs}"
    return replace(deaths[0].finding, severity="reject", reason=reason, value=len(deaths), evidence=evidence)


def _time(event: Event) -> datetime:
    return datetime.fromisoformat(str(event.time))
