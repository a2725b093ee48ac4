"""Docker's account of a build, as lines and steps that are safe to show."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from sb.plan.secrets import MASK, Mask
from sb.text import last_lines, printable

_CREDENTIALS = re.compile(r"(?<=://)([^/\s]+)@")
_STEP = re.compile(r"Step (\d+/\d+) : (.*)")
_BOOKKEEPING = re.compile(r" ---> |Removing intermediate container ")
_LAST_LINES = 15
_STEP_WIDTH = 80


class BuildFailed(Exception):
    """Names the step that failed, and holds its last lines."""


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


class BuildOutput:
    def __init__(
        self, build_args: Mapping[str, str], on_step: Callable[[str], None], log: Callable[[str], None]
    ) -> None:
        self._mask = Mask(secret for value in build_args.values() for secret in _spellings(value))
        self._on_step = on_step
        self._log = log
        self._step = "the start of the build"
        self._recent: deque[str] = deque(maxlen=_LAST_LINES)

    def begin(self, step: str) -> None:
        self._step = self._masked(step)[:_STEP_WIDTH]
        self._recent.clear()
        self._on_step(self._step)

    def follow(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Reads a build's or a pull's events to their end."""
        unfinished = ""  # An event can end in the middle of a secret, so only whole lines are shown.
        for event in events:
            if "error" in event:
                self._show(unfinished)
                raise self.failure(event["error"])
            *lines, unfinished = (unfinished + _text_of(event)).split("\n")
            for line in lines:
                self._show(line)
        self._show(unfinished)

    def failure(self, reason: str) -> BuildFailed:
        self._show(reason)
        lines = last_lines("\n".join(self._recent), _LAST_LINES)
        return BuildFailed("\n  ".join([f"the image could not be built, at {self._step}", *lines]))

    def _show(self, line: str) -> None:
        line = printable(line).rstrip()
        if not line:
            return
        masked = self._masked(line)
        if step := _STEP.fullmatch(line):
            self.begin(f"step {step[1]}: {step[2]}")
        elif not _BOOKKEEPING.match(line):
            self._recent.append(masked)
        self._log(masked)

    def _masked(self, text: str) -> str:
        return _CREDENTIALS.sub(f"{MASK}@", self._mask(text))


def _text_of(event: Mapping[str, Any]) -> str:
    if "status" in event and not event.get("progressDetail"):  # the others only move a progress bar
        return f"{event.get('id', '')} {event['status']}\n".lstrip()
    return str(event.get("stream", ""))


def _spellings(value: str) -> Iterator[str]:
    """Programs also print a value in parts: one URL of several, its address, or its password."""
    yield value
    for word in value.split():
        yield from (word, without_credentials(word).split("://")[-1].rstrip("/"))
    for credentials in _CREDENTIALS.findall(value):
        secret = credentials.split(":", 1)[-1]  # a password, or a token in place of the user
        yield from (secret, unquote(secret))
