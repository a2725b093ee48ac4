"""Deploying without Docker: a virtual environment with the images' Python packages."""

from __future__ import annotations

import hashlib
import shlex
import tarfile
from collections.abc import Sequence
from typing import Any

from sb.deploy.fleet import Node, working
from sb.deploy.playbooks import Player
from sb.deploy.request import Request
from sb.shipped import data_folder
from sb.text import counted
from sb.worker.docker import VENV, VENV_RECORD


def deploy_venvs(request: Request, player: Player, nodes: Sequence[Node]) -> None:
    requirements = (data_folder("dockerfiles") / "requirements.txt").read_text()
    wheels = sorted(request.wheels.glob("*.whl")) if request.wheels else []
    bundle = player.scratch / "wheels.tar"

    def variables(node: Node) -> dict[str, Any]:
        assert node.site
        recipe = [requirements, node.site.python, *(wheel.name for wheel in wheels)]
        return {
            "sb_venv": f"{node.site.state}/{VENV}",
            "sb_record_file": f"{node.site.state}/{VENV_RECORD}",
            "sb_recipe": hashlib.sha256("\n".join(recipe).encode()).hexdigest(),
            "sb_requirements": requirements,
            "sb_wheels": str(bundle) if wheels else "",
            "sb_gpus": node.gpus,
        }

    player.play("venv-check", nodes, variables)
    lacking = [node for node in working(nodes) if not node.found["sound"]]
    if lacking and wheels:
        with tarfile.open(bundle, "w", dereference=True) as archive:
            for wheel in wheels:
                archive.add(wheel, wheel.name)
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.settings.items())
    player.play("venv", lacking, variables, secrets={"sb_exports": exports}, forks=request.concurrency)
    for node in working(nodes):
        gpus = f", {counted(node.gpus, 'GPU')}" if node.gpus else ""
        detail = f"a virtual environment with torch {node.found['torch']}{gpus}"
        player.report(node, detail, "ready" if node.changed else "unchanged")
