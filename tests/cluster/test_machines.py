"""The shipped acceptance on real workers that play today's machines. Only the checks that need torch are off."""

import shutil
from dataclasses import replace

import pytest

from tests.cluster.test_accept import IN_TURN, blamed, changed, verdict
from tests.support import gpu_fleet
from tests.support.cli import need_program
from tests.support.machines import MACHINES
from tests.support.sysroots import add_interface

pytestmark = pytest.mark.testbed

PLAYED = ["azure-ndv5", "aws-p5", "mi355x"]
SHORTER = changed(
    "digest.enable=false",
    "pytorch-gpt2-medium.enable=false",
    "cpu-burn:short.enable=false",  # The CPUs are real, and the hosts share them.
    "gpu-burn:short.parameters.time=1",
    "gemm-flops.parameters.soak=0",
)


def accept(sb, fleet):
    need_program("mpirun")
    sb.patience = 1800
    return sb(
        "accept", "-f", sb.write("hosts.ini", fleet.inventory), "--output-dir", "out", *IN_TURN, *SHORTER
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAYED)
def test_healthy_nodes_are_accepted_without_a_warning(sb, name):
    with gpu_fleet.started(3, number=83, machine=MACHINES[name]) as fleet:
        done = accept(sb, fleet).expect(0)
    assert verdict(done)["state"] == "accept"
    collective = "rccl-bw" if name == "mi355x" else "nccl-bw"
    measured = {one["benchmark"] for one in done.results}
    assert {
        "ib-loopback",
        "ib-traffic",
        collective,
        f"{collective}:pairs",
        "gemm-flops",
        "mem-bw",
    } <= measured
    rails = {one["notes"]["adapter"] for one in done.results if one["benchmark"] == "ib-traffic"}
    assert rails == set(MACHINES[name].rails)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAYED)
def test_a_bad_gpu_adapter_and_cable_are_each_named(sb, name):
    adapter, cable = MACHINES[name].rails[2], MACHINES[name].rails[-2]
    with gpu_fleet.started(6, number=83, machine=MACHINES[name]) as fleet:
        node = fleet.nodes["node2"]
        node.fit_gpu(5, replace(node.gpus[5], speed=0.8))
        fleet.nodes["node3"].set_speed(adapter, adapter=0.6)
        fleet.nodes["node5"].set_speed(cable, cable=0.5)
        done = accept(sb, fleet).expect(1)
    assert blamed(done) == [("node2", "GPU 5"), ("node3", adapter), ("node5", cable)]
    assert [verdict(done)["nodes"][f"node{n}"]["state"] for n in (1, 4, 6)] == ["accept"] * 3


def test_each_plain_nic_is_measured_through_its_own_interface(sb):
    with gpu_fleet.started(2, number=84) as fleet:
        for number, (name, node) in enumerate(fleet.nodes.items(), start=1):
            shutil.rmtree(node.root / "sys/class/infiniband")
            for rail in range(2):
                card = node.root / f"sys/devices/pci0000:f{rail}/0000:f{rail}:00.0"
                add_interface(node.root, card, f"rail{rail}", 1, 200_000, "")
                fleet.bed("exec", name, f"ip link add rail{rail} link eth0 up type macvlan")
                fleet.bed("exec", name, f"ip address add 192.168.{rail}.{number}/24 dev rail{rail}")
        fleet.bed("exec", "node1", "tc qdisc add dev rail1 root tbf rate 80mbit burst 64k latency 50ms")
        hosts = sb.write("hosts.ini", fleet.inventory)
        done = sb(
            "run",
            "-f",
            hosts,
            "--no-docker",
            "-c",
            "accept",
            "--output-dir",
            "out",
            "-C",
            "superbench.enable=[tcp-bw:rails]",
        ).expect(0)
    sent = {
        one["notes"]["adapter"]: one["value"]
        for one in done.results
        if (one["node"], one["metric"]) == ("node1", "send_bw")
    }
    assert sent["rail1"] == pytest.approx(0.01 * 0.956, rel=0.2)  # less the headers
    assert sent["rail0"] > 3 * sent["rail1"]
