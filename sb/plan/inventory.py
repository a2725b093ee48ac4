"""Find the hosts of a run: from a list, a file of names, an MPI hostfile or an Ansible inventory."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from sb.errors import UsageError
from sb.plan.ansible.checks import VARIABLE_FOLDERS
from sb.plan.ansible.reader import read_with_ansible
from sb.plan.bounds import INVENTORY, MOST_HOSTS
from sb.plan.hosts import Host, Login, PodSettings, RangeCounter, parse_hosts, split_list, too_many_hosts
from sb.plan.selection import limited
from sb.plan.slurm import allocated_hosts
from sb.text import natural_key, user_path
from sb.user_files import read_text

_SLOTS = re.compile(r"\s+(slots|max[-_]slots|count|cpu)\s*=\s*\d+")
_ONLY_ANSIBLE = re.compile(r"=|^\s*\[[^\]]*\]\s*$|:(\s|$)|^\s*(\{|---)", re.MULTILINE)
_HEADING = re.compile(r"(host|node)[-_]?(s|names?|list)?|names?|fqdn|ip|(ip[-_]?)?address", re.IGNORECASE)


def find_hosts(
    file: Path | None = None,
    listed: str | None = None,
    limit: str | None = None,
    login: Login | None = None,
    *,
    slurm: bool = False,
    pods: PodSettings | None = None,
    will_run: bool = True,
    warn: Callable[[str], None] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Host]:
    """Return them in natural order. With no file, list, allocation or cluster, this machine is the host.

    `meanwhile` is work to do while Ansible reads the file, if it is needed for that.
    """
    if pods:
        from sb.plan.kubernetes.nodes import cluster_hosts  # Its client is an extra.

        hosts = cluster_hosts(pods, will_run=will_run, warn=None if limit else warn)
        source, login = "--kubernetes", None
    elif slurm:
        refuse_other_hosts(file, listed)
        hosts, source = allocated_hosts(), "--slurm"
    elif file is not None:
        hosts, source = read_inventory(user_path(file), meanwhile), str(file)
    elif listed is not None:
        source, counter = "--host-list", RangeCounter()
        found = (host for word in split_list(listed) for host in parse_hosts(word, source, counter))
        hosts = _distinct(found, source)
    else:
        hosts, source = [Host(socket.gethostname().partition(".")[0], local=True)], "this machine"
    if not hosts:
        raise UsageError(f"{source}: names no hosts; are they all commented out?")
    hosts = sorted(hosts, key=lambda host: natural_key(host.name))
    if limit is not None:
        hosts = limited(hosts, limit)
    return [(login or Login()).apply(host) for host in hosts]


def refuse_other_hosts(file: Path | None, listed: str | None) -> None:
    if file is not None or listed is not None:
        raise UsageError(
            "--slurm takes its hosts from the allocation; remove -f and -l, and choose with --limit"
        )


def read_inventory(path: Path, meanwhile: Callable[[], None] = lambda: None) -> list[Host]:
    text = None if path.is_dir() else read_text(path, "host file", most_bytes=INVENTORY.file_bytes)
    if text is not None and not text.startswith("#!"):
        bare = _SLOTS.sub("", re.sub(r"(?m)(^\s*;|#).*", "", text))
        # Open MPI gives a port in this way.
        bare = re.sub(r"(?m)^(\s*\S+)\s+port\s*=\s*(\d+)\s*?$", r"\1:\2", bare)
        has_variables = any((path.parent / folder).is_dir() for folder in VARIABLE_FOLDERS)
        if not _ONLY_ANSIBLE.search(bare):
            hosts = _distinct(_read_names(bare, path), str(path))
            if not has_variables:
                return hosts
            text = "\n".join(map(_as_ini, hosts))
    return read_with_ansible(path, text, meanwhile)


def _read_names(text: str, path: Path) -> Iterator[Host]:
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    rows = {number: _names_in(line, f"{path}:{number}") for number, line in lines.items()}
    rows = {number: names for number, names in rows.items() if names}
    if rows:
        first = next(iter(rows))
        _refuse_table(list(rows.values()), lines[first], f"{path}:{first}")
    counter = RangeCounter()
    for number, names in rows.items():
        for name in names:
            yield from parse_hosts(_without_slots(name), f"{path}:{number}", counter)


def _refuse_table(rows: list[list[str]], first_line: str, where: str) -> None:
    """Raise UsageError if the file is a table, whose headings and other columns would become hosts."""
    fix = "keep only the names, one a line"
    if heading := next((name for name in rows[0] if _HEADING.fullmatch(name)), None):
        raise UsageError(f"{where}: '{heading}' looks like a column heading; {fix}")
    is_wrapped_list = first_line.endswith(",")
    if len(rows) > 1 and min(map(len, rows)) > 1 and not is_wrapped_list:
        raise UsageError(f"{where}: this looks like a table; {fix}")


def _names_in(line: str, where: str) -> list[str]:
    cells = re.findall(r"(?:\[[^\[\]]*\]|[^,;])+", line)
    if " ;" in line or any(len(split_list(cell)) > 1 for cell in cells):
        raise UsageError(f"{where}: '{line[:80]}' is not one host; give one a line, and start notes with #")
    return [name for cell in cells if (name := cell.strip().strip("\"'"))]


def _without_slots(word: str) -> str:
    # MPICH writes `name:8` for eight slots, where Ansible means a port. No sshd listens that low.
    match = re.fullmatch(r"([^:]+):(\d{1,3})", word)
    return match[1] if match and int(match[2]) <= 256 and int(match[2]) not in (22, 122, 222) else word


def _as_ini(host: Host) -> str:
    variables = {"ansible_user": host.user, "ansible_port": host.port}
    return " ".join([host.name, *(f"{name}={value}" for name, value in variables.items() if value)])


def _distinct(hosts: Iterable[Host], source: str) -> list[Host]:
    # An MPI hostfile may repeat a host for each of its slots.
    by_name: dict[str, Host] = {}
    for host in hosts:
        if by_name.setdefault(host.name, host) != host:
            fix = "name each in an inventory, as 'NAME ansible_host=... ansible_port=...'"
            raise UsageError(f"{source}: {host.name} is listed with different users or ports; {fix}")
        if len(by_name) > MOST_HOSTS:
            raise too_many_hosts(source)
    return list(by_name.values())
