from __future__ import annotations

import random
import socket
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from sb.benchmarks.definition.params import Bytes, option
from sb.benchmarks.definition.registry import benchmark
from sb.benchmarks.devices.torch_device import host_timed
from sb.benchmarks.distributed.team import Place
from sb.benchmarks.harness.context import Context
from sb.benchmarks.harness.failures import BenchmarkError, SetupError
from sb.benchmarks.harness.metric import GB_PER_S, MICROSECONDS, Metric
from sb.benchmarks.harness.timing import Timing
from sb.node.fabric import fabric_of
from sb.node.network import family, interface_address
from sb.node.survey import own_topology

_TIMEOUT = 30.0  # A link that is silent for this many seconds counts as dead.
_SECONDS = 3.0
# New streams overshoot the link and lose segments. Until those are sent again, what followed is held back,
# and the link reads up to a quarter slow.
_SLOW_START = 0.75
_CHECKED_BYTES = 1 << 20
_QUANTUM = 1 << 16
_PING, _DONE = b"p", b"d"


@dataclass(frozen=True)
class Params:
    streams: int = option(
        1, "Parallel connections; one alone may not fill a fast link.", minimum=1, role="tunable"
    )
    size: Bytes = option(1 << 18, "Bytes in each write.", minimum=1)
    interface: str = option(
        "",
        "The network interface to test; by default the one that SSH uses. With `rail`, each rank takes "
        "one of the NICs that serve the GPUs.",
        role="tunable",
    )


@benchmark("tcp-bw", timeout=180, min_ranks=2, gpu=False)
def tcp_bw(params: Params, ctx: Context) -> Iterator[Metric]:
    """Measure TCP bandwidth and latency between pairs, in each direction. More than two nodes form a ring."""
    place = ctx.place
    interface = _interface_of_rail(place) if params.interface == "rail" else params.interface
    address = interface_address(interface) if interface else place.address
    if address is None:
        raise SetupError(f"this node has no interface '{interface}' with an IPv4 address")
    notes = {"adapter": interface} if params.interface == "rail" else None
    source = (address, 0) if interface else None  # Hosts with several NICs route by the source address.
    after, before = neighbours(place, place.rank)
    with socket.create_server((address, 0), family=family(address), backlog=params.streams) as listener:
        listener.settimeout(_TIMEOUT)
        endpoints = ctx.gather(listener.getsockname()[:2])
        for turn in range(3):
            if turn_to_send(place, place.rank) == turn:
                yield from _with_peer(place, after, notes, _send(params, source, endpoints[after]))
            elif turn_to_send(place, before) == turn:
                yield from _with_peer(
                    place, before, notes, _receive(params, listener, endpoints[before], ctx)
                )
            ctx.gather()


def _interface_of_rail(place: Place) -> str:
    interfaces = [nic.interfaces[0] for nic in fabric_of(own_topology()).adapters if nic.interfaces]
    if place.local_rank >= len(interfaces):
        raise SetupError(f"no NIC of the GPUs' fabric is left for rank {place.local_rank}; lower proc_num")
    return interfaces[place.local_rank]


def neighbours(place: Place, rank: int) -> tuple[int, int]:
    """Return whom a rank sends to and receives from: the same local rank of the next and previous node."""
    step = _step(place)
    return (rank + step) % place.size, (rank - step) % place.size


def turn_to_send(place: Place, rank: int) -> int:
    """Return the turn in which a rank sends. No rank also receives then, so an odd ring needs three turns."""
    position, length = rank // _step(place), place.size // _step(place)
    return 2 if length % 2 and position == length - 1 else position % 2


def _step(place: Place) -> int:
    return place.ranks_per_node if len(place.nodes) > 1 else 1


def _with_peer(
    place: Place, rank: int, notes: dict[str, str] | None, metrics: Iterator[Metric]
) -> Iterator[Metric]:
    peer = place.node_of(rank)
    try:
        for metric in metrics:
            yield replace(metric, peers=[peer] if len(place.nodes) > 1 else None, notes=notes or metric.notes)
    except OSError as error:
        raise BenchmarkError(f"TCP with {peer} failed: {error}") from error


def _send(
    params: Params, source: tuple[str, int] | None, endpoint: tuple[str, int] | None
) -> Iterator[Metric]:
    """Send data and report the receiver's timing, since a sender only sees its own buffers drain."""
    if endpoint is None:
        raise ConnectionError("its rank has ended")
    with ExitStack() as stack:
        streams = [
            stack.enter_context(socket.create_connection((endpoint[0], endpoint[1]), _TIMEOUT, source))
            for _ in range(1 + params.streams)
        ]
        control = streams.pop(0)
        control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while _read(control, 1) == _PING:
            control.sendall(_PING)
        with ThreadPoolExecutor(params.streams) as pool:
            for stream in streams:
                pool.submit(_flood, stream, params.size)
        with control.makefile() as reply:
            fields = reply.readline().split()
    if not fields:
        raise ConnectionError("it did not confirm what it received")
    timing = Timing([float(sample) for sample in fields[1:]], converged=fields[0] == "True")
    yield timing.rate("send_bw", _QUANTUM, GB_PER_S)


def _flood(stream: socket.socket, size: int) -> None:
    block = memoryview(random.Random(1).randbytes(size))
    with suppress(OSError):  # The receiver ends the flood by closing.
        stream.sendall(_test_data())
        while True:
            stream.sendall(block)


def _receive(params: Params, listener: socket.socket, endpoint: object, ctx: Context) -> Iterator[Metric]:
    if endpoint is None:
        raise ConnectionError("its rank has ended")
    with _accept(listener) as control:
        control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def round_trip() -> None:
            control.sendall(_PING)
            _read(control, 1)

        with ExitStack() as stack:
            streams = [stack.enter_context(_accept(listener)) for _ in range(params.streams)]
            round_trips = ctx.sample(host_timed(round_trip), seconds=_SECONDS / 3)
            control.sendall(_DONE)
            for stream in streams:
                ctx.verify(
                    _read(stream, _CHECKED_BYTES) == _test_data(),
                    "the received data differs from what was sent",
                )
            arrivals = _time_arrivals(streams, params.size, ctx)
        control.sendall(" ".join(map(str, [arrivals.converged, *arrivals.samples])).encode() + b"\n")
    yield arrivals.rate("recv_bw", _QUANTUM, GB_PER_S)
    one_way = replace(round_trips, samples=[seconds / 2 for seconds in round_trips.samples])
    yield one_way.time("latency", MICROSECONDS)


def _time_arrivals(streams: list[socket.socket], size: int, ctx: Context) -> Timing:
    """Return the seconds per `_QUANTUM` bytes, over all streams together."""
    received = [0] * len(streams)
    listening = True

    def drain(index: int) -> None:
        buffer = bytearray(size)
        while listening:
            count = streams[index].recv_into(buffer)
            if not count:
                raise ConnectionError("it closed the connection")
            received[index] += count

    def await_bytes(calls: int) -> float:
        start, before, wanted = time.perf_counter(), sum(received), calls * _QUANTUM
        while sum(received) - before < wanted:
            for future in wait(draining, timeout=0.005, return_when=FIRST_EXCEPTION).done:
                future.result()
        return (time.perf_counter() - start) * wanted / (sum(received) - before)

    with ThreadPoolExecutor(len(streams)) as pool:
        draining = [pool.submit(drain, index) for index in range(len(streams))]
        try:
            # Data arrives in bursts, and a sample must span many.
            return ctx.sample(await_bytes, seconds=_SECONDS, sample_seconds=0.05, warmup_seconds=_SLOW_START)
        finally:
            listening = False


def _accept(listener: socket.socket) -> socket.socket:
    connection, _ = listener.accept()
    connection.settimeout(_TIMEOUT)
    return connection


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        part = connection.recv(count - len(data))
        if not part:
            raise ConnectionError("it closed the connection")
        data += part
    return data


def _test_data() -> bytes:
    return random.Random(0).randbytes(_CHECKED_BYTES)
