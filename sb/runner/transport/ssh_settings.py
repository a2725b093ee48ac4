"""Find OpenSSH's settings for a host, and whether Fabric can honour them."""

from __future__ import annotations

import os
import re
import subprocess
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sb.plan.hosts import Host
from sb.runner.transport.channel import Unreachable
from sb.text import last_lines, user_path

_CONNECT_TIMEOUT = 15
_ASKING_FOR_DEFAULTS = threading.Lock()  # Otherwise every host that connects at the start would ask.
# Settings that Fabric is told, and those that cannot change where or as whom we log in.
_PASSED_ON = "host hostname user port identityfile identitiesonly connecttimeout hostkeyalias"
_KNOWN_HOSTS = "userknownhostsfile globalknownhostsfile stricthostkeychecking hashknownhosts updatehostkeys"
_HARMLESS = """
    loglevel sendenv serveraliveinterval serveralivecountmax tcpkeepalive compression batchmode requesttty
    addkeystoagent forwardx11 forwardx11trusted gssapiauthentication visualhostkey checkhostip
"""
# Lists of allowed algorithms, with Paramiko's name for each.
ALGORITHMS = {
    "kexalgorithms": "kex",
    "ciphers": "ciphers",
    "macs": "macs",
    "hostkeyalgorithms": "keys",
    "pubkeyacceptedalgorithms": "pubkeys",
}
_FABRIC_SUPPORTS = {*_PASSED_ON.split(), *_KNOWN_HOSTS.split(), *_HARMLESS.split(), *ALGORITHMS}


@dataclass(frozen=True)
class SshSettings:
    options: list[str]
    destination: str
    resolved: dict[str, list[str]]

    def __getitem__(self, name: str) -> str:
        return self.resolved.get(name, [""])[0]

    @property
    def proxy(self) -> str | None:
        return next(
            (self[name] for name in ("proxyjump", "proxycommand") if self[name] not in ("", "none")), None
        )

    @property
    def connect_timeout(self) -> int:
        return int(self["connecttimeout"]) if self["connecttimeout"].isdigit() else _CONNECT_TIMEOUT

    @property
    def endpoint(self) -> str:
        return self["hostname"] if self["port"] == "22" else f"[{self['hostname']}]:{self['port']}"

    @property
    def known_as(self) -> str:
        """Return the host's name in known_hosts."""
        return self["hostkeyalias"] or self.endpoint

    def known_hosts_files(self) -> list[Path]:
        names = f"{self['userknownhostsfile']} {self['globalknownhostsfile']}".split()
        return [path for name in names if (path := user_path(name)).is_file()]

    def keys_for_fabric(self) -> list[str]:
        """Return the host's known keys, or nothing if these settings need OpenSSH.

        A new host needs OpenSSH too, which alone writes to known_hosts.
        """
        with _ASKING_FOR_DEFAULTS:
            defaults = _defaults()
        changed = {
            name for name in {*self.resolved, *defaults} if self.resolved.get(name) != defaults.get(name)
        }
        if changed - _FABRIC_SUPPORTS or re.search("[%$]", " ".join(self.resolved.get("identityfile", []))):
            return []
        lines = [
            line
            for path in self.known_hosts_files()
            for line in _run(["ssh-keygen", "-F", self.known_as, "-f", str(path)]).stdout.splitlines()
            if line and not line.startswith("#")
        ]
        return [] if any(line.startswith("@") for line in lines) else lines  # authorities and revocations


def resolve(host: Host) -> SshSettings:
    """Ask `ssh -G`, which reads Include and Match and connects to nothing."""
    options = [*(["-l", host.user] if host.user else []), *(["-p", str(host.port)] if host.port else [])]
    options += [*(["-i", host.key] if host.key else []), *host.ssh_args]
    destination = host.address or host.name
    return SshSettings(options, destination, _ask([*options, "--", destination]))


@cache
def _defaults() -> dict[str, list[str]]:
    return _ask(["-F", os.devnull, "localhost"])


def _ask(arguments: Sequence[str]) -> dict[str, list[str]]:
    answer = _run(["ssh", "-G", "-T", *arguments])
    if answer.returncode != 0:
        raise Unreachable(
            f"ssh refuses its settings: {' '.join(last_lines(answer.stderr[:300], 2))}", "setup"
        )
    resolved = defaultdict(list)
    for line in answer.stdout.splitlines():
        name, _, value = line.partition(" ")
        resolved[name].append(value)
    return dict(resolved)


def _run(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"cannot run {arguments[0]} on the control machine: {error}", "setup") from None
