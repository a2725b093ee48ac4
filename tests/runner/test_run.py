"""Whole runs through real workers, on this machine."""

import json
import os
import re
import socket
import subprocess
from types import SimpleNamespace

import pytest

import sb as api
from sb.worker.environment import job_environment
from tests.support import pythons
from tests.support.analysis import data_file
from tests.support.cli import command, entry, need_program

HERE = socket.gethostname().partition(".")[0]
PLUGIN = """
import os
from dataclasses import dataclass
from sb import Context, Metric, benchmark, option

@dataclass(frozen=True)
class Params:
    factor: int = option(2, "What to multiply by.")

@benchmark("%s")
def mine(params: Params, ctx: Context):
    '''Multiplies.'''
    ranks = ctx.gather(ctx.place.rank)
    yield Metric("product", params.factor * (ctx.place.rank + 1), "x", "higher")
    yield Metric("total", sum(ranks), reduce="sum")
"""


def test_the_default_suite_measures_this_machine(sb):
    done = sb("run", "--smoke", "--output-dir", "out").expect(0)
    assert [job["benchmark"] for job in done.jobs.values()] == [
        "matmul",
        "tensor-copy",
        "torch-collectives",
        "tcp-bw",
    ]
    assert all(
        line["value"] > 0 and line["unit"] and line["better"] and line["smoke"] for line in done.results
    )
    assert "matmul/nosharding_time" in done.summary[HERE]
    assert re.search(r"(?m)^tensor-copy +1 ok$", done.out)
    assert "copy_bw" not in done.out, "a smoke run's figures mean nothing"
    assert "\x1b" not in done.out + done.err


def test_the_run_folder_keeps_the_contract(sb):
    done = sb.run({"command:a": command("echo value=1$PROC_RANK", proc_num=2)}, *sb.local_nodes("n1")).expect(
        0
    )
    job = done.job
    assert {
        name: job[name]
        for name in ("job", "attempt", "benchmark", "nodes", "smoke", "status", "cause", "reason")
    } == {
        "job": "command:a@n1",
        "attempt": 1,
        "benchmark": "command:a",
        "nodes": ["n1"],
        "smoke": False,
        "status": "ok",
        "cause": None,
        "reason": None,
    }
    assert sorted((done.folder / job["log"]).read_text().splitlines()) == ["[0] value=10", "[1] value=11"]
    line = min(done.results, key=lambda line: line["rank"])
    assert line.items() >= {
        "schema": 1, "job": "command:a@n1", "attempt": 1, "node": "n1", "benchmark": "command:a",
        "metric": "value", "rank": 0, "value": 10, "unit": "GB/s", "better": "higher",
    }.items()  # fmt: skip
    row = {
        "command:a/return_code:0": 0,
        "command:a/return_code:1": 0,
        "command:a/value:0": 10,
        "command:a/value:1": 11,
    }
    assert done.summary == {"n1": row}
    assert json.loads((done.folder / "nodes/n1/results-summary.json").read_text()) == row
    assert [job["job"] for job in json.loads((done.folder / "plan.json").read_text())["jobs"]] == [
        "command:a@n1"
    ]


@pytest.mark.parametrize("prefix", ["A={proc_rank}0 B=x", "A=$(({proc_rank}*10)) B='x' nice"])
def test_ranks_see_their_prefix_their_env_as_text_and_superbenchs_variables(sb, prefix):
    text = 'it\'s $HOME `id` "q"; é'
    run = 'echo value=$A; printf "%s|" "$B" "$T" "$ALL" $NNODES $NODE_RANK $OMP_NUM_THREADS; cat $SB_WORKSPACE/hostfile'
    benchmarks = {"command": command(run, proc_num=2, prefix=prefix, env={"T": text})}
    done = sb.run(benchmarks, *sb.local_nodes("n1", "n2"), env={"ALL": 7}).expect(0)
    assert done.values == {("n1", 0): 0, ("n1", 1): 10, ("n2", 0): 0, ("n2", 1): 10}
    assert f"[1] x|{text}|7|2|1|1|n1\n" in (done.folder / done.jobs["command@n2"]["log"]).read_text()


@pytest.mark.parametrize(("last", "is_a_fork"), [("", True), ("env B=1", True), ("timeout 60", False)])
def test_a_prefix_that_only_places_its_rank_needs_no_new_python(sb, last, is_a_fork):
    cpu = max(os.sched_getaffinity(0))
    run = "echo value=$(nice); grep Cpus_allowed_list /proc/self/status; tr '\\0' ' ' </proc/$PPID/cmdline"
    prefix = f"A=1 taskset -c $(({cpu} + {{proc_rank}})) nice -n 3 {last}"
    done = sb.run({"command": command(run, prefix=prefix)}, *sb.local_nodes("a")).expect(0)
    log = (done.folder / done.job["log"]).read_text()
    assert done.values == {("a", 0): min(19, os.nice(0) + 3)}
    assert (f"Cpus_allowed_list:\t{cpu}\n" in log, "sb-worker" in log) == (True, is_a_fork)


@pytest.mark.parametrize(("last", "is_a_fork"), [("", True), ("timeout 60", False)])
def test_a_prefix_of_superbench_computes_a_variable_and_binds_memory(sb, last, is_a_fork):
    if subprocess.run([need_program("numactl"), "-N0", "-m0", "true"], capture_output=True).returncode:
        pytest.skip("this machine lets no process bind its memory")
    run = "echo value=$GPU; numactl --show; tr '\\0' ' ' </proc/$PPID/cmdline"
    prefix = f"GPU=$(({{proc_rank}} + 5)) numactl -N $(({{proc_rank}}%4)) -m $(({{proc_rank}}%4)) {last}"
    done = sb.run({"command": command(run, prefix=prefix)}, *sb.local_nodes("a")).expect(0)
    log = (done.folder / done.job["log"]).read_text()
    assert (done.values, "policy: bind" in log, "sb-worker" in log) == ({("a", 0): 5}, True, is_a_fork)


def test_a_prefix_that_cannot_place_its_rank_says_why(sb):
    done = sb.run({"command": command("echo value=1", prefix="taskset -c 999999")}).expect(1)
    assert "taskset: failed" in " ".join(done.job["log_tail"])


def test_a_variable_that_the_interpreter_reads_at_start_takes_effect(sb):
    sb.write("lib/helper.py", "NUMBER = 5")
    sb.write("mine.py", (PLUGIN % "mine").replace("params.factor *", "__import__('helper').NUMBER *"))
    done = sb.run({"mine": entry(env={"PYTHONPATH": str(sb.folder / "lib")})}, plugins=["mine.py"]).expect(0)
    assert done.summary[HERE]["mine/product"] == 5


def overlap(path):
    running = most = 0
    for event in path.read_text().split():
        running += 1 if event == "in" else -1
        most = max(most, running)
    return most


TRACE = "echo in >>trace; sleep 0.3; echo out >>trace; echo value=1"


def test_parallel_ranks_start_together_however_late_one_is(sb):
    sb.run({"command": command(TRACE, proc_num=3, prefix="sleep {proc_rank};")}).expect(0)
    assert overlap(sb.folder / "trace") == 3


def test_ranks_in_turn_never_overlap(sb):
    done = sb.run({"command": command(TRACE, proc_num=3, parallel=False)}).expect(0)
    assert (overlap(sb.folder / "trace"), [line["rank"] for line in done.results]) == (1, [0, 1, 2])


def test_concurrency_bounds_jobs_across_the_fleet(sb):
    run = "echo in >>trace; sleep 1; echo out >>trace; echo value=1"
    sb.run({"command": command(run)}, *sb.local_nodes("a", "b", "c", "d"), "--concurrency", 2).expect(0)
    assert overlap(sb.folder / "trace") == 2


def test_a_slow_node_holds_up_no_other_until_a_pattern_needs_all(sb):
    benchmarks = {
        "command:first": command("while [ $NODE_RANK = 0 -a ! -e go ]; do sleep 0.05; done", {}),
        "command:second": command("touch go; echo second >>trace", {}),
        "command:third": command("echo third >>trace", {}, pattern={"type": "k-batch", "batch": 1}),
    }
    sb.run(benchmarks, *sb.local_nodes("a", "b")).expect(0)
    assert (sb.folder / "trace").read_text().split() == ["second", "second", "third", "third"]


def test_a_plug_in_file_runs_with_models_repeats_and_reduction(sb):
    sb.write("plugins/mine.py", PLUGIN % "pytorch-toy")
    model = {**entry({"factor": 3, "run_count": 2}, proc_num=2), "frameworks": ["pytorch"], "models": ["toy"]}
    done = sb.run({"toy_models": model}, plugins=["plugins/mine.py"]).expect(0)
    names = {
        name.removeprefix("toy_models/pytorch-toy/"): value for name, value in done.summary[HERE].items()
    }
    assert names == {
        **{
            f"{repeat}/{name}": v
            for repeat in (0, 1)
            for name, v in [("product:0", 3), ("product:1", 6), ("total", 2)]
        },
        "return_code:0": 0,
        "return_code:1": 0,
    }


def test_an_installed_plug_in_is_found_and_sent_to_the_node(sb):
    sb.write("site/acme/__init__.py", "")
    sb.write("site/acme/bench.py", PLUGIN % "acme")
    sb.write("site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
    sb.write("site/acme-1.dist-info/entry_points.txt", "[sb.benchmarks]\nacme = acme.bench\n")
    sb.env["PYTHONPATH"] = str(sb.folder / "site")
    assert "acme" in json.loads(sb("benchmark", "list").out)
    done = sb.run({"acme": entry(prefix="env -u PYTHONPATH")}).expect(0)
    assert done.summary[HERE]["acme/product"] == 2


def test_a_broken_plug_in_is_named_with_its_line(sb):
    sb.write("mine.py", "\nimport absent_library\n")
    done = sb.run({"matmul": entry()}, plugins=["mine.py"]).expect(2)
    assert "mine.py:2: ModuleNotFoundError" in done.err


def test_the_node_side_runs_on_python_3_9_and_an_older_one_is_explained(sb):
    old, oldest = pythons.of_version("3.6"), pythons.of_version("3.9")
    lines = [
        f"{n} ansible_connection=local ansible_python_interpreter={p}\n"
        for n, p in [("a", oldest), ("b", old)]
    ]
    sb.write("mine.py", PLUGIN % "mine")
    benchmarks = {
        "command": command("echo value=1", prefix="nice"),
        "tcp-bw": entry(proc_num=2),
        "mine": entry(),
    }
    hosts = sb.write("hosts.ini", "".join(lines))
    done = sb.run(benchmarks, "--no-docker", "-f", hosts, "--smoke", plugins=["mine.py"]).expect(3)
    assert {status for job, status in done.statuses.items() if job.endswith("@a")} == {"ok"}
    assert done.jobs["mine@b"]["cause"] == "setup"
    assert "sb needs 3.9 or later" in done.jobs["mine@b"]["reason"]


def test_a_node_with_python_2_is_told_what_to_install(sb):
    line = f"a ansible_connection=local ansible_python_interpreter={pythons.of_version('2.7')}\n"
    done = sb.run({"command": command("true")}, "--no-docker", "-f", sb.write("hosts.ini", line)).expect(3)
    assert "install Python 3.9 or later" in done.job["reason"]


@pytest.mark.parametrize(("flags", "code", "status"), [([], 1, "failed"), (["--smoke"], 0, "skipped")])
def test_a_benchmark_that_sb_lacks_says_what_to_use(sb, flags, code, status):
    job = sb.run({"gpcnet-network-test": entry()}, *flags).expect(code).job
    assert job["status"] == status
    assert "use 'mpi-collectives' instead" in job["reason"]


def test_a_secret_variable_reaches_the_rank_and_nothing_else(sb):
    benchmarks = {"command": command('echo "token $API_TOKEN"; test $API_TOKEN = s3cr3t-value && exit 5')}
    done = sb.run(benchmarks, env={"API_TOKEN": "s3cr3t-value"}).expect(1)
    assert done.job["reason"] == "the command exited with status 5: token ***"
    assert "s3cr3t" not in done.everything_written()


def test_a_folder_that_holds_a_run_is_never_overwritten(sb):
    before = sb.run({"command": command("echo value=1")}).expect(0).results
    again = sb.run({"command": command("echo value=2")}).expect(2)
    assert "--resume" in again.err
    assert again.results == before


def test_the_python_api(sb, monkeypatch):
    monkeypatch.setenv("SB_STATE_DIR", sb.env["SB_STATE_DIR"])
    config = sb.config({"command": command("echo value=4")})
    done = api.run(config, output_dir=sb.folder / "out")
    assert (done.exit_code, done.jobs[0].status, done.results[0].value) == (0, "ok", 4)
    assert api.load_results(done.folder) == done
    assert all(getattr(api, name) for name in api.__all__)


def test_judging_from_python_gives_what_the_command_writes(sb):
    rates = {f"n{number}": {"mem-bw/h2d_bw": 10 if number == 3 else 25} for number in range(8)}
    summary = data_file(sb.folder, **rates)
    judged = api.judge(str(summary))
    assert [name for name, node in judged["nodes"].items() if node["state"] == "reject"] == ["n3"]
    assert judged == json.loads(sb("result", "verdict", "-d", summary, "-o", "json").expect(1).out)
    with pytest.raises(api.UsageError, match="nowhere"):
        api.judge(summary, thresholds=sb.folder / "nowhere.yaml")


def test_a_pods_defaults_for_torchrun_do_not_reach_ours():
    order = SimpleNamespace(mode="torch.distributed", nodes=["a"], node_rank=0, env={"PET_TEE": "3"})
    env = job_environment({"PET_RDZV_ENDPOINT": "other:1", "HOME": "/h"}, order, ("127.0.0.1", 1))
    assert ("PET_RDZV_ENDPOINT" in env, env["PET_TEE"], env["HOME"]) == (False, "3", "/h")
