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
# What an old name meant, in the parameters of its successor.
OLD_PARAMETERS: dict[str, dict[str, object]] = {
    "gpu-sm-copy-bw": {"copy_type": ("sm",), "mem_type": ("htod", "dtoh"), "size": 64 << 20},
}

_COLLECTIVE = re.compile(r"([a-z]+)_(\d+_(?:busbw|algbw|time))")
# ib-loopback's names end in the adapter's index, which stands where a rank would.
_OF_ADAPTER = re.compile(r"ib_[a-z]+_bw_\d+:\d+")
# ib-traffic's names end in a round and a pair, unless the job has only one.
_OF_PAIR = re.compile(r"(ib_[a-z]+_[a-z]+_\d+_[cg]pu-to-[cg]pu)(?:_(\d+)_(\d+))?")


def full_name(result: Result, attempt: Attempt) -> str:
    """`<benchmark>[/<model>][/<repeat>]/<metric>[:<rank>]`."""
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


def _of_pair(metric: str, result: Result, attempt: Attempt) -> str | None:
    """ib-traffic's `<test>_<round>_<pair>:<server>_<client>:<local rank>`, whichever mode made the pairs."""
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
