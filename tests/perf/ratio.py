"""Measures two things in alternation, and reports their ratio against a target."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measured(benchmark, parameters, **mode):
    """Each metric of a real `sb run`, as the median over its ranks."""
    entry = {"enable": True, "modes": [{"name": "local", **mode}], "parameters": parameters}
    values = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps({"superbench": {"benchmarks": {benchmark: entry}}}))
        command = [sys.executable, "-m", "sb", "run", "-c", "config.yaml", "--output-dir", "out"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        for line in map(json.loads, Path(folder, "out/results.jsonl").read_text().splitlines()):
            values[line["metric"]].append(line["value"])
    return {metric: median(found) for metric, found in values.items()}


def compare(title, ours, theirs, peer, *, most, rounds=5, before=lambda: None):
    """Of two durations. Returns whether the median ratio is within the target."""

    def timed(work):
        before()
        return seconds(work)

    pairs = [(timed(ours), timed(theirs)) for _ in range(rounds)]
    return _report(title, pairs, peer, "s", most, lambda ratio: most is None or ratio <= most)


def compare_rates(title, ours, theirs, peer, *, least, rounds=9, unit="GB/s"):
    """Of the figures that two instruments read."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    return _report(title, pairs, peer, unit, least, lambda ratio: ratio >= least)


def compare_readings(title, ours, theirs, peer, *, most, rounds, unit):
    """Of times that each side takes itself."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    return _report(title, pairs, peer, unit, most, lambda ratio: ratio <= most)


def _report(title, pairs, peer, unit, target, holds):
    ratios = sorted(a / b for a, b in pairs)
    held = holds(median(ratios))
    verdict = "no target" if target is None else f"target {target:g}: {'holds' if held else 'MISSED'}"
    print(
        f"{title}: sb {median(a for a, _ in pairs):.2f} {unit}, {peer} {median(b for _, b in pairs):.2f} {unit}, "
        f"ratio {median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), {verdict}",
        flush=True,
    )
    return held
