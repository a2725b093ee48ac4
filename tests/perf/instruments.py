"""sb's instruments beside the best peers that install from Debian. One that reads low would hide faults.

python -m tests.perf.instruments
"""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial

from tests.perf.ratio import compare_rates, measured

ARRAY = 256 << 20
SECONDS = 3


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def our_triad(threads):
    parameters = {"cores": sorted(os.sched_getaffinity(0))[:threads], "size": ARRAY, "duration": 1}
    return measured("cpu-stream", parameters)["triad_throughput"] / 1e3


def likwid_triad(threads):
    """With its widest non-temporal kernel."""
    with open("/proc/cpuinfo") as cpus:
        kernel = "stream_mem_avx512" if "avx512f" in cpus.read() else "stream_mem_avx_fma"
    said = output("likwid-bench", "-t", kernel, "-s", "1", "-w", f"N:{3 * ARRAY // 1000}kB:{threads}")
    return float(re.search(r"MByte/s:\s+([\d.]+)", said)[1]) / 1e3


def our_tcp():
    return measured("tcp-bw", {"duration": SECONDS / 2}, proc_num=2)["recv_bw"]


def iperf3_tcp():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    serve = ["iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--port", port, "--forceflush"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        while "listening" not in server.stdout.readline():
            assert server.poll() is None, "iperf3's server did not start"
        said = output("iperf3", "--client", "127.0.0.1", "--port", port, "--time", str(SECONDS), "--json")
    return json.loads(said)["end"]["sum_received"]["bits_per_second"] / 8e9


if __name__ == "__main__":
    held = [
        compare_rates(
            f"triad on {n} threads",
            partial(our_triad, n),
            partial(likwid_triad, n),
            "likwid-bench",
            least=0.95,
        )
        for n in sorted({1, len(os.sched_getaffinity(0))})
    ]
    held.append(compare_rates("TCP on loopback", our_tcp, iperf3_tcp, "iperf3", least=0.95))
    sys.exit(0 if all(held) else 1)
