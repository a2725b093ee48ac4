"""`sb --help` beside a Python that only imports its command-line library.

python -m tests.perf.startup
"""

import subprocess
import sys

from tests.perf.ratio import compare


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


if __name__ == "__main__":
    held = compare(
        "--help", python("-m", "sb", "--help"), python("-c", "import typer"), "typer", most=2, rounds=21
    )
    sys.exit(0 if held else 1)
