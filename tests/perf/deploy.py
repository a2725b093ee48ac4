"""A first deploy to four hosts, beside parallel `docker save | ssh docker load`; and what a container costs a run.

Needs root.  python -m tests.perf.deploy
"""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.perf.ratio import compare, seconds
from tests.support.testbed import started

HOSTS, JOBS = 4, 50
IMAGE = "sb:perf"
WHEELS = Path(__file__).parents[2] / ".venv" / "wheels"


def main():
    numbers = count()
    with started(HOSTS, docker=True) as bed, TemporaryDirectory() as scratch:
        bed("image")
        env = {**os.environ, "DOCKER_HOST": bed.docker_host}

        def sb(*arguments):
            places = ["-f", bed.inventory, "--output-dir", f"{scratch}/{next(numbers)}"]
            subprocess.run(
                [sys.executable, "-m", "sb", *arguments, *places], env=env, check=True, capture_output=True
            )

        def deploy(*arguments):
            sb(
                "deploy",
                "--build",
                "cpu",
                "--base-image",
                "testbed/base",
                "--wheels",
                WHEELS,
                "-i",
                IMAGE,
                *arguments,
            )

        def by_hand():
            pipes = [
                f"docker save {IMAGE} | ssh -F {bed.folder}/ssh_config {name} docker load -q"
                for name in bed.names
            ]
            copies = [
                subprocess.Popen(pipe, shell=True, env=env, stdout=subprocess.DEVNULL) for pipe in pipes
            ]
            assert [copy.wait() for copy in copies] == [0] * HOSTS

        def empty_the_hosts():
            for name in bed.names:
                bed("exec", name, "docker image prune --all --force; rm -rf /var/tmp/sb-0; sync")

        def run(jobs, *flags):
            entry = {"enable": True, "modes": [{"name": "local"}], "parameters": {"run": "true"}}
            config = Path(scratch, "config.yaml")
            config.write_text(
                json.dumps({"superbench": {"benchmarks": {f"command:{n}": entry for n in range(jobs)}}})
            )
            return median(seconds(lambda: sb("run", "-c", config, *flags)) for _ in range(3))

        deploy("--limit", bed.names[0])  # Building is no part of the comparison.
        held = compare(
            "first deploy", deploy, by_hand, "save | load", most=1.5, rounds=2, before=empty_the_hosts
        )
        deploy()
        print(f"deploying again: {seconds(deploy):.1f} s")
        for title, flags in {"in containers": [], "without": ["--no-docker"]}.items():
            one, many = run(1, *flags), run(1 + JOBS, *flags)
            print(f"a run {title}: {one:.2f} s, and {1e3 * (many - one) / JOBS:.0f} ms for each further job")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
