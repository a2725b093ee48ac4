"""Gets an image to nodes without a registry: saved once, compressed, and streamed to a few at a time."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import TemporaryFile, gettempdir
from typing import IO

from isal import isal_zlib

from sb.deploy.fleet import Node, Report
from sb.text import last_lines, size

PLACED = "placed-images"  # in a node's state folder: the images that are sb's to remove
_CHUNK = 1 << 20
_GZIP = 16 + isal_zlib.MAX_WBITS  # the one quick format that every Docker loads


class _Spool:
    """A file that is read by many while it is still being written."""

    def __init__(self, file: IO[bytes]) -> None:
        self.written, self.complete = 0, False
        self.error: str | None = None
        self._file, self._grown = file, threading.Condition()

    def fill(self, chunks: Iterable[bytes]) -> None:
        compressor = isal_zlib.compressobj(1, isal_zlib.DEFLATED, _GZIP)
        try:
            for chunk in chunks:
                self._add(compressor.compress(chunk))
            self._add(compressor.flush())
        except OSError as error:  # The Docker client's errors are of this kind too.
            self.error = (
                f"the image could not be saved in {gettempdir()} ({error}); TMPDIR chooses the folder"
            )
        except BaseException:
            self.error = "interrupted"
            raise
        finally:
            with self._grown:
                self.complete = True
                self._grown.notify_all()

    def read(self, offset: int) -> bytes:
        with self._grown:
            self._grown.wait_for(lambda: self.written > offset or self.complete)
        return (
            b"" if self.error else os.pread(self._file.fileno(), min(_CHUNK, self.written - offset), offset)
        )

    def _add(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        with self._grown:
            self.written += len(data)
            self._grown.notify_all()


def send_image(
    name: str, save: Callable[[], Iterable[bytes]], nodes: Sequence[Node], at_once: int, report: Report
) -> None:
    for node in nodes:
        report(node, "waiting for the image")
    with TemporaryFile() as file:
        spool, pool = _Spool(file), ThreadPoolExecutor(at_once)
        try:
            sending = [pool.submit(_send, name, spool, node, report) for node in nodes]
            spool.fill(_lazily(save))
            for future in sending:
                future.result()
        except BaseException:
            spool.error = "interrupted"
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # They end with their logins.


def _lazily(save: Callable[[], Iterable[bytes]]) -> Iterable[bytes]:
    yield from save()


def _send(name: str, spool: _Spool, node: Node, report: Report) -> None:
    assert node.site
    # The password is sent only where sudo asks for one, or Docker would take it for the image.
    sudo = "sudo -S -k -p '' " if node.found["sudo_asks"] else "sudo -n " if node.found["sudo"] else ""
    noted = f"echo {shlex.quote(name)} >>{shlex.quote(f'{node.site.state}/{PLACED}')}"
    with TemporaryFile() as said:
        command = node.shell(f"{noted} && {sudo}docker load")
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=said, stderr=said, start_new_session=True
        )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(f"{node.host.sudo_password}\n".encode() if node.found["sudo_asks"] else b"")
            sent = 0
            while data := spool.read(sent):
                process.stdin.write(data)
                sent += len(data)
                report(node, f"receiving the image: {size(sent)}")
        report(node, "unpacking the image")
        status = process.wait()
        said.seek(0)
        words = " ".join(last_lines(said.read(1 << 16).decode(errors="replace"), 1))
    if spool.error:
        report(node, spool.error, "failed")
    elif status == 255:
        report(node, "the connection was lost", "unreachable")
    elif status != 0:
        report(node, f"Docker could not load the image: {words}", "failed")
    else:
        node.changed = True
        report(node, "waiting for the others")
