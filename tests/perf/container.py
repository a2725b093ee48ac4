"""What a container adds to a run on four hosts: once, and for each job. Needs root.

python -m tests.perf.container
"""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.perf.ratio import compare
from tests.support.testbed import started

HOSTS = 4


def sb_on(bed, scratch):
    numbers, env = count(), {**os.environ, "DOCKER_HOST": bed.docker_host}

    def sb(*arguments):
        places = ["-f", bed.inventory, "--output-dir", f"{scratch}/{next(numbers)}"]
        subprocess.run(
            [sys.executable, "-m", "sb", *arguments, *places], env=env, check=True, capture_output=True
        )

    return sb


def main():
    entry = {"enable": True, "modes": [{"name": "local"}], "parameters": {"run": "true"}}
    with started(HOSTS, docker=True) as bed, TemporaryDirectory() as scratch:
        sb, config = sb_on(bed, scratch), Path(scratch, "config.yaml")
        sb("deploy", "-i", bed("image").strip(), "--no-image-pull")
        for jobs in (1, 101):
            config.write_text(
                json.dumps({"superbench": {"benchmarks": {f"command:{n}": entry for n in range(jobs)}}})
            )
            run = partial(sb, "run", "-c", config)
            compare(
                f"{jobs} jobs a host", run, partial(run, "--no-docker"), "--no-docker", most=None, rounds=3
            )


if __name__ == "__main__":
    main()
