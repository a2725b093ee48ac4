"""Each benchmark's check can fail, and its arithmetic is right."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from sb import BenchmarkError, Context
from sb.benchmarks.definition.params import Common
from sb.benchmarks.definition.registry import REGISTRY
from sb.benchmarks.distributed.team import Alone, Place
from sb.benchmarks.harness.failures import WrongData
from sb.benchmarks.harness.task import Task, run_task
from sb.benchmarks.micro import collectives, tcp_bw
from sb.benchmarks.tools.command import parse

OPERATIONS = ["allreduce", "allgather", "alltoall", "sendrecv"]


def run(name, **parameters):
    values = []
    task = Task(name, REGISTRY[name].module, {"device": "cpu", "threads": 1, **parameters}, smoke=True)
    return run_task(task, Place(["n"]), Alone(), values.append), {v["metric"]: v["value"] for v in values}


def context():
    return Context(Common(device="cpu"), Place(["n"]), Alone(), smoke=True)


def test_matmul_passes_its_check_in_every_precision_and_counts_two_operations_a_term():
    outcome, values = run("matmul", precision=["float32", "float64", "tf32", "float16", "bfloat16"])
    assert outcome.status == "ok"
    assert values["fp32_flops"] * 1e12 * values["nosharding_time"] / 1e3 == pytest.approx(2 * 256**3)
    assert list(values) == ["fp32_flops", "nosharding_time", "fp64_flops", "fp16_flops", "bf16_flops"]


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_matmul_notices_one_wrong_element_and_gives_no_speed(monkeypatch, error):
    def faulty(left, right, out):
        torch.mm(left, right, out=out)[200, 17] += error

    monkeypatch.setattr(torch, "matmul", faulty)
    outcome, values = run("matmul")
    assert (outcome.cause, values) == ("wrong-data", {})
    assert outcome.reason.startswith("1 of 65536 elements")


def test_tensor_copy_notices_one_flipped_bit(monkeypatch):
    assert run("tensor-copy")[0].status == "ok"

    def faulty(target, source):
        target[:] = source
        target[-1] ^= 1

    monkeypatch.setattr(torch.Tensor, "copy_", faulty)
    assert run("tensor-copy")[0].cause == "wrong-data"


class Threads:
    """Collectives among threads, with a fault that can be planted."""

    size = 3

    def __init__(self, rank, barrier, board, fault):
        self.rank, self.barrier, self.board, self.fault = rank, barrier, board, fault

    def empty(self, count):
        return numpy.empty(count, numpy.float32)

    def array(self, values):
        return numpy.array(values, numpy.float32)

    def everyones(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def slowest(self, seconds):
        return max(self.everyones(seconds))

    def bind(self, operation, send, receive):
        def call():
            sent = self.everyones((receive if operation == "allreduce" else send).copy())
            with numpy.errstate(over="ignore"):
                arrived = {
                    "allreduce": lambda: sum(sent),
                    "allgather": lambda: numpy.concatenate(sent),
                    "alltoall": lambda: numpy.concatenate([s.reshape(3, -1)[self.rank] for s in sent]),
                    "sendrecv": lambda: sent[self.rank - 1],
                }[operation]()
            receive[:] = self.fault(arrived) if self.rank == 1 else arrived

        return call


def sweep(operation, fault):
    barrier, board = threading.Barrier(3, timeout=30), [None] * 3
    params = collectives.Params((operation,), 4096, 4096)
    with ThreadPoolExecutor(3) as pool:
        communicators = [Threads(rank, barrier, board, fault) for rank in range(3)]
        return [pool.submit(list, collectives.sweep(params, context(), comm)) for comm in communicators]


@pytest.mark.parametrize(
    ("operation", "size", "factor"),
    [
        ("allreduce", 4096, 4 / 3),
        ("allgather", 4092, 2 / 3),
        ("alltoall", 4092, 2 / 3),
        ("sendrecv", 4096, 1),
    ],
)
def test_collective_metrics_follow_nccl_tests(operation, size, factor):
    values = {metric.name: metric.value for metric in sweep(operation, lambda data: data)[0].result()}
    name = f"{operation}_{size}"
    assert values[f"{name}_algbw"] == pytest.approx(size / values[f"{name}_time"] / 1e3)
    assert values[f"{name}_busbw"] == pytest.approx(values[f"{name}_algbw"] * factor)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("fault", [lambda d: numpy.append(d[:-1], d[-1] + 1), lambda d: numpy.roll(d, 256)])
def test_wrong_data_on_one_rank_fails_a_collective_on_all(operation, fault):
    errors = [future.exception() for future in sweep(operation, fault)]
    assert [type(error) for error in errors] == [WrongData] * 3
    assert "on rank 1" in str(errors[1])


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 2), (1, 3), (2, 1), (2, 4), (3, 1), (4, 2), (5, 2)])
def test_in_a_tcp_ring_nobody_sends_and_receives_at_once(nodes, per_node):
    place = Place([f"n{n}" for n in range(nodes)], size=nodes * per_node)
    for rank in range(place.size):
        after, before = tcp_bw.neighbours(place, rank)
        assert tcp_bw.neighbours(place, after)[1] == rank
        assert tcp_bw.turn_to_send(place, rank) != tcp_bw.turn_to_send(place, before)
        assert nodes == 1 or place.node_of(after) != place.node_of(rank)


def test_tcp_is_timed_after_the_losses_of_its_slow_start():
    quantum_seconds, clock = 0.007, []

    def one_of_four_streams_stalls_at_first(calls):
        clock.append(calls * quantum_seconds / (0.75 if sum(clock) < 0.7 else 1))
        return clock[-1]

    class Replaying(Context):
        def sample(self, run, **rule):
            return super().sample(one_of_four_streams_stalls_at_first, **rule)

    ours, theirs = socket.socketpair()
    theirs.close()
    with ours:
        ctx = Replaying(Common(device="cpu", duration=1), Place(["n"]), Alone(), smoke=False)
        assert tcp_bw._time_arrivals([ours], 1, ctx).seconds == pytest.approx(quantum_seconds)


def test_tcp_notices_changed_data(monkeypatch):
    monkeypatch.setattr(
        tcp_bw, "_flood", lambda stream, size: stream.sendall(b"\0" + tcp_bw._test_data()[1:])
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(list, tcp_bw._send(tcp_bw.Params(), None, listener.getsockname()))
        with pytest.raises(WrongData):
            list(tcp_bw._receive(tcp_bw.Params(), listener, "there", context()))


@pytest.mark.parametrize(
    ("output", "value"),
    [
        ("v=1\rv=2\rv=3.5\r\n", 3.5),
        ("v=1e3\n", 1000),
        ("v=-2\n", -2),
        ("v=1,234.5\n", 1234.5),
        ("v=1,234,567", 1234567),
    ],
)
def test_command_reads_the_last_match(output, value):
    assert [metric.value for metric in parse(output, {"v": {"regex": r"^v=(\S+)$"}})] == [value]


@pytest.mark.parametrize(
    ("output", "complaint"), [("", "no match"), ("v=N/A", "not a plain"), ("v=1,234", "not a plain")]
)
def test_command_never_guesses_a_number(output, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        list(parse(output, {"v": {"regex": r"v=(\S+)"}}))
