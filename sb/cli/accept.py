"""`sb accept`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sb.cli import options
from sb.cli.options import Format
from sb.cli.output import print_json, progress_display
from sb.cli.run import RunFlags, warn_of_shared_nodes
from sb.errors import UsageError
from sb.text import user_path

if TYPE_CHECKING:
    from sb.accept.outcome import Outcome
    from sb.cli.next_steps import NextSteps

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_MOST_DRAINS = 12


def accept(
    host_file: options.HostFile = None,
    host_list: options.HostList = None,
    slurm: options.Slurm = False,
    limit: options.Limit = None,
    config_file: Annotated[
        str | None,
        Option("--config-file", "-c", metavar="CONFIG", help="Your own checks.  [default: by the hardware]"),
    ] = None,
    overrides: options.Overrides = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="The most that it may take, as 30m; a burn-in comes on top.")
    ] = None,
    burn_in: Annotated[
        str | None, Option(metavar="TIME", help="Load all nodes at once for so long, as 8h.")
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
        bool, Option("--recheck", help="With --resume, after repairs: test the rejected and incomplete anew.")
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
    """From a host list to a verdict that names the faulty parts.

    \b
    Examples:
      sb accept -f hosts.ini --sudo --budget 30m
      sb accept -f hosts.ini --sudo --topology /etc/slurm/topology.conf --burn-in 8h
      salloc --nodes 16 --exclusive --mem 0 --no-kill sb accept --slurm --budget 30m
      sb accept --resume outputs/2026-01-05_09-30-00 --recheck

    Exits 0 if all are accepted, warnings included; 1 if a node, a switch or a path is rejected; 2 for bad
    input; 3 if a node is incomplete; and 130 when interrupted.
    """
    options.hide_from_process_list(host_password)
    from sb.accept import session
    from sb.accept.suite import shipped_suite
    from sb.cli.next_steps import NextSteps
    from sb.results.folder import RunFolder
    from sb.runner.session import Settings
    from sb.verdict.load.run import read_record
    from sb.verdict.load.visits import Record, Terms

    if recheck and not resume:
        raise UsageError("--recheck needs --resume DIR, the folder of the campaign that found the faults")
    seconds, burn_seconds = _seconds("--budget", budget), _seconds("--burn-in", burn_in)
    record = read_record(RunFolder(user_path(resume))) if resume else None
    login = options.login(host_username, host_password, private_key, sudo)
    config = config_file or (None if resume else str(shipped_suite()))
    run = RunFlags(
        host_file,
        host_list,
        limit,
        login,
        config,
        overrides or (),
        no_docker,
        output_dir,
        resume,
        slurm,
        container,
    ).run(may_grow=True)
    record = record or Record(Terms(), {})
    record.enrol(list(run.plan.nodes))
    files = (
        _lasting(str(name)) if name else None
        for name in (limits, thresholds, rules, topology, waivers, history)
    )
    named = dict(zip(("limits", "thresholds", "rules", "topology", "waivers", "history"), files, strict=True))
    given = Terms(burn_seconds or 0, machine_type=machine_type, **named)
    progress = progress_display(quiet=quiet, verbose=verbose, each_job=False)
    warn_of_shared_nodes(run, progress)
    settings = Settings(concurrency, lease, probe_timeout)
    outcome = session.accept(run, record, given, settings, progress, seconds=seconds, recheck=recheck)
    if output == Format.json:
        print_json(outcome.verdict.as_json())
    else:
        _print(outcome, NextSteps("accept", run, login, container))
    raise typer.Exit(outcome.exit_code)


def _seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    spans = re.findall(_SPAN, text.lower()) if re.fullmatch(f"(?:{_SPAN})+", text.lower().strip()) else []
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in spans)
    if not seconds:
        raise UsageError(
            f"{flag}: '{text}' is not a length of time; write it with its unit, as 90s, 30m or 1h30m"
        )
    return seconds


def _lasting(given: str) -> str:
    """A file is to be found again from whichever folder the campaign is resumed in."""
    path = user_path(given)
    return str(path.absolute()) if path.exists() else given


def _print(outcome: Outcome, steps: NextSteps) -> None:
    from sb.report.exports import drain_commands
    from sb.report.terminal.console import make_console, say
    from sb.report.terminal.findings import print_verdict
    from sb.results.folder import EVIDENCE, VERDICT

    console, folder = make_console(), outcome.run.folder.path
    print_verdict(outcome.verdict, folder / VERDICT, folder)
    say(console, f"Report: {folder / 'report.html'}")
    if outcome.verdict.state == "reject":
        say(console, f"For the supplier: {folder / EVIDENCE}")
    if drains := list(drain_commands(outcome.verdict)):
        say(console, "\nTo keep Slurm's jobs off them (sb has not run these):", "bold")
        for line in drains[:_MOST_DRAINS]:
            say(console, line)
        if len(drains) > _MOST_DRAINS:
            say(console, f"...and {len(drains) - _MOST_DRAINS} more in {folder / 'drain.sh'}")
    if outcome.verdict.needs_repair:
        say(console, f"\nAfter repairs: {steps.resume('--recheck')}")
    assert outcome.record.sitting
    if undeployed := outcome.record.sitting.undeployed:
        say(console, "\n".join(steps.after_deploying(undeployed)))
    elif outcome.verdict.can_go_on or (outcome.exit_code and not outcome.verdict.needs_repair):
        say(console, f"\nTo go on: {steps.resume()}")
