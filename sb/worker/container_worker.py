"""A second worker runs the jobs in a container, in a virtual environment, or under a prefix.

The first stays on the host, where it sees the kernel log and still answers when a sick GPU stops Docker.
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import shlex
import subprocess
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sb.benchmarks.harness.failures import Outcome, SetupError
from sb.node.gpus import gpu_platform
from sb.node.machine import Machine
from sb.results.records import Cause, ReturnCode
from sb.text import last_lines
from sb.worker import deployment, docker
from sb.worker.loop import Loop, Peer, Source
from sb.worker.protocol import Checksums, Damaged, JobSpec, Message, Report, WorkerSettings
from sb.worker.workspace import CODE

_LOADER = """
import sys
sys.path[:] = filter(None, sys.path)
if sys.version_info < (3, 9):
    sys.exit("its Python is older than 3.9")
import base64, io, json, os, shutil, zipfile
given = json.loads(sys.stdin.readline())
code, trust = zipfile.ZipFile(io.BytesIO(base64.b64decode(given["code"]))), {}
exec(code.read("sb/node/trust.py"), trust)
for state in given["folders"]:
    try:
        trust["require_private"](state, os.getuid(), create=True)
        break
    except OSError:
        pass
else:
    sys.exit("it has no /tmp that it can use safely")
try:
    code.extractall(state + "/code")
    sys.path.insert(0, state + "/code")
    from sb.worker.main import main
    main(state, given["settings"])
finally:
    shutil.rmtree(state, ignore_errors=True)
"""


@dataclass(frozen=True)
class Recipe:
    what: str  # for messages
    python: list[str]
    remove: list[str] = field(default_factory=list)  # for when it will not end by itself
    image: dict[str, str] | None = None
    folder: Path | None = None  # for it to work in, if it can see the host's files


def recipe_for(settings: WorkerSettings, state: Path, machine: Machine) -> Recipe | None:
    """Return how to start the second worker, or None if jobs run directly on the host."""
    deployment.migrate()
    # One run at a time holds a node, so each can clear what a power loss left of the one before.
    folder = state / f"in-{hashlib.sha256(settings.node.encode()).hexdigest()[:8]}"
    if settings.inside == "docker" and settings.prefix:
        return Recipe("its container", [*shlex.split(settings.prefix), "python3"], folder=folder)
    if settings.inside == "venv":
        record = deployment.latest(deployment.VENV_RECORD)
        return _in_venv(record.parent, folder, machine) if record else None
    if settings.inside != "docker":
        return None
    record = deployment.latest(deployment.RECORD, deployment.VENV_RECORD)
    if record and record.name != deployment.RECORD:
        return _in_venv(record.parent, folder, machine)
    if record and (image := docker.read_deployment(record)):
        return _in_docker(image, settings, machine)
    raise SetupError("nothing is deployed on it")


def _in_venv(venv: Path, folder: Path, machine: Machine) -> Recipe:
    # Of its packages, only torch comes in builds that differ in speed.
    torch = next((path.stem for path in venv.glob("lib/*/site-packages/torch-*.dist-info")), "")
    name, platform = f"venv:{torch}", gpu_platform(machine.root) or "cpu"
    image = {"name": name, "id": name, "identity": name, "for": platform}
    # The login could not delete what root compiled into its environment.
    apart = (
        ["env", f"PYTHONPYCACHEPREFIX={folder.parent}/pycache"] if venv.stat().st_uid != os.getuid() else []
    )
    return Recipe("its virtual environment", [*apart, str(venv / "bin/python")], image=image, folder=folder)


def _in_docker(image: docker.Deployment, settings: WorkerSettings, machine: Machine) -> Recipe:
    sudo = ["sudo", "-n"] if image.sudo and os.getuid() != 0 else []
    name = f"sb-{os.urandom(6).hex()}"
    return Recipe(
        "its container",
        [*sudo, *docker.docker_run(image, docker.offer_of(machine, settings.paths, settings.folders), name)],
        [*sudo, "docker", "rm", "--force", name],
        {"name": image.image, "id": image.id, "identity": image.identity, "for": image.platform},
    )


class ContainerWorker:
    def __init__(self, recipe: Recipe, settings: WorkerSettings, env: dict[str, str], loop: Loop) -> None:
        self.recipe = recipe
        self.ready = self.ended = False
        self.damage: Damaged | None = None
        self._checksums = Checksums()
        self.rdma: Message | None = None  # the libraries that it chose
        self.listener: Callable[[Message], None] = lambda _: None
        self._heard, self._lease, self._said = time.monotonic(), settings.lease, b""
        name = f"sb-{os.urandom(4).hex()}"
        self._folders = [*filter(None, [recipe.folder]), Path("/tmp", name), Path("/dev/shm", name)]
        self._remove_folders()
        (their_input, to_them), (from_them, their_output), (errors, their_errors) = (
            os.pipe() for _ in range(3)
        )
        try:
            subprocess.Popen(
                [*recipe.python, "-c", _LOADER, "sb-worker"],
                env=env,
                stdin=their_input,
                stdout=their_output,
                stderr=their_errors,
                start_new_session=True,
            )
        except OSError as error:
            self._said = f"cannot run {recipe.python[0]}: {error.strerror}".encode()
        for descriptor in (their_input, their_output, their_errors):
            os.close(descriptor)
        self._input = to_them
        self._errors = Source(loop, errors, self._note)
        self._peer = Peer(loop, from_them, to_them, self._hear, unwrap=self._unwrap)
        inner = replace(settings, inside="container", remote=False)
        self._peer.send(
            {"code": _packed_code(), "folders": list(map(str, self._folders)), "settings": asdict(inner)}
        )

    @property
    def silent(self) -> bool:
        return self.ready and time.monotonic() - self._heard > self._lease

    @property
    def healthy(self) -> bool:
        return self.ready and not (self.ended or self.silent or self.damage)

    def send(self, message: Message) -> None:
        if self.ready:  # Until then its loader would swallow it.
            self._peer.send(message)

    def complaint(self) -> str:
        if self.damage:
            return f"{self.recipe.what}: {self.damage}"
        state = "did not start" if not self.ready else "ended" if self.ended else "stopped answering"
        said = [line for line in last_lines(self._said.decode(errors="replace"), 3) if "--help" not in line]
        words = f" ({said[-1]})" if said else ""
        if "sudo:" in words:
            return f"{self.recipe.what} {state}{words}; Docker needs sudo here, so add --sudo"
        return f"{self.recipe.what} {state}{words}" + ("" if self.ready else "; run 'sb deploy' again")

    def remove(self) -> None:
        """Remove a frozen container by force. It has worked once `ended` is true."""
        if self.recipe.remove:
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                subprocess.Popen(self.recipe.remove, stdin=quiet, stdout=quiet, stderr=quiet)

    def discard(self) -> None:
        self._peer.source.close()
        self._errors.close()
        os.close(self._input)
        self._remove_folders()

    def _remove_folders(self) -> None:
        # A worker that is killed cannot do this itself.
        for folder in deployment.private_among(self._folders, os.getuid()):
            with suppress(OSError):
                deployment.delete_tree(folder, ignore_errors=True)

    def _note(self, data: bytes) -> None:
        self._said = (self._said + data)[-4096:]

    def _unwrap(self, line: bytes) -> bytes | None:
        try:
            return self._checksums.remove(line)
        except Damaged as damage:
            self.damage = damage
            return None

    def _hear(self, _: Peer, message: Message | None) -> None:
        self._heard = time.monotonic()
        if message is None:
            self.ended = True
            self._errors.close()  # for its last words
        elif message["type"] == "hello":
            self.ready, self.rdma = True, message["rdma"]
        elif message["type"] != "beat":
            self.listener(message)


class ContainerJob:
    """It stands for the job that the container's worker runs."""

    def __init__(
        self, container: ContainerWorker, spec: JobSpec, start: Message, tell: Callable[[Message], None]
    ) -> None:
        self.report: Report | None = None
        self._container, self._ranks, self._tell = container, spec.proc_num, tell
        self._began = time.monotonic()
        container.listener = self._hear
        container.send({**start, "order": {**start["order"], "monitor": None}})

    def stop(self, outcome: Outcome, grace: float = 0) -> None:
        self._container.send({"type": "halt", "outcome": asdict(outcome), "grace": grace})

    def met(self, values: list[Any]) -> None:
        self._container.send({"type": "met", "values": values})

    def start_daemon(self, command: str) -> None:
        self._container.send({"type": "spawn", "command": command})

    def advance(self, _: dict[int, int]) -> float:
        container = self._container
        if self.report is None and not container.healthy:
            codes: list[int | None] = [ReturnCode.EXCEPTION] * self._ranks
            cause: Cause = "setup" if container.damage else "unknown"
            self.report = Report(
                "failed", cause, container.complaint(), codes, [], time.monotonic() - self._began
            )
        return 1

    def _hear(self, message: Message) -> None:
        if message["type"] == "done":
            self.report = Report(**message["report"])
        elif self.report is None:
            self._tell(message)


def _packed_code() -> str:
    """Return the code to pipe in, since a mount would not work with every kind of Docker."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for path in CODE.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(CODE))
    return base64.b64encode(packed.getvalue()).decode()
