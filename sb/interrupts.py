"""Treat Ctrl-C, SIGTERM and a closed terminal alike."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from sb.errors import Exit


def unwind() -> NoReturn:
    """End once each `with` block has cleaned up."""
    # After a KeyboardInterrupt within `exec`, as in an import, Python would end by SIGINT and not with 130.
    raise SystemExit(Exit.INTERRUPTED)


@contextmanager
def on_interrupt(interrupt: Callable[[], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run must continue.
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, lambda *_: interrupt()) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
