"""Start a Python on a node, with the transport that the node needs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sb.errors import UsageError
from sb.plan.hosts import SLURM, Host
from sb.runner.bootstrap import LOADER
from sb.runner.transport.channel import Channel, ProcessChannel, Unreachable
from sb.runner.transport.srun import explain_step, open_with_srun
from sb.runner.transport.ssh import explain_failure, open_with_ssh
from sb.runner.transport.ssh_settings import resolve

if TYPE_CHECKING:
    from sb.runner.transport.kubernetes import Pods

_AT_ONCE = 128
_AT_ONCE_BY_PROXY = 8  # sshd starts dropping connections at 10 that have not logged in yet
_AT_ONCE_BY_SRUN = 32  # each is a request to the one controller
SSH_FAILED = 255


def require_transports(hosts: Sequence[Host]) -> None:
    """Fail once if ssh or srun is missing here, instead of reporting each node as unreachable."""
    needed = {"srun" if host.transport == SLURM else "ssh" for host in hosts if not (host.local or host.pod)}
    fixes = {"ssh": "install the OpenSSH client", "srun": "put Slurm's programs on the PATH"}
    for program in sorted(needed):
        if not shutil.which(program):
            raise UsageError(f"the {program} program is not installed on this machine; {fixes[program]}")


class Connector:
    """A run's connections share it, to limit how many are being opened at once."""

    def __init__(self, pods: Pods | None = None) -> None:
        self.pods = pods
        self.direct = threading.Semaphore(_AT_ONCE)
        self.steps = threading.Semaphore(_AT_ONCE_BY_SRUN)
        self.proxies: dict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(_AT_ONCE_BY_PROXY)
        )
        self.lock = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold back all connecting. Starting a thread takes long while hundreds of others are busy."""
        for _ in range(_AT_ONCE):
            self.direct.acquire()
        try:
            yield
        finally:
            self.direct.release(_AT_ONCE)


class Route:
    """A route opens channels to one host."""

    def __init__(self, host: Host, connector: Connector) -> None:
        self._host, self._connector = host, connector
        self._by_srun = host.transport == SLURM
        self._pods = connector.pods if host.pod else None
        with connector.direct:
            self._settings = None if host.local or host.pod or self._by_srun else resolve(host)
        if self._pods:
            self._pods.await_pod(host)
        self.image = self._pods.image_of(host) if self._pods else None  # that the worker itself runs in
        self._python = host.python or (sys.executable if host.local else "python3")

    @contextmanager
    def turn(self) -> Iterator[None]:
        proxy = self._settings.proxy if self._settings else None
        with self._connector.lock:
            slots = self._connector.proxies[proxy] if proxy else self._connector.direct
        with self._connector.steps if self._by_srun else slots:
            yield

    def open(self) -> Channel:
        host, settings = self._host, self._settings
        python, arguments = shlex.split(self._python), ["-c", LOADER, "sb-worker"]
        if self._pods:
            return self._pods.open(host, arguments)
        if self._by_srun:
            return open_with_srun(host.name, arguments)
        if settings is None:
            return ProcessChannel(
                "local", [*map(os.path.expanduser, python if host.python else [self._python]), *arguments]
            )
        command = re.sub("^'~/", "~/'", shlex.join([*python, *arguments]))  # the login shell knows the home
        keys = [] if host.transport == "ssh" else settings.keys_for_fabric()
        if keys:
            from sb.runner.transport.fabric import open_with_fabric  # slow to import

            if channel := open_with_fabric(settings, keys, host.password, command):
                return channel
        return open_with_ssh(settings, host, command)

    def explain(self, status: int | None, said: Sequence[str]) -> Unreachable:
        """Return why a channel ended before its worker had started."""
        if self._by_srun:
            return explain_step(status, said)
        if self._settings and status == SSH_FAILED:
            return explain_failure(self._settings, said)
        is_python_2 = any(line.startswith("SyntaxError") for line in said)  # It cannot read the bootstrap.
        if status in (126, 127) or is_python_2:
            fix = "install Python 3.9 or later, or choose one with ansible_python_interpreter"
            return Unreachable(f"it cannot run {self._python}; {fix}", "setup")
        return Unreachable(
            f"its worker did not start: {said[-1] if said else 'no reason was given'}", "setup"
        )
