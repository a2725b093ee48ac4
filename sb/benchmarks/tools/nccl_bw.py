"""Collectives through nccl-tests and rccl-tests, in one process or under mpirun."""

from __future__ import annotations

import glob
import os
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from sb.benchmarks.context import Context
from sb.benchmarks.failures import BenchmarkError, NotApplicable, SetupError, Unavailable, WrongData
from sb.benchmarks.metric import Metric
from sb.benchmarks.output import describe_exit, run_program
from sb.benchmarks.params import Bytes, option
from sb.benchmarks.registry import benchmark
from sb.benchmarks.tools.nccl_tests import PROGRAMS, Run, error_of, metrics_of, parse, transports
from sb.benchmarks.tools.tool import ToolParams, find_program
from sb.node.gpus import count_gpus
from sb.node.machine import this_machine
from sb.node.nics import read_adapters
from sb.results.findings import Finding
from sb.results.records import ReturnCode
from sb.text import counted, last_lines, some

Operation = Literal[
    "allreduce",
    "allgather",
    "broadcast",
    "reduce",
    "reducescatter",
    "alltoall",
    "sendrecv",
    "gather",
    "scatter",
    "hypercube",
]

_ERRORS = {kind.cause: kind for kind in (BenchmarkError, SetupError, WrongData)}


@dataclass(frozen=True)
class Params(ToolParams):
    operation: Operation = option("allreduce", "The collective to measure.", role="method")
    minbytes: Bytes = option(8, "Smallest message.", smoke=1 << 10, minimum=1, role="method")
    maxbytes: Bytes = option(8 << 30, "Largest message.", smoke=1 << 20, minimum=1, role="method")
    stepfactor: int = option(2, "Each size is this many times the last.", minimum=2, role="method")
    ngpus: int = option(1, "GPUs that each process drives; 1 in mpi mode.", minimum=1)
    check: int = option(
        1, "Calls of each size whose data is checked; 0 checks none.", minimum=0, role="method"
    )
    iters: int = option(20, "Timed calls of each size.", smoke=2, minimum=1, role="method")
    warmup_iters: int = option(5, "Untimed calls before them.", smoke=1, minimum=0, role="method")
    graph_iters: int = option(
        0, "Replays of the calls as a captured graph; 0 uses no graph.", minimum=0, role="tunable"
    )
    data_type: str = option("float", "The elements' type, such as half, bfloat16 or int8.")
    in_place: bool = option(False, "Report the in-place columns, not the out-of-place ones.")

    def __post_init__(self) -> None:
        if self.minbytes > self.maxbytes:
            raise ValueError(f"minbytes: {self.minbytes} is above maxbytes, {self.maxbytes}; lower it")


@benchmark("nccl-bw", timeout=900, modes=["local", "mpi"], gpu=None)
def nccl_bw(params: Params, ctx: Context) -> Iterator[Metric | Finding]:
    """Bandwidth and latency of a collective between NVIDIA GPUs, by nccl-tests."""
    return _measure(params, ctx, "nccl-tests")


@benchmark("rccl-bw", timeout=900, modes=["local", "mpi"], gpu=None)
def rccl_bw(params: Params, ctx: Context) -> Iterator[Metric | Finding]:
    """Bandwidth and latency of a collective between AMD GPUs, by rccl-tests."""
    return _measure(params, ctx, "rccl-tests")


def _measure(params: Params, ctx: Context, package: str) -> Iterator[Metric | Finding]:
    processes = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    # In local mode each rank's program is a whole run. Under the user's own mpirun, sb's ranks never meet.
    jointly = processes > 1 and processes == ctx.place.size
    if ctx.smoke and count_gpus(this_machine().root):
        params = replace(params, ngpus=min(params.ngpus, count_gpus(this_machine().root)))
    program = _find(params, package)
    if processes * params.ngpus == 1:
        raise NotApplicable("a collective takes two GPUs; raise ngpus, or use mpi mode")
    if processes > 1 and ctx.common.run_count > 1:
        raise SetupError("mpirun lets a rank start MPI only once; in place of run_count, repeat the mode")
    hosts = ctx.gather(_host_name()) if jointly else [_host_name()]
    if None in hosts:  # The program would wait for that rank in MPI_Init for ever.
        absent = dict.fromkeys(ctx.place.node_of(rank) for rank, host in enumerate(hosts) if host is None)
        raise Unavailable(f"{PROGRAMS[params.operation]} cannot start on {some(absent)}")

    status, output, debug = _run([program, *arguments(params)])
    run = (parse(output) or [Run()])[-1]
    has_table = processes == 1 or os.environ.get("OMPI_COMM_WORLD_RANK") == "0"
    error = _judge(run, status, output, params) if has_table or status else None
    if error and status and not isinstance(error, WrongData):
        raise error  # at once: the other ranks may be stuck in the collective
    if has_table and run.ranks and (error is None or run.rank_count == 1):
        error = _wrong_ranks(run, processes * params.ngpus, hosts if len(hosts) == processes else []) or error
    spans_nodes = jointly and len(ctx.place.nodes) > 1
    links = transports(f"{output}\n{debug}", across_hosts=spans_nodes or len(run.hosts) > 1)
    metrics = [] if error else metrics_of(run, params.operation, {}, in_place=params.in_place)
    if jointly:
        metrics, error, all_links = _share(ctx, metrics, error, links)
    else:
        all_links = links

    for metric in metrics:
        yield replace(
            metric,
            reduce="min" if jointly or ctx.place.ranks_per_node == 1 else None,
            peers=None if jointly else [],
            notes={**(metric.notes or {}), "transport": ", ".join(all_links) or "unknown"},
        )
    if "Socket" in links and ctx.place.local_rank == 0:
        yield from _socket_fallback()
    if error:
        raise error


def arguments(params: Params) -> list[str]:
    flags = {
        "-b": params.minbytes,
        "-e": params.maxbytes,
        "-f": params.stepfactor,
        "-g": params.ngpus,
        "-c": params.check,
        "-n": params.iters,
        "-w": params.warmup_iters,
        "-d": params.data_type,
    }
    if params.graph_iters:  # old builds refuse the flag
        flags["-G"] = params.graph_iters
    return [word for flag, value in flags.items() for word in (flag, str(value))]


def _host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _find(params: Params, package: str) -> str:
    gpus = count_gpus(this_machine().root)
    if gpus == 0:
        raise Unavailable(
            f"{package} needs a GPU and this node has none; for CPUs, use torch-collectives",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    program = find_program(PROGRAMS[params.operation], params, package)
    if gpus < params.ngpus:
        raise SetupError(
            f"ngpus is {params.ngpus} and this node has {counted(gpus, 'GPU')}; "
            "lower it, or find the missing one",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    return program


def _run(command: Sequence[str]) -> tuple[int, str, str]:
    """The exit status, the output, and the library's debug lines, which are kept out of the table."""
    with tempfile.TemporaryDirectory(prefix="sb-nccl-") as folder:
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": f"{folder}/debug"}
        # A lower level does not name the transport, and would hide a fall back to sockets.
        says_enough = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        with _environment({} if says_enough else ours):
            started = time.time()
            status, output = run_program(command)
            debug = _read_debug(os.environ.get("NCCL_DEBUG_FILE", ""), started)
    for line in [line for line in debug.split("\n") if "NCCL WARN" in line][:50]:
        print(line)  # the cause of a failure is often only here
    return status, output, debug


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _read_debug(template: str, since: float) -> str:
    """The library puts its host for %h and its process id for %p."""
    texts = []
    for path in map(Path, glob.glob(glob.escape(template).replace("%h", _host_name()).replace("%p", "*"))):
        with suppress(OSError):
            if path.is_file() and path.stat().st_mtime >= since - 1:
                with path.open(errors="replace") as handle:
                    texts.append(handle.read(16 << 20))
    return "\n".join(texts)


def _judge(run: Run, status: int, output: str, params: Params) -> BenchmarkError | None:
    """The program's own account of a failure says more than its exit status."""
    name, error = PROGRAMS[params.operation], error_of(run)
    if status and (error is None or error.code == ReturnCode.OUTPUT_NOT_PARSED):
        reason = ": ".join([f"{name} {describe_exit(status)}", *last_lines(output[-4096:], 1)])
        kind = SetupError if status == 127 else BenchmarkError  # the loader misses a library
        return kind(reason, ReturnCode.PROGRAM_FAILED)
    if not (run.begun or run.banner):
        return BenchmarkError(f"{name} printed no result", ReturnCode.OUTPUT_NOT_PARSED)
    if error is None and not (run.ranks and run.verdict):
        return BenchmarkError(
            f"{name} did not list its ranks or did not finish", ReturnCode.OUTPUT_NOT_PARSED
        )
    return error


def _wrong_ranks(run: Run, asked: int, hosts: Sequence[str]) -> SetupError | None:
    """`hosts` has each process's, if they are known."""
    if len(run.ranks) != asked:
        return SetupError(
            f"the program ran with {counted(len(run.ranks), 'rank')}, not {asked}; "
            "build it with MPI=1, against the MPI that mpirun belongs to"
        )
    shown = Counter(host.partition(".")[0] for _, host in run.ranks)
    if hosts and shown != Counter(list(hosts) * (asked // len(hosts))):
        return SetupError(f"the program ran on {some(shown)}, not evenly on {some(dict.fromkeys(hosts))}")
    return None


def _share(
    ctx: Context, metrics: list[Metric], error: BenchmarkError | None, links: list[str]
) -> tuple[list[Metric], BenchmarkError | None, list[str]]:
    """Only rank 0 sees the table, and it speaks for every member of the group."""
    failure = error and [error.cause, str(error), error.code]
    reports = ctx.gather({"metrics": list(map(asdict, metrics)), "error": failure, "links": links})
    first, all_links = (
        reports[0],
        sorted({link for report in filter(None, reports) for link in report["links"]}),
    )
    if first and first["error"]:
        cause, reason, code = first["error"]
        error = _ERRORS[cause](reason, ReturnCode(code))
    elif None in reports:
        rank = reports.index(None)
        reason = f"the program failed as rank {rank}, on {ctx.place.node_of(rank)}; see that node's log"
        return [], BenchmarkError(reason, ReturnCode.PROGRAM_FAILED), all_links
    return [Metric(**metric) for metric in first["metrics"]], error, all_links


def _socket_fallback() -> Iterator[Finding]:
    if os.environ.get("NCCL_IB_DISABLE", "0") != "0" or os.environ.get("NCCL_NET", "").lower() == "socket":
        return
    adapters = read_adapters(this_machine())
    active = [adapter.name for adapter in adapters if any(port.state == "ACTIVE" for port in adapter.ports)]
    if active:
        yield Finding(
            "node",
            "incomplete",
            "transport",
            f"the collective fell back to TCP sockets although RDMA is up on {some(active)}, "
            "so its speed says nothing of that fabric",
            "Check that the job has /dev/infiniband, libibverbs and unlimited locked memory, "
            "and that NCCL_IB_HCA names these adapters.",
            value="Socket",
            expected="RDMA",
        )
