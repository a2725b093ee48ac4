"""Separate hosts: no sb installed, no shared disk, no logging in to each other. Run by `make test-cluster`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import pythons
from tests.support.cli import command, entry, running, sleeper, wait_for

pytestmark = pytest.mark.testbed
FREEZER = Path("/sys/fs/cgroup/freezer")


@pytest.mark.parametrize(("version", "transport"), [(4, "fabric"), (5, "ssh")])
def test_mpi_across_hosts_that_cannot_log_in_to_each_other(sb, bed, on_bed, version, transport):
    assert bed("exec", "node1", "ssh -o BatchMode=yes node2 echo in", check=False) == ""
    run = "echo value=$(hostname | tr -d node)$OMPI_COMM_WORLD_RANK"
    benchmarks = {
        "command": command(run, name="mpi", proc_num=2),
        "mpi-collectives": entry(name="mpi", pattern={"type": "pair-wise"}),
    }
    flags = on_bed(transport, ansible_python_interpreter=pythons.with_open_mpi(version))
    done = sb.run(benchmarks, *flags, "--smoke").expect(0)
    assert [row["command/value:1"] for row in done.summary.values()] == [11, 23, 35]
    assert done.summary["node3"]["mpi-collectives/allreduce_0_0:65536_busbw"] > 0


def test_torchrun_across_hosts_whose_names_resolve_to_loopback_or_not_at_all(sb, bed, on_bed):
    for name in bed.names:
        bed(
            "exec",
            name,
            f"cp /etc/hosts /etc/hosts.kept; printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' >/etc/hosts",
        )
    try:
        benchmarks = {
            "torch-collectives": entry(name="torch.distributed", proc_num=1),
            "mpi-collectives": entry(name="mpi"),
        }
        done = sb.run(benchmarks, *on_bed(ansible_python_interpreter=sys.executable), "--smoke").expect(0)
    finally:
        for name in bed.names:
            bed("exec", name, "cp /etc/hosts.kept /etc/hosts")
    assert all(row["torch-collectives/alltoall_65532_busbw"] > 0 for row in done.summary.values())


def test_tcp_bw_reads_a_slowed_link_for_what_it_is(sb, bed, on_bed):
    bed("slow-link", "node2", "200mbit")
    try:
        done = sb.run(
            {"tcp-bw": entry(pattern={"type": "pair-wise"})}, *on_bed(), "--limit", "node[1-2]"
        ).expect(0)
    finally:
        bed("slow-link", "node2", "off")
    rates = [line["value"] for line in done.results if line["metric"] == "recv_bw"]
    assert rates == [pytest.approx(0.025 * 0.956, rel=0.15)] * 2  # less the headers


def test_a_password_logs_in_and_opens_sudo_and_shows_nowhere(sb, bed, on_bed, transport):
    secret = "it's a $ecret"
    hashed = subprocess.run(
        ["openssl", "passwd", "-6", "-stdin"], input=secret, capture_output=True, text=True
    ).stdout
    bed("exec", "node1", "sed", "-i", f"s|^ops:[^:]*:|ops:{hashed.strip()}:|", "/etc/passwd")
    bed("exec", "node1", "echo 'ops ALL=(ALL) ALL' >/etc/sudoers.d/ops; echo 'ops:*:1::::::' >>/etc/shadow")
    bed("exec", "node1", "sed", "-i", f"s|^ops:[^:]*:|ops:{hashed.strip()}:|", "/etc/shadow")
    flags = on_bed(transport, without=("ansible_user", "ansible_ssh_private"), ansible_user="ops")
    sb.env["SB_HOST_PASSWORD"] = secret
    done = sb.run(
        {"command": command("echo value=$(id -u)")}, *flags, "--sudo", "--limit", "node1,node2"
    ).expect(3)
    assert done.values == {("node1", 0): 0}
    assert "login as ops was refused" in done.jobs["command@node2"]["reason"]
    assert f"node1: connected by {transport}" in (done.folder / "sb-run.log").read_text()
    assert "$ecret" not in done.everything_written()


def test_without_sudo_rights_the_run_goes_on_as_the_user(sb, bed, on_bed):
    bed("exec", "node3", "rm /etc/sudoers.d/ops")
    flags = on_bed(without=("ansible_user",), ansible_user="ops", ansible_become="true")
    done = sb.run({"command": command("echo value=$(id -u)")}, *flags, "--limit", "!node1").expect(0)
    assert done.values == {("node2", 0): 0, ("node3", 0): 7700}
    assert "node3: sudo is missing or refuses" in done.err


def test_a_blip_shorter_than_the_lease_costs_nothing(sb, bed, on_bed):
    run = "touch /tmp/began; while [ ! -e /tmp/blip ]; do sleep 0.1; done; echo value=1; touch /tmp/ended"
    process = sb.start_run({"command": command(run)}, *on_bed(), "--limit", "node1")
    wait_for(lambda: bed("exec", "node1", "ls /tmp/began", check=False), "the job")
    bed("cut", "node1")
    bed("exec", "node1", "touch /tmp/blip; while [ ! -e /tmp/ended ]; do sleep 0.1; done; sleep 2")
    bed("heal", "node1")
    assert sb.finish(process).expect(0).values == {("node1", 0): 1}


def test_what_a_job_started_through_sudo_is_ended_too(sb, on_bed):
    sleep = sleeper()
    benchmarks = {
        "command": command(f"sudo -n sh -c 'setsid {sleep}; true'", timeout=2),
        "command:next": command("echo value=1"),
    }
    done = sb.run(
        benchmarks, *on_bed(without=("ansible_user",), ansible_user="ops"), "--limit", "node2"
    ).expect(1)
    assert list(done.statuses.values()) == ["timeout", "ok"]
    assert not running(sleep)


@pytest.mark.slow
@pytest.mark.skipif(
    not FREEZER.is_dir(), reason="needs the cgroup v1 freezer, whose processes outlive SIGKILL"
)
def test_a_process_that_cannot_be_killed_marks_its_node_as_wedged(sb, on_bed):
    group = FREEZER / f"sb-test-{os.getpid()}"
    group.mkdir()
    try:
        run = f"echo $$ >{group}/tasks; echo FROZEN >{group}/freezer.state; sleep 1"
        benchmarks = {"command": command(run, timeout=1), "command:next": command("echo value=1")}
        done = sb.run(benchmarks, *on_bed(), "--limit", "node1").expect(1)
    finally:
        (group / "freezer.state").write_text("THAWED")
        wait_for(lambda: not (group / "tasks").read_text(), "it to die")
        group.rmdir()
    assert list(done.statuses.values()) == ["timeout", "unreachable"]
    assert "survived SIGKILL; the node needs a reboot" in done.jobs["command@node1"]["reason"]
