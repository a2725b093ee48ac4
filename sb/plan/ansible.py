"""Has Ansible read an inventory, so that it means here just what it means there."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ansible_runner

from sb.errors import UsageError
from sb.plan.ansible_checks import VARIABLE_FOLDERS, check_inventory
from sb.plan.hosts import THIS_MACHINE, Host, check_port, is_host_name
from sb.plan.secrets import MASK
from sb.text import as_truth

# For each setting, the variables that give it; the first that is set wins, as in Ansible.
_VARIABLES = {
    "connection": ("ansible_connection",),
    "address": ("ansible_ssh_host", "ansible_host"),
    "user": ("ansible_ssh_user", "ansible_user"),
    "port": ("ansible_ssh_port", "ansible_port"),
    "key": ("ansible_ssh_private_key_file", "ansible_private_key_file"),
    "password": ("ansible_ssh_password", "ansible_ssh_pass", "ansible_password"),
    "ssh_args": ("ansible_ssh_args",),
    "common_args": ("ansible_ssh_common_args",),
    "extra_args": ("ansible_ssh_extra_args",),
    "python": ("ansible_python_interpreter",),
    "sudo": ("ansible_become",),
    "sudo_password": ("ansible_sudo_pass", "ansible_become_pass", "ansible_become_password"),
    "transport": ("sb_transport",),
    "peer_address": ("sb_address",),
    "container": ("sb_container",),
}
_NAMES = [name for names in _VARIABLES.values() for name in names]
_OVER_SSH = ("ssh", "smart", "paramiko", "paramiko_ssh")
_PASSWORD = re.compile(r"(pass(?:word|wd)?['\"]?\s*[=:]\s*).*", re.IGNORECASE)


def read_with_ansible(path: Path, text: str | None) -> list[Host]:
    """`text` is the file's cleaned text; a folder has none."""
    check_inventory(path, text)
    # Ansible's artefacts hold the inventory's passwords, so they get a private folder that does not last.
    with TemporaryDirectory(prefix="sb-inventory-") as scratch, ansible_on_path():
        source = _readable_source(path, text, Path(scratch))
        options = _options(scratch, source, text)
        listing, errors = ansible_runner.get_inventory("list", [str(source)], **options)
        if "_meta" not in listing:
            raise UsageError(_explain(errors or listing, path, source))
        groups = json.loads(listing[listing.index("{") :])
        hostvars = groups.pop("_meta")["hostvars"]
        memberships = _memberships(groups)
        variables = {name: _wanted(hostvars.get(name, {})) for name in memberships}
        if any("{{" in str(value) or "__ansible_vault" in str(value) for value in variables.values()):
            variables = _rendered(path, source, options)
    return [_host(name, variables[name], groups, path) for name, groups in memberships.items()]


@contextmanager
def ansible_on_path() -> Iterator[None]:
    """It lies beside sb, in an environment that need not be active; ansible-runner looks only on PATH."""
    before = os.environ.get("PATH", os.defpath)
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", f"{os.name}_user"), before]
    os.environ["PATH"] = ":".join(folders)
    try:
        if not shutil.which("ansible-inventory"):
            raise UsageError(
                "ansible-inventory is not installed; install ansible-core, or list the hosts with -l"
            )
        yield
    finally:
        os.environ["PATH"] = before


def _readable_source(path: Path, text: str | None, scratch: Path) -> Path:
    """The file itself, or else a cleaned copy with the same variable folders beside it."""
    if text is None or text.startswith("#!"):
        return path.absolute()
    if path.is_file() and text.encode() == path.read_bytes() and not os.access(path, os.X_OK):
        return path.absolute()
    copy = scratch / "source" / path.name
    copy.parent.mkdir()
    copy.write_text(text, encoding="utf-8")
    for folder in VARIABLE_FOLDERS:
        if (path.parent / folder).is_dir():
            (copy.parent / folder).symlink_to(path.parent.absolute() / folder)
    return copy


def ansible_settings(scratch: str) -> dict[str, str]:
    return {
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
        "ANSIBLE_TRANSFORM_INVALID_GROUP_CHARS": "ignore",
        "ANSIBLE_DEPRECATION_WARNINGS": "false",
        "PYTHONWARNINGS": "ignore",
        "ANSIBLE_NOCOLOR": "true",
        "ANSIBLE_HOME": scratch,
        "ANSIBLE_LOG_PATH": os.devnull,
        "LC_ALL": "C.UTF-8" if sys.platform == "linux" else "en_US.UTF-8",
    }


def _options(scratch: str, source: Path, text: str | None) -> dict[str, Any]:
    env = ansible_settings(scratch)
    if "ANSIBLE_HOME" in os.environ or Path("~/.ansible/collections").expanduser().is_dir():
        del env["ANSIBLE_HOME"]  # inventory plug-ins may be installed there
    if text is not None and not text.startswith("#!") and not re.search(r"(?m)^plugin:", text):
        # Told the format, Ansible reports that parser's complaint, and never reads broken YAML as INI.
        first = next((line for line in map(str.strip, text.split("\n")) if line[:1] not in ("", "#")), "")
        is_yaml = re.match(r"---|%YAML|\{|\S+ *:(\s|$)", first) is not None
        env["ANSIBLE_INVENTORY_ENABLED"] = "yaml" if is_yaml else "ini"
        env["ANSIBLE_YAML_FILENAME_EXT"] = f".yml,.yaml,.json,{source.suffix if is_yaml else '.yml'}"
    return {"private_data_dir": scratch, "host_cwd": os.getcwd(), "envvars": env, "quiet": True}


def _memberships(groups: dict[str, Any]) -> dict[str, list[str]]:
    def hosts_of(group: str) -> Iterator[Any]:
        yield from groups.get(group, {}).get("hosts", [])
        for child in groups.get(group, {}).get("children", []):
            yield from hosts_of(child)

    memberships: dict[str, list[str]] = {}
    for group in groups:
        for host in dict.fromkeys(map(_plain, hosts_of(group))):
            memberships.setdefault(host, []).extend([] if group in ("all", "ungrouped") else [group])
    return memberships


def _plain(value: Any) -> Any:
    return value.get("__ansible_unsafe", value) if isinstance(value, dict) else value


def _wanted(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(variables[name]) for name in _NAMES if name in variables}


def _rendered(path: Path, source: Path, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """ansible-inventory leaves templates and vault values as written, so a local task renders them."""
    template = (
        "{% set found = {} %}{% for host in groups.all %}{% set _ = found.update({host: {}}) %}"
        "{% for name in sb_names if name in hostvars[host].keys() %}"
        "{% set _ = found[host].update({name: hostvars[host][name] | mandatory | string ~ ''}) %}"
        "{% endfor %}{% endfor %}json:{{ found | to_json }}"
    )
    play = {
        "hosts": "all[0]",
        "gather_facts": False,
        "vars": {"sb_names": _NAMES, "ansible_connection": "local"},
    }
    run = ansible_runner.run(
        playbook=[{**play, "tasks": [{"debug": {"msg": template}}]}],
        inventory=str(source),
        **{name: value for name, value in options.items() if name != "host_cwd"},
    )
    results = [event["event_data"]["res"] for event in run.events if "res" in event.get("event_data", {})]
    message = str(results[-1].get("msg")) if results else run.stdout.read()
    if not message.startswith("json:"):
        raise UsageError(_explain(message, path, source))
    rendered: dict[str, dict[str, Any]] = json.loads(message.removeprefix("json:"))
    return rendered


def _host(name: str, variables: dict[str, Any], groups: list[str], path: Path) -> Host:
    where = f"{path}: {name[:80]}"
    given = {
        setting: str(variables[variable])
        for setting, names in _VARIABLES.items()
        for variable in reversed(names)
        if variables.get(variable) not in (None, "")
    }
    if not is_host_name(name) or not is_host_name(given.get("address", name)):
        shown = _PASSWORD.sub(rf"\1{MASK}", given.get("address", name))[:80]
        fix = "variables go after a host or under [group:vars], and ranges are written [01:16]"
        raise UsageError(f"{path}: '{shown}' is not a host name; {fix}")
    for setting in given.keys() - {"password", "sudo_password"}:
        if re.search(r"\s[#;]", given[setting]):
            fix = "Ansible reads it as part of the value, so move it to a line of its own"
            raise UsageError(f"{where}: {_VARIABLES[setting][-1]} is followed by a comment; {fix}")
    is_here = name in THIS_MACHINE and not given.keys() & {"address", "port"}
    connection = given.get("connection", "local" if is_here else "ssh").rpartition(".")[2]
    if connection not in ("local", *_OVER_SSH):
        raise UsageError(f"{where}: ansible_connection is '{connection}', and sb can use only ssh or local")
    if given.get("transport", "auto") not in ("auto", "ssh"):
        raise UsageError(f"{where}: sb_transport is '{given['transport']}'; give auto or ssh")
    if (sudo := as_truth(given.get("sudo", False))) is None:
        raise UsageError(f"{where}: ansible_become is '{given['sudo']}'; give true or false")
    try:
        ssh_args = shlex.split(
            " ".join(given.get(part, "") for part in ("ssh_args", "common_args", "extra_args"))
        )
    except ValueError as error:
        raise UsageError(f"{where}: ansible_ssh_common_args: {error}; check its quotes") from None
    return Host(
        name,
        local=connection == "local",
        address=given.get("address"),
        user=given.get("user"),
        port=check_port(given["port"], f"{where}: ansible_port") if "port" in given else None,
        key=str(Path(given["key"]).expanduser().absolute()) if "key" in given else None,
        ssh_args=tuple(ssh_args),
        transport=given.get("transport"),
        python=None if given.get("python", "auto").startswith("auto") else given["python"],
        peer_address=given.get("peer_address"),
        container=given.get("container"),
        sudo=sudo,
        groups=tuple(groups),
        password=given.get("password"),
        sudo_password=given.get("sudo_password"),
    )


def _explain(output: str, path: Path, source: Path) -> str:
    """Ansible's first complaint, without the lines that it quotes, which may hold a password."""
    first = re.split(r"\n\s*\n|\n(?=\[|Origin:)", output.strip())[0]
    line = re.search(rf"{re.escape(str(source))}:(\d+)", output)
    complaint = " ".join(first.split()).replace(str(source), str(path))
    complaint = re.sub(r"^.*?Failed to parse .*?plugin: |^\[\w+\]: ", "", complaint)
    complaint = re.sub(r", got: .*", "; quote values that hold spaces", complaint)  # half a password, maybe
    where = f"{path}:{line[1]}" if line else path
    return f"{where}: Ansible cannot read this inventory: " + _PASSWORD.sub(rf"\1{MASK}", complaint)[:400]
