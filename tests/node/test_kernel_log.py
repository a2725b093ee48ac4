import os
from pathlib import Path

import pytest

from sb.node import kernel_log
from sb.node.kernel_log import LEFT_OUT, MOST_ALIKE, MOST_RECORDS, follow, read_kernel_log
from sb.node.machine import NEEDS_ROOT, Machine

BOOT = "6,0,0,-;Linux version 6.8.0"


def xid(number, code=79, rest="text"):
    return f"4,{number},{number}000,-;NVRM: Xid (PCI:0000:4b:00): {code}, {rest}"


def write(root, lines, name="dev/kmsg", mode="w"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with (root / name).open(mode) as file:
        file.writelines(f"{line}\n" for line in lines)
    return Machine(root)


@pytest.fixture
def live(tmp_path, monkeypatch):
    """A live node without /dev/kmsg, on which an ordinary user finds these two programs."""

    def build(journalctl, dmesg):
        for name, script in ("journalctl", journalctl), ("dmesg", dmesg):
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
        monkeypatch.setattr(Machine, "live", True)
        monkeypatch.setattr(os, "getuid", lambda: 1000)
        return Machine(tmp_path)

    return build


@pytest.mark.parametrize("name", ["dev/kmsg", "var/log/dmesg", "var/log/kern.log"])
def test_only_lines_that_could_matter_are_kept(tmp_path, name):
    lost = ["[1.0] NVRM: The NVIDIA GPU 0000:b3:00.0", "      and its continuation"]
    machine = write(tmp_path, [BOOT, "  more of it", xid(1), " SUBSYSTEM=pci", "usb 1-1: new", *lost], name)
    assert read_kernel_log(machine) == [xid(1), *lost]
    assert machine.unread == {}


def test_a_clean_log_differs_from_an_empty_or_absent_one(tmp_path):
    assert read_kernel_log(write(tmp_path / "clean", [BOOT])) == []
    for machine, why in (
        (write(tmp_path / "empty", []), "is empty"),
        (Machine(tmp_path), "is not part of the capture"),
    ):
        assert read_kernel_log(machine) is None
        assert machine.unread == {"kernel log": why}


def test_a_flood_is_counted_and_pushes_out_nothing(tmp_path):
    flood = [xid(n, 145, f"pid={n}, name=job{n}, RLW Nonfatal") for n in range(20_000)]
    rare = [xid(1, 48), xid(2, 145, "RLW Fatal"), xid(3, 145, "RLW Nonfatal").replace("4b", "4c")]
    kept = read_kernel_log(write(tmp_path, [*flood[:10_000], *rare, *flood[10_000:]]))
    assert kept[MOST_ALIKE - 1 : -1] == rare
    assert kept[-1].startswith(flood[-1])
    assert int(LEFT_OUT.search(kept[-1])[1]) == 20_000 - MOST_ALIKE


def test_many_floods_stay_within_the_bound(tmp_path):
    floods = [xid(n, 200 + n % 300) for n in range(30_000)]
    containers = [f"networkd[1]: veth{n}: Lost carrier" for n in range(5000)]
    kept = read_kernel_log(write(tmp_path, [*floods, *containers, xid(1)]))
    assert len(kept) <= MOST_RECORDS
    assert kept[-1] == xid(1)


def test_the_ring_is_read_past_an_overwritten_record(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").symlink_to(os.devnull)
    answers = iter([f"{xid(1)}\n".encode(), BrokenPipeError(), f"{xid(9)}\n".encode(), BlockingIOError()])

    def read(descriptor, size):
        if isinstance(answer := next(answers), OSError):
            raise answer
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(kernel_log.os, "read", read)
        assert read_kernel_log(Machine(tmp_path)) == [xid(1), xid(9)]


def test_a_container_that_hides_the_ring_is_unread(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").symlink_to(Path(os.devnull))
    machine = Machine(tmp_path)
    assert follow(machine) is None
    assert "is not the kernel's ring" in machine.unread["kernel log"]


def test_the_journal_stands_in_for_the_ring(live):
    machine = live("echo '[1.0] host kernel: NVRM: hello'", "exit 1")
    assert read_kernel_log(machine) == ["[1.0] host kernel: NVRM: hello"]
    assert machine.unread == {}


def test_dmesg_stands_in_for_the_journal_and_leaves_no_note(live):
    machine = live("exit 1", "echo '[1.0] NVRM: hello'")
    assert read_kernel_log(machine) == ["[1.0] NVRM: hello"]
    assert machine.unread == {}


@pytest.mark.parametrize("journalctl", ["true", "echo '-- No entries --'"])
def test_a_journal_that_shows_a_user_nothing_is_unread(live, journalctl):
    machine = live(journalctl, "exit 1")
    assert read_kernel_log(machine) is None
    assert follow(machine) is None
    assert machine.unread == {"kernel log": NEEDS_ROOT}


RING = ["4,700,9000000000,-;NVRM: older", "4,701,9500000000,-;NVRM: newer"]
PART = "part of the kernel log"


def journal(*entries):
    return [f"[{seconds:5}.000000] host kernel: NVRM: {text}" for seconds, text in entries]


WHOLE = journal((0, "loading"), (500, "Xid"), (9000, "older"), (9500, "newer"))
ROTATED = "its start has been overwritten, in the journal too"


@pytest.mark.parametrize(
    ("has", "expected", "why"),
    [
        (WHOLE, WHOLE, None),
        (WHOLE[:3], [*WHOLE[:3], RING[1]], None),
        (WHOLE[1:], WHOLE[1:], ROTATED),
        (WHOLE[3:], RING, ROTATED),
        ([], RING, NEEDS_ROOT),
    ],
)
def test_the_journal_makes_up_for_a_wrapped_ring(live, tmp_path, has, expected, why):
    write(tmp_path, RING)
    write(tmp_path, has, "journal")
    machine = live(f"cat {tmp_path}/journal", "exit 1")
    assert read_kernel_log(machine) == expected
    assert machine.unread == ({PART: why} if why else {})


def test_a_wrapped_ring_without_a_journal_is_noted(live, tmp_path):
    write(tmp_path, RING)
    machine = live("echo broken; exit 1", "exit 1")
    assert follow(machine)() == []
    assert machine.unread == {}  # a job's watch needs only what is new
    assert read_kernel_log(machine) == RING
    assert machine.unread == {PART: "its start has been overwritten, and journalctl failed: broken"}


def test_a_whole_ring_needs_no_journal(live, tmp_path):
    write(tmp_path, [BOOT, *RING])
    machine = live("exit 1", "exit 1")
    assert (read_kernel_log(machine), machine.unread) == (RING, {})


def test_a_capture_may_start_anywhere(tmp_path):
    machine = write(tmp_path, RING)
    assert (read_kernel_log(machine), machine.unread) == (RING, {})


@pytest.mark.parametrize("before", [[], [BOOT, xid(1)], [xid(2)]])
def test_follow_gives_what_was_appended(tmp_path, before):
    since = follow(write(tmp_path, before))
    assert since() == []
    write(tmp_path, [xid(2), "6,3,3,-;usb 1-1: new"], mode="a")
    assert since() == since() == [xid(2)]


@pytest.mark.parametrize(("oldest", "overwritten"), [(3, False), (7, True)])
def test_follow_survives_a_ring_that_wraps(tmp_path, oldest, overwritten):
    machine = write(tmp_path, map(xid, range(5)))
    since = follow(machine)
    write(tmp_path, map(xid, range(oldest, oldest + 5)))
    assert since() == [xid(n) for n in range(max(5, oldest), oldest + 5)]
    assert bool(machine.unread) == overwritten


def test_follow_notes_a_log_that_has_gone(tmp_path):
    machine = write(tmp_path, [BOOT])
    since = follow(machine)
    (tmp_path / "dev/kmsg").unlink()
    assert since() == []
    assert list(machine.unread) == ["kernel log"]
