import struct
from pathlib import Path

import pytest

from sb.node.machine import NEEDS_ROOT, Machine
from sb.node.memory import read_memory_modules
from sb.node.topology import MemoryModule

GIB = 2**30
ENTRIES = "sys/firmware/dmi/entries"
UDEV = """\
E:MEMORY_ARRAY_NUM_DEVICES=2
E:MEMORY_DEVICE_0_PRESENT=0
E:MEMORY_DEVICE_0_LOCATOR=DIMM 0
E:MEMORY_DEVICE_0_BANK_LOCATOR=P0 CHANNEL A
E:MEMORY_DEVICE_1_SIZE=68719476736
E:MEMORY_DEVICE_1_VOLATILE_SIZE=1024
E:MEMORY_DEVICE_1_LOCATOR=DIMM 0
E:MEMORY_DEVICE_1_BANK_LOCATOR=P0 CHANNEL B
E:MEMORY_DEVICE_1_TYPE=DDR5
E:MEMORY_DEVICE_1_SPEED_MTS=4800
E:MEMORY_DEVICE_1_MANUFACTURER=Hynix
E:MEMORY_DEVICE_1_SERIAL_NUMBER=Not Specified
E:MEMORY_DEVICE_1_PART_NUMBER=HMCG94
"""


class LiveMachine(Machine):
    live = True


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def smbios(slot, size, extended_size=0, length=0x28):
    """Type 17: DDR4 at 3200 MT/s, with no bank or asset tag."""
    fields = (17, length, 0, 0, 0, 72, 64, size, 9, 0, 1, 0, 0x1A, 0, 3200, 2, 3, 0, 4, 2, extended_size)
    formatted = struct.pack("<BBHHHHHHBBBBBHHBBBBBI", *fields).ljust(length, b"\0")[:length]
    return formatted + f"{slot}\0Samsung\0Unknown\0M393A4K40DB3-CWE   \0\0".encode()


@pytest.fixture
def dmidecode(tmp_path, monkeypatch):
    """Installs a shell script as dmidecode, on a machine whose sysfs is empty."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "dmidecode").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "dmidecode").chmod(0o755)
        return LiveMachine(tmp_path)

    return install


def test_smbios_records(tmp_path):
    records = {
        0: smbios("A1", 16384),
        1: smbios("empty", 0),
        2: smbios("A2", 0x7FFF, 65536),
        3: smbios("unknown", 0xFFFF),
        4: b"\x11",
        10: smbios("old", 0x8000 | 512, length=0x15),
    }
    for index, raw in records.items():
        put(tmp_path / ENTRIES / f"17-{index}/raw", raw)
    machine = Machine(tmp_path)
    assert read_memory_modules(machine, programs=False) == [
        MemoryModule("A1", 16 * GIB, "DDR4", "3200 MT/s", "Samsung", "M393A4K40DB3-CWE"),
        MemoryModule("A2", 64 * GIB, "DDR4", "3200 MT/s", "Samsung", "M393A4K40DB3-CWE"),
        MemoryModule("old", 512 * 1024, "DDR4"),
    ]
    assert machine.unread == {}


def test_without_root_only_udev_can_tell(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError

    put(tmp_path / ENTRIES / "17-0/raw", smbios("A1", 16384))
    monkeypatch.setattr(Path, "read_bytes", refuse)
    machine = Machine(tmp_path)
    assert read_memory_modules(machine, programs=False) == []
    assert machine.unread == {"memory modules": NEEDS_ROOT}

    put(tmp_path / "run/udev/data/+dmi:id", UDEV.encode())
    machine = Machine(tmp_path)
    assert read_memory_modules(machine, programs=False) == [
        MemoryModule("P0 CHANNEL B DIMM 0", 64 * GIB, "DDR5", "4800 MT/s", "Hynix", "HMCG94")
    ]
    assert machine.unread == {}


def test_dmidecode_is_asked_only_when_programs_may_be(dmidecode):
    machine = dmidecode(r"printf 'Handle 0x1, DMI type 17\nMemory Device\n\tSize: 96 GiB\n\tLocator: B2\n'")
    assert read_memory_modules(machine, programs=True) == [MemoryModule("B2", 96 * GIB)]
    assert read_memory_modules(machine, programs=False) == []
    assert machine.unread == {"memory modules": "neither the kernel nor udev lists them"}


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("echo 'bad table' >&2; exit 1", "dmidecode failed: bad table"),
        ("echo '# No SMBIOS nor DMI entry point found, sorry.'", "the firmware lists none"),
    ],
)
def test_why_dmidecode_gave_none(dmidecode, script, why):
    machine = dmidecode(script)
    assert read_memory_modules(machine, programs=True) == []
    assert machine.unread == {"memory modules": why}


def test_real_unindented_listing_with_an_empty_slot(corpus, dmidecode):
    machine = dmidecode(f"/bin/cat '{corpus}/dmidecode/memory-physical.log'")
    assert read_memory_modules(machine, programs=True) == [
        MemoryModule(
            "Bottom-Slot 2 (right)", 8 * GIB, "DDR3", "1866 MT/s", "Micron", "16KTF1G64HZ-1G9P1", "125CF00F"
        )
    ]


def test_real_listing_of_a_vm(corpus, dmidecode):
    machine = dmidecode(f"/bin/cat '{corpus}/dmidecode/memory-vm.log'")
    assert read_memory_modules(machine, programs=True) == [
        MemoryModule("M0001", GIB, manufacturer="Microsoft Corporation"),
        MemoryModule("M0002", 7 * GIB, manufacturer="Microsoft Corporation"),
    ]
