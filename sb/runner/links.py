"""The links of one run share an event loop, the limits on connecting, and the sending of heartbeats."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sb.plan.hosts import Host
from sb.runner.archive import Archive
from sb.runner.link import Link
from sb.runner.process import switching_often
from sb.runner.transport.loop import Loop
from sb.runner.transport.route import Connector
from sb.worker.protocol import BEATS_IN_A_LEASE, Message, WorkerSettings

if TYPE_CHECKING:
    from sb.runner.transport.kubernetes import Pods

_SECONDS_A_TURN = 0.25
_GATHERING_A_NODE, _MOST_GATHERING = 2e-5, 0.05  # seconds
_CHECKS_A_BEAT = 6


class Links:
    """Messages are delivered only within `turn`. Heartbeats also go out between turns."""

    def __init__(self, nodes: int, archive: Archive, lease: float, pods: Pods | None = None) -> None:
        self.loop, self.connector = Loop(min(_GATHERING_A_NODE * nodes, _MOST_GATHERING)), Connector(pods)
        self._archive = archive
        self._links: dict[str, Link] = {}
        self._between_checks = lease / BEATS_IN_A_LEASE / _CHECKS_A_BEAT
        self._lease = lease
        self._checked, self._resumed = time.monotonic(), -math.inf
        self._closed = threading.Event()
        threading.Thread(target=self._beat_between_turns, daemon=True).start()

    @property
    def was_suspended(self) -> bool:
        """Tell whether this process has just paused for so long that workers were right to leave."""
        return self._is_overdue or time.monotonic() - self._resumed < self._lease

    @property
    def _is_overdue(self) -> bool:
        # The last heartbeat may have gone out a whole interval before the pause.
        return time.monotonic() - self._checked > self._lease - self._lease / BEATS_IN_A_LEASE

    def open(self, host: Host, settings: WorkerSettings, deliver: Callable[[Message], None]) -> Link:
        link = Link(host, settings, self._archive, self.connector, self.loop, deliver)
        self._links[host.name] = link
        return link

    def turn(self) -> None:
        """Handle what one node has sent, or wait a moment for that."""
        self.loop.turn(min(_SECONDS_A_TURN, self._between_checks))
        if time.monotonic() - self._checked > self._between_checks:
            self._beat()

    def close(self) -> None:
        self._closed.set()
        for link in self._links.values():
            link.close()
        self.loop.close()

    def _beat(self) -> None:
        if self._is_overdue:
            self._resumed = time.monotonic()
        self._checked = time.monotonic()
        for link in list(self._links.values()):
            link.beat_if_due()

    def _beat_between_turns(self) -> None:
        """Keep the workers waiting while the caller is busy, as with judging or a deploy."""
        while not self._closed.wait(self._between_checks):
            if time.monotonic() - self._checked > 2 * self._between_checks:
                with switching_often():
                    self._beat()
