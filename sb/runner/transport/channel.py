"""A channel is a byte stream to a node's Python. A transport is a way to open one."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from sb.results.records import Cause
from sb.runner.transport.loop import Loop

CHUNK = 1 << 16


class Unreachable(Exception):
    def __init__(self, reason: str, cause: Cause = "unknown") -> None:
        super().__init__(reason)
        self.cause = cause


class Gone(Unreachable):
    """Reconnecting cannot help."""


class TakenAway(Gone):
    """Someone ended the worker on purpose, which says nothing of its node."""


class Channel(Protocol):
    """Only `exit_status` may block."""

    transport: str

    def watch(self, loop: Loop, on_data: Callable[[bytes], None]) -> None:
        """Have the loop pass on what arrives on standard output and error, and b"" at the end."""

    def write(self, data: memoryview) -> int:
        """Send as many bytes as there is room for, and return their number."""

    def exit_status(self) -> int | None:
        """Return the exit status, if the stream has ended and it is known."""

    def close(self) -> None: ...


class DescriptorChannel:
    """It reads and writes descriptors. Its subclass owns them."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._loop: Loop | None = None
        os.set_blocking(outgoing, False)

    def watch(self, loop: Loop, on_data: Callable[[bytes], None]) -> None:
        def read() -> None:
            if self._loop:  # It may have been closed since the loop found it readable.
                try:
                    data = os.read(self._incoming, CHUNK)
                except OSError:
                    data = b""
                if not data:
                    self._forget()
                on_data(data)

        self._loop = loop
        loop.watch(self._incoming, read)

    def write(self, data: memoryview) -> int:
        try:
            return os.write(self._outgoing, data)
        except BlockingIOError:
            return 0

    def _forget(self) -> None:
        if self._loop:
            self._loop.forget(self._incoming)
            self._loop = None


class ProcessChannel(DescriptorChannel):
    def __init__(
        self,
        transport: str,
        arguments: Sequence[str],
        env: Mapping[str, str] | None = None,
        cleanup: ExitStack | None = None,
    ) -> None:
        self.transport = transport
        self._cleanup = cleanup or ExitStack()
        try:
            # In a session of its own, it gets no Ctrl-C before the runner has ended the work, and has no
            # terminal to ask questions on.
            self._process = subprocess.Popen(
                arguments,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._cleanup.close()
            raise Unreachable(f"cannot start {arguments[0]}: {error.strerror}", "setup") from None
        assert self._process.stdout
        assert self._process.stdin
        for stream in (self._process.stdout, self._process.stdin):
            self._cleanup.enter_context(stream)
        super().__init__(self._process.stdout.fileno(), self._process.stdin.fileno())

    def exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(1)
        return None

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGTERM)  # the group includes a ProxyCommand
        self._forget()
        self._cleanup.close()
