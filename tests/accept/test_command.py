"""`sb accept` through real workers, on nodes that are all this machine and play their parts by a script."""

import json
import shlex
import signal
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from sb.plan.draining import drain_command
from sb.plan.hosts import Host
from sb.plan.inventory import find_hosts
from sb.report import exports
from sb.results.findings import Finding
from sb.verdict.outcome import Verdict
from tests.support.cli import command, running, sleeper, wait_for

QUICK = {"seconds": 0.1}


def accept(sb, *flags, start=False):
    process = sb.start("accept", "-c", "config.yaml", *sb.local_nodes(*"abcd"), "--output-dir", "out", *flags)
    return process if start else sb.finish(process)


def verdict(sb):
    return json.loads((sb.folder / "out/verdict.json").read_text())


def states(sb):
    return {node: found["state"] for node, found in verdict(sb)["nodes"].items()}


def test_from_a_fault_through_its_repair_to_a_burn_in(sb):
    speeds = sb.write("speeds", "100\n100\n60\n100\n")
    job = command(f"echo value=$(sed -n $((NODE_RANK + 1))p {speeds})")
    sb.config({"command": {**job, "accept": QUICK}})
    done, out = accept(sb).expect(1), sb.folder / "out"
    assert states(sb) == {"a": "accept", "b": "accept", "c": "reject", "d": "accept"}
    assert "40% below 3 other nodes; seen in 3 of 3 runs" in done.out
    assert "screened, not burned in" in done.out
    assert "the fabric was not tested" in done.out
    assert "scontrol update NodeName=c State=DRAIN Reason='sb reject: command 40% below" in done.out
    assert [host.name for host in find_hosts(out / "accepted.ini")] == ["a", "b", "d"]
    assert 'sb_node_state{node="c",state="reject"} 1' in (out / "metrics.prom").read_text()
    assert "1 of 4 nodes rejected" in (out / "report.html").read_text()
    evidence = (out / "evidence/c.txt").read_text()
    assert "Measured   60 GB/s\nExpected   100 GB/s" in evidence
    assert shlex.split(evidence.partition("Reproduce")[2].partition("\n")[0])[:2] == ["sb", "run"]
    assert "seen in 3 of 3 runs" in sb("result", "verdict", "-d", "out").expect(1).out
    assert "sb accept --resume" in sb("run", "--resume", "out").expect(2).err

    before = len(done.lines("jobs.jsonl"))
    speeds.write_text("100\n" * 4)
    again = sb("accept", "--resume", "out", "--recheck", "--burn-in", "0.3s", "-o", "json")
    jobs = [job["job"] for job in again.lines("jobs.jsonl")[before:]]
    with_controls = ["command@a", "command@b", "command@c"]
    assert sorted(job for job in jobs if job.startswith("command")) == with_controls
    assert jobs.count("cpu-burn@a") >= 3
    result = json.loads(again.out)
    assert result["campaign"]["depth"].startswith("screened, and burned in")
    assert result["nodes"]["a"]["burned_in"] == 0.3
    assert [visit["state"] for visit in result["nodes"]["c"]["history"]] == ["reject"]
    # These nodes share two cores, so what their burn-in measured may differ.
    assert not [one for one in result["nodes"]["c"]["findings"] if one["metric"] == "command/value"]


@pytest.mark.slow
def test_a_node_that_lacks_what_was_ordered_comes_with_a_command_that_shows_it(sb, gpu_node):
    sb.config({"command": {**command("echo value=1"), "accept": QUICK}})
    sb.write("order.yaml", "platforms: {ordered: {rdma_ports: 8, rdma_rate: 400}}")
    order = ["--rules", "order.yaml", "--machine-type", "ordered"]
    done = sb("accept", "-c", "config.yaml", *sb.local_nodes("a"), *order, "--output-dir", "out").expect(1)
    assert done.jobs  # It is rejected, and still tested.
    line = (done.folder / "evidence/a.txt").read_text().partition("Reproduce")[2].partition("\n")[0]
    assert "400" in replace(sb, folder=done.folder)(*shlex.split(line)[1:]).expect(1).out


@pytest.mark.parametrize("ending", ["budget", "interrupt"])
def test_an_early_end_stops_the_work_and_accepts_nobody(sb, ending):
    sleep = sleeper()
    sb.config({"command": {**command(sleep), "accept": QUICK}})
    process = accept(sb, "--budget", "16s" if ending == "budget" else "1h", start=True)
    if ending == "interrupt":
        wait_for(lambda: len(running(sleep)) == 4, "the jobs")
        process.send_signal(signal.SIGINT)
    done = sb.finish(process).expect(3 if ending == "budget" else 130)
    assert set(states(sb).values()) == {"incomplete"}
    assert list(verdict(sb)["campaign"]["left_out"]) == ["command"]
    assert "sb accept --resume out" in done.out
    assert not running(sleep)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--budget 30", "with its unit, as 90s"),
        ("--recheck", "needs --resume"),
        ("--resume .", "holds no campaign.json"),
        ("--topology nowhere", "no such topology file"),
    ],
)
def test_wrong_usage_runs_nothing(sb, flags, complaint):
    assert complaint in sb("accept", *flags.split()).expect(2).err
    assert not (sb.folder / "outputs").exists()


def test_what_a_node_said_stays_text_in_every_export():
    said = 'it said "$(reboot)" \\ <b>&\n\x1b[2J\x00\'; done'
    found = {
        "n1": [Finding('GPU "0"\\', "reject", "job", said, said)],
        "n2": [Finding("node", "incomplete", "job", said, "")],
    }
    judged = Verdict({**found, "n3": []}, [(["n1", "n3"], Finding("path", "reject", "fabric", said, ""))], [])
    first, second = (
        shlex.split(drain_command(Host(node), why)) for node, why in exports.to_drain(judged).items()
    )
    assert (len(first), second[2]) == (5, "NodeName=n2")
    assert '"$(reboot)"' in first[-1]
    suite = ElementTree.fromstring(exports.junit(judged, 1))[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["4", "2", "1"]
    assert "<b>&" in suite[0].find("failure").get("message")
    assert r'part="GPU \"0\"\\",' in exports.prometheus(judged)


def test_an_inventory_reads_back_as_it_was_but_for_its_passwords(tmp_path):
    host = Host(
        "a",
        address="10.0.0.1",
        user="ops",
        port=2200,
        ssh_args=("-o", "ProxyCommand=ssh -W %h:%p gate"),
        sudo=True,
        groups=("rack1",),
    )
    (tmp_path / "hosts.ini").write_text(exports.inventory([Host(**{**vars(host), "password": "secret"})]))
    assert find_hosts(tmp_path / "hosts.ini") == [host]
