"""A WebSocket carries the streams of a program in a pod. Each message begins with a stream number."""

from __future__ import annotations

import json
import select
import socket
import ssl
import threading
from contextlib import suppress

from websocket import ABNF, WebSocket, WebSocketException

from sb.runner.transport.channel import CHUNK, DescriptorChannel

_INPUT, _OUTPUT, _ERRORS, _STATUS = (bytes([number]) for number in range(4))


class PodStream(DescriptorChannel):
    """The WebSocket's calls block, so a thread for each direction copies between it and a local socket."""

    transport = "kubernetes"

    def __init__(self, stream: WebSocket) -> None:
        assert stream.sock
        self._stream, self._socket = stream, stream.sock
        self._in_use = threading.Lock()  # Two threads must not use one TLS connection at once.
        self._arrivals = select.poll()
        self._arrivals.register(self._socket, select.POLLIN)
        self._status: int | None = None
        self._near, self._far = socket.socketpair()
        super().__init__(self._near.fileno(), self._near.fileno())
        threading.Thread(target=self._copy, daemon=True).start()

    def exit_status(self) -> int | None:
        return self._status

    def close(self) -> None:
        self._forget()
        self._near.close()
        self._disconnect()

    def _disconnect(self) -> None:
        with suppress(OSError):  # Below TLS, this wakes whichever thread is waiting.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _copy(self) -> None:
        sender = threading.Thread(target=self._send, daemon=True)
        sender.start()
        with self._far, self._socket:
            with suppress(WebSocketException, OSError):
                self._receive()
            self._disconnect()
            with suppress(OSError):
                self._far.shutdown(socket.SHUT_RDWR)
            sender.join()

    def _receive(self) -> None:
        while (message := self._next_message()) is not None:
            number, data = message[:1], message[1:]
            if data and number in (_OUTPUT, _ERRORS):
                self._far.sendall(data)
            elif data and number == _STATUS:
                self._note_the_end(data)

    def _send(self) -> None:
        with suppress(WebSocketException, OSError):
            while data := self._far.recv(CHUNK):
                with self._in_use:
                    self._stream.send_binary(_INPUT + data)

    def _next_message(self) -> bytes | None:
        with self._in_use:
            is_decrypted = isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()
        if not is_decrypted:
            self._arrivals.poll()
        with self._in_use:
            kind, frame = self._stream.recv_data_frame(control_frame=True)
        return None if kind == ABNF.OPCODE_CLOSE else frame.data if kind == ABNF.OPCODE_BINARY else b""

    def _note_the_end(self, status: bytes) -> None:
        with suppress(ValueError, LookupError):
            self._status = int(json.loads(status)["details"]["causes"][0]["message"])
