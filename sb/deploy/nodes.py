"""Log in to each node of a deploy once, and share that login with Ansible and the transfers.

The login is the runner's own, so whatever inventory runs also deploys, and no SSH password reaches Ansible.
"""

from __future__ import annotations

import os
import shlex
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from sb.deploy.commands import Suggestion
from sb.plan.hosts import Host
from sb.results.typed import from_json
from sb.runner.archive import build_archive
from sb.runner.link import Link
from sb.runner.links import Links
from sb.runner.process import make_room_for
from sb.worker.docker import Site
from sb.worker.protocol import Message, WorkerSettings

State = Literal["working", "ready", "unchanged", "removed", "failed", "unreachable"]

_SECONDS_TO_DISCONNECT = 5


@dataclass
class Node:
    host: Host
    socket: Path | None = None  # of the shared login; None for this machine
    site: Site = field(init=False, repr=False, compare=False)  # set by its greeting, before any work
    gpus: int = 0
    state: State = "working"
    detail: str = "connecting"  # what it is doing, what it holds, or what went wrong
    changed: bool = False
    warnings: list[str] = field(default_factory=list)
    suggestions: Sequence[Suggestion] = ()  # after a failure, what the user can do other than deploy again
    found: dict[str, Any] = field(default_factory=dict)  # what playbooks have reported

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def ssh_options(self) -> list[str]:
        """Return the options that use the shared login.

        If it is lost, ssh must not open another by itself.
        """
        options = [f"ControlPath={self.socket}", "ControlMaster=no", "BatchMode=yes", "ProxyCommand=false"]
        return ["-F", "/dev/null", *(word for option in options for word in ("-o", option))]

    def shell(self, command: str) -> list[str]:
        words = ["sh", "-c", command]  # The login's own shell may be of any kind.
        return ["ssh", *self.ssh_options, "-T", "node", shlex.join(words)] if self.socket else words


class Report(Protocol):
    def __call__(self, node: Node, detail: str, state: State = "working") -> None: ...


def working(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.state == "working"]


@contextmanager
def logged_in(nodes: Sequence[Node], scratch: Path, report: Report) -> Iterator[None]:
    """Keep a login to each node open. The node's worker describes the node, and then only waits.

    It also holds the node as a run does, so that nothing is replaced or removed while a run uses it.
    """
    make_room_for(len(nodes))
    run, holder = uuid.uuid4().hex, f"'sb deploy' on {socket.gethostname()} (process {os.getpid()})"
    waiting = {node.name: node for node in nodes}
    link_to: dict[str, Link] = {}
    present: set[str] = set()

    def hear(node: Node, message: Message) -> None:
        if message["type"] == "hello" and waiting.pop(node.name, None):
            node.site, node.gpus = from_json(Site, message["site"]), int(message["gpus"])
            present.add(node.name)
            report(node, "connected")
        elif message["type"] == "lost":
            present.discard(node.name)
            if waiting.pop(node.name, None):
                refused = link_to[node.name].reached and message["cause"] == "setup"
                report(node, message["reason"], "failed" if refused else "unreachable")

    with closing(Links(len(nodes), build_archive(), WorkerSettings.lease)) as links:
        for number, node in enumerate(nodes):
            node.socket = None if node.host.local else scratch / str(number)
            settings = WorkerSettings(run, node=node.name, holder=holder, remote=not node.host.local)
            link_to[node.name] = links.open(_sharing(node), settings, partial(hear, node))
        while waiting:
            links.turn()
            if not links.loop.lag:  # All that has arrived is read.
                for name in [name for name in waiting if link_to[name].overdue()]:
                    report(waiting.pop(name), "it did not answer", "unreachable")
        try:
            yield
        finally:
            for name in present:
                link_to[name].send({"type": "bye"})
            deadline = time.monotonic() + _SECONDS_TO_DISCONNECT  # Each worker cleans up first.
            while present and time.monotonic() < deadline:
                links.turn()


def _sharing(node: Node) -> Host:
    options = [
        "ControlMaster=yes",
        f"ControlPath={node.socket}",
        "ControlPersist=no",
        "ServerAliveInterval=15",
    ]
    ours = [word for option in options for word in ("-o", option)]
    # sudo is off, because the deployment must belong to the login itself.
    return replace(node.host, ssh_args=(*ours, *node.host.ssh_args), transport="ssh", sudo=False)
