"""Define `sb accept`."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sb.cli import options
from sb.cli.options import Format
from sb.cli.output import print_json, progress_display
from sb.cli.run_flags import RunFlags, warn_about_hosts
from sb.errors import Exit, UsageError
from sb.text import counted, duration, seconds_in, user_path

if TYPE_CHECKING:
    from sb.accept.outcome import Outcome
    from sb.accept.preview import Preview
    from sb.cli.next_steps import NextSteps

_MOST_LINES = 12


def accept(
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
    config_file: Annotated[
        str | None,
        Option(
            "--config-file",
            "-c",
            metavar="CONFIG",
            help="A config with your own checks.  [default: the checks that fit the hardware]",
        ),
    ] = None,
    overrides: options.Overrides = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="The time limit, such as 30m. A burn-in adds to it.")
    ] = None,
    burn_in: Annotated[
        str | None, Option(metavar="TIME", help="Keep all nodes under load for this long, such as 8h.")
    ] = None,
    topology: Annotated[
        str | None,
        Option(
            metavar="FILE|GROUPS",
            help="Leaf switches: Slurm's topology.conf, ibnetdiscover's output, or groups such as 'su*'.",
        ),
    ] = None,
    resume: options.Resume = None,
    recheck: Annotated[
        bool,
        Option(
            "--recheck",
            help="With --resume, after repairs: test the rejected and incomplete nodes again, and repeat "
            "the checks that warned. With --limit, test only those nodes again.",
        ),
    ] = False,
    contract: options.Contract = None,
    storage: Annotated[
        str | None, Option(metavar="FOLDER", help="Also test the file system of this folder on the nodes.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Inspect the hosts, and print the checks and the time that they need.")
    ] = False,
    no_docker: options.NoDocker = False,
    container: options.Container = None,
    concurrency: options.Concurrency = None,
    limits: options.Limits = None,
    history: options.History = None,
    thresholds: options.Thresholds = None,
    waivers: options.Waivers = None,
    rules: options.Rules = None,
    machine_type: options.MachineType = None,
    lease: options.Lease = 60,
    probe_timeout: options.ProbeTimeout = 10,
    host_username: options.HostUsername = None,
    host_password: options.HostPassword = None,
    private_key: options.PrivateKey = None,
    sudo: options.Sudo = False,
    output_dir: options.OutputDir = None,
    output: options.Output = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Test the nodes, and give a verdict that names the faulty parts.

    \b
    Examples:
      sb accept -f hosts.ini --sudo --budget 30m
      sb accept -f hosts.ini --sudo --topology /etc/slurm/topology.conf --burn-in 8h
      sb accept -f hosts.ini --sudo --contract order.yaml --dry-run
      salloc --nodes 16 --exclusive --mem 0 --no-kill sb accept --slurm --budget 30m
      sb accept --kubernetes --privileged -i registry.example.com/sb:cuda
      sb accept --resume outputs/2026-01-05_09-30-00 --recheck

    Exits 0 if all are accepted, warnings included; 1 if a node, a switch or a path is rejected; 2 for bad
    input; 3 if a node is incomplete; and 130 when interrupted. With a contract: 0 if it is met, 1 if it
    is broken, and 3 if it is undecided.
    """
    options.hide_from_process_list(host_password)
    from sb.accept import session
    from sb.accept.preview import preview
    from sb.accept.suite import shipped_suite
    from sb.cli.next_steps import NextSteps
    from sb.plan.hosts import PodSettings
    from sb.plan.selection import limited
    from sb.results.folder import RunFolder
    from sb.runner.session import Settings
    from sb.verdict.load.record import Record, Terms
    from sb.verdict.load.run import read_record

    if recheck and not resume:
        raise UsageError("--recheck needs --resume, with the folder of the acceptance that found the faults")
    if resume and limit and not recheck:
        raise UsageError("--limit with --resume chooses the nodes to test again; add --recheck, or remove it")
    if resume and dry_run:
        raise UsageError("--dry-run plans a new acceptance; remove --resume, and give the hosts")
    seconds, burn_seconds = _seconds("--budget", budget), _seconds("--burn-in", burn_in)
    record = read_record(RunFolder(user_path(resume))) if resume else None
    login = options.login(host_username, host_password, private_key, sudo)
    config = config_file or (None if resume else str(shipped_suite()))
    flags = RunFlags(
        host_file,
        host_list,
        None if resume else limit,
        login,
        config,
        overrides or (),
        no_docker,
        output_dir,
        resume,
        slurm,
        container,
        kubernetes,
        PodSettings(selector, namespace, kube_context, image, privileged),
    )
    files = {
        "limits": limits,
        "thresholds": thresholds,
        "rules": rules,
        "topology": topology,
        "waivers": waivers,
        "history": history,
        "contract": contract,
    }
    named = {term: _absolute_if_file(str(name)) for term, name in files.items() if name}
    given = Terms(burn_seconds or 0, machine_type=machine_type, storage=storage, **named)
    progress = progress_display(quiet=quiet, verbose=verbose, each_job=False)
    settings = Settings(concurrency, lease, probe_timeout)
    if dry_run:
        with TemporaryDirectory(prefix="sb-dry-run-") as scratch:
            planned = preview(replace(flags, output_dir=Path(scratch)).run(), given, settings, progress)
        if output == Format.json:
            print_json(asdict(planned))
        else:
            _print_preview(planned, seconds)
        raise typer.Exit(Exit.INCOMPLETE if planned.unreachable else Exit.OK)
    run = flags.run(may_grow=True)
    chosen = {host.name for host in limited(list(run.plan.hosts), limit)} if resume and limit else set()
    record = record or Record(Terms(), {})
    record.set_nodes(list(run.plan.nodes))
    warn_about_hosts(run, progress)
    outcome = session.accept(
        run, record, given, settings, progress, seconds=seconds, recheck=recheck, chosen=chosen
    )
    if output == Format.json:
        print_json(outcome.verdict.as_json())
    else:
        _print(outcome, NextSteps("accept", run, login, container))
    raise typer.Exit(outcome.exit_code)


def _seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    if not (seconds := seconds_in(text)):
        raise UsageError(
            f"{flag}: '{text}' is not a length of time; write it with its unit, as 90s, 30m or 1h30m"
        )
    return seconds


def _absolute_if_file(given: str) -> str:
    """Return a file's absolute path, so that the campaign can be resumed from any folder."""
    path = user_path(given)
    return str(path.absolute()) if path.exists() else given


def _print_preview(planned: Preview, budget: float | None) -> None:
    from sb.report.terminal.console import make_console, say

    console, width = make_console(), max((len(one.check) for one in planned.checks), default=0)
    for one in planned.checks:
        nodes, optional = counted(one.nodes, "node"), "" if one.required else "  if there is time"
        console.print(
            f"{one.stage:<9} {one.check:<{width}}  {nodes:>11}  {duration(one.seconds):>7}{optional}",
            markup=False,
        )
    burn_in = f" The burn-in of {duration(planned.burn_in)} is not included." if planned.burn_in else ""
    enough = duration(planned.budget).replace(" ", "")
    if planned.checks:
        say(
            console,
            f"\nThe checks take about {duration(planned.seconds)}; "
            f"--budget {enough} leaves time for repeats.{burn_in}",
        )
    if budget and budget < planned.seconds:
        say(console, f"A budget of {duration(budget)} would leave some of them out.", "yellow")
    problems = [
        *(f"Not inspected: {node}: {why}" for node, why in planned.unreachable.items()),
        *(f"Against the contract: {problem}" for problem in planned.against_the_contract),
    ]
    for problem in problems[:_MOST_LINES]:
        say(console, problem, "yellow")
    if len(problems) > _MOST_LINES:
        say(console, f"...and {len(problems) - _MOST_LINES} more in the output of --output json")
    say(console, "No benchmark was run, and nothing was written.")


def _print(outcome: Outcome, steps: NextSteps) -> None:
    from sb.report.terminal.console import make_console, say
    from sb.report.terminal.findings import print_verdict
    from sb.results.folder import EVIDENCE, VERDICT

    console, folder = make_console(), outcome.run.folder.path
    print_verdict(outcome.verdict, folder / VERDICT, folder)
    say(console, f"Report: {folder / 'report.html'}")
    if outcome.verdict.state == "reject":
        say(console, f"For the supplier: {folder / EVIDENCE}")
    for title, name, lines in (
        ("To keep jobs off them", "drain.sh", outcome.to_drain),
        ("To return those that now pass", "resume.sh", outcome.to_resume),
    ):
        if lines:
            say(console, f"\n{title} (sb has not run these):", "bold")
        for line in lines[:_MOST_LINES]:
            say(console, line)
        if len(lines) > _MOST_LINES:
            say(console, f"...and {len(lines) - _MOST_LINES} more in {folder / name}")
    if outcome.verdict.needs_repair:
        say(console, f"\nAfter repairs: {steps.resume('--recheck')}")
    assert outcome.record.invocation
    if undeployed := outcome.record.invocation.undeployed:
        say(console, "\n".join(steps.after_deploying(undeployed)))
    elif outcome.verdict.can_resume or (outcome.exit_code and not outcome.verdict.needs_repair):
        say(console, f"\nTo continue: {steps.resume()}")
