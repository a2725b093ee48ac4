"""A whole deploy: from a checked request to each node's outcome."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from sb.deploy import images
from sb.deploy.board import Board
from sb.deploy.containers import PLACED, ImageDeploy, owner_of
from sb.deploy.fleet import Node, State, logged_in, working
from sb.deploy.outcome import LOG, SUMMARY, Outcome
from sb.deploy.playbooks import Player
from sb.deploy.request import Request
from sb.deploy.venvs import deploy_venvs
from sb.plan.hosts import Host
from sb.plan.secrets import Mask
from sb.results.folder import RunFolder, fresh_folder
from sb.runner.flight import now
from sb.runner.transport import require_transports
from sb.text import printable, user_path
from sb.worker.docker import LABEL


def carry_out(request: Request, hosts: Sequence[Host], output: Path | None, board: Board) -> Outcome:
    require_transports(hosts)
    if request.builds and not (request.venv or request.remove):
        images.connect().close()  # now, not after the nodes have been checked
    folder = RunFolder(user_path(output or fresh_folder()))
    folder.create(LOG)
    nodes = [Node(host) for host in hosts]
    mask = Mask([*request.secrets, *(secret for host in hosts for secret in host.secrets)])
    lock = threading.Lock()

    def log(text: str) -> None:
        with lock:
            folder.add_log(LOG, f"{now()} {mask(printable(text)).rstrip()}\n")

    def report(node: Node, detail: str, state: State = "working") -> None:
        if node.state == "working":
            node.state, node.detail = state, mask(printable(detail))
            if state != "working":
                log(f"{node.name}: {state}: {detail}")
            board.moved(node)

    board.watch(nodes)
    # Not in TMPDIR: a socket's whole path must fit in about a hundred bytes.
    with board, TemporaryDirectory(prefix="sb-", dir="/tmp") as sockets, TemporaryDirectory() as scratch:
        player = Player(Path(scratch), report, log, withheld=list(request.settings))
        with logged_in(nodes, Path(sockets), report):
            if request.remove:
                _remove(player, nodes)
            elif request.venv:
                deploy_venvs(request, player, nodes)
            else:
                for node in [node for node in nodes if node.host.container]:
                    report(node, "its inventory gives it a container of its own", "unchanged")
                ImageDeploy(request, player, lambda text: board.announce(mask(text))).run(nodes)
    outcome = Outcome(nodes, folder.path)
    folder.write_json(SUMMARY, outcome.as_json())
    return outcome


def _remove(player: Player, nodes: Sequence[Node]) -> None:
    player.play(
        "remove",
        nodes,
        lambda node: {
            "sb_label": f"{LABEL}={owner_of(node)}",
            "sb_placed": PLACED,
            "sb_root_too": node.host.sudo,
        },
    )
    for node in working(nodes):
        if node.site.also_as_root and not node.host.sudo:
            node.warnings.append(
                "root has a folder of sb's too, as runs with --sudo leave; --sudo removes it"
            )
        player.report(node, "this login has nothing of sb left", "removed")
