"""Deploying without Docker: a virtual environment with the images' Python packages."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from typing import Any

from sb.deploy.fleet import Node, working
from sb.deploy.image_output import without_credentials
from sb.deploy.image_recipe import fingerprint
from sb.deploy.playbooks import Player
from sb.deploy.request import Request
from sb.deploy.tar import tar_of
from sb.deploy.transfer import Shipment, ship
from sb.shipped import data_folder
from sb.text import counted
from sb.worker.docker import VENV, VENV_RECORD


def deploy_venvs(request: Request, player: Player, nodes: Sequence[Node]) -> None:
    requirements = (data_folder("dockerfiles") / "requirements.txt").read_text()
    wheels = sorted(request.wheels.glob("*.whl")) if request.wheels else []
    indexes = [
        without_credentials(value) for name, value in sorted(request.settings.items()) if "INDEX" in name
    ]
    recipe = "\n".join([requirements, *indexes, *map(fingerprint, wheels)])

    def variables(node: Node) -> dict[str, Any]:
        return {
            "sb_venv": f"{node.site.state}/{VENV}",
            "sb_record_file": f"{node.site.state}/{VENV_RECORD}",
            "sb_recipe": hashlib.sha256(f"{recipe} {node.site.python}".encode()).hexdigest(),
            "sb_requirements": requirements,
            "sb_wheels": _wheels_on(node) if wheels else "",
            "sb_gpus": node.gpus,
        }

    player.play("venv-check", nodes, variables)
    lacking = [node for node in working(nodes) if not node.found["sound"]]
    if lacking and wheels:
        shipment = Shipment("the wheels", tar_of({path.name: path for path in wheels}), _unpacking)
        ship(shipment, lacking, request.concurrency, player.report)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.settings.items())
    player.play("venv", lacking, variables, secrets={"sb_exports": exports}, forks=request.concurrency)
    for node in working(nodes):
        gpus = f", {counted(node.gpus, 'GPU')}" if node.gpus else ""
        detail = f"a virtual environment with torch {node.found['torch']}{gpus}"
        player.report(node, detail, "ready" if node.changed else "unchanged")


def _wheels_on(node: Node) -> str:
    return f"{node.site.state}/wheels"


def _unpacking(node: Node) -> str:
    folder = shlex.quote(_wheels_on(node))
    return f"rm -rf {folder} && mkdir {folder} && tar -xzf - -C {folder}"
