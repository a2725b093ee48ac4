from __future__ import annotations

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Optional

from sb.benchmarks.context import Context
from sb.benchmarks.failures import BenchmarkError, SetupError, Unavailable
from sb.benchmarks.metric import Metric
from sb.benchmarks.numa import of_this_rank, on_numa_node
from sb.benchmarks.output import describe_exit
from sb.benchmarks.params import Bytes, option
from sb.benchmarks.registry import benchmark
from sb.benchmarks.tools.perftest import read_perftest
from sb.benchmarks.tools.tool import Reading, ToolParams, find_program, reported, run_tool
from sb.node import sysfs
from sb.node.machine import this_machine
from sb.node.nics import read_adapters
from sb.node.topology import Nic, Port
from sb.results.findings import Finding
from sb.results.records import ReturnCode
from sb.text import counted, last_lines, some

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_LISTEN = 60
_SECONDS_TO_END = 5
_LISTEN = "0A"  # a socket's state in /proc/net/tcp


@dataclass(frozen=True)
class Params(ToolParams):
    ib_index: int = option(
        0, "Which InfiniBand adapter, counted in natural order. IB_DEVICES overrides it.", minimum=0
    )
    iters: int = option(20000, "Messages of each size.", smoke=100, minimum=5)
    msg_size: Optional[Bytes] = option(  # noqa: UP045 - evaluated on nodes, where `|` may not exist yet
        None, "Bytes in a message; by default every size from 2 B to 8 MiB.", smoke=4096, minimum=1
    )
    commands: tuple[Literal["write", "read", "send"], ...] = option(("write",), "The RDMA operations.")
    gid_index: int = option(0, "The port's GID index.", minimum=0)
    numa: Optional[int] = option(  # noqa: UP045
        None, "The NUMA node to run on; by default the adapter's. NUMA_NODES overrides it.", minimum=0
    )

    def __post_init__(self) -> None:
        if not self.commands:
            raise ValueError("commands: empty; give any of write, read and send")


@benchmark("ib-loopback", timeout=1200, gpu=False)
def ib_loopback(params: Params, ctx: Context) -> Iterator[Metric | Finding]:
    """RDMA bandwidth from an InfiniBand adapter to itself, by perftest. It tests the adapter and its slot."""
    index, adapter, port = _choose_adapter(params, ctx)
    programs = [find_program(f"ib_{verb}_bw", params, "perftest") for verb in dict.fromkeys(params.commands)]
    if port.state != "ACTIVE":
        raise BenchmarkError(
            f"port {port.number} of {adapter.name} is {port.state}; check its cable and the subnet manager",
            ReturnCode.PROGRAM_FAILED,
        )
    flags = ["-s", str(params.msg_size)] if params.msg_size else ["-a"]
    flags += ["-F", f"--iters={params.iters}", "-d", adapter.name, "-i", str(port.number)]
    flags += ["-x", str(params.gid_index), "--report_gbits"]
    numa = of_this_rank("NUMA_NODES", ctx, params.numa)
    with on_numa_node(adapter.numa_node if numa is None else numa, required=numa is not None) as pinned:
        notes = {"adapter": adapter.name, "numa": "unpinned" if pinned is None else str(pinned)}

        def measure(program: str) -> Reading:
            ctx.gather()  # adapters share PCIe switches, so parallel ranks start together
            reading = _against_itself([program, *flags])
            reading.metrics = [replace(m, name=f"{m.name}:{index}", notes=notes) for m in reading.metrics]
            if reading.error:
                reading.error.args = (f"{adapter.name}: {reading.error}",)
            return reading

        yield from reported(map(measure, programs), params)


def _choose_adapter(params: Params, ctx: Context) -> tuple[int, Nic, Port]:
    adapters = read_adapters(this_machine())
    usable = [(nic, ports) for nic in adapters if (ports := _infiniband_ports(nic))]
    if not usable:
        others = f"; Ethernet ones do not count ({some(nic.name for nic in adapters)})" if adapters else ""
        raise Unavailable(f"this node has no InfiniBand adapter{others}", ReturnCode.DEVICE_NOT_FOUND)
    listed = of_this_rank("IB_DEVICES", ctx, None)
    index = params.ib_index if listed is None else listed
    if index >= len(usable):
        raise SetupError(
            f"{'ib_index' if listed is None else 'IB_DEVICES'} asks for adapter {index}, counting from 0, "
            f"but this node has {counted(len(usable), 'IB adapter')}: {some(n.name for n, _ in usable)}",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    adapter, ports = usable[index]
    return index, adapter, next((port for port in ports if port.state == "ACTIVE"), ports[0])


def _infiniband_ports(adapter: Nic) -> list[Port]:
    return [port for port in adapter.ports if port.link_layer == "InfiniBand"]


def _against_itself(arguments: list[str]) -> Reading:
    with _reserved_port() as port, tempfile.TemporaryFile() as log:
        arguments = [*arguments, "-p", str(port)]
        server = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)
        try:
            client = run_tool([*arguments, _LOOPBACK], read_perftest) if _listens(server, port) else None
            if client and not client.error:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_SECONDS_TO_END)
            status = server.poll()
        finally:
            server.kill()  # one whose client never came would wait forever
            server.wait()
        log.seek(0)
        said = log.read(1 << 20).decode(errors="replace")
    print(f"The server's output:\n{said}", flush=True)
    if client and (client.error or not status):
        return client
    return Reading("perftest", error=_server_failure(status, said))


def _server_failure(status: int | None, said: str) -> BenchmarkError:
    for reading in read_perftest(said):
        if reading.error and reading.error.code != ReturnCode.OUTPUT_NOT_PARSED:
            return reading.error
    ending = f"did not listen within {_SECONDS_TO_LISTEN} s" if status is None else describe_exit(status)
    reason = ": ".join([f"perftest's server {ending}", *last_lines(said, 1)])
    return BenchmarkError(reason, ReturnCode.PROGRAM_FAILED)


@contextmanager
def _reserved_port() -> Iterator[int]:
    """While it is bound here no other rank is given it, yet perftest, with SO_REUSEADDR, can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        yield holder.getsockname()[1]


def _listens(server: subprocess.Popen[bytes], port: int) -> bool:
    """Asks the kernel: the server would take a trial connection for its client."""
    deadline = time.monotonic() + _SECONDS_TO_LISTEN
    while server.poll() is None and time.monotonic() < deadline:
        for table in ("tcp", "tcp6"):
            for row in map(str.split, sysfs.read(Path("/proc/net", table)).splitlines()[1:]):
                if row[1].endswith(f":{port:04X}") and row[3] == _LISTEN:
                    return True
        time.sleep(0.02)
    return False
