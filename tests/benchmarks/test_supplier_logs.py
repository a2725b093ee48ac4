"""The readers of logs that suppliers hand over, and what holds for all of them."""

import json

import pytest

from sb.benchmarks.tools.tool import READERS
from tests.benchmarks import test_dcgm, test_hpl


def progress(percent, work, errors="0 - 0 "):
    done = " - ".join(f"{count} (9000 Gflop/s)" for count in work)
    return f"\r{percent:.1f}%  proc'd: {done}   errors: {errors}  temps: 60 C - -- "


def burn(*lines, last="OK"):
    listing = "".join(f"GPU {gpu}: NVIDIA H100 (UUID: GPU-{gpu}f)\n" for gpu in (0, 1))
    return f"{listing}{''.join(lines)}\nTested 2 GPUs:\n\tGPU 0: OK\n\tGPU 1: {last}\n"


def iperf_json(start=(), test=(), **top):
    test_start = {"protocol": "TCP", "num_streams": 1, **dict(test)}
    end = {"sum_sent": {"bits_per_second": 9e9}, "sum_received": {"bits_per_second": 8e9}}
    return json.dumps(
        {"start": {"connected": [], "test_start": test_start, **dict(start)}, "end": end, **top}
    )


EARLY, LATE = progress(10, (100, 100)), progress(100, (900, 900))
BURN = burn(EARLY, LATE)
BANDWIDTH = """[CUDA Bandwidth Test] - Starting...
 Host to Device Bandwidth, 1 Device(s)
 PINNED Memory Transfers
   Transfer Size (Bytes)\tBandwidth(GB/s)
   1000000\t\t12.5
   32000000\t\t25.5

bandwidthTest-D2H-Pinned, Bandwidth = 26.5 GB/s, Time = 0.00121 s, Size = 32000000 bytes, NumDevsUsed = 1
Result = PASS
"""
HIP = """Device:Device 740c Mem=64.0GB #CUs=104 Freq=1700Mhz  MallocMode=pinned
test\tatts\tunits\tmedian\tmean\tmax
D2H_Bandwidth_pinned  +064By  GB/sec  0.0000  0.0000  0.0000
D2H_Bandwidth_pinned  1024kB  GB/sec  21.1000  21.2500  29.0000
D2H_Timepinned  1024kB  ms  64.0000  64.0000  65.0000
"""
STREAM = """STREAM version $Revision: 5.10 $
Number of Threads counted = 16
Function    Best Rate MB/s  Avg time     Min time     Max time
Copy:    100.5  0.25  0.21  0.31
Scale:   200.5  0.25  0.21  0.31
Add:     300.5  0.25  0.21  0.31
Triad:   400.5  0.25  0.21  0.31
Solution Validates: avg error less than 1.000000e-13 on all three arrays
"""
MLC = """Intel(R) Memory Latency Checker - v3.11
Measuring idle latencies for sequential access (in ns)...
\t\tNuma node
Numa node\t 0\t 1\t 12\t
       0\t 89.2\t -\t 242.7\t
       1\t 142.9\t -\t 289.5\t
"""
IPERF = """Connecting to host right, port 5201
[  5] local 127.0.0.1 port 40000 connected to 127.0.0.1 port 5201
[  7] local 127.0.0.1 port 40002 connected to 127.0.0.1 port 5201
[  5]   0.00-10.00  sec  14.0 GBytes  12.0 Gbits/sec                  receiver
[  7]   0.00-10.00  sec  14.0 GBytes  12.0 Gbits/sec                  receiver
[SUM]   0.00-10.00  sec  29.1 GBytes  25.0 Gbits/sec    3             sender
[SUM]   0.00-10.00  sec  28.0 GBytes  24.0 Gbits/sec                  receiver
"""
SAMPLES = [
    ("gpu-burn", BURN, {"gpu_0_pass": 1, "gpu_1_pass": 1, "abort": 0}),
    ("bandwidthTest", BANDWIDTH, {"h2d_bw": 25.5, "d2h_bw": 26.5}),
    ("bandwidthTest", BANDWIDTH.replace("PINNED", "PAGEABLE"), {"h2d_pageable_bw": 25.5, "d2h_bw": 26.5}),
    ("hipBusBandwidth", HIP, {"d2h_bw": 21.25}),
    ("stream", STREAM, {"triad_throughput": 400.5, "copy_time_min": 0.21, "threads": 16}),
    ("mlc", MLC, {"mem_latency_matrix_numa_1_12_lat": 289.5}),
    ("iperf3", IPERF, {"send_bw": 3}),
    ("iperf3", iperf_json(), {"send_bw": 1}),
    ("hpl", test_hpl.LOG, {"throughput": 250}),
    ("dcgmi", test_dcgm.table_4("memory", "Hardware"), {"memory_pass": 1}),
]
each_sample = pytest.mark.parametrize(("tool", "log", "expected"), SAMPLES, ids=[s[0] for s in SAMPLES])


def read(tool, log):
    (reading,) = READERS[tool](log)
    return reading


def values(reading):
    return {metric.name: metric.value for metric in reading.metrics}


@each_sample
def test_a_good_log_however_it_was_saved(tool, log, expected):
    for text in (log, log.replace("\n", "\x1b[0m\r\n")):
        reading = read(tool, text)
        assert reading.error is None
        assert expected.items() <= values(reading).items()
        assert {metric.notes["tool"] for metric in reading.metrics} == {tool}
    assert [values(run) for run in READERS[tool](f"{log}\n{log}")] == [values(reading)] * 2
    assert [name for name, reader in READERS.items() if reader(log)] == [tool]


@each_sample
@pytest.mark.parametrize("intruder", [None, "debug: step 7\n", "\ndebug: step 7\n"])
def test_a_log_cut_or_interrupted_anywhere_gives_only_true_numbers(tool, log, expected, intruder):
    true = values(read(tool, log)).items() | {("abort", 1)}
    for at in range(len(log)):
        damaged = log[:at] + (intruder + log[at:] if intruder else "")
        for reading in READERS[tool](damaged):
            assert values(reading).items() <= true, damaged
            assert reading.metrics or reading.error, damaged
            assert not reading.error or reading.error.cause == "unknown", damaged


@pytest.mark.parametrize(
    ("tool", "log", "cause", "complaint"),
    [
        ("bandwidthTest", BANDWIDTH.replace("PASS", "FAIL"), "unknown", "Result = FAIL"),
        ("bandwidthTest", BANDWIDTH.replace("GB/s", "Gb/s"), "unknown", "unknown unit"),
        ("hipBusBandwidth", HIP.replace("GB/sec", "MB/sec"), "unknown", "not in GB/sec"),
        ("hipBusBandwidth", HIP + "error: D2H. i=3 reference:3.0 != copyback:0.0\n", "wrong-data", "i=3"),
        ("stream", STREAM.replace("Solution Validates", "Failed Validation"), "wrong-data", "Validation"),
        ("stream", STREAM.replace("MB/s", "MiB/s"), "unknown", "unknown unit"),
        ("stream", STREAM.replace("100.5", "inf"), "unknown", "Copy row"),
        ("mlc", MLC.replace("in ns", "in cycles"), "unknown", "not in ns"),
        ("iperf3", iperf_json(error="interrupt - the client has terminated"), "unknown", "interrupt"),
        ("iperf3", iperf_json(test={"protocol": "UDP"}), "setup", "UDP"),
        ("iperf3", iperf_json(test={"target_bitrate": 1000}), "setup", "limited to a fixed rate"),
        ("iperf3", "iperf3: error - unable to connect to server\n", "unknown", "unable to connect"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_run_gives_no_number(tool, log, cause, complaint):
    reading = read(tool, log)
    assert (reading.error.cause, reading.metrics) == (cause, [])
    assert complaint in str(reading.error)


DIED = progress(100, (900, -1), "0 - 77  (DIED!)")


@pytest.mark.parametrize(
    ("log", "cause", "severity", "abort"),
    [
        (burn(EARLY, LATE, last="FAULTY"), "wrong-data", "reject", 0),
        (burn(progress(10, (100, 100), "0 - -52  (WARNING!)"), LATE), "wrong-data", "reject", 0),
        (burn(EARLY, "Failure during compute: launch failure\n", DIED), "hardware", "reject", 1),
        (burn(EARLY, DIED, last="FAULTY"), "unknown", "incomplete", 1),
        (burn("Couldn't init a GPU test: out of memory\n", DIED, last="FAULTY"), "setup", "incomplete", 1),
        (burn(progress(100, (900, 0))), "unknown", "incomplete", 1),
        (burn(EARLY, progress(100, (900, 100))), "unknown", "incomplete", 1),
    ],
    ids=["faulty", "errors early on", "died", "killed", "no memory", "no work", "stalled"],
)
def test_gpu_burn_names_the_gpu_whatever_its_closing_line_says(log, cause, severity, abort):
    reading = read("gpu-burn", log)
    assert reading.error.cause == cause
    assert [(finding.part, finding.severity) for finding in reading.findings] == [("GPU 1", severity)]
    faulty = {"gpu_1_pass": 0} if severity == "reject" else {}
    assert values(reading) == {"gpu_0_pass": 1, "abort": abort, **faulty}


def test_gpu_burn_keeps_each_gpus_rate_once_it_is_hot():
    lines = [progress(25 * step, (step, step)) for step in range(1, 5)]
    hot = [line.replace("(9000 Gflop/s)   ", "(4000 Gflop/s)   ") for line in lines[2:]]
    reading = read("gpu-burn", burn("Initialized device 0 with 8 MB, using DOUBLES\n", *lines[:2], *hot))
    rates = {gpu: (one.name, one.value) for gpu, one in reading.of_gpus.items()}
    assert rates == {0: ("fp64_flops", 9000), 1: ("fp64_flops", 4000)}
    assert reading.gpus == {"": {"model": "NVIDIA H100", "count": 2}}
    assert not read("gpu-burn", burn(LATE)).of_gpus


def test_gpu_burn_without_the_fabric_manager_is_a_matter_of_setup():
    log = "Burning for 60 seconds.\n  what():  Error (gpu_burn-drv.cpp:298): system not yet initialized\n"
    assert read("gpu-burn", log).error.cause == "setup"


def test_gpu_burn_on_one_chosen_gpu():
    ending = "\nInitialized device 1 with 80 MB of memory\nTested 1 GPUs:\n\tGPU 0: OK\n"
    reading = read("gpu-burn", BURN.partition("\r")[0] + progress(100, [900], "0 ") + ending)
    assert values(reading) == {"gpu_1_pass": 1, "abort": 0}
    assert "tested 1 of the node's 2 GPUs" in reading.findings[0].reason


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (iperf_json(test={"reverse": 1}), "recv_bw"),
        (iperf_json(start={"accepted_connection": {}}), "recv_bw"),
        (IPERF.replace("5201\n", "5201\nReverse mode, remote host right is sending\n", 1), "recv_bw"),
    ],
    ids=["reverse", "server", "reverse as text"],
)
def test_iperf3s_direction_is_that_of_the_node_that_wrote_the_log(log, name):
    assert list(values(read("iperf3", log))) == [name]


@pytest.mark.parametrize(
    ("tool", "name", "cause", "expected"),
    [
        ("hpl", "hpl/gpu-rochpl.log", None, {"throughput": 545}),
        ("hpl", "hpl/intel-mkl.log", None, {"throughput": 2510.37, "time": 689.96}),
        ("hpl", "hpl/netlib-arm.log", None, {"throughput": 29.874, "tests_pass": 1}),
        ("gpu-burn", "gpu-burn/8gpu-ok.log", None, {"gpu_7_pass": 1, "abort": 0}),
        ("gpu-burn", "gpu-burn/16gpu-faulty-tail.log", "wrong-data", {"gpu_15_pass": 0, "abort": 0}),
        ("gpu-burn", "gpu-burn/ok-without-any-work.log", "unknown", {"abort": 1}),
        ("gpu-burn", "gpu-burn/one-gpu-died.log", "setup", {"abort": 1}),
        ("bandwidthTest", "bandwidthtest/cuda-h2d-shmoo-csv.log", None, {"h2d_bw": 12.4}),
        ("bandwidthTest", "bandwidthtest/cuda-quick-mbs.log", None, {"h2d_bw": 4.85213, "d2d_bw": 81.7815}),
        ("hipBusBandwidth", "bandwidthtest/hipbusbandwidth-h2d.log", None, {"h2d_bw": 25.2351}),
        ("stream", "stream/standard.log", None, {"triad_throughput": 23314, "threads": 4}),
        ("stream", "stream/zen.log", None, {"copy_throughput": 342008.3, "add_time_max": 0.028269}),
        ("mlc", "mlc/bandwidth-matrix.log", None, {"mem_bandwidth_matrix_numa_1_0_bw": 76536}),
        ("mlc", "mlc/icelake-full.log", None, {"mem_max_bandwidth_3_1_reads-writes_bw": 313084.7}),
        ("iperf3", "iperf3/tcp-client.json", None, {"send_bw": 0.1167835}),
        ("iperf3", "iperf3/tcp-parallel.json", None, {"send_bw": 2.191964, "retransmits": 2}),
    ],
)
def test_real_logs(corpus, tool, name, cause, expected):
    reading = read(tool, (corpus / name).read_text())
    assert (reading.error and reading.error.cause) == cause
    assert {key: values(reading).get(key) for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("tool", sorted({sample[0] for sample in SAMPLES}))
def test_other_tools_logs_are_not_taken(corpus, tool):
    own = "bandwidthtest" if tool == "hipBusBandwidth" else tool.lower()
    files = [path for path in corpus.glob("*/*") if path.is_file() and path.parent.name != own]
    assert not [path for path in files if READERS[tool](path.read_text(errors="replace")[:20000])]
