"""Has Ansible read an inventory, so that it means here just what it means there."""

from __future__ import annotations

import json
import os
import re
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
from sb.plan.ansible_checks import VARIABLE_FOLDERS, check_inventory, is_for_a_plugin, is_yaml
from sb.plan.ansible_variables import VARIABLE_NAMES, host_from, plain, wanted_variables, without_password
from sb.plan.hosts import Host
from sb.plan.yaml_text import first_bad_line
from sb.text import user_path


def read_with_ansible(path: Path, text: str | None) -> list[Host]:
    """`text` is the file's cleaned text; a folder has none."""
    check_inventory(path, text)
    # Ansible's artefacts hold the inventory's passwords, so they get a private folder that does not last.
    with TemporaryDirectory(prefix="sb-inventory-") as scratch, ansible_on_path():
        source = _readable_source(path, text, Path(scratch))
        options = _options(scratch, source, text)
        listing, errors = ansible_runner.get_inventory("list", [str(source)], **options)
        if "_meta" not in listing:
            bad_line = first_bad_line(text) if text and is_yaml(text) else None
            raise UsageError(_explain(errors or listing, path, source, bad_line))
        groups = json.loads(listing[listing.index("{") :])
        hostvars = groups.pop("_meta")["hostvars"]
        memberships = _memberships(groups)
        variables = {
            name: wanted_variables(hostvars.get(name, {}), f"{path}: {name:.80}") for name in memberships
        }
        if any("{{" in str(value) or "__ansible_vault" in str(value) for value in variables.values()):
            variables = _rendered(path, source, options)
    return [host_from(name, variables[name], groups, path) for name, groups in memberships.items()]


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
    if "ANSIBLE_HOME" in os.environ or user_path("~/.ansible/collections").is_dir():
        del env["ANSIBLE_HOME"]  # inventory plug-ins may be installed there
    if text is not None and not text.startswith("#!") and not is_for_a_plugin(text):
        # Told the format, Ansible reports that parser's complaint, and never reads broken YAML as INI.
        env["ANSIBLE_INVENTORY_ENABLED"] = "yaml" if is_yaml(text) else "ini"
        env["ANSIBLE_YAML_FILENAME_EXT"] = f".yml,.yaml,.json,{source.suffix if is_yaml(text) else '.yml'}"
    return {"private_data_dir": scratch, "host_cwd": os.getcwd(), "envvars": env, "quiet": True}


def _memberships(groups: dict[str, Any]) -> dict[str, list[str]]:
    def hosts_of(group: str) -> Iterator[Any]:
        yield from groups.get(group, {}).get("hosts", [])
        for child in groups.get(group, {}).get("children", []):
            yield from hosts_of(child)

    memberships: dict[str, list[str]] = {}
    for group in groups:
        for host in dict.fromkeys(map(plain, hosts_of(group))):
            memberships.setdefault(host, []).extend([] if group in ("all", "ungrouped") else [group])
    return memberships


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
        "vars": {"sb_names": VARIABLE_NAMES, "ansible_connection": "local"},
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


def _explain(output: str, path: Path, source: Path, bad_line: int | None = None) -> str:
    """Ansible's first complaint, without the lines that it quotes, which may hold a password."""
    first = re.split(r"\n\s*\n|\n(?=\[|Origin:)", output.strip())[0]
    named = re.search(rf"{re.escape(str(source))}:(\d+)", output)
    line = named[1] if named else bad_line
    complaint = " ".join(first.split()).replace(str(source), str(path))
    complaint = re.sub(r"^.*?Failed to parse .*?plugin: |^\[\w+\]: ", "", complaint)
    complaint = re.sub(r", got: .*", "; quote values that hold spaces", complaint)  # half a password, maybe
    where = f"{path}:{line}" if line else path
    return f"{where}: Ansible cannot read this inventory: " + without_password(complaint)[:400]
