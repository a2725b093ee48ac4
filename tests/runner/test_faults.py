"""A fault costs only its own jobs, is named, and leaves nothing running."""

import os
import signal
import sys

import pytest

from tests.support.cli import command, command_lines, entry, running, sleeper, wait_for

FINE = command("echo value=1")


@pytest.fixture
def on_a(sb):
    return sb.local_nodes("a")


def test_a_failed_rank_keeps_the_others_values_under_their_own_numbers(sb, on_a):
    run = "if [ $PROC_RANK = 2 ]; then echo first; echo disk on fire; exit 7; fi; echo value=1$PROC_RANK"
    done = sb.run({"command": command(run, proc_num=4), "command:next": FINE}, *on_a).expect(1)
    job = done.jobs["command@a"]
    assert (job["status"], job["cause"], job["log_tail"]) == ("failed", "unknown", ["first", "disk on fire"])
    assert job["reason"] == "rank 2: the command exited with status 7: disk on fire"
    row = done.summary["a"]
    assert [row.get(f"command/value:{rank}") for rank in range(4)] == [10, 11, None, 13]
    assert [row[f"command/return_code:{rank}"] for rank in range(4)] == [0, 0, 32, 0]
    assert done.statuses["command:next@a"] == "ok"


@pytest.mark.parametrize(
    ("benchmark", "cause", "reason"),
    [
        (command("kill -SEGV $PPID; sleep 1"), "unknown", "was killed by SIGSEGV"),
        (command("no-such-program"), "setup", "not found"),
        (command("echo value=1", prefix="no-such-wrapper"), "setup", "exited with status 127"),
        (command("echo value=1", prefix="true"), "setup", "before it had finished"),
        (command("echo nothing"), "unknown", "no match"),
        (command("echo value=nan"), "unknown", "is nan, which is not a valid result"),
        (
            command("echo value=1", name="mpi", env={"PATH": "/nowhere"}),
            "setup",
            "mpirun is not on this node's PATH",
        ),
    ],
)
def test_a_failure_is_named(sb, benchmark, cause, reason):
    done = sb.run({"command": benchmark}).expect(1)
    assert (done.job["status"], done.job["cause"], done.results) == ("failed", cause, [])
    assert reason in done.job["reason"]
    assert reason in done.out


def test_a_hang_ends_at_its_deadline_even_if_it_resists(sb, on_a):
    sleep = sleeper()
    run = f"[ $PROC_RANK = 1 ] && echo value=5 && exit; trap '' TERM; (setsid {sleep} &); echo stuck here; {sleep}"
    benchmarks = {"command": command(run, timeout=1, proc_num=2, parallel=False), "command:next": FINE}
    done = sb.run(benchmarks, *on_a).expect(1)
    job = done.jobs["command@a"]
    assert (job["status"], job["reason"]) == ("timeout", "rank 0: not finished after 1 s")
    assert job["log_tail"] == ["stuck here"]
    assert done.summary["a"].items() >= {"command/return_code:0": 124, "command/value:1": 5}.items()
    assert done.statuses["command:next@a"] == "ok"
    assert not running(sleep)


def test_a_child_left_in_the_background_neither_holds_up_the_job_nor_survives_it(sb):
    sleep = sleeper()
    sb.run({"command": command(f"setsid {sleep} & echo value=1")}).expect(0)
    assert not running(sleep)


def test_a_flood_of_binary_output_is_capped_and_its_last_words_still_count(sb):
    run = r"echo begin; printf '\377\033[2J\n'; yes flood | head -c 200000000; echo; echo value=3"
    done = sb.run({"command": command(run)}).expect(0)
    log = (done.folder / done.job["log"]).read_text()
    assert (log[:5], log[-8:], done.results[0]["value"]) == ("begin", "value=3\n", 3)
    assert len(log) < 600_000


def test_a_nodes_words_cannot_steer_the_terminal(sb):
    done = sb.run({"command": command(r"printf '\033[2J[red]x\007'; exit 1")}).expect(1)
    assert "[red]x" in done.out
    assert not {"\x1b", "\x07"} & set(done.out + done.err)


def test_a_gpu_benchmark_never_falls_back_to_the_cpu(sb):
    done = sb.run({"matmul": entry(prefix="CUDA_VISIBLE_DEVICES=99")}).expect(1)
    assert (done.job["cause"], done.results) == ("setup", [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_everything_keeps_what_was_measured_and_can_be_resumed(sb, number):
    sleep = sleeper()
    slow = command(f"[ -e go ] || {sleep}; echo value=2")
    process = sb.start_run(
        {"command:a": FINE, "command:b": slow, "command:c": FINE}, *sb.local_nodes("n1", "n2")
    )
    wait_for(lambda: len(running(sleep)) == 2, "both nodes to be busy")
    process.send_signal(number)
    done = sb.finish(process).expect(130)
    assert not running(sleep)
    assert sorted(done.statuses.values()) == ["interrupted", "interrupted", "ok", "ok"]
    assert done.summary["n1"]["command:a/value"] == 1

    sb.write("go", "")
    done = sb("run", "--resume", "out").expect(0)
    attempts = [
        (line["benchmark"], line["attempt"]) for line in done.lines("jobs.jsonl") if line["nodes"] == ["n1"]
    ]
    assert attempts == [("command:a", 1), ("command:b", 1), ("command:b", 2), ("command:c", 1)]


def test_after_the_control_process_is_killed_nothing_runs_on_and_cut_off_lines_do_no_harm(sb, on_a):
    sleep = sleeper()
    process = sb.start_run(
        {"command:a": FINE, "command:b": command(f"[ -e go ] || {sleep}; echo value=2")}, *on_a
    )
    wait_for(lambda: running(sleep), "the job")
    process.kill()
    wait_for(lambda: not running(sleep), "the worker to end the job", 20)
    for name in ("jobs.jsonl", "results.jsonl"):
        with (sb.folder / "out" / name).open("a") as file:
            file.write('{"schema": 1, "job": "comm')
    sb.write("go", "")
    done = sb("run", "--resume", "out").expect(0)
    assert [line["value"] for line in done.results] == [1, 2]


def test_a_result_that_never_reached_the_folder_comes_from_the_journal(sb, on_a):
    run = "echo ran >>runs; while [ ! -e go ]; do sleep 0.05; done; echo value=8"
    process = sb.start_run({"command": command(run)}, *on_a)
    wait_for((sb.folder / "runs").exists, "the job")
    process.send_signal(signal.SIGSTOP)
    sb.write("go", "")
    state = sb.folder.parent / "state"
    wait_for(
        lambda: any(
            '"value":8.0' in (text := p.read_text()) and '"done"' in text
            for p in state.glob("*/*/journal.jsonl")
        ),
        "the journal",
    )
    process.kill()
    done = sb("run", "--resume", "out").expect(0)
    assert (done.values, (sb.folder / "runs").read_text()) == ({("a", 0): 8}, "ran\n")


def test_a_worker_that_hears_nothing_ends_its_work_after_the_lease(sb):
    sleep = sleeper()
    process = sb.start_run({"command": command(f"! mkdir began || {sleep}; echo value=1")}, "--lease", 2)
    wait_for(lambda: running(sleep), "the job")
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: not running(sleep), "the lease to run out", 20)
    process.send_signal(signal.SIGCONT)
    done = sb.finish(process).expect(0)
    assert [job["status"] for job in done.lines("jobs.jsonl")][1:] == ["ok"]
    assert "sb was suspended for too long during command" in done.out
    assert "Check its management network" not in done.out


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("sb/benchmarks/tools/command.py", lambda content: b""),
        ("sb/worker/job.py", lambda content: bytes(len(content))),
        ("sb/worker/__pycache__/job.*.pyc", lambda content: content[:2000]),
    ],
)
def test_code_that_a_crash_damaged_on_the_node_is_sent_again(sb, on_a, tmp_path_factory, name, damage):
    state = tmp_path_factory.mktemp("own")
    sb.env["SB_STATE_DIR"] = str(state)
    sb.run({"command": FINE}, *on_a).expect(0)
    (path,) = state.glob(f"*/code-*/{name}")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    sb("run", "-c", "config.yaml", *on_a, "--output-dir", "again").expect(0)
    assert len(path.read_bytes()) > 2000
    assert path.suffix == ".pyc" or path.read_bytes() == whole


def test_heartbeats_keep_a_quiet_job_alive_past_the_lease(sb):
    sb.run({"command": command("sleep 5; echo value=1")}, "--lease", 2).expect(0)


def worker_of(pid):
    """A command's shell is the child of its rank, which is the child of the worker."""
    for _ in range(2):
        with open(f"/proc/{pid}/stat") as stat:
            pid = int(stat.read().rpartition(")")[2].split()[1])
    assert "sb-worker" in command_lines()[pid]
    return pid


def test_a_killed_worker_leaves_no_rank_behind_and_is_replaced(sb):
    sleep = sleeper()
    benchmarks = {
        "command:a": command(f"echo about to; [ $NODE_RANK = 1 ] || ! mkdir began || exec {sleep}", {}),
        "command:b": FINE,
    }
    process = sb.start_run(benchmarks, *sb.local_nodes("n1", "n2"))
    (job,) = wait_for(lambda: running(sleep), "the job")
    wait_for((sb.folder / "out/nodes/n1/logs").exists, "its log")
    os.kill(worker_of(job), signal.SIGKILL)
    done = sb.finish(process).expect(0)
    of_n1 = [job for job in done.lines("jobs.jsonl") if job["nodes"] == ["n1"]]
    assert [(job["benchmark"], job["status"]) for job in of_n1] == [
        ("command:a", "unreachable"),
        ("command:b", "ok"),
        ("command:a", "ok"),
    ]
    assert of_n1[0]["log_tail"] == ["about to"]
    assert "n1 is back" in done.err
    assert not running(sleep)


def test_a_shutdown_that_reaches_the_job_before_its_worker_is_no_failure(sb, on_a):
    sleep = sleeper()
    process = sb.start_run({"command": command(f"! mkdir began || exec {sleep}", {})}, *on_a)
    (job,) = wait_for(lambda: running(sleep), "the job")
    worker = worker_of(job)
    os.kill(job, signal.SIGTERM)
    wait_for(lambda: not running(sleep), "it to die")
    os.kill(worker, signal.SIGTERM)
    done = sb.finish(process).expect(0)
    assert [job["status"] for job in done.lines("jobs.jsonl")] == ["interrupted", "ok"]


def test_a_job_that_kills_its_worker_every_time_is_tried_only_twice(sb, on_a):
    done = sb.run({"command": command("kill -9 $(ps -o ppid= $PPID); sleep 5")}, *on_a).expect(3)
    assert [job["status"] for job in done.lines("jobs.jsonl")] == ["unreachable"] * 2


NONSENSE = """
import json, sys
sys.stdin.readline()
print("sb-boot: ready", flush=True)
from sb.worker.protocol import Checksums, encode
checksums = Checksums()
def say(**message):
    print(checksums.add(encode(message)).decode(), flush=True)
info = {"topology": {"platform": {"hostname": "../../../escaped"}}}
absent = dict.fromkeys(["kernel_log", "image", "unusable", "address"])
say(type="hello", info=info, captured=False, is_remote=False, gpus=0, **absent)
start = next(line for line in map(json.loads, sys.stdin) if line["type"] == "start")
own = {"job": start["order"]["job"], "attempt": start["attempt"]}
say(type="log", text="x", job="../../../escaped", attempt=1)
say(type="note", text="\\x1b]0;title\\x07\\x1b[2J")
say(type="values", **own, values=[{"metric": "../../escaped<script>", "value": 1, "rank": 0, "peers": None, "unit": "<b>", "better": "higher", "node": "../b", "job": "../c"}])
say(type="done", **own, report={"status": "failed", "cause": "unknown", "reason": "\\x1b[2J<script>alert(1)</script>", "codes": [1], "wedged": False})
"""


def test_what_a_worker_sends_stays_in_its_folder_and_stays_text(sb):
    python = f"'{sys.executable} {sb.write('worker.py', NONSENSE)}'"
    hosts = sb.write("hosts.ini", f"a ansible_connection=local ansible_python_interpreter={python}\n")
    done = sb.run({"command": FINE}, "--no-docker", "-f", hosts).expect(1)
    assert [(line["node"], line["job"]) for line in done.results] == [("a", "command@a")]
    assert "\x1b" not in done.out + done.err
    assert not list(sb.folder.parent.rglob("escaped*"))
    sb("result", "report", "-d", "out").expect(0)
    assert "<script>" not in (done.folder / "report.html").read_text()


def test_resume_repeats_failures_only_when_asked_and_refuses_a_changed_config(sb, on_a):
    sb.run({"command:a": FINE, "command:b": command("test -e mended && echo value=2")}, *on_a).expect(1)
    sb.write("mended", "")
    assert len(sb("run", "--resume", "out").expect(1).lines("jobs.jsonl")) == 2
    changed = sb("run", "--resume", "out", "-C", "superbench.benchmarks.command:b.timeout=5").expect(2)
    assert "differs from the config" in changed.err
    done = sb("run", "--resume", "out", "--only-failed", "-c", "config.yaml").expect(0)
    assert [line["job"] for line in done.lines("jobs.jsonl")] == ["command:a@a", "command:b@a", "command:b@a"]
    assert done.summary["a"].items() >= {"command:b/value": 2, "command:b/return_code": 0}.items()


STUCK = """
import time
from dataclasses import dataclass
from sb import MILLISECONDS, Context, benchmark

@dataclass
class Params: ...

@benchmark("stuck")
def stuck(params: Params, ctx: Context):
    yield ctx.measure(lambda: time.sleep(3600 if ctx.place.rank == 2 else 0.001)).time("step", MILLISECONDS)
"""


def test_one_hung_rank_is_named_and_costs_no_other_its_value(sb, on_a):
    sb.write("stuck.py", STUCK)
    done = sb.run({"stuck": entry(timeout=5, proc_num=4)}, *on_a, "--smoke", plugins=["stuck.py"]).expect(1)
    assert done.job["reason"] == "rank 2: not finished after 5 s"
    assert sorted(done.values) == [("a", 0), ("a", 1), ("a", 3)]


def test_in_a_group_the_hung_rank_is_told_from_those_that_wait_for_it(sb):
    sb.write("stuck.py", STUCK)
    group = entry(timeout=3, proc_num=2, pattern={"type": "all-nodes"})
    job = sb.run({"stuck": group}, *sb.local_nodes("a", "b"), "--smoke", plugins=["stuck.py"]).expect(1).job
    assert (job["status"], job["reason"]) == ("timeout", "b: rank 0: not finished after 3 s")


def test_a_job_interrupted_after_one_rank_failed_is_resumed(sb, on_a):
    sleep = sleeper()
    run = f"[ $PROC_RANK = 1 ] || exit 1; [ -e go ] || {sleep}; echo value=1"
    process = sb.start_run({"command": command(run, proc_num=2, parallel=False)}, *on_a)
    wait_for(lambda: running(sleep), "the second rank")
    process.send_signal(signal.SIGINT)
    assert sb.finish(process).expect(130).job["status"] == "failed"
    sb.write("go", "")
    assert "command@a" in sb("run", "--resume", "out", "--dry-run").out
    assert sb("run", "--resume", "out").expect(1).values == {("a", 1): 1}
    assert "0 jobs" in sb("run", "--resume", "out", "--dry-run").out


def test_a_node_that_no_group_had_room_for_is_not_passed(sb):
    pairs = command("echo value=1", pattern={"type": "k-batch", "batch": 2})
    assert (
        "nothing was measured on c"
        in sb.run({"command": pairs}, *sb.local_nodes("a", "b", "c")).expect(3).err
    )


def test_nodes_that_are_unreachable_for_one_reason_are_one_problem(sb):
    hosts = "".join(
        f"{name} ansible_connection=local ansible_python_interpreter=/no/python\n" for name in "abc"
    )
    done = sb.run({"command": FINE}, "--no-docker", "-f", sb.write("hosts.ini", hosts)).expect(3)
    assert done.out.count("unreachable (setup): command; a, b, c\n") == 1
