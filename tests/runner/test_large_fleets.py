"""What changes with thousands of nodes. How time and memory grow is measured by tests/perf/scale.py."""

import io
import json
import subprocess
import sys
from importlib.util import MAGIC_NUMBER
from types import SimpleNamespace
from zipfile import ZipFile

from rich.console import Console

from sb.deploy.transfer import advice_on_sending
from sb.node.telemetry import Trace
from sb.results.folder import RunFolder, trace_name
from sb.runner.archive import build_archive
from sb.runner.progress import LiveProgress
from sb.worker.outbox import Outbox
from sb.worker.protocol import JobSpec, encode, packed, spans_of, unpacked
from tests.support.cli import command

FINE = {"command": command("echo value=1")}
NODES = [f"gpu{number:04}" for number in range(2000)]


def on_a_terminal():
    screen = io.StringIO()
    console = Console(file=screen, width=100)
    return LiveProgress(console), console, screen


def test_a_trouble_that_many_nodes_share_is_told_a_few_times_and_hides_no_other():
    progress, console, screen = on_a_terminal()
    for number, node in enumerate(NODES):
        progress.lost(node, f" is unreachable: 10.0.{number // 250}.{number % 250} port 22 does not answer")
    progress.lost("spare", " is unreachable: login as ops was refused")
    console.print(progress._render())
    lines = screen.getvalue().strip().splitlines()
    assert [line.split()[0] for line in lines[:5]] == [*NODES[:3], "More", "spare"]
    assert (len(lines), "2,001 nodes lost" in lines[5]) == (6, True)


def test_the_display_has_a_row_for_each_benchmark_and_not_for_each_node():
    progress, console, screen = on_a_terminal()
    for number, node in enumerate(NODES):
        label = ("gemm-flops", "mem-bw")[number % 2]
        progress.started(SimpleNamespace(id=f"{label}@{node}", label=label, nodes=[node]))
    console.print(progress._render())
    assert [line.split()[1] for line in screen.getvalue().splitlines()[1:]] == ["gemm-flops", "mem-bw"]


def test_a_low_soft_limit_on_open_files_is_raised(sb):
    arguments = ["run", "-c", sb.config(FINE), *sb.local_nodes(*"abcdef"), "--output-dir", "out"]
    done = sb(*arguments, launcher=["prlimit", "--nofile=20:"]).expect(0)
    assert list(done.statuses.values()) == ["ok"] * 6


def test_a_hard_limit_that_is_too_low_is_refused_before_any_node_is_reached(sb):
    arguments = ["run", "-c", sb.config(FINE), *sb.local_nodes(*NODES[:40]), "--output-dir", "out"]
    done = sb(*arguments, launcher=["prlimit", "--nofile=256"]).expect(2)
    assert "allows a process 256 open files, but sb needs 424 to reach 40 nodes" in " ".join(done.err.split())
    assert not (done.folder / "plan.json").exists()


def test_only_a_python_like_ours_gets_bytecode_and_it_runs_that(tmp_path):
    archive = build_archive()
    assert ZipFile(io.BytesIO(archive.zipped_for("00000000"))).namelist() == list(archive.files)
    ZipFile(io.BytesIO(archive.zipped_for(MAGIC_NUMBER.hex()))).extractall(tmp_path)
    show = "from sb.worker.main import main; print(main.__code__.co_filename)"
    done = subprocess.run([sys.executable, "-vBEc", show], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{tmp_path}/sb/worker/main.py\n"
    assert f"code object from '{tmp_path}/sb/worker/__pycache__/main." in done.stderr


def test_a_group_is_sent_as_a_few_numbers_and_keeps_its_order():
    places = [7, *range(1000, 2000), *range(8, 1000), 0]
    order = dict.fromkeys(JobSpec.__dataclass_fields__) | {"task": {"name": "", "module": ""}, "launches": []}
    assert len(spans := spans_of(places)) == 4
    assert JobSpec.from_json(order | {"nodes": spans}, NODES).nodes == [NODES[place] for place in places]


def test_what_all_ranks_bring_to_a_barrier_is_packed():
    met = {"type": "met", "values": [node for node in NODES for _ in range(8)]}
    assert len(line := packed(encode(met))) < len(encode(met)) / 10
    assert unpacked(json.loads(line)) == met


def test_a_worker_unpacks_a_long_order(sb):
    run = "echo value=$(printf %s $LONG | wc -c)"
    done = sb.run({"command": command(run)}, *sb.local_nodes("a"), env={"LONG": "x" * 20_000}).expect(0)
    assert done.values == {("a", 0): 20_000}


def test_values_and_samples_gather_but_a_finding_or_an_error_goes_at_once():
    sent, trace = [], Trace()
    outbox = Outbox(sent.append, 8)

    def add(now, **message):
        sent.clear()
        outbox.add({"job": "j", "attempt": 1, **message}, now)
        return [one["type"] for one in sent]

    assert add(0, **trace.message({"time": "0"})) == ["trace"]
    assert add(1, **trace.message({"time": "1"})) == add(2, type="value", value={"value": 1}) == []
    assert outbox.due == 3
    assert add(2.5, type="value", value={"finding": {}}) == ["values"]
    assert len(sent[0]["values"]) == 2
    assert add(3, type="seen") == ["trace", "seen"]
    outbox.flush(outbox.due)
    assert sent[-1]["type"] == "beat"


def test_a_trace_holds_only_changes_and_reads_back_whole_even_if_a_gpu_is_lost(tmp_path):
    both = {"time": "0", "gpu_power:0": 400, "gpu_throttle:0": [], "gpu_power:1": 300}
    samples = [both, both | {"gpu_throttle:0": ["sw-thermal"]}, both, {"time": "3", "gpu_power:0": 400}]
    folder, trace = RunFolder(tmp_path), Trace()
    text = "".join(trace.message(sample)["line"] for sample in samples)
    folder.add_log(trace_name("a", "j", 1), text)
    assert text.count("gpu_power:1") == 1
    assert list(folder.trace("a", SimpleNamespace(job="j", attempt=1))) == samples


def test_deploy_recommends_a_registry_only_where_sending_takes_long():
    assert advice_on_sending(7 * 10**9, 64) is None
    assert "--concurrency: sending 6.519 GiB to 2,000 nodes takes up to 3h 6m" in advice_on_sending(
        7 * 10**9, 2000
    )
