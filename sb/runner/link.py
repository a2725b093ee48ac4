"""A link is one connection to a node's worker. Nothing that a node does can block the runner."""

from __future__ import annotations

import inspect
import json
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from sb.node import trust
from sb.plan.hosts import Host
from sb.results.typed import decode
from sb.runner import bootstrap
from sb.runner.archive import Archive
from sb.runner.transport.channel import Channel, Gone, TakenAway, Unreachable
from sb.runner.transport.loop import Loop
from sb.runner.transport.route import Connector, Route
from sb.text import last_lines
from sb.worker.protocol import BEATS_IN_A_LEASE, Checksums, Damaged, Lines, Message, WorkerSettings, encode

_SECONDS_TO_START = 90.0
_BOOTSTRAP = inspect.getsource(trust) + inspect.getsource(bootstrap)
_BEAT = encode({"type": "beat"})


class Link:
    """It delivers the worker's messages, its own `note` messages, and finally one `lost`.

    Connecting blocks, so it has a thread. All reading and delivering happens in the loop.
    """

    def __init__(
        self,
        host: Host,
        settings: WorkerSettings,
        archive: Archive,
        connector: Connector,
        loop: Loop,
        deliver: Callable[[Message], None],
    ) -> None:
        self._host, self._settings, self._archive = host, settings, archive
        self._loop, self._deliver = loop, deliver
        self._channel: Channel | None = None
        self._image: Message | None = None
        self._closed = False
        self.reached = False  # A worker has started on the node.
        self._booted = threading.Event()  # The worker has started, or never will.
        self._lines, self._checksums = Lines(), Checksums()
        self._said: deque[str] = deque(maxlen=30)  # other output, such as banners and errors
        self._heard: float | None = None  # None while it waits for its turn to connect
        self._asked = 0.0
        self._clock_offset: float | None = None
        self._unsent: deque[memoryview] = deque()
        self._sending = threading.Lock()  # Heartbeats may come from another thread.
        self._sent = time.monotonic()
        threading.Thread(target=self._connect, args=[connector], daemon=True).start()

    def send(self, message: Message) -> None:
        self.send_line(encode(message))

    def send_line(self, line: bytes) -> None:
        self._unsent.append(memoryview(line))
        self._sent = time.monotonic()
        self._flush()

    def beat_if_due(self) -> None:
        if self._unsent:
            self._flush()
        elif self.reached and time.monotonic() - self._sent >= self._settings.lease / BEATS_IN_A_LEASE:
            self.send_line(_BEAT)

    @property
    def silence(self) -> float:
        return time.monotonic() - heard if (heard := self._heard) is not None else 0

    def overdue(self) -> float | None:
        """Return the time limit if the node has been silent for longer than that."""
        patience = self._settings.lease if self.reached else _SECONDS_TO_START
        return patience if self.silence > patience else None

    def forgive_silence(self, seconds: float) -> None:
        if (heard := self._heard) is not None:
            self._heard = min(heard + seconds, time.monotonic())

    def close(self) -> None:
        with self._sending:
            channel, self._channel, self._closed = self._channel, None, True
        self._booted.set()
        if channel:
            channel.close()

    def _connect(self, connector: Connector) -> None:
        try:
            route = Route(self._host, connector)
            with route.turn():
                if self._closed:
                    return
                self._heard = time.monotonic()
                channel, self._image = route.open(), route.image
                with self._sending:
                    self._channel = None if self._closed else channel
                if self._closed:
                    channel.close()
                    return
                self._loop.call_soon(self._boot)
                self._booted.wait()
                if not (self.reached or self._closed):
                    raise route.explain(channel.exit_status(), list(self._said))
        except Exception as error:  # An unexpected error must affect only this node.
            self._loop.call_soon(partial(self._lose, error))

    def _boot(self) -> None:
        if self._channel:
            self._asked = time.time()
            self._channel.watch(self._loop, self._receive)
            self.send_line(self._program(sudo=self._host.sudo))

    def _lose(self, error: Exception) -> None:
        if self._closed:
            return
        self.close()
        known = error if isinstance(error, Unreachable) else Unreachable(f"{type(error).__name__}: {error}")
        lost = {"type": "lost", "reason": str(known), "cause": known.cause}
        self._deliver(
            {**lost, "may_return": not isinstance(known, Gone), "taken_away": isinstance(known, TakenAway)}
        )

    def _receive(self, data: bytes) -> None:
        self._heard = time.monotonic()
        if not data:
            self._end()
            return
        try:
            lines = self._lines.feed(data)
        except ValueError as error:
            self._lose(error)
            return
        for line in filter(None, lines):
            if self._closed:
                return
            self._relay(line) if self.reached else self._answer(line)

    def _end(self) -> None:
        if not Checksums.marks(self._lines.partial):
            self._remember(self._lines.partial)
        if self.reached:
            last_words = f" ({self._said[-1]})" if self._said else ""
            self._lose(Unreachable(f"the connection was lost{last_words}"))
        self._booted.set()

    def _remember(self, line: bytes) -> None:
        self._said.extend(last_lines(line.decode(errors="replace"), 1))

    def _answer(self, line: bytes) -> None:
        """Answer a line of the bootstrap."""
        text = line.decode(errors="replace")
        asked = text.removeprefix(bootstrap.MARK) if text.startswith(bootstrap.MARK) else ""
        word, _, python = asked.partition(" ")
        if word == "ready":
            self._said.clear()
            self.reached = True
            self._booted.set()
        elif word == "archive":
            zipped = self._archive.zipped_for(python)
            self.send_line(b"%d\n" % len(zipped))
            self.send_line(zipped)
        elif word == "again":
            self.send_line(self._program(sudo=False))
        elif word == "password-then-again":
            self.send_line(f"{self._host.sudo_password}\n".encode() + self._program(sudo=False))
        elif word == "no-root":
            self._deliver({"type": "note", "text": "sudo is missing or refuses, so it runs without root"})
        else:
            self._remember(line)

    def _program(self, *, sudo: bool) -> bytes:
        archive = self._archive
        settings = {
            "sudo": sudo,
            "sudo_password": self._host.sudo_password if sudo else None,
            "digest": archive.digest,
            "names": list(archive.files),
            "worker": vars(self._settings),
        }
        source = f"{_BOOTSTRAP}\nboot(json.loads({json.dumps(settings)!r}))\n"
        return json.dumps(source).encode() + b"\n"

    def _relay(self, line: bytes) -> None:
        assert self._channel
        try:
            if (text := self._checksums.remove(line)) is None:
                self._remember(line)
                return
            message = decode(dict, text)
            kind = message["type"]
            if kind == "beat" and self._clock_offset is None:
                # It read its clock between our asking and now; only what lies outside that span is skew.
                self._clock_offset = message["time"] - min(max(message["time"], self._asked), time.time())
        except Damaged as damage:  # A new worker replays what this one has finished.
            self._lose(Unreachable(str(damage)))
            return
        except (ValueError, TypeError, KeyError, RecursionError):
            self._lose(Gone("its worker sent an invalid message"))
            return
        if kind == "hello":
            message |= {"image": self._image} if self._image else {}
            message |= {"transport": self._channel.transport, "clock_offset": self._clock_offset or 0}
        if kind != "beat":
            self._deliver(message)

    def _flush(self) -> None:
        with self._sending:
            try:
                while self._unsent and self._channel and (count := self._channel.write(self._unsent[0])):
                    self._unsent[0] = self._unsent[0][count:]
                    if not self._unsent[0]:
                        self._unsent.popleft()
            except OSError:  # The receiving side reports the loss.
                self._unsent.clear()
            if self._closed:
                self._unsent.clear()
            elif self._unsent:
                self._loop.retry(self._flush)
