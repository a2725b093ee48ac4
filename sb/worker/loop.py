"""The worker's event loop has one thread, so that forking is safe, and never blocks on a peer."""

from __future__ import annotations

import json
import os
import selectors
import signal
from collections.abc import Callable

from sb.worker.protocol import Lines, Message, encode

_CHUNK = 1 << 16


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()  # unlike epoll, it has no descriptor for a fork to share
        self._unsent: set[Peer] = set()
        wake, ring = os.pipe()
        os.set_blocking(ring, False)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.watch(wake, lambda: os.read(wake, _CHUNK))

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def flush_later(self, peer: Peer) -> None:
        self._unsent.add(peer)

    def turn(self, timeout: float) -> None:
        """Send what is pending, wait for input or a signal, and handle it."""
        self._unsent = {peer for peer in self._unsent if not peer.flush()}
        for key, _ in self._selector.select(min(timeout, 0.01) if self._unsent else timeout):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have closed it
                key.data()


class Source:
    """It reads a descriptor as data arrives. `on_data` gets b"" at the end."""

    def __init__(self, loop: Loop, descriptor: int, on_data: Callable[[bytes], None]) -> None:
        self.open = True
        self._loop, self._descriptor, self._on_data = loop, descriptor, on_data
        os.set_blocking(descriptor, False)
        loop.watch(descriptor, self._read)

    def close(self) -> None:
        """Handle what has already been written, then let go."""
        for _ in range(256):
            if not (self.open and self._read()):
                break
        if self.open:
            self._end()

    def _read(self) -> bool:
        try:
            data = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._on_data(data)
        else:
            self._end()
        return bool(data)

    def _end(self) -> None:
        self.open = False
        self._loop.forget(self._descriptor)
        os.close(self._descriptor)
        self._on_data(b"")


class Peer:
    """It sends and receives messages. `on_message` gets None when the other end has gone."""

    def __init__(
        self,
        loop: Loop,
        incoming: int,
        outgoing: int,
        on_message: Callable[[Peer, Message | None], None],
        *,
        wrap: Callable[[bytes], bytes] = bytes,
        unwrap: Callable[[bytes], bytes | None] = bytes,
    ) -> None:
        self._wrap, self._unwrap = wrap, unwrap
        self._loop, self._outgoing, self._on_message = loop, outgoing, on_message
        self._lines, self._pending = Lines(), bytearray()
        os.set_blocking(outgoing, False)
        self.source = Source(loop, incoming, self._receive)

    def send(self, message: Message) -> None:
        self._pending += self._wrap(encode(message))
        self._loop.flush_later(self)

    def flush(self) -> bool:
        """Send what can be sent. Return True once nothing is left, or the other end has gone."""
        try:
            while self._pending and self.source.open:
                del self._pending[: os.write(self._outgoing, self._pending)]
        except BlockingIOError:
            return False
        except OSError:
            pass
        self._pending.clear()
        return True

    def _receive(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if message := self._unwrap(line):
                self._on_message(self, json.loads(message))
        if not data:
            self._on_message(self, None)
