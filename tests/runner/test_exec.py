"""`sb exec`, alone and under the user's own launcher."""

import sys

import pytest

from sb.node.network import free_port
from tests.support.cli import command, entry, need_program, running, sleeper


def exec_(sb, benchmarks, **options):
    return sb("exec", "-c", sb.config(benchmarks), "--smoke", "--output-dir", "out", "-o", "json", **options)


def test_each_benchmark_runs_once_whatever_its_modes_and_a_failure_sets_the_exit_code(sb):
    sleep = sleeper()
    benchmarks = {
        "command:hang": command(f"{sleep} | cat", timeout=0.5),
        "command": command("echo value=3", proc_num=8),
        "tensor-copy": {"enable": True},
    }
    done = exec_(sb, benchmarks).expect(1)
    assert list(done.statuses.values()) == ["timeout", "ok", "ok"]
    assert [line["metric"] for line in done.results] == ["value", "copy_bw"]
    assert done.out.startswith("{")
    assert not running(sleep)


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_the_ranks_of_a_launcher_meet_and_share_a_folder(sb, name):
    if name == "torchrun":
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--no-python",
            "--nproc-per-node=2",
            f"--master-port={free_port()}",
        ]
    else:
        launcher = [need_program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    benchmarks = {
        "command": command("echo value=1$LOCAL_RANK$OMPI_COMM_WORLD_LOCAL_RANK"),
        "torch-collectives": entry({"operation": "allreduce", "device": "cpu"}),
        "tcp-bw": entry(),
    }
    done = exec_(sb, benchmarks, launcher=launcher).expect(0)
    assert list(done.statuses.values()) == ["ok"] * 6
    (row,) = done.summary.values()
    assert (row["command/value:0"], row["command/value:1"]) == (10, 11)
    assert row["torch-collectives/allreduce_65536_busbw"] > 0
    assert row["tcp-bw/recv_bw:1"] == row["tcp-bw/send_bw:0"]
