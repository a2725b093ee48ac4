"""Define `sb run` and `sb exec`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from sb.cli import options
from sb.cli.options import Format
from sb.cli.output import print_run, progress_display
from sb.cli.run_flags import RunFlags, warn_about_hosts
from sb.cli.streams import reader_has_left
from sb.errors import Exit, UsageError

if TYPE_CHECKING:
    from sb.plan.hosts import Login
    from sb.plan.jobs import Job
    from sb.runner.progress import Progress
    from sb.runner.session import Run


def run(
    host_file: options.HostFile = None,
    host_list: options.HostList = None,
    slurm: options.Slurm = False,
    kubernetes: options.Kubernetes = False,
    selector: options.Selector = None,
    namespace: options.Namespace = None,
    kube_context: options.KubeContext = None,
    image: options.Image = None,
    privileged: options.Privileged = False,
    limit: options.Limit = None,
    config_file: options.ConfigFile = None,
    overrides: options.Overrides = None,
    no_docker: options.NoDocker = False,
    container: options.Container = None,
    smoke: options.Smoke = False,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Print the jobs, their commands and any pods, without contacting a node."),
    ] = False,
    concurrency: options.Concurrency = None,
    resume: options.Resume = None,
    only_failed: Annotated[
        bool, Option("--only-failed", help="With --resume: repeat the jobs that failed.")
    ] = False,
    lease: options.Lease = 60,
    get_info: Annotated[
        bool,
        Option("--get-info", "-g", help="Also save the output of lspci, ibstat and others in sys_info.json."),
    ] = False,
    rules: options.Rules = None,
    probe_timeout: options.ProbeTimeout = 10,
    host_username: options.HostUsername = None,
    host_password: options.HostPassword = None,
    private_key: options.PrivateKey = None,
    sudo: options.Sudo = False,
    output_dir: options.OutputDir = None,
    output: options.Output = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
    # SuperBench's `run` takes these, and -i, and does nothing with them.
    docker_username: Annotated[str | None, Option(hidden=True)] = None,
    docker_password: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Run a config's benchmarks on a cluster, or on this machine if no hosts are given.

    \b
    Examples:
      sb run
      sb run -f hosts.ini -c h100.yaml
      sb run --no-docker -l 'gpu[01-16]' -c cluster.yaml --dry-run
      salloc --nodes 16 --exclusive --mem 0 --no-kill sb run --slurm -c cluster.yaml
      sb run --kubernetes -i registry.example.com/sb:cuda -c cluster.yaml
      sb run --resume outputs/2026-01-05_09-30-00

    Exits 0 if all went well, 1 if a benchmark failed, 2 for bad input, 3 if something could not be
    measured, and 130 when interrupted.
    """
    options.hide_from_process_list(host_password, docker_password)
    from sb.plan.hosts import PodSettings

    if (docker_username is None) != (docker_password is None):
        raise UsageError("--docker-username and --docker-password go together")
    if only_failed and not resume:
        raise UsageError("--only-failed needs --resume, with the run's folder")
    login = options.login(host_username, host_password, private_key, sudo)
    launch = RunFlags(
        host_file,
        host_list,
        limit,
        login,
        config_file,
        overrides or (),
        no_docker,
        output_dir,
        resume,
        slurm,
        container,
        kubernetes,
        PodSettings(selector, namespace, kube_context, image, privileged),
        will_run=not dry_run,
    )
    started = launch.run(smoke=smoke, get_info=get_info, only_failed=only_failed)
    from sb.health.rules import load_rules

    site_rules = load_rules(rules) if rules else None
    progress = progress_display(quiet=quiet, verbose=verbose)
    warn_about_hosts(started, progress)
    if dry_run:
        _print_plan(started, output, progress, lease)
    else:
        run_and_report(
            started,
            progress,
            output,
            login,
            container,
            concurrency=concurrency,
            lease=lease,
            probe_seconds=probe_timeout,
            rules=site_rules,
        )


def run_and_report(
    started: Run,
    progress: Progress,
    output: Format | None,
    login: Login | None = None,
    container: str | None = None,
    **settings: Any,
) -> None:
    from sb.cli.next_steps import NextSteps
    from sb.plan.hosts import Login
    from sb.results.records import last_attempts
    from sb.runner.session import execute

    code, undeployed = execute(started, progress, **settings)
    folder, steps = started.folder, NextSteps("run", started, login or Login(), container)
    attempts = list(last_attempts(folder.attempts()).values())
    print_run(folder, attempts, output)
    if undeployed:
        progress.note("\n".join(steps.after_deploying(undeployed)))
    elif code == Exit.INTERRUPTED or any(attempt.unfinished for attempt in attempts):
        progress.note(f"To run what is missing: {steps.resume()}")
    raise typer.Exit(code)


def _print_plan(started: Run, output: Format | None, progress: Progress, lease: float) -> None:
    import yaml

    from sb.plan.describe import plan_lines, with_local_facts, write_plan
    from sb.plan.kubernetes.pod import manifest
    from sb.results.records import last_attempts
    from sb.runner.session import folders_named
    from sb.text import printable

    plan = with_local_facts(started.plan)
    for warning in (*plan.config.warnings, *plan.check()):
        progress.warn(warning)
    if plan.needs_facts and len(plan.facts) < len(plan.hosts):
        progress.warn(
            "the nodes were not asked for their GPUs or adapters, so a real run may have other ranks or pairs"
        )
    last = last_attempts(started.folder.attempts()) if started.resumed else {}

    def wanted(job: Job) -> bool:
        if reader_has_left():  # Millions of jobs may still follow.
            raise typer.Exit
        return started.wants(job, last.get(job.id))

    pods = [
        manifest(host, started.id, lease, folders_named(plan))
        for host in plan.hosts
        if host.pod and not host.pod.obstacle
    ]
    for host in plan.hosts:
        if host.pod and host.pod.obstacle:
            progress.warn_of(host.name, f" would get no pod: {host.pod.obstacle}")
    if output == Format.json:
        write_plan(plan, sys.stdout, wanted, None, **({"pods": pods} if pods else {}))
    else:
        if pods:
            print(yaml.safe_dump_all(pods, explicit_start=True, sort_keys=False), end="...\n\n")
        for line in plan_lines(plan, wanted):
            print(printable(line))


def exec_(
    config_file: options.ConfigFile = None,
    overrides: options.Overrides = None,
    smoke: options.Smoke = False,
    output_dir: options.OutputDir = None,
    output: options.Output = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Run each enabled benchmark once, in this process, ignoring modes.

    \b
    For use under your own launcher:
      torchrun --nproc-per-node 8 --no-python sb exec -c cluster.yaml --output-dir results
    """
    from sb.plan.config import load_config
    from sb.runner.sb_exec import execute_here

    config = load_config(config_file, overrides or (), launching=False)
    folder, attempts = execute_here(
        config, output_dir, progress_display(quiet=quiet, verbose=True), smoke=smoke
    )
    print_run(folder, attempts, output)
    raise typer.Exit(Exit.INTERRUPTED if attempts[-1].status == "interrupted" else folder.exit_code(attempts))
