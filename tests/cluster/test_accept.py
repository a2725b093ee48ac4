"""`sb accept` on separate hosts with planted faults: slowed links and CPUs, and nodes that play 8-GPU ones."""

import json
import re
import shlex
import time
from dataclasses import replace

import pytest

from tests.support import gpu_fleet, testbed
from tests.support.cli import command, need_program
from tests.support.stand_in_node import Gpu

pytestmark = pytest.mark.testbed

BUDGET = 180
# The hosts share this machine's cores, so jobs that ran at once would slow each other.
IN_TURN = ["--no-docker", "--concurrency", "1"]


def changed(*settings):
    return ["-C", *(f"superbench.benchmarks.{setting}" for setting in settings)]


def verdict(done):
    return json.loads((done.folder / "verdict.json").read_text())


def blamed(done):
    """Each node and part that stands in the way of acceptance, and each path or switch."""
    found = verdict(done)
    findings = [(node, one) for node, of in found["nodes"].items() for one in of["findings"]]
    findings += [("+".join(one["nodes"]), one) for one in found["fabric"]]
    return sorted((who, one["part"]) for who, one in findings if one["severity"] in ("reject", "incomplete"))


@pytest.fixture
def six():
    with testbed.started(6, number=80) as hosts:
        for name in hosts.names:  # With limits, the healthy ones are steady however busy this machine is.
            hosts("slow-link", name, "500mbit")
            hosts("slow-cpu", name, "60")
        yield hosts


def accept_in_budget(sb, hosts, *flags):
    started = time.monotonic()
    done = sb("accept", "-f", hosts.inventory, "--budget", "3m", "--output-dir", "out", *IN_TURN, *flags)
    assert time.monotonic() - started < BUDGET
    return done


@pytest.mark.slow
def test_a_slow_link_and_a_slow_cpu_at_once(sb, six):
    six("slow-link", "node4", "100mbit")
    six("slow-cpu", "node2", "25")
    shorter = changed("cpu-burn:short.parameters.time=1", "tcp-bw.parameters.duration=0.3")
    done = accept_in_budget(sb, six, *shorter).expect(1)
    assert blamed(done) == [("node2", "CPU"), ("node4", "network")]


@pytest.mark.slow
def test_healthy_hosts_are_all_accepted(sb, six):
    done = accept_in_budget(sb, six).expect(0)
    assert blamed(done) == []
    assert {node for job in done.lines("jobs.jsonl") if "tcp-bw" in job["job"] for node in job["nodes"]} == {
        *six.names
    }


@pytest.mark.slow
def test_a_slow_cpu_is_rejected_and_kept_from_its_partners(sb, six):
    six("slow-cpu", "node2", "20")
    done = accept_in_budget(sb, six).expect(1)
    assert blamed(done) == [("node2", "CPU")]
    assert all(job["nodes"] == ["node2"] for job in done.lines("jobs.jsonl") if "node2" in job["nodes"])


@pytest.mark.slow
def test_a_slow_link_is_rejected_and_after_its_repair_accepted(sb, six):
    six("slow-link", "node4", "100mbit")
    done = accept_in_budget(sb, six).expect(1)
    assert blamed(done) == [("node4", "network")]
    before = len(done.lines("jobs.jsonl"))

    six("slow-link", "node4", "500mbit")
    done = sb("accept", "--resume", "out", "--recheck", "--budget", "3m", *IN_TURN).expect(0)
    again = done.lines("jobs.jsonl")[before:]
    assert {"cpu-burn:short", "tcp-bw"} <= {job["job"].partition("@")[0] for job in again}
    assert {job["nodes"][0] for job in again if len(job["nodes"]) == 1} - {"node4"} <= {"node1"}, "a control"
    node = verdict(done)["nodes"]["node4"]
    (visit,) = node["history"]
    assert (blamed(done), visit["state"]) == ([], "reject")  # Its CPU is shared, and may warn.
    assert [fault["part"] for fault in visit["faults"]] == ["network"]
    assert "Rejected earlier, and tested again since: node4 (network)." in done.out
    assert not (done.folder / "evidence/node4.txt").exists()


@pytest.fixture
def fleet():
    """One GPU is slow in arithmetic. On another node one rail is slow, though not its loopback."""
    with gpu_fleet.started(4, number=81) as hosts:
        node = hosts.nodes["node2"]
        node.fit_gpu(5, replace(node.gpus[5], speed=0.8))
        hosts.nodes["node3"].set_speed("mlx5_6", cable=0.5)
        yield hosts


def accept_gpus(sb, fleet, *flags):
    inventory = sb.write("hosts.ini", fleet.inventory)
    done = sb("accept", "-f", inventory, "--output-dir", "out", *flags).expect(1)
    assert blamed(done) == [("node2", "GPU 5"), ("node3", "mlx5_6")]
    findings = [one for node in verdict(done)["nodes"].values() for one in node["findings"]]
    assert {one["part"] for one in findings if one["severity"] == "warn"} <= {"CPU"}, (
        "which is real, and shared"
    )
    return done


def check_evidence(sb, node, ratio, *facts):
    """It names the part, and its command measures the same again."""
    text = (sb.folder / f"out/evidence/{node}.txt").read_text()
    assert [fact for fact in facts if fact not in text] == []
    row = dict(re.findall(r"^(Metric|Measured|Expected|Reproduce) +(.*)", text, re.MULTILINE))
    assert text.count("Measured") == 1, "one fault is told once"
    measured, expected = (float(row[name].split()[0].replace(",", "")) for name in ("Measured", "Expected"))
    assert measured / expected == pytest.approx(ratio, abs=0.03)
    program, *words = shlex.split(row["Reproduce"])
    assert program == "sb"
    again = replace(sb, folder=sb.folder / "out")(*words, "--output-dir", sb.folder / node).expect(0)
    values = replace(again, folder=sb.folder / node).summary[node]
    name, slot = row["Metric"].rsplit(":", 1)
    (value,) = [value for key, value in values.items() if key.startswith(name) and key.endswith(f":{slot}")]
    assert value == pytest.approx(measured, rel=0.03)


def check_the_outcome(sb, fleet):
    gpu = fleet.nodes["node2"].gpus[5]
    check_evidence(sb, "node2", 0.8, "GPU 5", "0000:ab:00.0", gpu.serial, gpu.uuid)
    check_evidence(sb, "node3", 0.5, "mlx5_6", "0000:bb:00.0", "0c42a10300030506")
    config = sb.config({"command": command("echo value=$(hostname | tr -d node)")})
    for name, numbers in {"accepted": [1, 4], "rejected": [2, 3]}.items():
        done = sb("run", "--no-docker", "-f", f"out/{name}.ini", "-c", config, "--output-dir", name).expect(0)
        rows = replace(done, folder=sb.folder / name).summary
        assert {node: row["command/value"] for node, row in rows.items()} == {f"node{n}": n for n in numbers}


def check_a_swap(sb, fleet, *flags):
    """The supplier repairs the cable, fits a new GPU, and puts the slow one into a node that had passed."""
    slow, new = fleet.nodes["node2"].gpus[5], Gpu("1564729990001")
    fleet.nodes["node2"].fit_gpu(5, new)
    fleet.nodes["node4"].fit_gpu(1, slow)
    fleet.nodes["node3"].set_speed("mlx5_6")
    done = sb("accept", "--resume", "out", "--recheck", *flags).expect(1)
    assert blamed(done) == [("node4", "GPU 1")]
    assert f"it was replaced: serial {slow.serial} is now {new.serial}" in " ".join(done.out.split())
    evidence = (done.folder / "evidence/node4.txt").read_text()
    assert f"it was node2's GPU 5 (serial {slow.serial})" in evidence
    assert [path.name for path in (done.folder / "evidence").iterdir()] == ["node4.txt"]


def test_a_slow_gpu_and_a_bad_rail_are_named(sb, fleet):
    fewer = changed("gemm-flops.parameters.precision=bf16_tc", "gemm-flops.parameters.soak=0")
    accept_gpus(sb, fleet, "--no-docker", *fewer, "superbench.enable=[gemm-flops,ib-traffic]")
    check_the_outcome(sb, fleet)


@pytest.mark.slow
def test_the_shipped_suite_on_gpu_nodes_and_a_slow_gpu_that_moves(sb, fleet):
    need_program("mpirun")
    sb.patience = 600
    without_torch = ["digest.enable=false", "pytorch-gpt2-medium.enable=false"]
    done = accept_gpus(sb, fleet, *IN_TURN, *changed(*without_torch, "gpu-burn:short.parameters.time=1"))
    assert {job["job"].partition("@")[0] for job in done.lines("jobs.jsonl")} == {
        *("ib-loopback", "mem-bw", "gemm-flops", "gpu-burn:short", "cpu-burn:short"),
        *("nccl-bw", "cpu-memory-bw-latency", "gpu-copy-bw", "ib-traffic", "nccl-bw:pairs"),
        *("nccl-bw:fleet", "nccl-bw:alltoall"),
    }
    loopbacks = [one["value"] for one in done.results if one["benchmark"] == "ib-loopback"]
    assert loopbacks == [pytest.approx(24.4, rel=0.02)] * 32
    check_the_outcome(sb, fleet)
    check_a_swap(sb, fleet, *IN_TURN)
