"""The Fabric transport speaks SSH without a process for each node."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import paramiko
from fabric import Config, Connection
from paramiko.hostkeys import HostKeyEntry

from sb.runner.transport.channel import Channel, Unreachable
from sb.runner.transport.loop import Loop
from sb.runner.transport.ssh import login_refused
from sb.runner.transport.ssh_settings import ALGORITHMS, SshSettings
from sb.text import user_path

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # It would print tracebacks otherwise.

_REFUSED = "Authentication failed."
_READ_AHEAD = 4096
_PIECE = 1 << 15
_SECONDS_FOR_NEW_KEYS = 5
_WINDOW = 1 << 17  # bytes that a node may send ahead of our reading them


class _Transport(paramiko.Transport):
    """Nodes send many small packets, and Paramiko takes each apart in Python."""

    def __init__(self, sock: socket.socket, **settings: Any) -> None:
        super().__init__(_Buffered(fileno=sock.detach()), **settings)
        options = self.get_security_options()
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)  # It needs no MAC.


class _Buffered(socket.socket):
    """It reads ahead, because Paramiko reads a packet in pieces. Once it has a loop, sending never waits."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.loop: Loop | None = None
        self._unread = self._unsent = b""
        self._sending = threading.Lock()

    def recv(self, size: int, flags: int = 0) -> bytes:
        data = self._unread or super().recv(max(size, _READ_AHEAD), flags)
        self._unread = data[size:]
        return data[:size]

    def send(self, data: Any, flags: int = 0) -> int:
        if self.loop is None:
            return super().send(data, flags)
        with self._sending:
            self._unsent += data
        self.flush()
        return len(data)

    def flush(self) -> bool:
        """Send what there is room for, and tell whether that was all."""
        with self._sending:
            try:
                if self._unsent:
                    self._unsent = self._unsent[super().send(self._unsent, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                pass
            except OSError:  # The reading thread reports the loss.
                self._unsent = b""
            if self._unsent and self.loop:
                self.loop.retry(self.flush)
            return not self._unsent


class _Arrivals:
    """Paramiko takes it for an Event, which it sets when data has arrived or the stream has ended."""

    def __init__(self, loop: Loop, read: Callable[[], None]) -> None:
        self._loop, self._read, self._is_due = loop, read, False

    def set(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._call)

    def clear(self) -> None:
        pass

    def _call(self) -> None:
        self._is_due = False
        self._read()


class FabricChannel:
    transport = "fabric"

    def __init__(self, connection: Connection, command: str) -> None:
        self._client = connection.client
        connection.open()
        self._transport: paramiko.Transport = connection.transport
        self._socket: _Buffered = connection.transport.sock
        self._session: paramiko.Channel = self._transport.open_session(window_size=_WINDOW)
        self._session.in_window_threshold = _WINDOW // 2  # Each reopening costs a packet.
        self._session.set_combine_stderr(True)
        self._session.exec_command(command)
        self._session.setblocking(False)
        self._socket.settimeout(None)  # Otherwise each connection's thread wakes ten times a second.
        self._transport.clear_to_send_timeout = _SECONDS_FOR_NEW_KEYS
        self._has_ended = False

    def watch(self, loop: Loop, on_data: Callable[[bytes], None]) -> None:
        def read() -> None:
            if self._is_changing_keys:  # Reading may have to reopen the window.
                loop.retry(arrivals.set)
            elif not self._has_ended and (data := self._read()) is not None:
                self._has_ended = not data
                if data and (session.recv_ready() or session.eof_received or session.closed):
                    arrivals.set()
                on_data(data)

        session, arrivals = self._session, _Arrivals(loop, read)
        self._socket.loop = loop
        session.in_buffer.set_event(arrivals)  # type: ignore[arg-type]

    def write(self, data: memoryview) -> int:
        if self._is_changing_keys or not self._socket.flush():
            return 0
        try:
            return self._session.send(bytes(data[:_PIECE]))
        except TimeoutError:
            return 0
        except (EOFError, paramiko.SSHException) as error:
            raise OSError(error) from error

    def exit_status(self) -> int | None:
        self._session.status_event.wait(1)
        return self._session.exit_status if self._session.exit_status >= 0 else None

    def close(self) -> None:
        self._has_ended = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike closing, this wakes the connection's thread.
        self._client.close()

    @property
    def _is_changing_keys(self) -> bool:
        """Tell whether Paramiko would wait before it sends."""
        return self._transport.is_active() and not self._transport.clear_to_send.is_set()

    def _read(self) -> bytes | None:
        try:
            return self._session.recv(_WINDOW)
        except TimeoutError:
            return None
        except (OSError, EOFError, paramiko.SSHException):
            return b""


def open_with_fabric(
    settings: SshSettings, keys: list[str], password: str | None, command: str
) -> Channel | None:
    """Return None to fall back on OpenSSH, which has more ways to log in and decides on host keys."""
    files = [user_path(name) for name in settings.resolved.get("identityfile", [])]
    connection = Connection(
        settings["hostname"],
        user=settings["user"],
        port=int(settings["port"]),
        config=Config(overrides={"load_ssh_configs": False}, lazy=True),  # its own: Fabric writes to it
        connect_timeout=settings.connect_timeout,
        connect_kwargs={
            "key_filename": [str(path) for path in files if path.is_file()],
            "password": password,
            "allow_agent": settings["identitiesonly"] != "yes",
            "look_for_keys": False,
            "transport_factory": _Transport,
            "disabled_algorithms": _forbidden_algorithms(settings),
        },
    )
    connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
    for line in keys:
        with suppress(paramiko.hostkeys.InvalidHostKey, paramiko.SSHException):
            if (entry := HostKeyEntry.from_line(line)) and entry.key:
                connection.client.get_host_keys().add(settings.endpoint, entry.key.get_name(), entry.key)
    try:
        return FabricChannel(connection, command)
    except (OSError, EOFError, ValueError, paramiko.SSHException) as error:
        connected = connection.client.get_transport() is not None
        connection.client.close()
        if isinstance(error, OSError) and not connected:
            why = next(iter(getattr(error, "errors", {}).values()), error)
            where = f"{settings['hostname']} port {settings['port']}"
            raise Unreachable(f"cannot connect to {where}: {why.strerror or why}") from None
        # The same class also stands for a timeout and a closed connection.
        if password and type(error) is paramiko.AuthenticationException and str(error) == _REFUSED:
            raise login_refused(settings, "wrong password") from None  # a second try could lock the account
        return None


def _forbidden_algorithms(settings: SshSettings) -> dict[str, list[str]]:
    return {
        kind: [
            name
            for name in getattr(paramiko.Transport, f"_preferred_{kind}", ())
            if name not in settings[option].split(",")
        ]
        for option, kind in ALGORITHMS.items()
        if settings[option]
    }
