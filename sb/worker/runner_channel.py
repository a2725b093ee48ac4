"""The runner channel carries the worker's messages, and tells the worker when to exit."""

from __future__ import annotations

import signal
import time
from collections import deque
from collections.abc import Callable

from sb.node.pods import renew_the_lease
from sb.worker.loop import Loop, Peer
from sb.worker.outbox import Outbox
from sb.worker.processes import ENDING_SIGNALS
from sb.worker.protocol import Checksums, Message, beat_interval, unpacked


class RunnerChannel:
    """All waiting goes through it, so that heartbeats never stop."""

    def __init__(self, lease: float, on_beat: Callable[[], None]) -> None:
        self.loop = Loop()
        self.runner = Peer(self.loop, 0, 1, self._hear, wrap=Checksums().add)
        self.outbox = Outbox(self.runner.send, beat_interval(lease))
        self.inbox: deque[Message] = deque()
        self.leaving = False
        self.dismissed = False  # The runner has all that it needs, so the journal may go.
        self.terminated = False  # by SIGTERM
        self._lease, self._on_beat = lease, on_beat
        self._heard, self._next_beat = time.monotonic(), 0.0
        for number in ENDING_SIGNALS:
            signal.signal(number, self._hear_signal)

    def wait(self, seconds: float) -> None:
        """Wait until something happens, for at most `seconds`."""
        now = time.monotonic()
        if now >= self.outbox.due:
            self.outbox.flush(now)
        if now >= self._next_beat:
            self._on_beat()
            self._next_beat = now + beat_interval(self._lease)
        self.loop.turn(min(seconds, self._next_beat - now, self.outbox.due - now))
        self.leaving |= time.monotonic() - self._heard > self._lease

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (remaining := deadline - time.monotonic()) > 0:
            self.wait(remaining)

    def _hear(self, _: Peer, message: Message | None) -> None:
        self._heard = time.monotonic()
        if message is not None:
            renew_the_lease()
        if message is None or message["type"] == "bye":
            self.leaving = True
            self.dismissed |= message is not None
        elif message["type"] != "beat":
            self.inbox.append(unpacked(message))

    def _hear_signal(self, number: int, _: object) -> None:
        self.leaving = True
        self.terminated |= number == signal.SIGTERM
