"""What a container adds to a run: once, and for each job. Needs root.

python -m tests.perf.container
"""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.perf.ratio import seconds
from tests.support.testbed import started

HOSTS = 4
MORE_JOBS = 200
ROUNDS = 7


def sb_on(bed, scratch):
    numbers, env = count(), {**os.environ, "DOCKER_HOST": bed.docker_host}

    def sb(*arguments):
        places = ["-f", bed.inventory, "--output-dir", f"{scratch}/{next(numbers)}"]
        subprocess.run(
            [sys.executable, "-m", "sb", *arguments, *places], env=env, check=True, capture_output=True
        )

    return sb


def config_of(jobs, scratch):
    entry = {"enable": True, "modes": [{"name": "local"}], "parameters": {"run": "true"}}
    path = Path(scratch, f"{jobs}.yaml")
    path.write_text(json.dumps({"superbench": {"benchmarks": {f"command:{n}": entry for n in range(jobs)}}}))
    return path


def costs(run, short, long):
    """The seconds of a run of one job, and the milliseconds of each further one."""
    once = seconds(partial(run, "-c", short))
    return once, 1000 * (seconds(partial(run, "-c", long)) - once) / MORE_JOBS


def report(title, pairs, unit):
    added = sorted(inside - outside for inside, outside in pairs)
    print(
        f"{title}: {median(added):.1f} {unit} more ({added[0]:.1f} to {added[-1]:.1f}), "
        f"{median(inside / outside for inside, outside in pairs):.2f} times --no-docker",
        flush=True,
    )


def main():
    with started(HOSTS, docker=True) as bed, TemporaryDirectory() as scratch:
        sb, configs = sb_on(bed, scratch), (config_of(1, scratch), config_of(1 + MORE_JOBS, scratch))
        sb("deploy", "-i", bed("image").strip(), "--no-image-pull")
        # One host shows a node's own cost. Several also queue for this machine's cores.
        for hosts in (1, HOSTS):
            run = partial(sb, "run", "--limit", ",".join(bed.names[:hosts]))
            rounds = [
                (costs(run, *configs), costs(partial(run, "--no-docker"), *configs)) for _ in range(ROUNDS)
            ]
            report(f"{hosts} of {HOSTS} hosts, once", [(a[0], b[0]) for a, b in rounds], "s")
            report(f"{hosts} of {HOSTS} hosts, each job", [(a[1], b[1]) for a, b in rounds], "ms")


if __name__ == "__main__":
    main()
