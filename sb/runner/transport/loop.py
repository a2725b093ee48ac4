"""The runner's event loop lets one thread serve every node."""

from __future__ import annotations

import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

Callback = Callable[[], object]

_SECONDS_TO_RETRY = 0.005


class Loop:
    """Callbacks run in `turn`, one at a time, and must not block."""

    def __init__(self, gathering: float = 0) -> None:
        """An idle loop lets events gather for `gathering` seconds, since waking costs more than most do."""
        self._gathering = gathering
        self._selector = selectors.DefaultSelector()
        self._soon: deque[Callback] = deque()
        self._due: deque[Callback] = deque()
        self._retries: set[Callback] = set()
        self._polled = self._retried = time.monotonic()
        self._is_asleep = False
        self._woken, self._waker = socket.socketpair()
        self.watch(self._woken.fileno(), lambda: self._woken.recv(4096))

    @property
    def lag(self) -> float:
        """Return for how long the callbacks that are due have waited."""
        return time.monotonic() - self._polled if self._due else 0

    def watch(self, descriptor: int, on_readable: Callback) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def call_soon(self, callback: Callback) -> None:
        """Any thread may call this, and so may a signal handler."""
        self._soon.append(callback)
        if self._is_asleep:
            self._is_asleep = False
            with suppress(OSError):  # The loop is closed.
                self._waker.send(b".")

    def retry(self, callback: Callback) -> None:
        """Call it once, in a few milliseconds. Any thread may ask for this."""
        self._retries.add(callback)

    def turn(self, timeout: float) -> None:
        """Run one callback, if any is due within `timeout`."""
        if not self._due:
            self._poll(0)
        if not self._due:
            time.sleep(self._gathering)
            self._poll(min(timeout, _SECONDS_TO_RETRY) if self._retries else timeout)
        if self._due:
            self._due.popleft()()

    def close(self) -> None:
        self._selector.close()
        self._waker.close()
        self._woken.close()

    def _poll(self, timeout: float) -> None:
        self._is_asleep = timeout > 0
        self._due.extend(key.data for key, _ in self._selector.select(0 if self._soon else timeout))
        self._is_asleep, self._polled = False, time.monotonic()
        self._due.extend(self._soon.popleft() for _ in range(len(self._soon)))
        if self._polled - self._retried >= _SECONDS_TO_RETRY:
            self._retried = self._polled
            self._due.extend(self._retries.pop() for _ in range(len(self._retries)))
