"""What sb makes of a node's own software: its RDMA libraries, its driver and its Slurm."""

import json
import sys
from unittest.mock import Mock

import pytest

from sb.benchmarks.devices.torch_device import open_gpu
from sb.benchmarks.harness.failures import Outcome, SetupError
from sb.node.machine import Machine
from sb.results.records import ReturnCode
from sb.runner.transport.srun import explain_step
from sb.worker import verbs
from sb.worker.docker import Deployment, docker_run, offer_of
from sb.worker.log import JobLog
from sb.worker.rank_outcomes import RankOutcomes
from tests.support.sysroots import put

STOCK = "usr/lib64/libibverbs/libbnxt_re-rdmav34.so"


def offered(root, driver, files):
    put(root, {"dev/infiniband/uverbs0": "", "sys/class/infiniband/first/device/numa_node": 0, **files})
    (root / "sys/class/infiniband/first/device/driver").symlink_to(f"../{driver}")
    return offer_of(Machine(root))


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("usr/local/lib", {}),
        ("opt/nic/lib", {"etc/libibverbs.d/bnxt_re.driver": "driver /opt/nic/lib/libbnxt_re"}),
        ("opt/nic/lib", {"etc/ld.so.conf.d/nic.conf": "# 32 bits\n/usr/lib/i386-linux-gnu\n/opt/nic/lib/"}),
    ],
)
def test_the_vendors_provider_comes_before_the_distributions(tmp_path, folder, settings):
    own, narrow = (f"{place}/libbnxt_re-rdmav34.so" for place in (folder, "usr/lib/i386-linux-gnu"))
    offer = offered(
        tmp_path, "bnxt_en", {STOCK: "", own: "", narrow: "", "usr/lib64/libz.so.1": "", **settings}
    )
    assert offer.libraries.mounts == {"/opt/sb-host/provider/libbnxt_re-rdmav34.so": str(tmp_path / own)}
    volumes = [word for word in docker_run(Deployment("name", "id", "rocm"), offer, "sb-1") if word[0] == "/"]
    assert f"{tmp_path / own}:/opt/sb-host/provider/libbnxt_re-rdmav34.so:ro" in volumes


def test_an_adapter_of_no_known_kind_brings_nothing_into_the_container(tmp_path):
    offer = offered(tmp_path, "other", {STOCK: ""})
    assert docker_run(Deployment("name", "id", "rocm"), offer, "sb-1")[-3:] == [
        "--entrypoint",
        "python3",
        "id",
    ]


def test_a_plugin_that_the_site_has_chosen_stays_chosen_and_can_be_found(tmp_path):
    files = {"opt/amazon/ofi-nccl/lib64/libnccl-net-ofi.so": "", "etc/nccl.conf": "NCCL_NET_PLUGIN=ofi"}
    plugin = offered(tmp_path, "efa", files).libraries.plugin
    assert (plugin.env, plugin.folders) == ({}, ["/opt/sb-host/opt/amazon/ofi-nccl/lib64"])


def test_a_configs_library_path_does_not_lose_the_hosts_libraries():
    env = {"SB_RDMA": json.dumps({"folders": ["/host"]}), "LD_LIBRARY_PATH": "/mine"}
    assert verbs.library_path(env) == {"LD_LIBRARY_PATH": "/mine:/host"}
    assert verbs.library_path({"LD_LIBRARY_PATH": "/mine"}) == {}


def test_a_job_that_finds_no_adapter_gives_libibverbs_reason():
    refusal = "libibverbs: Warning: Driver bnxt_re does not support the kernel ABI of 6 (supports 1 to 1)"
    said = f"{refusal}\nlibibverbs: Warning: no userspace device-specific driver found for bnxt_re0\nNo devices\n"
    log, outcomes = JobLog(lambda _: None, str, tagged=False), RankOutcomes(1)
    log.add(0, said.encode())
    outcomes.by_rank[0] = Outcome("failed", "setup", "perftest: No devices", ReturnCode.DEVICE_NOT_FOUND)
    assert outcomes.report(log).reason == f"perftest: No devices ({refusal})"


@pytest.mark.parametrize(
    ("said", "fix"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", "driver 580: .*/whl/cu126"),
        ("No CUDA GPUs are available", "check the driver and the device"),
    ],
)
def test_an_old_driver_is_told_from_a_dead_one(monkeypatch, said, fix):
    torch = Mock(**{"cuda.is_available.return_value": False, "cuda.init.side_effect": RuntimeError(said)})
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("sb.benchmarks.devices.torch_device.has_gpus", lambda: True)
    with pytest.raises(SetupError, match=fix):
        open_gpu(0)


@pytest.mark.parametrize("start", ["slurmstepd: ", "slurmstepd-gpu01: ", "[2026-01-05T09:30:00.841] "])
def test_slurms_own_lines_are_not_taken_for_the_workers(start):
    said = [f"{start}error: *** STEP 7.0 ON gpu01 CANCELLED ***", "srun: error: gpu01: task 0: Killed"]
    assert str(explain_step(137, said)) == f"Slurm did not start its worker ({said[0]})"
    assert str(explain_step(1, ["MemoryError", *said])) == "its worker did not start: MemoryError"
