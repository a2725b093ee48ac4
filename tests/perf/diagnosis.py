"""`sb result diagnosis`, start-up included, against Python's json merely parsing the same file.

Run as `python -m tests.perf.diagnosis [NODES]`.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import orjson

from tests.perf.ratio import compare
from tests.support.analysis import SLOW, json_file, rule_file

RANKS = 8
BENCHMARKS = ("gemm-flops", "mem-bw", "nccl-bw", "ib-loopback")


def write_fleet(folder, nodes, metrics):
    """One node in a hundred has a slow GPU, and one in five hundred lacks one. Every metric is judged."""
    random = np.random.default_rng(0)
    baseline = {
        f"{BENCHMARKS[index % len(BENCHMARKS)]}/kind{index}_bw": 10 ** random.uniform(0, 5)
        for index in range(metrics // RANKS)
    }
    names = [f"{name}:{rank}" for name in baseline for rank in range(RANKS)]
    expected = np.repeat(list(baseline.values()), RANKS)
    with (folder / "data.jsonl").open("wb") as file:
        for node in range(nodes):
            values = expected * random.normal(1, 0.005, metrics)
            values[3::RANKS] *= 0.8 if node % 100 == 1 else 1
            row = dict(zip(names, values.round(4).tolist(), strict=True))
            if node % 500 == 2:
                row = {name: value for name, value in row.items() if not name.endswith(":7")}
            file.write(orjson.dumps({**row, "node": f"gpu{node:05}"}) + b"\n")
    json_file(folder / "baseline.json", baseline)
    rule_file(folder / "rules.yaml", **{name: SLOW | {"metrics": f"{name}/.*_bw"} for name in BENCHMARKS})


def measure(folder, nodes, metrics, rounds):
    """Whether the times are within the target, and the most memory that any run so far has taken, in GB."""
    write_fleet(folder, nodes, metrics)
    defective = len(range(1, nodes, 100)) + len(range(2, nodes, 500))

    def parse():
        with (folder / "data.jsonl").open() as lines:
            for line in lines:
                json.loads(line)

    def diagnose(form):
        words = f"result diagnosis -d data.jsonl -r rules.yaml -b baseline.json --output-dir out --output-file-format {form}"
        out = subprocess.check_output([sys.executable, "-m", "sb", *words.split()], cwd=folder, text=True)
        assert f"{defective:,} of {nodes:,} nodes defective" in out, out

    held = [
        compare(
            f"{nodes:,} nodes by {metrics:,} metrics, {form}",
            lambda form=form: diagnose(form),
            parse,
            "json.loads",
            most=3,
            rounds=rounds,
        )
        for form in ("excel", "json")
    ]
    return all(held), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9


def main(nodes=10_000):
    with tempfile.TemporaryDirectory() as folder:
        quick, memory = measure(Path(folder), nodes, 320, rounds=3)
        print(f"memory: {memory:.2f} GB, target 1: {'holds' if memory < 1 else 'MISSED'}", flush=True)
        still_quick, more = measure(Path(folder), nodes, 3200, rounds=1)
    linear = more <= 10 * memory
    print(f"memory: {more:.2f} GB, ratio {more / memory:.1f}, target 10: {'holds' if linear else 'MISSED'}")
    return quick and still_quick and memory < 1 and linear


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
