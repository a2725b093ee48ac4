"""Finds the hosts of a run: from a list, a file of names, an MPI hostfile or an Ansible inventory."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from sb.errors import UsageError
from sb.plan.hosts import Host, Login, expand, parse_hosts, split_list
from sb.plan.slurm import allocated_hosts
from sb.text import did_you_mean, natural_key, read_text

_SLOTS = re.compile(r"\s+(slots|max[-_]slots|count|cpu)\s*=\s*\d+")
_ONLY_ANSIBLE = re.compile(r"=|^\s*\[[^\]]*\]\s*$|:(\s|$)|^\s*(\{|---)", re.MULTILINE)
_HEADINGS = ("host", "hosts", "hostname", "hostnames", "name", "node", "nodes", "nodelist")


def find_hosts(
    file: Path | None = None,
    listed: str | None = None,
    limit: str | None = None,
    login: Login | None = None,
    *,
    slurm: bool = False,
) -> list[Host]:
    """In natural order of their names. With no file, list or allocation, this machine."""
    if slurm:
        refuse_other_hosts(file, listed)
        hosts, source = allocated_hosts(), "--slurm"
    elif file is not None:
        hosts, source = read_inventory(file.expanduser()), str(file)
    elif listed is not None:
        hosts, source = (
            [host for word in split_list(listed) for host in parse_hosts(word, "--host-list")],
            "--host-list",
        )
    else:
        hosts, source = [Host(socket.gethostname().partition(".")[0], local=True)], "this machine"
    if not hosts:
        raise UsageError(f"{source}: names no hosts; are they all commented out?")
    hosts = sorted(_distinct(hosts, source), key=lambda host: natural_key(host.name))
    if limit is not None:
        hosts = limited(hosts, limit)
    return [(login or Login()).apply(host) for host in hosts]


def refuse_other_hosts(file: Path | None, listed: str | None) -> None:
    if file is not None or listed is not None:
        raise UsageError(
            "--slurm takes its hosts from the allocation; drop -f and -l, and choose with --limit"
        )


def read_inventory(path: Path) -> list[Host]:
    text = None if path.is_dir() else read_text(path, "host file")
    if text is not None and not text.startswith("#!"):
        bare = _SLOTS.sub("", re.sub(r"(?m)(^\s*;|#).*", "", text))
        bare = re.sub(r"(?m)^(\s*\S+)\s+port\s*=\s*(\d+)\s*?$", r"\1:\2", bare)  # Open MPI's way to give one
        has_variables = any((path.parent / folder).is_dir() for folder in ("group_vars", "host_vars"))
        if not _ONLY_ANSIBLE.search(bare):
            hosts = _read_names(bare, path)
            if not has_variables:
                return hosts
            text = "\n".join(map(_as_ini, hosts))
    from sb.plan.ansible import read_with_ansible  # slow to import

    return read_with_ansible(path, text)


def _read_names(text: str, path: Path) -> list[Host]:
    hosts: list[Host] = []
    for number, line in enumerate(text.split("\n"), start=1):
        where = f"{path}:{number}"
        words = [word.strip("\"'") for word in split_list(line)]
        if len(words) > 1 and not re.search("[,;]", line):
            raise UsageError(
                f"{where}: '{line.strip()[:80]}' is not one host; give one a line, and start notes with #"
            )
        if not hosts and len(words) == 1 and words[0].lower() in _HEADINGS:
            raise UsageError(
                f"{where}: '{words[0]}' looks like a column heading; remove it, or start it with #"
            )
        hosts += [host for word in words if word for host in parse_hosts(_without_slots(word), where)]
    return hosts


def _without_slots(word: str) -> str:
    """MPICH writes `name:8` for eight slots, where Ansible means a port. No sshd listens that low."""
    match = re.fullmatch(r"([^:]+):(\d{1,3})", word)
    return match[1] if match and int(match[2]) <= 256 and int(match[2]) not in (22, 122, 222) else word


def _as_ini(host: Host) -> str:
    variables = {"ansible_user": host.user, "ansible_port": host.port}
    return " ".join([host.name, *(f"{name}={value}" for name, value in variables.items() if value)])


def _distinct(hosts: Iterable[Host], source: str) -> Iterable[Host]:
    """An MPI hostfile may repeat a host for each of its slots."""
    by_name: dict[str, Host] = {}
    for host in hosts:
        if by_name.setdefault(host.name, host) != host:
            fix = "name each in an inventory, as 'NAME ansible_host=... ansible_port=...'"
            raise UsageError(f"{source}: {host.name} is listed with different users or ports; {fix}")
    return by_name.values()


def limited(hosts: list[Host], limit: str) -> list[Host]:
    """Ansible's patterns (names, groups, wildcards, `~regex`, `!` and `&`, `@file`), with ranges."""
    if limit.startswith("@"):
        limit = re.sub("#.*", "", read_text(Path(limit[1:]).expanduser(), "--limit file"))
    names = {host.name for host in hosts}
    terms = [
        term
        for word in split_list(limit)
        for term in (
            [word] if word.lstrip("!&") in names or "~" in word else re.split(r":(?![^\[]*\])", word)
        )
    ]
    matches = {term: _matching(hosts, term.lstrip("!&")) for term in terms if term}
    wanted = [found for term, found in matches.items() if term[0] not in "!&"]
    chosen = set().union(*wanted) if wanted or not matches else names
    for term, found in matches.items():
        chosen = chosen - found if term[0] == "!" else chosen & found if term[0] == "&" else chosen
    if not chosen:
        raise UsageError(f"--limit: '{limit.strip()[:80]}' leaves no hosts")
    return [host for host in hosts if host.name in chosen]


def _matching(hosts: list[Host], term: str) -> set[str]:
    members: dict[str, list[str]] = {"all": [host.name for host in hosts]}
    for host in hosts:
        for label in (host.name, *host.groups):
            members.setdefault(label, []).append(host.name)
    if (part := re.fullmatch(r"(.+)\[(\d+)(:\d*)?\]", term)) and len(members.get(part[1], ())) > 1:
        # As in Ansible, a slice of a group includes its end.
        end = (part[3] or f":{part[2]}")[1:]
        if not any(name in members for name in expand(term.replace(":]", "]"), "--limit")):
            return set(members[part[1]][int(part[2]) : int(end) + 1 if end else None])
    if term.startswith("~"):
        try:
            labels = list(filter(re.compile(term[1:]).match, members))
        except re.error as error:
            raise UsageError(f"--limit: '{term[1:]}' is not a regular expression: {error}") from None
    elif "*" in term or "?" in term:
        labels = [label for label in members if fnmatchcase(label, term)]
    else:
        labels = [label for label in expand(term, "--limit") if label in members]
    if not labels:
        raise UsageError(f"--limit: '{term}' matches no host or group{did_you_mean(term, members)}")
    return {name for label in labels for name in members[label]}
