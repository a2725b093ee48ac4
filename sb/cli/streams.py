"""Standard output and error whose readers may leave: `sb accept | head` keeps its work and its exit code."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any, TextIO


class _Outlet(io.FileIO):
    """Once a write has failed, it discards the rest."""

    def __init__(self, descriptor: int, *, dispensable: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._dispensable = dispensable
        self._sign_of_leaving = errno.EIO if self.isatty() else errno.EPIPE
        self.dead = False

    def write(self, data: Any) -> int:
        if not self.dead:
            try:
                return super().write(data)
            except OSError as error:
                self.dead = True
                if error.errno != self._sign_of_leaving and not self._dispensable:
                    raise OSError(error.errno, error.strerror, "standard output") from None
        return len(data)


def outlive_readers() -> None:
    """A full disk stays an error for the output, which somebody counts on, but not for messages."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, "replace", dispensable=False)  # logs hold what a locale cannot
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, "backslashreplace", dispensable=True)


def reader_has_left() -> bool:
    outlet = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(outlet, _Outlet) and outlet.dead


def _reopened(stream: TextIO | None, errors: str, *, dispensable: bool) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):  # None, if it was closed with `>&-`
        return open(os.devnull, "w", errors=errors)
    return io.TextIOWrapper(
        io.BufferedWriter(_Outlet(stream.fileno(), dispensable=dispensable)),
        stream.encoding,
        errors,
        line_buffering=bool(stream.line_buffering or stream.write_through),
    )
