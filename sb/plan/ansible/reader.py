"""Let Ansible read an inventory, so that it means the same to sb as to Ansible."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb.errors import UsageError
from sb.interrupts import on_interrupt, unwind
from sb.plan.ansible.checks import VARIABLE_FOLDERS, check_inventory, files_of, is_for_a_plugin, is_yaml
from sb.plan.ansible.secrets import (
    VAULT,
    is_secret,
    looked_up,
    made_from,
    names_in_vault,
    needs_rendering,
    sources_of,
)
from sb.plan.ansible.variables import VARIABLE_NAMES, host_from, plain, wanted_variables, without_password
from sb.plan.hosts import Host
from sb.plan.yaml_text import first_bad_line
from sb.text import user_path

_MEMORY = "/dev/shm"


def read_with_ansible(path: Path, text: str | None, meanwhile: Callable[[], None]) -> list[Host]:
    """Return the inventory's hosts. `text` is the file's cleaned text; a folder has none."""
    files = files_of(path, text)
    check_inventory(path, files)
    vaults = [str(file.absolute()) for file, content in files.items() if content.startswith(VAULT)]
    # Ansible's artefacts hold the inventory's passwords, so they get a private folder in memory.
    memory = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    with (
        on_interrupt(unwind),
        TemporaryDirectory(prefix="sb-inventory-", dir=memory) as scratch,
        ansible_on_path(),
    ):
        source = _readable_source(path, text, Path(scratch))
        env = _settings_for(scratch, source, text)
        listing, errors = _listed(source, env, meanwhile)
        if "_meta" not in listing:
            bad_line = first_bad_line(text) if text and is_yaml(text) else None
            raise UsageError(_explain(errors or listing, path, source, bad_line))
        groups = json.loads(listing[listing.index("{") :])
        hostvars = groups.pop("_meta")["hostvars"]
        memberships = _memberships(groups)
        variables = {
            name: wanted_variables(hostvars.get(name, {}), f"{path}: {name:.80}") for name in memberships
        }
        secrets: dict[str, dict[str, list[str]]] = {}
        if vaults or needs_rendering(variables):
            sources = {
                name: {one: sources_of(one, hostvars[name]) for one in wanted}
                for name, wanted in variables.items()
            }
            names = {one for of_host in sources.values() for found in of_host.values() for one in found}
            variables, decrypted = _rendered(path, source, scratch, env, sorted(names), vaults)
            in_vaults = names_in_vault(decrypted)
            secrets = {
                name: _secrets(of_host, hostvars.get(name, {}), variables[name], in_vaults)
                for name, of_host in sources.items()
            }
    return [
        host_from(name, variables[name], groups, path, secrets.get(name, {}))
        for name, groups in memberships.items()
    ]


def _listed(source: Path, env: dict[str, str], meanwhile: Callable[[], None]) -> tuple[str, str]:
    """Return what ansible-inventory prints, and its complaints."""
    command, pipe = ["ansible-inventory", "--list", "-i", str(source)], subprocess.PIPE
    with subprocess.Popen(
        command, env=os.environ | env, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace"
    ) as process:
        try:
            meanwhile()
            return process.communicate()
        finally:
            process.kill()


def _secrets(
    sources: dict[str, list[str]], written: dict[str, Any], rendered: dict[str, Any], in_vaults: set[str]
) -> dict[str, list[str]]:
    """Return one host's variables that are made from a secret, each with the values of those secrets."""
    found = {}
    for variable, names in sources.items():
        if secret := [name for name in names if is_secret(name, written[name], in_vaults)]:
            exported = [os.environ[one] for name in secret for one in looked_up(written[name])]
            made = (one for name in names for one in made_from(secret, name, written, rendered.get(name)))
            found[variable] = [*exported, *(rendered[name] for name in secret if name in rendered), *made]
    return found


@contextmanager
def ansible_on_path() -> Iterator[None]:
    """Put Ansible on PATH, where ansible-runner looks. It is in sb's environment, which may not be active."""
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
    """Return the file itself, or else a cleaned copy with the same variable folders beside it."""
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


def _settings_for(scratch: str, source: Path, text: str | None) -> dict[str, str]:
    env = ansible_settings(scratch)
    if "ANSIBLE_HOME" in os.environ or user_path("~/.ansible/collections").is_dir():
        del env["ANSIBLE_HOME"]  # Inventory plug-ins may be installed there.
    if text is not None and not text.startswith("#!") and not is_for_a_plugin(text):
        # Told the format, Ansible reports that parser's complaint, and never reads broken YAML as INI.
        env["ANSIBLE_INVENTORY_ENABLED"] = "yaml" if is_yaml(text) else "ini"
        env["ANSIBLE_YAML_FILENAME_EXT"] = f".yml,.yaml,.json,{source.suffix if is_yaml(text) else '.yml'}"
    return env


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


def _rendered(
    path: Path, source: Path, scratch: str, env: dict[str, str], names: list[str], vaults: list[str]
) -> tuple[dict[str, dict[str, Any]], str]:
    """Render templates and vault values in a local task, since ansible-inventory leaves them as written.

    Returns each host's variables of these names, and the text of the vault files.
    """
    import ansible_runner  # It is slow to import, and few inventories need it.

    template = (
        "{% set found = {} %}{% for host in groups.all %}{% set _ = found.update({host: {}}) %}"
        "{% for name in sb_names if name in hostvars[host].keys() "
        "and (name in sb_required or hostvars[host][name] is defined) %}"
        "{% set _ = found[host].update({name: hostvars[host][name] | mandatory | string ~ ''}) %}"
        "{% endfor %}{% endfor %}"
        "{% set texts = [] %}{% for file in sb_vaults %}"
        "{% set _ = texts.extend(query('ansible.builtin.file', file, errors='ignore')) %}{% endfor %}"
        "json:{{ [found, texts | join(' ')] | to_json }}"
    )
    given = {"sb_names": names, "sb_required": VARIABLE_NAMES, "sb_vaults": vaults}
    play = {"hosts": "all[0]", "gather_facts": False, "vars": {**given, "ansible_connection": "local"}}
    run = ansible_runner.run(
        playbook=[{**play, "tasks": [{"debug": {"msg": template}}]}],
        inventory=str(source),
        private_data_dir=scratch,
        project_dir=os.getcwd(),  # Its ansible.cfg may name the vault's password file.
        envvars=env,
        quiet=True,
    )
    results = [event["event_data"]["res"] for event in run.events if "res" in event.get("event_data", {})]
    message = str(results[-1].get("msg")) if results else run.stdout.read()
    if not message.startswith("json:"):
        raise UsageError(_explain(message, path, source))
    rendered, decrypted = json.loads(message.removeprefix("json:"))
    return rendered, decrypted


def _explain(output: str, path: Path, source: Path, bad_line: int | None = None) -> str:
    """Return ansible's first complaint, without the lines that it quotes, which may hold a password."""
    without_banners = re.sub(r"(?m)^(PLAY|TASK) .*\*\s*$", "", output)
    first = re.split(r"\n\s*\n|\n(?=\[|Origin:)", without_banners.strip())[0]
    named = re.search(rf"{re.escape(str(source))}:(\d+)", output)
    line = named[1] if named else bad_line
    complaint = " ".join(first.split()).replace(str(source), str(path))
    complaint = re.sub(r"^.*?Failed to parse .*?plugin: |^\[\w+\]: ", "", complaint)
    # The quoted text may be half a password.
    complaint = re.sub(r", got: .*", "; quote values that hold spaces", complaint)
    complaint = re.sub(r"the tag '.*", "a value that starts with '!'; quote it", complaint)
    where = f"{path}:{line}" if line else path
    return f"{where}: Ansible cannot read this inventory: " + without_password(complaint)[:400]
