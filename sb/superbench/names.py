"""Handle SuperBench's metric names: their old forms, and the repeat, round and rank that they include."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import msgspec

from sb.plan.old_names import OLD_BENCHMARKS
from sb.results.records import MONITOR, Attempt, Better

# Each metric of v0.2 to v0.5 has its benchmark, its old name, today's name, and a factor for old values.
_OLD_METRICS: tuple[tuple[str, str, str | Callable[[re.Match[str]], str], float], ...] = (
    ("kernel-launch", r"(event|wall)_overhead", r"\1_time", 1),
    ("gemm-flops", r"(?:FP|TF|BF)\d+(?:_TC|_xDLOPS)?", lambda old: f"{old[0].lower()}_flops", 1),
    ("gemm-flops", r"INT\d+(?:_TC|_xDLOPS)?", lambda old: f"{old[0].lower()}_iops", 1),
    ("mem-bw", r"([HD]2[HD])_Mem_BW", lambda old: f"{old[1].lower()}_bw", 1),
    ("ib-loopback", r"IB_([a-z]+)_(\d+)_Avg_(\d+)", r"ib_\1_bw_\2:\3", 2**20 / 1e9),
    ("ib-loopback", r"ib_([a-z]+)_(\d+)_ib(\d+)_bw", r"ib_\1_bw_\2:\3", 2**20 / 1e6),
    ("matmul|sharding-matmul", r"(nosharding|allreduce|allgather)", r"\1_time", 1),
    ("computation-communication-overlap", r"(mul|matmul)_cost", r"\1_time", 1),
    (".*", r"steptime_(train|inference)_float(\d+)", r"fp\2_\1_step_time", 1),
    (".*", r"throughput_(train|inference)_float(\d+)", r"fp\2_\1_throughput", 1),
    ("cublas-function", r"name_cublas[A-Z].*", lambda old: f"{old[0].lower()}_time", 1),
    ("cudnn-function", r"name_cudnn[A-Z].*", lambda old: f"{old[0].lower()}_time", 1000),
    ("disk-benchmark", r"(.*_lat_ns_\d+\.\d+?)0+", r"\1", 1),
)
# sb's figures for these benchmarks cannot be compared with SuperBench's; see docs/superbench.md.
READ_DIFFERENTLY = (
    "gemm-flops",
    "matmul",
    "sharding-matmul",
    "computation-communication-overlap",
    "cublas-function",
    "cudnn-function",
    "dist-inference",
    "mem-bw",
    "cpu-stream",
    "cpu-memory-bw-latency",
    "ort-inference",
    "tensorrt-inference",
    "model-benchmarks",
    *(f"{family}_models" for family in ("gpt", "bert", "lstm", "resnet", "densenet", "vgg")),
)

_RANK = re.compile(r":\d+$")
_REPEAT = re.compile(r"/\d+(?=/)")
_OF_GROUP = re.compile(r"_\d+_\d+(?::|$)")
_COLLECTIVE = re.compile(r"([a-z]+)_(\d+_(?:busbw|algbw|time))")
# ib-loopback's names end in the adapter's index, which stands where a rank would.
_OF_ADAPTER = re.compile(r"ib_[a-z]+_bw_\d+:\d+")
# ib-traffic's names end in a round and a pair, unless the job has only one.
_OF_PAIR = re.compile(r"(ib_[a-z]+_[a-z]+_\d+_[cg]pu-to-[cg]pu)(?:_(\d+)_(\d+))?")


def benchmark_of(name: str) -> str:
    """Return the benchmark of a full name, or of a rule's pattern, without its tag."""
    return name.partition("/")[0].partition(":")[0]


def without_rank(name: str) -> str:
    return _RANK.sub("", name)


def without_repeat(name: str) -> str:
    return _REPEAT.sub("", name)


def names_a_group(name: str) -> bool:
    """Tell whether the name has a pattern's round and group, so that only that group's nodes have it."""
    return bool(_OF_GROUP.search(name))


def modern(name: str) -> tuple[str, float]:
    """Return today's form of a full name, and the factor that converts its values to today's unit."""
    old = benchmark_of(name)
    benchmark = OLD_BENCHMARKS.get(old, old)
    name = benchmark + name[len(old) :]
    stem = without_rank(name)
    path, slash, metric = stem.rpartition("/")
    for benchmarks, pattern, successor, factor in _OLD_METRICS:
        found = re.fullmatch(pattern, metric)
        if found and re.fullmatch(benchmarks, benchmark):
            new = found.expand(successor) if isinstance(successor, str) else successor(found)
            rank = "" if _RANK.search(new) else name[len(stem) :]
            return path + slash + new + rank, factor
    return name, 1


class Named(msgspec.Struct, gc=False):
    """These are a result's value and the fields that name it."""

    job: str
    attempt: int
    node: str
    benchmark: str
    metric: str
    rank: int | None
    value: float
    better: Better | None
    peers: list[str] | None = None
    notes: dict[str, Any] | None = None
    repeat: int | None = None


def full_name(result: Named, attempt: Attempt) -> str:
    """Return `<benchmark>[/<model>][/<repeat>]/<metric>[:<rank>]`."""
    if result.benchmark == MONITOR:
        return f"{MONITOR}/{result.metric}"
    metric = result.metric.removeprefix(f"{attempt.model}/") if attempt.model else result.metric
    of_pair = _of_pair(metric, result, attempt)
    if of_pair:
        metric = of_pair
    elif attempt.round is not None:
        # A node takes part in many rounds, so the name says which.
        where = f"{attempt.round}_{attempt.group}"
        collective = _COLLECTIVE.fullmatch(metric)
        metric = f"{collective[1]}_{where}:{collective[2]}" if collective else f"{metric}_{where}"
    if result.repeat is not None:
        metric = f"{result.repeat}/{metric}"
    return qualified(
        metric, None if of_pair or _OF_ADAPTER.fullmatch(result.metric) else result.rank, attempt
    )


def _of_pair(metric: str, result: Named, attempt: Attempt) -> str | None:
    """Return ib-traffic's `<test>_<round>_<pair>:<server>_<client>:<local rank>`, in any mode."""
    found, role = _OF_PAIR.fullmatch(metric), (result.notes or {}).get("role")
    if not (found and role and result.peers):
        return None
    round = (attempt.round or 0) + int(found[2] or 0)
    pair = (attempt.group or 0) * (len(attempt.nodes) // 2) + int(found[3] or 0)
    server, client = (result.node, result.peers[0]) if role == "server" else (result.peers[0], result.node)
    return f"{found[1]}_{round}_{pair}:{server}_{client}:{result.rank}"


def qualified(metric: str, rank: int | None, attempt: Attempt) -> str:
    model = f"{attempt.model}/" if attempt.model else ""
    suffix = f":{attempt.suffixes[rank]}" if rank is not None and attempt.suffixes else ""
    return f"{attempt.benchmark}/{model}{metric}{suffix}"
