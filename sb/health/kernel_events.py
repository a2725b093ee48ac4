"""Read a kernel log's text as events. What an event means for the node is left to `kernel_log`.

Messages are searched for within a line, so that it does not matter how the line is stamped.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sb.node.kernel_log import LEFT_OUT, uptime_of
from sb.node.kernel_messages import KINDS, PCI, TOPIC, line_by_line, match_message
from sb.text import duration, printable


@dataclass(slots=True)
class Event:
    kind: str  # "xid", "sxid", or the name of a message's rule
    lines: list[str]
    count: int = 1  # 0 for a line that only adds detail to another
    code: str = ""
    pci: str | None = None
    name: str | None = None  # of an interface, an adapter, a disk or a memory controller
    fatal: bool | None = None  # as the line itself says
    process: str | None = None
    link: str | None = None
    after: str | None = None  # the Xid that it follows from
    sort: str | None = None  # of its part, where the kind does not tell
    note: str | None = None  # the recovery that it asks for, or the driver that said it
    may_be_software: bool = False  # Such messages do not add up to a rejection.
    boot: int = 0  # how many boots came before it in the log


MESSAGE_KINDS = (
    *KINDS,
    *("fallen_off_bus", "recovery_reset", "recovery_reboot", "recovery_other"),
    *("pcie_narrow", "pcie_slow", "driver_failure", "driver_error"),
)


_LONGEST_LINE = 2000
_DISORDER_SECONDS = 1  # The lines of several CPUs may be a little out of order.
_ADDRESS = re.compile(rf"(?<![\w.-]){PCI}(?!\w)")  # The end of a date such as 2025:10:42 must not match.
_REPEATED = re.compile(r"message repeated (\d{1,12}) times: \[")  # rsyslog writes this.
_KMSG_PREFIX = re.compile(r"^\d+,\d+,(\d{1,18}),[^;]*;")
_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)")
# It also fits dmesg -T.
_SYSLOG_DATE = re.compile(r"\b([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d)(?: (\d{4})\])?")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# Under MIG the address is followed by the instance: (PCI:0000:01:00 GPU-I:05).
_XID = re.compile(rf"(S?)Xid \((?:PCI:)?({PCI})?[^)]*\): (\d{{1,9}})\b,? *(.*)")
_PROCESS = re.compile(r"pid=([^,]*), *(?:name=([^,]*),? *)?")
_FATAL = re.compile(r"\b(non-?)?fatal\b", re.IGNORECASE)
_LINK = re.compile(r"\b[Ll]ink (\d+)")
_AFTER = re.compile(r"previous Xid (\d+)")
_RECOVERY = re.compile(r"recovery action changed from .{0,60} to 0x\w+ \(([^)]*)\)")
# NVIDIA's catalogue puts these down to software or to a peer, and leaves any reset to Xid 154.
_SOFTWARE = re.compile(r"RLW_(?:CTRL|REMAP|RXPIPE|SRC_TRACK) +Nonfatal")

_AER_SEVERITY = r"(?:Correct(?:ed|able)|Uncorrect(?:ed|able) \((Fatal|Non-Fatal)\))"
_AER_NOTICE = re.compile(rf"AER: (?:Multiple )?{_AER_SEVERITY} error (?:message )?received")
_AER_REPORT = re.compile(rf"PCIe Bus Error: severity={_AER_SEVERITY}")
_AER_KINDS = {None: "aer_correctable", "Non-Fatal": "aer_nonfatal", "Fatal": "aer_fatal"}
_LIMITED = re.compile(r"bandwidth, limited by [\d.]+ GT/s (?:PCIe )?x(\d+) link .*capable of .* x(\d+) link")

# Unknown errors of these drivers are shown. Each has the start of its lines, and the sort of part it drives.
_DRIVERS = {
    "nvswitch": (rf"nvidia-nvswitch\d*(?: {PCI})?: ", "NVSwitch"),
    "nvidia": (rf"NVRM[: ]|nvidia(?: {PCI}|-nvlink|-uvm)?: |nvidia.peermem[: ]", "GPU"),
    "amdgpu": (rf"amdgpu(?: {PCI})?: |amdgpu\]\] |kfd kfd: ", "GPU"),
    "mlx5": (rf"mlx5_[\w.]+(?: {PCI}|:)", "NIC"),
    "bnxt": (rf"bnxt_(?:en|re)[\w.]*(?: {PCI}|:| bnxt_en\.)", "NIC"),
    "efa": (rf"efa(?: {PCI}|:)|rdmap\d\w*: ", "NIC"),
    "ionic": (rf"ionic[\w.]*(?: {PCI}|:| ionic\.)", "NIC"),
    # udev gives RDMA devices names that do not tell their driver.
    "RDMA": (r"infiniband (?!mlx5_|bnxt_re|ionic|rdmap)[\w-]+: ", "NIC"),
    "nvme": (rf"nvme (?:nvme\d+|{PCI}): |nvme\d+n\d+: ", "disk"),
}
_DRIVER_PREFIX = re.compile("|".join(rf"\b(?P<{name}>{start})" for name, (start, _) in _DRIVERS.items()))
_OWN_NAME = re.compile(r"(?<=infiniband )[\w-]+(?=: )|\b(?:nvme\d+|rdmap\d\w*|mlx5_\d+(?=:)|\w+\.rdma\.\d+)")
_FAILURE = re.compile(
    r"(?i)\b(?:(?<!non-)fatal|uncorrectable|unrecoverable|timed? ?out(?!=| abort in)|hang|hung|stuck"
    r"|stall(?:ed)?|crashed|halted|dead|corrupt\w*|(?:not |un)respon(?:ding|sive)|no response"
    r"|giv(?:e|ing) up|channel offline|(?:FW|firmware) is down|starting health recovery"
    r"|pause storm|doorbells dropped)\b"
)
# A journal and most saved logs have no levels, so the words must tell. They may be part of a constant's name.
_ERROR = re.compile(
    r"(?i)(?<![a-z])(?:errors?|err|fail(?:s|ed|ure)?|faults?|unable|cannot|invalid|illegal|bad|abort\w*"
    r"|lost|un(?:expected|handled|known|recognized|available|initialized)|wrong"
    r"|in(?:correct|compatible|consistent)|mismatch\w*|overflow|exceed(?:s|ed)?"
    r"|too (?:big|large|small|many)|out of|is (?:full|null)|dropped|crash"
    r"|bug|leak\w*|reject\w*|refus\w*|denied|exception|syndrome|none of|no (?:more|memory)"
    # That a device lacks a feature is no error.
    r"|(?:not|[a-z]+n't)(?! (?:support|available|present|enabled|active)))(?![a-z])"
)
_ERROR_LEVEL = re.compile(r"[0-3],\d+,\d+,|<[0-3]>|kern *:(?:err|crit|alert|emerg)")
_NO_ERROR = re.compile(
    r"module verification failed|(?:[Ss]hutdown|lockup|requests max) timeout| 0 (?:new )?\w+ hardware errors"
    r"|failed.* -517|Cannot find any crtc"
    # The rest only add detail to what a rule has judged.
    r"|: (?:(?:VF )?BAR \d|ROM\b|AER\b)|error status/mask|: +\[ ?\d\d?\] |\[Hardware Error\]"
    r"|probe routine failed"
)

_KERNEL_LINE = re.compile(
    r"^(?:<\d+>|\w+ *:\w+ *: )?"  # dmesg -r and -x print the level first.
    r"(?:\[ *\d+\.\d{6}\]"
    r"|\[\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}\] (?!\[(?:\w+:)?(?:error|warn|notice|info)\])"
    r"|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-]\d)"
    r"|^\d+,\d+,\d+,[-c+][^;]*;"
    r"|^(?:\S+ +){0,5}kernel: "
    r"|^Linux version \d|NVRM: |SXid \(|\bmlx5_\w+(?::\d+:| \w{4}:)|\b(?:pci|pcieport|amdgpu) \w{4}:\w\w:"
    r"|systemd-networkd\[\d+\]: \S+ \w+ carrier"
)


def looks_like_a_kernel_log(lines: Sequence[str]) -> bool:
    """Return whether any line is the kernel's. To find no fault in some other file proves nothing."""
    # Programs name the drivers in their own errors, so only a known message counts.
    known = (event for event in _each_event(_on_topic(lines)) if not event.kind.startswith("driver_"))
    return any(_KERNEL_LINE.search(_clean(line)) for line in lines) or any(known)


def read_events(lines: Iterable[str]) -> Iterator[Event]:
    # This holds each GPU's Xid 154 events since it last needed no recovery.
    changes: dict[str | None, list[Event]] = {}
    on_topic = list(_on_topic(line_by_line(lines)))
    for event in _each_event(on_topic):
        if event.code != "154" or not event.note:
            yield event
            continue
        if event.boot < on_topic[-1][0]:  # A reboot meets any request, and the driver does not say so.
            yield replace(event, note=None)
            continue
        changes.setdefault(event.pci, []).append(event)
        if event.note == "None":
            yield from (replace(change, note=None) for change in changes.pop(event.pci))
    yield from _recoveries(list(changes.values()))


def _recoveries(by_gpu: list[list[Event]]) -> Iterator[Event]:
    # Only a GPU's last request stands.
    rebooting = sum("Reboot" in str(changes[-1].note) for changes in by_gpu)
    for changes in by_gpu:
        asked = str(changes[-1].note)
        kind = "reboot" if "Reboot" in asked else "reset" if "Reset" in asked else "other"
        for change in changes:
            request = replace(change, kind=f"recovery_{kind}", note=asked)
            # When one GPU needs a reboot the others ask for it too, though they are healthy.
            yield replace(request, pci=None, sort="node") if kind == "reboot" and rebooting > 1 else request


def _each_event(on_topic: Iterable[tuple[int, str]]) -> Iterator[Event]:
    gpu_named: list[str] = []  # This holds the start of the driver's three-line report of a lost GPU.
    # This holds a root port's notice of an error, which the device's own report replaces.
    notice: Event | None = None
    for boot, raw in on_topic:
        line = _clean(raw)
        event = None
        if "Xid (" in line:
            event = _xid(line)
        elif "fallen off the bus" in line and "NVRM" in line:
            said = [line] if _address(line) else [*gpu_named, line]
            event, gpu_named = Event("fallen_off_bus", said, pci=_address(said[0])), []
        elif "NVRM: The NVIDIA GPU" in line:
            gpu_named = [line]
        elif "NVRM: (PCI ID" in line:
            gpu_named = [*gpu_named[:1], line]
        elif "received" in line and (found := _AER_NOTICE.search(line)):
            if notice:
                yield notice
            notice = Event(_AER_KINDS[found[1]], [line], _times(line), pci=_aer_source(line, found.end()))
        elif "Bus Error" in line and (found := _AER_REPORT.search(line)):
            event = Event(_AER_KINDS[found[1]], [line], pci=_address(line))
            if notice and notice.kind == event.kind:
                notice = None
        elif "limited by" in line and (found := _LIMITED.search(line)):
            kind = "pcie_narrow" if int(found[1]) < int(found[2]) else "pcie_slow"
            event = Event(kind, [line], pci=_address(line))
        else:
            event = _message(line)
        if event:
            event.count = event.count and _times(line, event.count)
            event.boot = boot
            yield event
    if notice:
        yield notice


def _on_topic(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the lines that may matter, each with its boot. A filtered log shows one only by its uptimes."""
    boot, latest = 0, 0.0
    for line in lines:
        if "Linux version " in line or line.startswith(("-- Boot ", "-- Reboot ")):
            boot, latest = boot + 1, 0.0
            yield boot, ""
        elif TOPIC.search(line):
            if (uptime := uptime_of(line)) is not None:
                boot, latest = boot + (uptime < latest - _DISORDER_SECONDS), uptime
            yield boot, line


def sysfs_address(text: str) -> str:
    """Return the address as sysfs writes it.

    An Xid has no function; NVML has capitals and a longer domain.
    """
    domain, bus, slot = text.lower().split(":")
    return f"{int(domain, 16):04x}:{bus}:{slot if '.' in slot else slot + '.0'}"


def time_of(line: str) -> float | None:
    """Return the line's time in seconds, to compare within one log.

    A date is preferred, as it spans boots.
    """
    try:
        if found := _ISO_DATE.search(line):
            date = f"{found[1]} {found[2]}"
        elif found := _SYSLOG_DATE.search(line):
            year = found[4] or 2000  # Syslog gives none, and this one has a 29 February.
            date = f"{year}-{_MONTHS.index(found[1]) + 1:02}-{found[2]:0>2} {found[3]}"
        else:
            return uptime_of(line)
        return datetime.fromisoformat(f"{date}+00:00").timestamp()
    except ValueError:
        return uptime_of(line)


def with_readable_time(line: str) -> str:
    """Return a line for people to read: /dev/kmsg's numeric prefix becomes the time since boot."""
    return _KMSG_PREFIX.sub(lambda found: f"{duration(int(found[1]) / 1e6)} after boot: ", line)


def _clean(raw: str) -> str:
    line = raw[:_LONGEST_LINE].strip()
    return line if line.isprintable() else printable(line).replace("\n", " ")


def _address(line: str) -> str | None:
    found = _ADDRESS.search(line)
    return sysfs_address(found[0]) if found else None


def _times(line: str, count: int = 1) -> int:
    """Return how many errors this line stands for, if its own words give `count`."""
    repeated = _REPEATED.search(line) if "message repeated" in line else None
    left_out = LEFT_OUT.search(line) if line.endswith("like it]") else None
    return count * (int(repeated[1]) if repeated else 1) + (int(left_out[1]) if left_out else 0)


def _xid(line: str) -> Event | None:
    found = _XID.search(line)
    if not found:
        return None
    switch, address, code, text = found.groups()
    event = Event("sxid" if switch else "xid", [line], code=code)
    event.pci = sysfs_address(address) if address else None
    if switch and text.startswith(("Severity ", "Data {")):
        event.count = 0
        return event
    if process := _PROCESS.match(text):
        text = text[process.end() :]  # A program's name must not be taken for the driver's words.
        named = process[2] or f"pid {process[1]}"
        event.process = None if "<unknown>" in named else named
    if "atal" in text and (word := _FATAL.search(text)):
        event.fatal = not word[1]
    if "ink " in text and (link := _LINK.search(text)):
        event.link = link[1]
    if after := _AFTER.search(text):
        event.after = after[1]
    if code == "154" and (recovery := _RECOVERY.search(text)):
        event.note = recovery[1]
    event.may_be_software = bool(_SOFTWARE.search(text))
    return event


def _aer_source(line: str, start: int) -> str | None:
    """Return the device that reported the error to a root port, or else the port. Some ports give zero."""
    source = _address(line[start:])
    return source if source and not source.endswith(":00:00.0") else _address(line)


def _message(line: str) -> Event | None:
    known = match_message(line)
    if not known:
        return _unknown_error(line)
    kind, found = known
    parts = found.groupdict()
    # amdgpu follows each count of new errors with a running total.
    count = 0 if "in total" in line else int(parts.get("count") or 1)
    name = parts.get("name") or _own_name(line)
    # The first GPU of a hive to notice reports it, whichever GPU had the error.
    pci = None if kind == "amdgpu_fatal_interrupt" else _address(line)
    prefix = _DRIVER_PREFIX.search(line) if kind == "device_inaccessible" else None
    sort = _DRIVERS[str(prefix.lastgroup)][1] if prefix else None
    return Event(kind, [line], count, pci=pci, name=name, process=parts.get("process"), sort=sort)


def _unknown_error(line: str) -> Event | None:
    """Return an event for a driver's error that has no rule, if the line is one.

    Healthy drivers often say "failed" of a feature that a device lacks, so more serious words get their own
    kind.
    """
    prefix = _DRIVER_PREFIX.search(line)
    if not prefix or _NO_ERROR.search(line):
        return None
    if _FAILURE.search(line, prefix.end()):
        kind = "driver_failure"
    elif _ERROR.search(line, prefix.end()) or _ERROR_LEVEL.match(line):
        kind = "driver_error"
    else:
        return None
    driver = str(prefix.lastgroup)
    sort = _DRIVERS[driver][1]
    return Event(kind, [line], pci=_address(line), name=_own_name(line), sort=sort, note=driver)


def _own_name(line: str) -> str | None:
    """Return the name of an RDMA device or an NVMe controller, whose lines may give no address."""
    found = _OWN_NAME.search(line)
    return found[0] if found else None
