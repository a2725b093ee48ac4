"""Telling the fabric's adapters from those for storage and management."""

import shutil

import pytest

from sb.benchmarks.tools.ib_fabric import fabric_adapters
from sb.node.machine import this_machine
from sb.node.nics import read_adapters
from tests.support import sysroots

COMPUTE = [f"mlx5_{number}" for number in range(8)]
ADAPTERS = "sys/class/infiniband"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SB_SYSROOT", str(sysroots.ndv4(tmp_path)))
    return tmp_path


def add_adapters(root, count, files):
    """Far from the GPUs, and first in natural order."""
    for number in range(count):
        port = {
            "ports/1/state": "4: ACTIVE",
            "ports/1/link_layer": "InfiniBand",
            "ports/1/rate": "400 Gb/sec",
        }
        sysroots.put(root / ADAPTERS / f"ibp{number}", {**port, **files})


def chosen(ranks):
    return [nic.name for nic in fabric_adapters(read_adapters(this_machine()), ranks)]


def test_ports_that_manage_nvswitches_never_count(root):
    add_adapters(root, 4, {"device/vpd": "\x82\x00MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z"})
    assert chosen(12) == COMPUTE


def test_storage_adapters_stand_in_for_no_dead_or_missing_one(root):
    add_adapters(root, 4, {"board_id": "MT_0000000223"})
    sysroots.put(root / ADAPTERS / "mlx5_2/ports/1", {"state": "1: DOWN", "rate": "10 Gb/sec"})
    assert (chosen(8), len(chosen(12))) == (COMPUTE, 12)
    (root / ADAPTERS / "mlx5_7").unlink()
    assert chosen(8) == COMPUTE[:7]


def test_where_the_bus_tells_nothing_the_commonest_board_is_the_fabric(root):
    add_adapters(root, 2, {"board_id": "MT_0000000834"})
    shutil.rmtree(root / "sys/bus/pci/devices")
    assert chosen(8) == COMPUTE
