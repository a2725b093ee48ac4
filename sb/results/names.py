"""SuperBench's spellings: its old names, and how it packs a value's origin into the metric's name."""

from __future__ import annotations

import re

from sb.results.records import MONITOR, Attempt, Result

OLD_BENCHMARKS = {
    "gpu-sm-copy-bw": "gpu-copy-bw",
    "nccl-lat": "nccl-bw",
    "pytorch-matmul": "matmul",
    "pytorch-sharding-matmul": "sharding-matmul",
    "pytorch-computation-communication-overlap": "computation-communication-overlap",
    "pytorch-dist-inference": "dist-inference",
    "onnxruntime-ort-models": "ort-models",
}

_COLLECTIVE = re.compile(r"([a-z]+)_(\d+_(?:busbw|algbw|time))")
# ib-loopback's names end in the adapter's index, which stands where a rank would.
_OF_ADAPTER = re.compile(r"ib_[a-z]+_bw_\d+:\d+")


def full_name(result: Result, attempt: Attempt) -> str:
    """`<benchmark>[/<model>][/<repeat>]/<metric>[:<rank>]`."""
    if result.benchmark == MONITOR:
        return f"{MONITOR}/{result.metric}"
    metric = result.metric.removeprefix(f"{attempt.model}/") if attempt.model else result.metric
    if attempt.round is not None:
        # A node takes part in many rounds, so the name says which.
        where = f"{attempt.round}_{attempt.group}"
        collective = _COLLECTIVE.fullmatch(metric)
        metric = f"{collective[1]}_{where}:{collective[2]}" if collective else f"{metric}_{where}"
    if result.repeat is not None:
        metric = f"{result.repeat}/{metric}"
    return qualified(metric, None if _OF_ADAPTER.fullmatch(result.metric) else result.rank, attempt)


def qualified(metric: str, rank: int | None, attempt: Attempt) -> str:
    model = f"{attempt.model}/" if attempt.model else ""
    suffix = f":{attempt.suffixes[rank]}" if rank is not None and attempt.suffixes else ""
    return f"{attempt.benchmark}/{model}{metric}{suffix}"
