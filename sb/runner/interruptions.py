"""Record when the connection to a node is lost, and whether the node has rebooted when it returns."""

from __future__ import annotations

from functools import cached_property

from sb.results.findings import CONTACT, REBOOT, Event, Finding
from sb.results.folder import RunFolder, log_name, node_folder, trace_name
from sb.results.records import UNMEASURED, label_of, now

_CHECK_THE_NETWORK = "Check its management network, and its kernel log for a stall."
_CHECK_THE_POWER = "Read its previous boot's kernel log and its BMC's event log; check its power and cooling."


class Interruptions:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def lost(self, node: str, job: str, attempt: int, reason: str, *, is_our_fault: bool = False) -> None:
        if node not in self._open:
            reason = f"contact was lost {_during(job)}: {reason}"
            finding = Finding("node", "warn", CONTACT, reason, _CHECK_THE_NETWORK)
            self._open[node] = Event(job, attempt, node, finding, now())
            self._folder.add_events([self._open[node]])
            if is_our_fault:
                self.excuse(node, "sb was suspended for too long")

    def excuse(self, node: str, reason: str) -> None:
        if loss := self._open.get(node):
            finding = Finding("node", "info", CONTACT, f"{reason} {_during(loss.job)}", "Nothing.")
            self._folder.add_events([Event(loss.job, loss.attempt, node, finding, loss.time)])

    def back(self, node: str, *, rebooted: bool) -> None:
        loss = self._open.pop(node, None)
        if rebooted and loss:
            finding = Finding("node", "warn", REBOOT, f"it rebooted {_during(loss.job)}", _CHECK_THE_POWER)
            self._folder.add_events([Event(loss.job, loss.attempt, node, finding, loss.time)])
        elif rebooted and self._was_left_running(node):
            reason = "it rebooted after sb had left a job running on it"
            self._folder.add_findings(
                "", 0, node, [Finding("node", "warn", REBOOT, reason, _CHECK_THE_POWER)]
            )
        elif rebooted:
            finding = Finding("node", "info", REBOOT, "it rebooted while sb was not running", "Nothing.")
            self._folder.add_findings("", 0, node, [finding])

    def _was_left_running(self, node: str) -> bool:
        """Tell whether a job never ended: it has a log or a trace, but no line in jobs.jsonl."""
        paths = (self._folder.path / node_folder(node)).glob("*/*.*.*")
        return any(
            path.relative_to(self._folder.path).as_posix() not in self._of_ended_jobs for path in paths
        )

    @cached_property
    def _of_ended_jobs(self) -> set[str]:
        jobs = ((node, one.job, one.attempt) for one in self._folder.attempts() for node in one.nodes)
        return {name(*job) for job in jobs for name in (log_name, trace_name)}

    @cached_property
    def _open(self) -> dict[str, Event]:
        """Return the losses from which a node has not come back, also those of earlier invocations."""
        last = {event.node: event for event in self._folder.events() if event.is_interruption}
        losses = {node: event for node, event in last.items() if event.finding.check == CONTACT}
        for attempt in self._folder.attempts() if losses else ():
            for node in losses.keys() & attempt.nodes if attempt.status not in UNMEASURED else ():
                loss = losses[node]
                if attempt.started > str(loss.time) or (attempt.job, attempt.attempt) == (
                    loss.job,
                    loss.attempt,
                ):
                    del losses[node]
        return losses


def _during(job: str) -> str:
    return f"during {label_of(job)}" if job else "while it was idle"
