"""Run the playbooks, and turn Ansible's events into each node's progress."""

from __future__ import annotations

import json
import os
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import ansible_runner
import yaml

from sb.deploy.image_output import secrets_in_setting
from sb.deploy.nodes import Node, Report, working
from sb.interrupts import on_interrupt
from sb.plan.ansible.reader import ansible_on_path, ansible_settings
from sb.shipped import data_folder
from sb.text import last_lines
from sb.worker.deployment import PLACED

_FORKS = 48
_STEPS = {
    "preflight": "checking Docker",
    "pull": "pulling the image",
    "inspect": "checking the image",
    "activate": "starting a trial container",
    "venv-check": "looking for a virtual environment",
    "venv": "installing packages",
    "venv-activate": "trying the virtual environment",
    "remove": "removing",
}
# At its default of a millisecond, Ansible's waiting takes a whole core.
_CONFIG = "[defaults]\ninternal_poll_interval = 0.02\n"


class Template(str):
    """Text of this class is the only text in an inventory that Ansible may expand."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("!unsafe", text, '"'))
_Dumper.add_representer(Template, lambda dumper, text: dumper.represent_str(str(text)))


@dataclass(frozen=True)
class PlaybookRunner:
    scratch: Path
    report: Report
    log: Callable[[str], None]
    withheld: Sequence[str] = ()  # variables of the environment, which ansible-runner would write to disk

    def play(
        self,
        playbook: str,
        nodes: Sequence[Node],
        variables: Callable[[Node], Mapping[str, Any]] = lambda _: {},
        *,
        secrets: Mapping[str, str] | None = None,
        forks: int = _FORKS,
    ) -> None:
        """Run a playbook on the nodes that are still working.

        Its fact `sb_found` is added to a node's `found`.
        """
        by_alias = {f"node{number}": node for number, node in enumerate(working(nodes))}
        if not by_alias:
            return
        for node in by_alias.values():
            self.report(node, _STEPS[playbook])
        interrupted, finished = threading.Event(), set[str]()
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(dir=self.scratch)))
            store = _SecretStore(folder, stack)
            hosts = {
                alias: {**_connection(node, store), **variables(node)} for alias, node in by_alias.items()
            }
            shared = {name: store.reference(secret) for name, secret in (secrets or {}).items()}
            inventory = folder / "hosts.yml"
            inventory.write_text(yaml.dump(_keyed({"all": {"hosts": hosts, "vars": shared}}), Dumper=_Dumper))
            (folder / "ansible.cfg").write_text(_CONFIG)
            stack.enter_context(ansible_on_path())
            stack.enter_context(_hidden(self.withheld))
            stack.enter_context(on_interrupt(interrupted.set))
            run = ansible_runner.run(
                private_data_dir=str(folder),
                playbook=str(data_folder("playbooks") / f"{playbook}.yml"),
                inventory=str(inventory),
                forks=min(forks, len(by_alias)),
                envvars=_settings(folder),
                settings={"pexpect_timeout": 0.2},
                quiet=True,
                event_handler=lambda event: self._on_event(event, by_alias, finished),
                cancel_callback=interrupted.is_set,
            )
            if interrupted.is_set():
                raise KeyboardInterrupt
            for alias, node in by_alias.items():
                if node.state == "working" and alias not in finished:
                    with run.stdout as output:
                        self.report(
                            node, f"Ansible failed: {' '.join(last_lines(output.read(), 3))}", "failed"
                        )

    def _on_event(self, event: Mapping[str, Any], by_alias: Mapping[str, Node], finished: set[str]) -> bool:
        """Record one of Ansible's events. Return False, so that ansible-runner does not write it to disk."""
        kind, data = event.get("event"), event.get("event_data", {})
        node, result = by_alias.get(data.get("host")), data.get("res") or {}
        if kind == "playbook_on_stats":
            finished.update(data["processed"])
        elif node is None:
            pass
        elif kind == "runner_on_ok":
            self.log(f"{node.name}: {data['task']}: {'changed' if result.get('changed') else 'ok'}")
            node.changed |= bool(result.get("changed"))
            node.found |= result.get("ansible_facts", {}).get("sb_found", {})
        elif kind == "runner_on_unreachable":
            self.report(node, "the connection was lost", "unreachable")
        elif kind == "runner_on_failed":
            self.log(f"{node.name}: {data['task']}: {result.get('stderr') or result.get('msg') or 'failed'}")
            if not data.get("ignore_errors"):
                self.report(node, _reason(data, result), "failed")
        return False


def _reason(data: Mapping[str, Any], result: Mapping[str, Any]) -> str:
    if "assertion" in result:  # These say what to do themselves.
        return " ".join(str(result["msg"]).split())
    said = last_lines(str(result.get("stderr") or result.get("module_stderr") or result.get("msg")), 2)
    return f"{data['task']}: {' '.join(said)}"


def _connection(node: Node, store: _SecretStore) -> dict[str, Any]:
    password = node.host.sudo_password
    return {
        "ansible_connection": "ssh" if node.socket else "local",
        "ansible_ssh_args": shlex.join(node.ssh_options),
        "ansible_python_interpreter": node.site.python,
        "ansible_remote_tmp": f"{node.site.state}/ansible",
        **({"ansible_become_password": store.reference(password)} if password else {}),
        "sb_upkeep": [node.site.python, "-B", "-m", "sb.worker.upkeep"],
        "sb_code": node.site.code,
        "sb_records": node.site.records,
        "sb_placed": f"{node.site.records}/{PLACED}",
        "sb_sudo": ["sudo", "-n"] if node.found.get("sudo") else [],
        "sb_become": node.found.get("sudo_asks", False),
    }


@contextmanager
def _hidden(withheld: Sequence[str]) -> Iterator[None]:
    """Hide secrets and ANSIBLE_* from the environment, which ansible-runner writes to disk and passes on.

    A site's ANSIBLE_* would otherwise override sb's ansible.cfg.
    """
    kept = {
        name: os.environ.pop(name)
        for name, value in list(os.environ.items())
        if name in withheld or name.startswith("ANSIBLE_") or secrets_in_setting(name, value)
    }
    try:
        yield
    finally:
        os.environ.update(kept)


def _settings(folder: Path) -> dict[str, str]:
    return {
        **ansible_settings(str(folder)),
        "ANSIBLE_CONFIG": str(folder / "ansible.cfg"),  # The site's is for its own playbooks.
        "ANSIBLE_INVENTORY_ENABLED": "yaml",
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_SSH_TRANSFER_METHOD": "piped",
        "ANSIBLE_TIMEOUT": "60",
        "ANSIBLE_TASK_TIMEOUT": "600",
    }


def _keyed(tree: Any) -> Any:
    """Return the tree with its keys as plain text. They are sb's own, and Ansible refuses unsafe ones."""
    if isinstance(tree, Mapping):
        return {Template(key): _keyed(value) for key, value in tree.items()}
    return tree


class _SecretStore:
    """This keeps secrets in sb's memory, since ansible-runner writes its inventory and variables to disk."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._paths: dict[str, str] = {}

    def reference(self, secret: str) -> Template:
        if secret not in self._paths:
            self._paths[secret] = self._keep(json.dumps(secret).encode())
        return Template(f"{{{{ lookup('ansible.builtin.pipe', 'cat {self._paths[secret]}') | from_json }}}}")

    def _keep(self, data: bytes) -> str:
        if hasattr(os, "memfd_create"):
            file = self._stack.enter_context(open(os.memfd_create("sb"), "wb", buffering=0))  # noqa: SIM115
            file.write(data)
            return f"/proc/{os.getpid()}/fd/{file.fileno()}"
        with NamedTemporaryFile(dir=self._folder, delete=False) as private:  # Only Linux has memfd_create.
            private.write(data)
        return private.name
