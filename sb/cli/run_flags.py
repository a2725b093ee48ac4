"""Turn the flags of `sb run` and `sb accept` into a new or resumed run."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb.cli import options
from sb.cli.output import print_warnings
from sb.errors import UsageError, collecting
from sb.text import some

if TYPE_CHECKING:
    from sb.plan.hosts import Host, Login, PodSettings
    from sb.runner.progress import Progress
    from sb.runner.session import Run


@dataclass(frozen=True)
class RunFlags:
    """These flags say what to run, and where."""

    host_file: Path | None
    host_list: str | None
    limit: str | None
    login: Login
    config: str | None
    overrides: Sequence[str]
    no_docker: bool
    output_dir: Path | None
    resume: Path | None
    slurm: bool
    container: str | None
    kubernetes: bool
    pods: PodSettings
    will_run: bool = True  # A dry run of `sb run` makes no pod, and needs no right to.

    @property
    def has_hosts(self) -> bool:
        return self.host_file is not None or self.host_list is not None

    def run(
        self,
        *,
        smoke: bool = False,
        get_info: bool = False,
        only_failed: bool = False,
        may_grow: bool = False,
    ) -> Run:
        """Return the new or resumed run.

        If a resumed run `may_grow`, the given hosts that it lacks are added.
        """
        self._check_container()
        if self.resume:
            return self._resumed(self.resume, smoke=smoke, only_failed=only_failed, may_grow=may_grow)
        pods = self._pod_settings(is_wanted=self.kubernetes)
        with collecting() as attempt:
            hosts = attempt(lambda: self._hosts(pods))
            from sb.plan.config import load_config
            from sb.plan.jobs import Plan
            from sb.runner import session

            config = attempt(lambda: load_config(self.config, self.overrides, may_be_empty=get_info))
        inside = session.where_jobs_run(has_hosts=self.has_hosts, no_docker=self.no_docker)
        inside = "docker" if self.container else inside
        plan = Plan(config, self._in_container(hosts), smoke)
        return session.new_run(plan, self.output_dir, self.host_file, full_info=get_info, inside=inside)

    def _hosts(self, pods: PodSettings | None = None) -> list[Host]:
        from sb.plan.inventory import find_hosts

        named = self.host_file, self.host_list, self.limit, self.login
        return find_hosts(
            *named,
            slurm=self.slurm,
            pods=pods,
            will_run=self.will_run,
            warn=print_warnings,
            meanwhile=_import_ahead,
        )

    def _pod_settings(self, *, is_wanted: bool) -> PodSettings | None:
        others = {
            "-f": self.host_file,
            "-l": self.host_list,
            "--slurm": self.slurm,
            "--sudo": self.login.sudo,
        }
        others |= {"--container": self.container, "--no-docker": self.no_docker}
        # SuperBench's scripts give -i to every run.
        given = self.pods if is_wanted else replace(self.pods, image=None)
        return options.pod_settings(given, is_wanted=is_wanted, others=others)

    def _check_container(self) -> None:
        if self.container is None:
            return
        if self.no_docker:
            raise UsageError("--no-docker runs jobs outside any container; remove it, or --container")
        try:
            words = shlex.split(self.container)
        except ValueError as error:
            raise UsageError(f"--container: {str(error).lower()} in {self.container}") from None
        if not words:
            raise UsageError("--container is empty; give a command, such as 'apptainer exec --nv sb.sif'")

    def _in_container(self, hosts: Sequence[Host]) -> list[Host]:
        return [replace(host, container=host.container or self.container) for host in hosts]

    def _resumed(self, folder: Path, *, smoke: bool, only_failed: bool, may_grow: bool) -> Run:
        from sb.plan.inventory import refuse_other_hosts
        from sb.runner.resuming import has_run_in_containers, require_withheld_settings, resumed_run

        if self.slurm:
            refuse_other_hosts(self.host_file, self.host_list)
        if self.limit or (self.output_dir and self.output_dir.resolve() != folder.resolve()):
            raise UsageError(
                "--resume continues with the same hosts in the same folder; remove --limit and --output-dir"
            )
        given = self._hosts() if self.has_hosts else []
        started = resumed_run(
            folder,
            config=self.config,
            overrides=self.overrides,
            hosts=given,
            login=self.login,
            only_failed=only_failed,
        )
        if earlier := started.plan.hosts[0].pod:
            self._pod_settings(is_wanted=True)
            started, given = self._in_pods(started, earlier.settings)
        elif self.kubernetes or self._pod_settings(is_wanted=False):
            raise UsageError(
                f"{folder}: this run did not begin on Kubernetes; remove --kubernetes, or start a new run"
            )
        if self.no_docker and has_run_in_containers(started):
            raise UsageError(
                f"{folder}: this run began in containers; remove --no-docker, or start a new run"
            )
        if self.no_docker and started.inside == "docker":
            started = replace(started, inside="venv")
        if new := [host for host in given if host.name not in started.plan.nodes]:
            if may_grow:
                started = self._with_hosts_added(new, started)
            else:
                names = some(host.name for host in new)
                print_warnings(f"this run does not have {names}; to measure them, start a new run")
        if smoke and not started.plan.smoke:
            raise UsageError(
                f"{folder}: this is a real run, and a smoke run must not add to it; remove --smoke"
            )
        started = replace(started, plan=replace(started.plan, hosts=self._resumed_hosts(started)))
        require_withheld_settings(started)
        return started

    def _in_pods(self, started: Run, earlier: PodSettings) -> tuple[Run, list[Host]]:
        """Return the run with its pods' current settings, and the nodes that the selector chooses now."""
        from sb.plan.kubernetes.nodes import as_they_are_now

        settings, folder = self.pods.over(earlier), started.folder
        if settings.image != earlier.image and any(one.status == "ok" for one in folder.attempts()):
            raise UsageError(
                f"{folder.path}: this run began in {earlier.image}, and another image may differ in speed; "
                "remove -i, or start a new run"
            )
        hosts = as_they_are_now(started.plan.hosts, settings, will_run=self.will_run)
        chosen = self._hosts(settings) if self.pods.selector else []
        return replace(started, plan=replace(started.plan, hosts=hosts)), chosen

    def _with_hosts_added(self, new: Sequence[Host], started: Run) -> Run:
        """Return the run with the new hosts added.

        They get the login settings that all its other hosts share.
        """
        from sb.plan.hosts import Login

        def common(setting: str) -> Any:
            values = {getattr(host, setting) for host in started.plan.hosts if not host.local}
            return values.pop() if len(values) == 1 else None

        login = Login(common("user"), common("key"), sudo=bool(common("sudo")))
        joining = [
            replace(login.apply(host), container=host.container or common("container")) for host in new
        ]
        inventory = self.host_file.absolute() if self.host_file else started.inventory
        plan = replace(started.plan, hosts=[*started.plan.hosts, *joining])
        return replace(started, plan=plan, inventory=inventory)

    def _resumed_hosts(self, started: Run) -> list[Host]:
        from sb.plan.hosts import SLURM
        from sb.plan.slurm import reallocated

        folder, hosts = started.folder.path, self._in_container(started.plan.hosts)
        if self.container and (
            started.inside != "docker" or all(host.container != self.container for host in hosts)
        ):
            raise UsageError(f"{folder}: this run did not begin in that container; remove --container")
        if not self.slurm and all(host.transport != SLURM for host in hosts):
            return hosts
        if started.inside == "docker" and not all(host.container for host in hosts):
            raise UsageError(
                f"{folder}: this run began in Docker, which --slurm does not use; remove --slurm"
            )
        return reallocated(hosts)


def _import_ahead() -> None:
    """Import what a run on other hosts will need."""
    from sb.benchmarks.definition.registry import load_built_ins

    import_module("sb.runner.session")
    import_module("sb.runner.transport.fabric")
    load_built_ins()


def warn_about_hosts(started: Run, progress: Progress) -> None:
    from sb.plan.kubernetes.pod import PYTHON_IMAGE
    from sb.plan.slurm import shared_nodes

    if any(
        host.pod and host.pod.devices and host.pod.settings.image == PYTHON_IMAGE
        for host in started.plan.hosts
    ):
        progress.warn(
            f"the pods' image, {PYTHON_IMAGE}, has no GPU benchmarks; make one with "
            "'sb deploy --build cuda -i REGISTRY/sb:cuda' (or rocm), and name it with -i"
        )
    if shared := shared_nodes(started.plan.hosts):
        progress.warn(
            f"the allocation holds only part of {some(shared)}, so the numbers are not the whole node's, "
            "and other jobs may lower them; allocate with --exclusive"
        )
