"""Ten acceptances in a row of six healthy test hosts, which share this machine's cores. None may reject.

python -m tests.perf.healthy
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import testbed

RUNS = 10


def main():
    states = Counter()
    with testbed.started(6, number=80) as hosts, TemporaryDirectory() as scratch:
        for number in range(RUNS):
            folder, started = Path(scratch, str(number)), time.monotonic()
            flags = ["-f", hosts.inventory, "--budget", "3m", "--no-docker", "--concurrency", "1"]
            command = [sys.executable, "-m", "sb", "accept", *flags, "--output-dir", folder]
            subprocess.run(command, capture_output=True, check=False)
            verdict = json.loads((folder / "verdict.json").read_text())
            states[verdict["state"]] += 1
            print(f"{verdict['state']}, in {time.monotonic() - started:.0f} s", flush=True)
            of_nodes = (one for node in verdict["nodes"].values() for one in node["findings"])
            for one in (*of_nodes, *verdict["fabric"]):
                if one["severity"] != "info":
                    print(f"  {one['severity']} {one['part']}: {one['reason']}", flush=True)
    print(dict(states))
    return not states["reject"]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
