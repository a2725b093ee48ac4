"""Build the commands with which a supplier can see a fault again."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from sb.masking import Mask
from sb.plan.hosts import SLURM
from sb.plan.slurm import salloc_for
from sb.report.evidence import Command, Step
from sb.report.exports import ALL_NODES
from sb.results.folder import CONFIG
from sb.runner.session import Run
from sb.verdict.load.record import Terms


def reproducing(run: Run, terms: Terms) -> Command:
    def command(nodes: Sequence[str], step: Step, entry: str) -> str:
        host = run.plan.hosts[run.plan.nodes[nodes[0]]]
        if host.pod:
            sb, hosts, where = (
                ["sb"],
                ["--kubernetes", *host.pod.settings.as_flags(), "--limit", ",".join(nodes)],
                [],
            )
        elif host.transport == SLURM:
            sb, hosts = [*salloc_for(nodes), "sb"], ["--slurm", *(["--sudo"] if host.sudo else [])]
            container = host.container if run.inside == "docker" else None
            where = ["--container", Mask(host.secrets)(container)] if container else []
        else:
            # Only the user's own inventory has the secrets.
            inventory = host.source if host.source and host.for_saving().get("secrets") else ALL_NODES
            sb, hosts = ["sb"], ["-f", inventory, "--limit", ",".join(nodes)]
            where = ["--no-docker"] if run.inside != "docker" else []
        if step == "info":
            return shlex.join([*sb, "node", "info", *hosts])
        if step == "check":
            rules = ["--rules", terms.rules] if terms.rules else []
            rules += ["--machine-type", terms.machine_type] if terms.machine_type else []
            return shlex.join([*sb, "node", "check", *hosts, *rules])
        is_shipped = all(entry != one.key for one in run.plan.config.entries)  # as a burn-in may be
        config = ["-c", "accept" if is_shipped else CONFIG, "-C", f"superbench.enable={entry}"]
        if terms.storage and entry.startswith("disk-benchmark:"):
            config += ["-C", f"superbench.benchmarks.{entry}.parameters.folder={terms.storage}"]
        return shlex.join([*sb, "run", *hosts, *where, *config])

    return command
