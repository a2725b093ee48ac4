"""One thread serves all nodes, so nothing that one of them does may hold it. These use real sshd hosts."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

from sb.plan.inventory import read_inventory
from sb.runner.archive import Archive
from sb.runner.links import Links
from sb.worker.protocol import WorkerSettings, encode

ECHO = """
import sys
from sb.worker.protocol import Checksums
sys.stdin.readline()
print("sb-boot: ready")
checksums = Checksums()
def say(line):
    print(checksums.add(line.encode()).decode(), end="", flush=True)
say('{"type":"hello"}\\n')
for line in sys.stdin:
    say(line.replace('"beat"', '"heard a beat"'))
"""
LONG = {"type": "long", "text": "x" * 1_000_000}


@contextmanager
def echoing(sb, cluster, transport, lease=60):
    """Yields the links, each host's link, and what each host has said."""
    python = repr(shlex.join([sys.executable, str(sb.write("echo.py", ECHO))]))
    text = cluster.inventory(
        sb_transport="ssh" if transport == "ssh" else None, ansible_python_interpreter=python
    )
    hosts = read_inventory(sb.write("hosts.ini", text))
    said = {host.name: [] for host in hosts}
    with closing(Links(len(hosts), Archive("digest", {}), lease)) as links:
        link_to = {
            one.name: links.open(one, WorkerSettings("run", lease), said[one.name].append) for one in hosts
        }
        turn_until(links, lambda: all(said.values()))
        assert {messages.pop(0)["transport"] for messages in said.values()} == {transport}
        yield links, link_to, said


def turn_until(links, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        links.turn()


def sessions_of(host):
    def below(parent):
        found = subprocess.run(["pgrep", "-P", str(parent), "sshd"], capture_output=True).stdout.split()
        return [pid for child in map(int, found) for pid in (child, *below(child))]

    return below(host.process.pid)


def test_a_frozen_node_holds_up_no_other_and_loses_nothing(sb, cluster, transport):
    frozen, _ = cluster.add("frozen"), cluster.add("well")
    with echoing(sb, cluster, transport, lease=600) as (links, link_to, said):
        sessions = sessions_of(frozen)
        try:
            for pid in sessions:
                os.kill(pid, signal.SIGSTOP)
            for _ in range(8):  # more than any window or buffer on the way holds
                link_to["frozen"].send(LONG)
            link_to["well"].send(LONG)
            turn_until(links, lambda: said["well"])
            assert said == {"frozen": [], "well": [LONG]}
        finally:
            for pid in sessions:
                os.kill(pid, signal.SIGCONT)
        turn_until(links, lambda: len(said["frozen"]) == 8)
        assert said["frozen"] == [LONG] * 8


def test_a_server_may_change_its_keys_in_the_middle_of_a_message(sb, cluster, transport):
    cluster.add("n1", "RekeyLimit 256K")
    with echoing(sb, cluster, transport, lease=600) as (links, link_to, said):
        link_to["n1"].send_line(encode(LONG) * 2)
        turn_until(links, lambda: len(said["n1"]) == 2 or said["n1"][-1:] not in ([], [LONG]))
        assert said["n1"] == [LONG] * 2


def test_heartbeats_go_out_while_the_runner_computes(sb, cluster, transport):
    cluster.add("n1")
    with echoing(sb, cluster, transport, lease=0.5) as (links, link_to, said):
        busy_until = time.monotonic() + 2
        while time.monotonic() < busy_until:
            pass
        link_to["n1"].send(end := {"type": "end"})
        turn_until(links, lambda: end in said["n1"])
        assert said["n1"][: said["n1"].index(end)].count({"type": "heard a beat"}) >= 2
