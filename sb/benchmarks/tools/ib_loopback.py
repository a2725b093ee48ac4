from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Optional

from sb.benchmarks.context import Context
from sb.benchmarks.failures import Unavailable
from sb.benchmarks.metric import Metric
from sb.benchmarks.numa import entry_of_this_rank, of_this_rank, on_numa_node
from sb.benchmarks.params import Bytes, option
from sb.benchmarks.registry import benchmark
from sb.benchmarks.tools.ib_fabric import fabric_adapters, own_adapter, ranks_on_the_node
from sb.benchmarks.tools.perftest_ends import (
    await_ending,
    await_listening,
    await_reading,
    start_client,
    start_server,
    working_port,
)
from sb.benchmarks.tools.tool import Reading, ToolParams, find_program, reported
from sb.node.machine import this_machine
from sb.node.network import LOOPBACK
from sb.node.nics import read_adapters
from sb.node.topology import Nic, Port
from sb.results.findings import Finding
from sb.results.records import ReturnCode
from sb.text import counted, some


@dataclass(frozen=True)
class Params(ToolParams):
    ib_index: Optional[int] = option(  # noqa: UP045
        None,
        "Which InfiniBand adapter, counted in natural order. IB_DEVICES overrides it. By default a single "
        "rank takes the first, and several take one each of the fabric's.",
        minimum=0,
        role="tunable",
    )
    iters: int = option(20000, "Messages of each size.", smoke=100, minimum=5, role="method")
    msg_size: Optional[Bytes] = option(  # noqa: UP045 - evaluated on nodes, where `|` may not exist yet
        None,
        "Bytes in a message; by default every size from 2 B to 8 MiB.",
        smoke=4096,
        minimum=1,
        role="method",
    )
    commands: tuple[Literal["write", "read", "send"], ...] = option(
        ("write",), "The RDMA operations.", role="method"
    )
    gid_index: int = option(0, "The port's GID index.", minimum=0, role="tunable")
    numa: Optional[int] = option(  # noqa: UP045
        None,
        "The NUMA node to run on; by default the adapter's. NUMA_NODES overrides it.",
        minimum=0,
        role="tunable",
    )

    def __post_init__(self) -> None:
        if not self.commands:
            raise ValueError("commands: empty; give any of write, read and send")


@benchmark("ib-loopback", timeout=1200, gpu=False)
def ib_loopback(params: Params, ctx: Context) -> Iterator[Metric | Finding]:
    """RDMA bandwidth from an InfiniBand adapter to itself, by perftest. It tests the adapter and its slot."""
    index, adapter = _choose_adapter(params, ctx)
    programs = [find_program(f"ib_{verb}_bw", params, "perftest") for verb in dict.fromkeys(params.commands)]
    port = working_port(adapter, _infiniband_ports(adapter))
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


def _choose_adapter(params: Params, ctx: Context) -> tuple[int, Nic]:
    adapters = read_adapters(this_machine())
    usable = [nic for nic in adapters if _infiniband_ports(nic)]
    if not usable:
        others = f"; Ethernet ones do not count ({some(nic.name for nic in adapters)})" if adapters else ""
        raise Unavailable(f"this node has no InfiniBand adapter{others}", ReturnCode.DEVICE_NOT_FOUND)
    names = [nic.name for nic in usable]
    asker, wanted = "IB_DEVICES", entry_of_this_rank("IB_DEVICES", ctx)
    if wanted is None:
        ranks = ranks_on_the_node(ctx.place)
        if params.ib_index is None and ranks > 1:
            wanted = own_adapter([nic.name for nic in fabric_adapters(usable, ranks)], ctx.place)
        else:
            asker, wanted = "ib_index", str(params.ib_index or 0)
    name = wanted.partition(":")[0]  # NCCL's lists may add a port
    index = int(wanted) if wanted.isdecimal() else names.index(name) if name in names else None
    if index is None or index >= len(usable):
        raise Unavailable(
            f"{asker} asks for adapter {wanted}{', counting from 0' if wanted.isdecimal() else ''}, "
            f"but this node has {counted(len(usable), 'IB adapter')}: {some(names, 16)}",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    return index, usable[index]


def _infiniband_ports(adapter: Nic) -> list[Port]:
    return [port for port in adapter.ports if port.link_layer == "InfiniBand"]


def _against_itself(arguments: list[str]) -> Reading:
    with start_server(arguments) as server:
        if error := await_listening(server):
            return Reading("perftest", error=error)
        with start_client(arguments, LOOPBACK, server.port) as client:
            reading = await_reading(client)
        error = None if reading.error else await_ending(server)
    return Reading("perftest", error=error) if error else reading
