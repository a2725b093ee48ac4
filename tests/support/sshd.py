"""Real SSH hosts on loopback, each an sshd of the current user. They need no root."""

import getpass
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from sb.node.network import free_port
from tests.support.cli import need_program, wait_for


def make_key(path, passphrase=""):
    subprocess.run([need_program("ssh-keygen"), "-qt", "ed25519", "-N", passphrase, "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


@dataclass
class Sshd:
    name: str
    folder: Path
    port: int
    host_key: str
    process: subprocess.Popen

    @property
    def known_hosts_line(self):
        return f"[127.0.0.1]:{self.port} {self.host_key}"

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted ")


class Cluster:
    def __init__(self, folder):
        self.folder, self.hosts = folder, []
        self.key, self.authorized, self.known_hosts = folder / "key", folder / "authorized", folder / "known"
        self.authorized.write_text(make_key(self.key))
        self.known_hosts.touch()

    def add(self, name, *settings):
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        folder, port = self.folder / name, free_port()
        folder.mkdir()
        host_key = make_key(folder / "host_key")
        lines = [
            *settings,
            f"ListenAddress 127.0.0.1:{port}",
            f"HostKey {folder}/host_key",
            f"AuthorizedKeysFile {self.authorized}",
            f"SetEnv SB_STATE_DIR={folder} TMPDIR={folder} TEST_HOST={name} HOME={folder}",  # with no .bashrc
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PasswordAuthentication no",
        ]
        (folder / "config").write_text("\n".join(lines) + "\n")
        process = subprocess.Popen(
            [need_program("sshd"), "-D", "-f", folder / "config", "-E", folder / "log"]
        )
        host = Sshd(name, folder, port, host_key, process)
        self.hosts.append(host)
        wait_for(lambda: _listens(port), f"the sshd of {name}", 20)
        with self.known_hosts.open("a") as known:
            known.write(host.known_hosts_line)
        return host

    def inventory(self, hosts=None, ssh_args="", known_hosts=None, **variables):
        """INI text. A variable given as None is left out."""
        options = f"-F /dev/null -o UserKnownHostsFile={known_hosts or self.known_hosts} {ssh_args}"
        variables = {
            "ansible_host": "127.0.0.1",
            "ansible_user": getpass.getuser(),
            "ansible_ssh_private_key_file": self.key,
            "ansible_python_interpreter": sys.executable,
            "ansible_ssh_common_args": repr(options),
            **variables,
        }
        lines = [f"{host.name} ansible_port={host.port}" for host in hosts or self.hosts]
        return "\n".join(
            [*lines, "[all:vars]", *(f"{k}={v}" for k, v in variables.items() if v is not None), ""]
        )

    def stop(self):
        for host in self.hosts:
            host.process.terminate()
            host.process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
