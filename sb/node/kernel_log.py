"""Read the kernel's log, and keep only the lines that could point at a faulty part."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from pathlib import Path

from sb.node.kernel_messages import PCI, TOPIC, line_by_line, match_message
from sb.node.machine import NEEDS_ROOT, Machine
from sb.node.pods import is_unprivileged

MOST_RECORDS = 4000
MOST_ALIKE = 50  # So many are kept of one message about one device. The rest are only counted.
# This ends the last line that was kept of a repeated message.
LEFT_OUT = re.compile(r" \[and (\d{1,12}) more like it\]$")

_WHAT = "kernel log"
_FILES = ("dev/kmsg", "var/log/dmesg", "var/log/kern.log")
_MOST_MESSAGES = 500  # So many different messages are kept of each topic.
_MOST_DEVICES = 128  # So many devices are kept of each message.
_RECORD_BYTES = 8192  # The kernel refuses a read that is too short for the next record.
_LONGEST_RECORD = 1000
_BOOT_SECONDS = 60  # A large machine may overflow its ring before the journal starts.

_CONTINUATION = re.compile(r"^\s|NVRM: (?:\(PCI ID|fallen off)")
_PROPERTY = re.compile(r" [A-Z_]+=")  # /dev/kmsg follows a record with SUBSYSTEM= and DEVICE=.
_UPTIME = re.compile(r"^\d+,\d+,(\d{1,18}),|\[ *(\d{1,12}\.\d+)\]")
# Records are numbered from 0, so a ring that starts with this has wrapped.
_WRAPPED = re.compile(r"\d+,[1-9]\d*,\d+,")
# Flaps are judged by their times, and a GPU's recovery action by its last change. A count would lose both.
_LATEST_MATTER = re.compile(r"[Ll]ost carrier|Link is Down|: Link down|recovery action changed")
_XID = re.compile(r"Xid \(([^)]*)\): (\d+)")
_QUALIFIER = re.compile(r"(?i)(?:RLW_\w+ +)?(?:non-?)?fatal|Severity|Data \{|previous Xid \d+")
_DEVICE = re.compile(rf"(?<![\w.-]){PCI}|\b(?:nvme|rdmap|mlx5_|bnxt_re|ionic_)\d\w*")
_WORD = re.compile(r"\b(?![a-f]{4,}\b)[A-Za-z_]+\b")  # A word is neither a decimal nor a hexadecimal number.


class _Unread(Exception):
    """The message says why a source gave no log."""


def read_kernel_log(machine: Machine) -> list[str] | None:
    """Return this boot's lines that could matter, or None with the reason noted."""
    found = _first_source(machine, may_be_empty=False)
    if found is None:
        return None
    lines = found[1]
    return _select(_from_boot(machine, lines) if machine.live and _WRAPPED.match(lines[0]) else lines)


def uptime_of(line: str) -> float | None:
    """Return the seconds since boot that a line is stamped with."""
    found = _UPTIME.search(line)
    if not found:
        return None
    return int(found[1]) / 1e6 if found[1] else float(found[2])


def wording(line: str) -> str:
    """Return the message without its timestamp and whatever else varies from one time to the next."""
    topic, device = TOPIC.search(line), _DEVICE.search(line)
    start = min(topic.start() if topic else 0, device.end() if device else len(line))
    return " ".join(_WORD.findall(LEFT_OUT.sub("", line), start)[:16])


def follow(machine: Machine) -> Callable[[], list[str]] | None:
    """Mark the log's end. Return a function that gives the lines that have appeared since the mark."""
    found = _first_source(machine, may_be_empty=True)
    if found is None:
        return None
    read, before = found
    count, last = len(before), before[-1:]

    def since() -> list[str]:
        try:
            lines = read()
        except _Unread as error:
            machine.missed(_WHAT, str(error))
            return []
        if lines[count - 1 : count] == last or not last:
            return _select(lines[count:])
        # The ring has wrapped. A line's stamp makes it unique, and once it is gone all that is left is new.
        if last[0] in lines:
            return _select(lines[lines.index(last[0]) + 1 :])
        machine.missed(f"part of the {_WHAT}", "was overwritten before it could be read")
        return _select(lines)

    return since


def _from_boot(machine: Machine, ring: list[str]) -> list[str]:
    """Return the lines of a ring that has wrapped, after the earlier ones that the journal still has."""
    what, why = f"part of the {_WHAT}", "its start has been overwritten"
    try:
        journal = _read_journal(machine)
    except _Unread as error:
        machine.missed(what, NEEDS_ROOT if str(error) == NEEDS_ROOT else f"{why}, and {error}")
        return ring
    stamps = [stamp for stamp in map(uptime_of, journal) if stamp is not None]
    if not stamps or stamps[0] > _BOOT_SECONDS:
        machine.missed(what, f"{why}, in the journal too")
    if not stamps or stamps[0] >= (uptime_of(ring[0]) or 0):
        return ring
    # The journal lags, and stops when its disk is full.
    return [*journal, *dropwhile(lambda line: (uptime_of(line) or 0) <= stamps[-1], ring)]


def _first_source(machine: Machine, may_be_empty: bool) -> tuple[Callable[[], list[str]], list[str]] | None:
    """Return the first way of reading the log that works, and what it read."""
    # On a live node the files in /var/log are stale, or span several boots.
    paths = [machine.root / name for name in (_FILES[:1] if machine.live else _FILES)]
    sources = [partial(_read_file, path, machine.deadline) for path in paths if os.path.exists(path)]
    if machine.live:
        sources += [partial(_read_journal, machine), partial(_read_dmesg, machine)]
    reasons = []
    for read in sources:
        try:
            lines = read()
        except _Unread as error:
            reasons.append(str(error))
            continue
        if lines or may_be_empty:
            return read, lines
        reasons.append("is empty")
    why = "; ".join(dict.fromkeys(reasons)) or "is not part of the capture"
    machine.missed(_WHAT, NEEDS_ROOT if NEEDS_ROOT in reasons or is_unprivileged() else why)
    return None


def _read_file(path: Path, seconds: float) -> list[str]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", buffering=0) as file:
            file.seek(0)  # This fails on the console, which some containers put in the ring's place.
            plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            data = file.readall() if plain else _drain(file.fileno(), seconds)
    except OSError as error:
        refused = isinstance(error, PermissionError) and os.getuid()
        raise _Unread(NEEDS_ROOT if refused else f"{path}: {error.strerror}") from None
    if not data and not plain:
        raise _Unread(f"{path} is not the kernel's ring")
    return _lines(data.decode(errors="replace"))


def _drain(descriptor: int, seconds: float) -> bytes:
    records = []
    deadline = time.monotonic() + seconds  # A flood may never let the reader catch up.
    while time.monotonic() < deadline:
        try:
            record = os.read(descriptor, _RECORD_BYTES)
        except BrokenPipeError:  # The next record was overwritten; reading goes on from the oldest.
            continue
        except BlockingIOError:
            break
        if not record:
            break
        records.append(record)
    return b"".join(records)


def _read_journal(machine: Machine) -> list[str]:
    lines = _run(machine, "journalctl", "-k", "-b", "-q", "--no-pager", "-o", "short-monotonic")
    # To a user who may not see the kernel's entries it shows none, and exits 0.
    if not any(" kernel: " in line for line in lines):
        raise _Unread(NEEDS_ROOT if os.getuid() else "the journal has no kernel entries")
    return lines


def _read_dmesg(machine: Machine) -> list[str]:
    lines = _run(machine, "dmesg")
    if not lines:
        raise _Unread("dmesg printed nothing")
    return lines


def _run(machine: Machine, program: str, *arguments: str) -> list[str]:
    attempt = Machine(machine.root, machine.deadline)  # Its notes matter only if every source fails.
    output = attempt.run(_WHAT, program, *arguments)
    if output is None:
        raise _Unread(attempt.unread[_WHAT])
    return _lines(output)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip() and not _PROPERTY.match(line)]


@dataclass
class _Alike:
    """These are the records of one message about one device."""

    seen: int = 0
    kept: list[tuple[int, str]] = field(default_factory=list)  # position and text


def _select(lines: Iterable[str]) -> list[str]:
    """Return the lines to keep, in the log's order. Each message keeps one record before any keeps two."""
    topics: dict[str, dict[str, dict[str, _Alike]]] = {}
    for position, record in enumerate(_records(line_by_line(lines))):
        topic, message, device = _identify(record)
        messages = topics.setdefault(topic, {})
        if message not in messages and len(messages) >= _MOST_MESSAGES:
            continue
        devices = messages.setdefault(message, {})
        if device not in devices and len(devices) >= _MOST_DEVICES:
            continue
        alike = devices.setdefault(device, _Alike())
        if alike.seen >= MOST_ALIKE and _LATEST_MATTER.search(record):
            alike.kept = [*alike.kept[1:], (position, record)]
            continue
        alike.seen += 1
        # The latest stays too, since its time tells whether a repair has ended the errors.
        alike.kept[MOST_ALIKE - 1 :] = [(position, record)]

    groups = [alike for topic in topics.values() for devices in topic.values() for alike in devices.values()]
    groups.sort(key=lambda alike: alike.seen)
    kept: list[tuple[int, str]] = []
    for index, alike in enumerate(groups[:MOST_RECORDS]):
        share = max(1, (MOST_RECORDS - len(kept)) // (len(groups) - index))
        if _LATEST_MATTER.search(alike.kept[0][1]):
            kept += alike.kept[-share:]
            continue
        most, (position, last) = alike.kept[:-1][: share - 1], alike.kept[-1]
        left_out = alike.seen - len(most) - 1
        kept += [*most, (position, f"{last} [and {left_out} more like it]" if left_out else last)]
    return [line for _, record in sorted(kept) for line in record.split("\n")]


def _records(lines: Iterable[str]) -> Iterator[str]:
    """Yield each line of a known topic, joined to the lines that continue it."""
    record = ""
    for line in lines:
        if record and _CONTINUATION.search(line):
            record = f"{record}\n{line}"[:_LONGEST_RECORD]
            continue
        if record:
            yield record
        record = line[:_LONGEST_RECORD]
        # The boot line names drivers, and may hold passwords.
        if not TOPIC.search(record) or "ommand line" in record:
            record = ""
    if record:
        yield record


def _identify(record: str) -> tuple[str, str, str]:
    """Return the record's topic, its message without the parts that vary, and its device."""
    if xid := _XID.search(record):
        word = _QUALIFIER.search(record, xid.end())
        return "Xid", f"{xid[2]} {word[0] if word else ''}", xid[1]
    address = _DEVICE.search(record)
    device = address[0] if address else ""
    if known := match_message(record):
        # It gets its own topic, so that no number of unknown messages can push it out.
        kind, found = known
        return kind, wording(record), f"{device} {found.groupdict().get('name')}"
    topic = TOPIC.search(record)
    assert topic
    return topic[0], wording(record), device
