"""Every launch mode and pattern across real sshd hosts on loopback."""

import re
import signal

import pytest

from tests.support import pythons
from tests.support.cli import command, entry, running, sleeper, wait_for
from tests.support.fabric import ibnetdiscover

ON_LOOPBACK = {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
RANK = "$RANK$OMPI_COMM_WORLD_RANK"
OPEN_MPI_5 = pytest.param("open-mpi-5", marks=pytest.mark.testbed)
# Endings are the worker's affair, and much the same under each launcher.
mainly_under_open_mpi_4 = pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("torchrun", marks=pytest.mark.slow),
        "open-mpi-4",
        pytest.param("open-mpi-5", marks=[pytest.mark.testbed, pytest.mark.slow]),
    ],
    indirect=True,
)


@pytest.fixture(params=["torchrun", "open-mpi-4", OPEN_MPI_5])
def launcher(request, sb, cluster, on):
    """A mode for two hosts with two ranks each, and the flags to run it with."""
    if request.param == "open-mpi-5":  # Its daemons refuse loopback on a machine with any other interface.
        hosts = re.sub(r"(?m)^node", "n", request.getfixturevalue("bed").inventory.read_text())
        inventory = sb.write("hosts.ini", f"{hosts}ansible_python_interpreter={pythons.with_open_mpi(5)}\n")
        return {"name": "mpi", "proc_num": 2}, ["--no-docker", "-f", inventory, "--limit", "n1,n2"]
    cluster.add("n1"), cluster.add("n2")
    if request.param == "torchrun":
        return {"name": "torch.distributed", "proc_num": 2}, on()
    mode = {"name": "mpi", "proc_num": 2, "mca": ON_LOOPBACK}
    return mode, on(ansible_python_interpreter=pythons.with_open_mpi(4))


def test_ranks_span_hosts_and_report_where_they_ran(sb, launcher):
    mode, flags = launcher
    run = f'test "$A$B" = "a b\'c$L" && echo value=$(echo $TEST_HOST $(hostname) | tr -dc 0-9 | cut -c1){RANK}$L'
    collectives = "mpi-collectives" if mode["name"] == "mpi" else "torch-collectives"
    benchmarks = {
        "command": command(run, env={"A": "a b'c"}, prefix="B={proc_rank} L={proc_rank}", **mode),
        collectives: entry({"device": "cpu", "maxbytes": "4K"}, **{**mode, "proc_num": 1}),
    }
    done = sb.run(benchmarks, *flags, "--smoke").expect(0)
    for node, values in {"n1": [100, 111], "n2": [220, 231]}.items():
        row = done.summary[node]
        assert [row["command/value:0"], row["command/value:1"]] == values
        assert all(
            row[f"{collectives}/{op}_4096_busbw"] > 0
            for op in ("allreduce", "allgather", "alltoall", "sendrecv")
        )
    assert {(line["node"], *line["peers"]) for line in done.results} == {("n1", "n2"), ("n2", "n1")}


def test_one_failed_rank_is_named_and_the_others_values_are_kept(sb, launcher):
    mode, flags = launcher
    done = sb.run(
        {"command": command(f"[ {RANK} != 2 ] && sleep 1 && echo value={RANK}", **mode)}, *flags
    ).expect(1)
    assert done.job["reason"] == "n2: rank 0: the command exited with status 1"
    assert done.values == {("n1", 0): 0, ("n1", 1): 1, ("n2", 1): 3}


@mainly_under_open_mpi_4
def test_a_crashed_rank_frees_those_that_wait_for_it(sb, launcher):
    mode, flags = launcher
    sleep = sleeper()
    run = f"if [ {RANK} = 3 ]; then kill -KILL $PPID; else {sleep}; fi"
    done = sb.run({"command": command(run, timeout=250, **mode)}, *flags).expect(1)
    assert done.job["status"] == "failed"
    assert "n2: rank 1: it died" in done.job["reason"]
    assert not running(sleep)


@mainly_under_open_mpi_4
def test_ctrl_c_ends_the_ranks_on_every_host(sb, launcher):
    mode, flags = launcher
    sleep = sleeper()
    process = sb.start_run({"command": command(sleep, **mode)}, *flags)
    wait_for(lambda: len(running(sleep)) == 4, "all ranks")
    process.send_signal(signal.SIGINT)
    assert sb.finish(process).expect(130).job["status"] == "interrupted"
    assert not running(sleep)


def test_a_hang_in_a_group_names_the_rank_that_did_not_finish(sb, cluster, on):
    cluster.add("n1"), cluster.add("n2")
    run = f"[ $OMPI_COMM_WORLD_RANK = 0 ] || {sleeper()}"
    flags = on(ansible_python_interpreter=pythons.with_open_mpi(4))
    job = sb.run({"command": command(run, {}, timeout=5, name="mpi", mca=ON_LOOPBACK)}, *flags).expect(1).job
    assert job["status"] == "timeout"
    assert job["reason"].startswith("n2: not finished after 5 s")
    assert job["return_codes"] == {"n1": [0], "n2": [124]}


@pytest.mark.parametrize(("name", "version"), [("torch.distributed", 4), ("mpi", 4), ("mpi", 5)])
def test_each_node_runs_its_own_job_when_node_num_is_1(sb, cluster, on, name, version):
    cluster.add("n1"), cluster.add("n2")
    benchmark = command(
        "echo value=$WORLD_SIZE$OMPI_COMM_WORLD_SIZE$NNODES", name=name, proc_num=2, node_num=1
    )
    done = sb.run(
        {"command": benchmark}, *on(ansible_python_interpreter=pythons.with_open_mpi(version))
    ).expect(0)
    assert (len(done.jobs), [line["value"] for line in done.results]) == (2, [21] * 4)


def test_every_pattern(sb, cluster, on):
    for number in range(1, 5):
        cluster.add(f"n{number}")
    sb.write("fabric", ibnetdiscover([["n1", "n3"], ["n2", "n4"]]))
    patterns = {
        "all": {"type": "all-nodes"},
        "pairs": {"type": "pair-wise"},
        "batch": {"type": "k-batch", "batch": 2},
        "topo": {"type": "topo-aware", "ibnetdiscover": "fabric", "min_dist": 2, "max_dist": 4},
    }
    run = "echo value=$OMPI_COMM_WORLD_SIZE$SB_MODE_SERIAL_INDEX$SB_MODE_PARALLEL_INDEX"
    benchmarks = {
        f"command:{n}": command(run, name="mpi", mca=ON_LOOPBACK, pattern=p) for n, p in patterns.items()
    }
    done = sb.run(benchmarks, *on(ansible_python_interpreter=pythons.with_open_mpi(4))).expect(0)
    assert {line["job"].removeprefix("command:"): line["value"] for line in done.results} == {
        "all@n1+3": 400,
        "pairs@n1+n4": 200, "pairs@n2+n3": 201, "pairs@n1+n2": 210, "pairs@n3+n4": 211,
        "pairs@n1+n3": 220, "pairs@n4+n2": 221,
        "batch@n1+n2": 200, "batch@n3+n4": 201,
        "topo@n1+n3": 200, "topo@n2+n4": 201, "topo@n1+n2": 210, "topo@n3+n4": 211,
    }  # fmt: skip


def test_tcp_between_pairs_needs_no_launcher(sb, cluster, on):
    for number in range(1, 4):
        cluster.add(f"n{number}")
    done = sb.run({"tcp-bw": entry({"streams": 2}, pattern={"type": "pair-wise"})}, *on(), "--smoke").expect(
        0
    )
    rates = {(line["metric"], line["node"], *line["peers"]): line["value"] for line in done.results}
    assert len(rates) == 18
    assert rates["send_bw", "n1", "n3"] == rates["recv_bw", "n3", "n1"] > 0


def test_a_prefix_that_fails_on_one_host_is_blamed_on_that_host(sb, cluster, on):
    cluster.add("n1"), cluster.add("n2")
    benchmark = command("sleep 5", {}, name="mpi", mca=ON_LOOPBACK, prefix="test $TEST_HOST = n2 && exit 7;")
    job = (
        sb.run({"command": benchmark}, *on(ansible_python_interpreter=pythons.with_open_mpi(4))).expect(1).job
    )
    assert (job["cause"], job["reason"]) == ("setup", "n2: it never started; see the log")
