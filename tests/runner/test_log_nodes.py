"""Which nodes imported logs are taken to be from."""

import gzip
from pathlib import Path

import pytest

from sb import UsageError, api
from sb.results.folder import RunFolder
from sb.runner.importing.logs import import_logs
from tests.benchmarks import test_perftest
from tests.benchmarks.test_prefixes import interleaved, under
from tests.benchmarks.test_supplier_logs import BANDWIDTH, BURN
from tests.support.nccl import LOG


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Returns each job's nodes, and the warnings."""
    monkeypatch.chdir(tmp_path)

    def run(files, tool="gpu-burn", paths=None, nodes=(), **options):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        warnings = []
        folder = import_logs(
            tool, list(map(Path, paths or files)), nodes, None, Path("out"), warn=warnings.append, **options
        )
        return ["+".join(attempt.nodes) for attempt in folder.attempts()], " ".join(warnings)

    return run


def on(host):
    return LOG.replace("left", host).replace("right device  0", f"{host} device  1")


@pytest.mark.parametrize(
    ("files", "nodes", "are_repeats"),
    [
        ("a1.log a2.log.gz", "a1 a2", False),
        ("a1/burn.log a2/burn.log.gz", "a1 a2", False),
        ("up/x.log down/x.log", "up down", False),
        ("a1/gpu_burn-2026-01-05.log a2/gpu_burn-2026-01-06.log", "a1 a2", False),
        ("a1/logs/2026-01-05/out.txt a2/logs/2026-01-05/out.txt", "a1 a2", False),
        ("10.0.0.1/burn.log 10.0.0.2/burn.log", "10.0.0.1 10.0.0.2", False),
        ("a1/gpu-burn.log", "a1", False),
        ("rack1/up.log rack1/down.log rack2/a1-burn.log", "up down a1-burn", False),
        ("rack1/burn-1.log rack1/burn-2.log", "burn-1 burn-2", False),
        ("a1/run1.log a1/run2.log a2/run1.log", "a1 a1 a2", True),
        ("run1/up.log run2/up.log", "up up", True),
        ("before/a1.log before/a2.log after/a1.log", "a1 a2 a1", True),
        ("before/gpu1.log before/gpu2.log after/gpu1.log", "gpu1 gpu2 gpu1", True),
        ("run1/gpu0.log run1/gpu1.log run2/gpu0.log", "gpu0 gpu1 gpu0", True),
        ("rack1/gpu0.log rack1/gpu1.log rack2/gpu2.log", "gpu0 gpu1 gpu2", False),
    ],
)
def test_a_path_names_the_node(imported, files, nodes, are_repeats):
    found, warning = imported(dict.fromkeys(files.split(), BURN))
    assert (found, "treated as repeats" in warning) == (nodes.split(), are_repeats)


@pytest.mark.parametrize(
    ("host", "files", "node_from", "nodes", "warned"),
    [
        ("ubuntu", "a1.log a2.log", None, "a1 a2", "call their host ubuntu"),
        ("localhost", "a1/nccl.log a2/nccl.log", None, "a1 a2", "call their host localhost"),
        ("ubuntu", "a1.log a2.log", "log", "ubuntu ubuntu", ""),
        ("dgx", "run1.log run2.log", None, "dgx dgx", "treated as repeats"),
        ("worker-0", "a1.log a2.log", None, "worker-0 worker-0", "--node-from file"),
        ("worker-0", "a1.log a2.log", "file", "a1 a2", ""),
        ("worker-0", "up/a1.log down/a2.log", "folder", "up down", ""),
        ("a1", "a1-early.log a1-late.log", None, "a1 a1", ""),
    ],
)
def test_logs_that_name_the_same_host(imported, host, files, node_from, nodes, warned):
    found, warning = imported(dict.fromkeys(files.split(), on(host)), "nccl-tests", node_from=node_from)
    assert (found, warned in warning, bool(warning)) == (nodes.split(), True, bool(warned))


def test_a_run_across_machines_of_one_name_needs_their_names(imported):
    files = {"pair.log": LOG.replace("left", "ubuntu").replace("right", "ubuntu")}
    with pytest.raises(UsageError, match="2 machines that are all named ubuntu"):
        imported(files, "nccl-tests")
    assert imported(files, "nccl-tests", nodes=["a1", "a2"]) == (["a1+a2"], "")


@pytest.mark.parametrize(
    ("prefix", "given", "nodes", "warned"),
    [
        ("a{n}: ", [], "a1 a2", ""),
        ("a{n}: ", ["b"], "b b", "puts the runs of 2 hosts on b"),
        ("{n}: ", [], "all.task-1 all.task-2", "each task is a node"),
    ],
)
def test_one_file_of_several_writers(imported, prefix, given, nodes, warned):
    found, warning = imported(
        {"all.log": interleaved(*(under(prefix, BURN, n) for n in (1, 2)))}, nodes=given
    )
    assert (found, warned in warning, bool(warning)) == (nodes.split(), True, bool(warned))


def test_logs_that_were_joined_without_names_are_not_pooled_in_silence(imported):
    assert "give each its own file" in imported({"all.log": BURN * 2})[1]


def test_a_server_and_its_client_are_one_run_of_the_pair(imported):
    def end(host, local, remote, *rows):
        ends = f" local address: QPN {local} PSN 0x1\n remote address: QPN {remote} PSN 0x1\n"
        table = f" RDMA_Write BW Test\n{ends}{test_perftest.GBITS}\n{''.join(rows)}{test_perftest.RULE}\n"
        return under(f"{host}: ", table)

    log = interleaved(end("a1", "0xa", "0xb"), end("a2", "0xb", "0xa", "65536 10 80.0 80.0 1.0\n"))
    assert imported({"all.log": log}, "perftest") == (["a1+a2"], "")
    assert [(one.node, one.value) for one in api.load_results("out").results] == [("a1", 10), ("a2", 10)]


def test_a_folder_may_hold_other_files_but_no_empty_log(imported):
    files = {"logs/a1/burn.log": BURN, "logs/a1/nccl.log": LOG, "logs/a2/burn.log.gz": BURN}
    with pytest.raises(UsageError, match=r"a3/burn\.log: holds no output of gpu-burn"):
        imported({**files, "logs/a3/burn.log": ""}, paths=["logs"])
    found, warning = imported({"logs/a3/burn.log": BURN}, paths=["logs"])
    assert (found, "skipped 1 file" in warning) == (["a1", "a2", "a3"], True)


def test_a_damaged_or_endless_gzip_file_is_refused(imported, monkeypatch):
    Path("cut.gz").write_bytes(gzip.compress(BURN.encode())[:-9])
    with pytest.raises(UsageError, match=r"cut\.gz: this gzipped log is cut off"):
        imported({}, paths=["cut.gz"])
    monkeypatch.setattr("sb.runner.importing.logs._MOST_BYTES", 1000)
    with pytest.raises(UsageError, match="too large for a log"):
        imported({"large.gz": BURN * 100})


def test_a_slow_gpu_is_found_in_a_log_of_pdsh(imported):
    slow = BURN.replace("(9000 Gflop/s)   ", "(4000 Gflop/s)   ")
    imported({"all.log.gz": interleaved(*(under("a{n}: ", slow if n == 3 else BURN, n) for n in range(4)))})
    nodes = api.judge("out")["nodes"]
    assert [node for node in nodes if nodes[node]["state"] == "reject"] == ["a3"]
    assert nodes["a3"]["findings"][0]["part"] == "GPU 1"


@pytest.mark.parametrize(
    ("hosts", "name", "gpus"),
    [
        ("node01 node02", "gpu{}.log", (0, 1)),
        ("ares zeus", "bw_gpu{}.txt", (0, 1)),
        ("a1 a2", "logs/card{}", (1, 2)),
    ],
)
def test_a_folder_of_one_log_for_each_gpu_is_a_node_whose_gpus_stay_apart(imported, hosts, name, gpus):
    files = {f"{host}/{name.format(gpu)}": BANDWIDTH for host in hosts.split() for gpu in gpus}
    assert imported(files, "bandwidthTest") == ([host for host in hosts.split() for _ in gpus], "")
    folder = RunFolder(Path("out"))
    found = [(one.node, one.metric, one.device["index"]) for one in folder.results(folder.attempts())]
    assert [row for row in found if row[1].startswith("h2d")] == [
        (host, f"h2d_bw:{gpu}", gpu) for host in hosts.split() for gpu in gpus
    ]


def test_where_either_files_or_folders_may_be_the_nodes_the_user_must_say(imported):
    files = dict.fromkeys(["node01/part0.log", "node01/part1.log", "node02/part0.log"], BURN)
    with pytest.raises(UsageError, match="give --node-from file or folder"):
        imported(files)
    assert imported(files, node_from="folder") == (["node01", "node01", "node02"], "")


@pytest.mark.parametrize(
    ("name", "node_from", "nodes"),
    [
        *(
            (name, None, "gpu01+gpu02")
            for name in ("gpu01_gpu02", "gpu01-gpu02", "gpu01_to_gpu02", "ib_write_bw_gpu01_gpu02_mlx5_0")
        ),
        ("c1-n1_c1-n2", None, "c1-n1+c1-n2"),
        ("gpu01_gpu02", "file", "gpu01_gpu02"),
        *((name, None, name) for name in ("c002-001", "rack1-node2", "10-0-10-1", "node01_gpu0_gpu1")),
    ],
)
def test_a_network_tests_file_may_name_both_its_ends(imported, name, node_from, nodes):
    text = test_perftest.log(" 65536 1000 92.42 92.40 0.176")
    found, warnings = imported({f"{name}.log": text}, "perftest", node_from=node_from)
    assert (found, "between two nodes" in warnings) == ([nodes], "+" in nodes)


def test_a_longer_sweep_is_compared_at_the_size_of_the_others(imported):
    last = LOG.splitlines(keepends=True)[-2]
    logs = {f"{host}.log": on(host) for host in ("n1", "n2", "n3", "n4")}
    logs["n4.log"] = logs["n4.log"].replace(last, last + last.replace("1048576  262144", "2097152  524288"))
    imported({name: text.replace("A100", "X1") for name, text in logs.items()}, "nccl-tests", rdma=False)
    assert "incomplete" not in {one["state"] for one in api.judge("out")["nodes"].values()}
