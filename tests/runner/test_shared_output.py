"""What a login script or an entrypoint leaves running writes into the same stream as the worker."""

import random
import sys

import pytest

from sb.worker.protocol import Checksums, Damaged, encode
from tests.support.cli import command

DOTS = """
(while kill -0 $$ 2>/dev/null; do printf .; printf . >&2; sleep 0.02; done) </dev/null &
exec "$@"
"""
# The first time that the value passes, a digit gets into it, which leaves the message valid JSON.
A_DIGIT = """
import os, subprocess, sys
with subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE) as worker:
    for line in worker.stdout:
        if b'"value":8.0' in line and not os.path.exists(sys.argv[1]):
            os.mkdir(sys.argv[1])
            line = line.replace(b'"value":8.0', b'"value":18.0')
        os.write(1, line)
"""


def behind(sb, wrapper, where):
    if where == "container":
        return [*sb.local_nodes("a")[1:], "--container", wrapper]
    line = f"a ansible_connection=local ansible_python_interpreter='{wrapper} {sys.executable}'\n"
    return ["--no-docker", "-f", sb.write("hosts.ini", line)]


@pytest.mark.parametrize("where", ["host", "container"])
def test_progress_dots_cost_nothing(sb, where):
    jobs = {f"command:{number}": command(f"sleep 0.1; echo value={number}") for number in range(4)}
    done = sb.run(jobs, *behind(sb, f"sh {sb.write('dots', DOTS)}", where)).expect(0)
    assert [line["value"] for line in done.results] == [0, 1, 2, 3]
    assert [job["status"] for job in done.lines("jobs.jsonl")] == ["ok"] * 4


@pytest.fixture
def a_digit(sb):
    return f"{sys.executable} {sb.write('digit.py', A_DIGIT)} {sb.folder}/once"


def test_a_changed_value_is_fetched_again(sb, a_digit):
    done = sb.run({"command": command("echo value=8")}, *behind(sb, a_digit, "host")).expect(0)
    assert [line["value"] for line in done.results] == [8]
    assert "other output damaged its worker's messages" in done.err


def test_a_changed_value_from_a_container_blames_the_setup(sb, a_digit):
    jobs = {"command:a": command("echo value=8"), "command:b": command("echo value=9")}
    done = sb.run(jobs, *behind(sb, a_digit, "container")).expect(1)
    assert [line["value"] for line in done.results] == [9]
    assert done.jobs["command:a@a"]["cause"] == "setup"
    assert "other output damaged" in done.jobs["command:a@a"]["reason"]


@pytest.mark.parametrize("seed", range(5))
def test_no_insertion_changes_or_drops_a_message_unnoticed(seed):
    chance = random.Random(seed)
    sent = [encode({"type": "value", "value": number}) for number in range(5)]
    *changing, last = map(Checksums().add, sent)
    for _ in range(400):
        stream, received, checksums = b"".join(changing), [], Checksums()
        at = chance.randrange(len(stream) + 1)
        stream = stream[:at] + chance.choice([b".", b"1", b" ", b"\n", b"a line\n"]) + stream[at:] + last
        try:
            for message in filter(None, map(checksums.remove, stream.split(b"\n"))):
                received += [message + b"\n"]
        except Damaged:
            assert received == sent[: len(received)]
        else:
            assert received == sent
