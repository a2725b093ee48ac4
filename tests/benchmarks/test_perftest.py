"""perftest's reader, and ib-loopback against a stand-in that talks over loopback as perftest does."""

import shutil
from pathlib import Path

import pytest

from sb.benchmarks.tools.perftest import read_perftest
from tests.support.cli import entry
from tests.support.gpu_node import CPUS
from tests.support.perftest import GBITS, RULE, calls, stand_in

LATENCY = (
    "#bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]"
    "   99% percentile[usec]   99.9% percentile[usec]"
)
MIB = 2**20 / 1e9


def log(*rows, heading=GBITS, title="RDMA_Write BW Test", ends=(1, 2)):
    addresses = [
        f" {side} address: LID 0x01 QPN 0x{end:04x} PSN 0x{end}"
        for side, end in zip(("local", "remote"), ends, strict=False)
    ]
    top = [RULE, f"     {title}", " Dual-port       : OFF\t\tDevice         : mlx5_3", RULE, *addresses, RULE]
    return "\n".join([*top, f" {heading}", *rows, RULE, ""])


def values(reading):
    return {metric.name: metric.value for metric in reading.metrics}


@pytest.mark.parametrize(
    ("name", "count", "headline", "value", "unit"),
    [
        ("read-lat", 4, "ib_read_lat_2", 1.80, "us"),
        ("send-lat-ndr", 4, "ib_send_lat_2", 1.27, "us"),
        ("send-bw-mibsec-ndr", 1, "ib_send_bw_65536", 46557.03 * MIB, "GB/s"),
        ("write-bw-8m-mbsec", 1, "ib_write_bw_8388608", 24056.72 * MIB, "GB/s"),
        ("write-bw-all-sizes-gbit", 23, "ib_write_bw_8388608", 92.39 / 8, "GB/s"),
        ("write-bw-bidirectional-gbit", 23, "ib_write_bidirectional_bw_8388608", 204.59 / 8, "GB/s"),
        ("write-bw-roce", 1, "ib_write_bw_65536", 92.40 / 8, "GB/s"),
    ],
)
def test_real_logs(corpus, name, count, headline, value, unit):
    (reading,) = read_perftest((corpus / f"perftest/{name}.log").read_text())
    assert (reading.error, len(reading.metrics)) == (None, count)
    shown = [(m.name, m.value, m.unit) for m in reading.metrics if not m.detail]
    assert shown == [(headline, pytest.approx(value), unit)]


def test_a_real_completion_error(corpus):
    (reading,) = read_perftest((corpus / "perftest/completion-error.log").read_text())
    assert not reading.metrics
    assert "Failed status 4" in str(reading.error)
    assert "memory protection" in str(reading.error)


def test_other_tools_logs_are_not_taken(corpus):
    files = [*corpus.glob("nvbandwidth/*"), *corpus.glob("nccl*/*.log")]
    assert files
    assert not any(read_perftest(path.read_text(errors="replace")) for path in files)


@pytest.mark.parametrize(
    ("heading", "row", "expected"),
    [
        (GBITS, "64 10 0.00 1.6e+02 1.0", {"ib_write_bw_64": 20}),
        (GBITS.replace("Gb", "MB"), "64 10 9.0 1000.00 1.0", {"ib_write_bw_64": 1.048576}),
        ("#bytes BW average[MiB/sec] #iterations CPU_Util[%]", "64 1000 7 3.5", {"ib_write_bw_64": 1.048576}),
        ("#bytes  #iterations  t_avg[usec]  tps average", "2 900 1.50 333333.3", {"ib_write_lat_2": 1.5}),
        (
            LATENCY,
            "2 1000 1.0 9.0 2.0\t3.0 0.1 4.0 5.0",
            {"ib_write_lat_2": 3, "ib_write_lat_2_50": 2, "ib_write_lat_2_99": 4, "ib_write_lat_2_99.9": 5},
        ),
    ],
)
def test_columns_are_found_by_heading(heading, row, expected):
    (reading,) = read_perftest(log("Conflicting CPU frequency values: 1.0 != 2.0", row, heading=heading))
    assert (reading.error, values(reading)) == (None, pytest.approx(expected))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (log("64 10 200.00 19"), "garbled at 64 bytes"),
        (log("64 10 200.00 19Conflicting CPU"), "garbled"),
        (log("64 10 inf inf 1.0"), "garbled"),
        (log("64 10 0.00 0.00 0.0"), "no result"),
        (log(), "no result"),
        (log("64 10 1.0 1.0 1.0", heading=GBITS.replace("Gb", "Tb")), "known unit"),
        (log("64 10 8.0 8.0 1.0", " Failed status 12: wr_id 0 syndrom 0x81"), "the peer never answered"),
        ("Perftest supports CUDA latency tests with read/send verbs only", "cannot run such a test"),
        ("ib_write_bw: unrecognized option '--use_cuda=0'", "cannot run such a test"),
    ],
)
def test_a_bad_run_gives_no_number(text, complaint):
    (reading,) = read_perftest(text)
    assert not reading.metrics
    assert complaint in str(reading.error)


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Couldn't allocate MR with error=14\nFailed to create MR\n Couldn't create IB resources", "setup"),
        ("Failed to exchange data\nCouldn't connect to a\nCouldn't allocate MR", "setup"),
        ("DMA-BUF is not supported on this GPU\n Couldn't create IB resources", "setup"),
        ("cuMemGetHandleForAddressRange error=801", "setup"),
        ("failed to export dmabuf handle for addr 0x7f00 / 4096", "setup"),
        ("Perftest doesn't support CUDA latency test with write (without immediate) verb", "setup"),
        (" Couldn't create IB resources", "unknown"),
        ("VALIDATION: FAILED - 2 error(s)", "wrong-data"),
        ("using DMA-BUF for GPU buffer address at 0x7f00\nVALIDATION: PASSED - 7 chunks", None),
    ],
)
def test_whose_fault_a_complaint_is(said, cause):
    (reading,) = read_perftest(f"{log('64 10 8.0 8.0 1.0')}\n{said}\n")
    assert (reading.error and reading.error.cause, bool(reading.metrics)) == (cause, not cause)


def test_a_log_cut_anywhere_gives_only_true_numbers_and_an_error():
    text = log("2 9 1.11 9.99 2.22 3.33 0.11 4.44 5.55", "4 9 1.1 9.9 2.5 3.5 0.1 4.5 15.75", heading=LATENCY)
    whole = values(read_perftest(text)[0])
    for length in range(text.rindex(RULE)):
        for reading in read_perftest(text[:length]):
            assert reading.error
            assert values(reading).items() <= whole.items()


def test_both_ends_of_a_run_are_one_reading_and_another_run_is_its_own():
    client, server = log("64 10 99.0 80.0 1.0"), log("64 10 99.0 88.0 1.0", ends=(2, 1))
    other = log("64 10 99.0 16.0 1.0", ends=(3, 4))
    found = [values(reading) for reading in read_perftest(client + server + other)]
    assert found == [{"ib_write_bw_64": 10}, {"ib_write_bw_64": 2}]
    (mixed,) = read_perftest(
        "".join(map("".join, zip(client.splitlines(True), server.splitlines(True), strict=False)))
    )
    assert (mixed.error, values(mixed)) == (None, {"ib_write_bw_64": 10})


def test_runs_on_other_adapters_stay_apart_though_their_queue_pairs_are_alike():
    first = log("64 10 99.0 80.0 1.0")
    readings = read_perftest(first + first.replace("mlx5_3", "mlx5_4"))
    assert [reading.metrics[0].notes["adapter"] for reading in readings] == ["mlx5_3", "mlx5_4"]


@pytest.fixture
def perftest(sb, gpu_node):
    with stand_in(sb) as folder:
        yield folder


def measured(done):
    (row,) = done.summary.values()
    return {name: value for name, value in row.items() if "/ib_" in name}


def test_ranks_and_modes_are_named_by_their_adapters(sb, perftest):
    modes = [
        {"name": "local", "proc_num": 2, "prefix": f"PROC_RANK={{proc_rank}} IB_DEVICES={ids} NUMA_NODES=1,0"}
        for ids in ("4,6", "mlx5_5,mlx5_7")
    ]
    done = sb.run({"ib-loopback": {**entry({"msg_size": 8388608}), "modes": modes}}).expect(0)
    assert measured(done) == {f"ib-loopback/ib_write_bw_8388608:{i}": 20 + i for i in (4, 5, 6, 7)}
    notes = {r["metric"][-1]: r["notes"] for r in done.results if r["benchmark"] == "ib-loopback"}
    assert notes == {str(i): {"adapter": f"mlx5_{i}", "numa": str(int(i < 6))} for i in (4, 5, 6, 7)}
    for _, arguments, cpus in calls(perftest):
        assert cpus == [CPUS[int(bool({"mlx5_4", "mlx5_5"} & set(arguments))) % len(CPUS)]]


def test_a_sweep_runs_beside_its_adapter_and_skips_ethernet_ones(sb, gpu_node, perftest):
    gpu_node.put({"sys/class/infiniband/mlx5_0/ports/1/link_layer": "Ethernet"})
    parameters = {"ib_index": 1, "commands": ["read", "send"], "gid_index": 3, "iters": 50}
    done = sb.run({"ib-loopback": entry(parameters)}).expect(0)
    assert len(measured(done)) == 4
    shown = [r["metric"] for r in done.results if r["benchmark"] == "ib-loopback" and not r.get("detail")]
    assert shown == ["ib_read_bw_8388608:1", "ib_send_bw_8388608:1"]
    (_, server, server_cpus), (_, client, client_cpus), *_ = calls(perftest)
    assert " ".join(server[:-1]) == "-a -F -n 50 -d mlx5_2 -i 1 -x 3 --report_gbits -p"
    assert client == [*server, "127.0.0.1"]
    assert server_cpus == client_cpus == [CPUS[1 % len(CPUS)]]


def test_smoke_is_tiny_and_an_adapter_without_a_numa_node_runs_unpinned(sb, gpu_node, perftest):
    gpu_node.put({path / "numa_node": -1 for path in gpu_node.root.glob("sys/bus/pci/devices/*")})
    done = sb.run({"ib-loopback": entry()}, "--smoke").expect(0)
    assert measured(done) == {"ib-loopback/ib_write_bw_4096:0": 20}
    _, arguments, cpus = calls(perftest)[0]
    assert " -n 100 " in " ".join(arguments)
    assert cpus == CPUS


# A prefix and parameters; the cause and the reason that they give.
FAILURES = [
    ("IB_DEVICES=mlx5_9", {}, "setup", "IB_DEVICES asks for adapter mlx5_9"),
    ("PROC_RANK=2 IB_DEVICES=0,1", {}, "setup", "no entry for rank 2"),
    ("IB_DEVICES=8", {}, "setup", "IB_DEVICES asks for adapter 8"),
    ("A=1", {"ib_index": 9}, "setup", "ib_index asks for adapter 9"),
    ("NUMA_NODES=7", {}, "setup", "NUMA node 7 does not exist"),
    ("A=1", {"bin_dir": "/nowhere"}, "setup", "install perftest"),
    ("IB_DEVICES=3", {}, "unknown", "port 1 of mlx5_3 is DOWN"),
    (
        "FAULT='server write'",
        {},
        "unknown",
        "mlx5_0: perftest's server exited with status 1: out of luck",
    ),
    (
        "FAULT='client write'",
        {},
        "unknown",
        "mlx5_0: perftest's client exited with status 1: out of luck",
    ),
    ("FAULT='late server'", {}, "unknown", "Completion with error at server"),
]


def test_failures_say_why(sb, gpu_node, perftest):
    gpu_node.put({"sys/class/infiniband/mlx5_3/ports/1/state": "1: DOWN"})
    entries = {
        f"ib-loopback:{n}": entry(given, prefix=prefix) for n, (prefix, given, *_) in enumerate(FAILURES)
    }
    done = sb.run(entries).expect(1)
    assert measured(done) == {}
    for job, (*_, cause, reason) in zip(done.jobs.values(), FAILURES, strict=True):
        assert (job["status"], job["cause"], reason in job["reason"]) == ("failed", cause, True), job


def test_tolerant_fail_goes_on_to_the_next_command(sb, perftest):
    parameters = {"commands": ["write", "read"], "msg_size": "1K", "tolerant_fail": True}
    done = sb.run({"ib-loopback": entry(parameters, prefix="FAULT='client write'")}).expect(1)
    assert measured(done) == {"ib-loopback/ib_read_bw_1024:0": 20}


def test_ranks_share_out_the_fabric_and_a_rehearsal_skips_one_that_is_left_without(sb, gpu_node, perftest):
    gpu_node.put({f"sys/class/infiniband/mlx5_{n}/device/vpd": "SW_MNG" for n in (0, 1, 2, 3, 5, 6)})
    done = sb.run({"ib-loopback": entry(proc_num=3, parallel=False)}, "--smoke").expect(0)
    assert measured(done) == {"ib-loopback/ib_write_bw_4096:0": 24, "ib-loopback/ib_write_bw_4096:1": 27}
    assert "no adapter is left for rank 2" in done.job["reason"]


def test_a_rehearsal_skips_a_node_without_adapters(sb, gpu_node):
    shutil.rmtree(gpu_node.root / "sys/class/infiniband")
    job = sb.run({"ib-loopback": entry()}, "--smoke").expect(0).job
    assert job["status"] == "skipped"
    assert "no RDMA adapter" in job["reason"]


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="needs a machine without RDMA")
@pytest.mark.parametrize("parameters", [{"commands": ["write"]}, {"commands": ["read"], "msg_size": 4096}])
def test_the_real_perftest_takes_the_flags_and_misses_the_device(sb, gpu_node, parameters):
    if not shutil.which("ib_write_bw"):
        pytest.skip("needs perftest")
    job = sb.run({"ib-loopback": entry(parameters)}).expect(1).job
    assert job["cause"] == "setup"
    assert "Did not detect devices" in job["reason"]
