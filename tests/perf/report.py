"""`sb result report` on a large run: its size, and the time to write it and to open it in Chromium.

Run as `python -m tests.perf.report [NODES]`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.perf.ratio import compare
from tests.support.browser import chromium
from tests.support.full_run import full_run

MOST_MB = 5


def measure(folder, nodes, faulty):
    run, blank = full_run(folder / "run", nodes, faulty), folder / "blank.html"
    blank.touch()
    title = f"{nodes:,} nodes, {faulty:.0%} faulty"

    def sb(command):
        done = subprocess.run([sys.executable, "-m", "sb", "result", command, "-d", run], capture_output=True)
        assert done.returncode == (command == "verdict"), done.stderr

    def show(path):
        chromium(path, f"--screenshot={folder / 'screen.png'}", "--window-size=1280,1000")

    written = compare(
        f"{title}, writing", lambda: sb("report"), lambda: sb("verdict"), "verdict", most=3, rounds=1
    )
    page = run / "report.html"
    shown = compare(
        f"{title}, opening", lambda: show(page), lambda: show(blank), "a blank page", most=3, rounds=3
    )
    size = page.stat().st_size / 1e6
    print(f"{title}: {size:.2f} MB, target {MOST_MB}: {'holds' if size < MOST_MB else 'MISSED'}", flush=True)
    return written and shown and size < MOST_MB


def main(nodes=2000):
    held = []
    for faulty in (0.02, 0.4):
        with tempfile.TemporaryDirectory() as folder:
            held.append(measure(Path(folder), nodes, faulty))
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
