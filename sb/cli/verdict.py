"""`sb result verdict`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sb.cli import options
from sb.cli.output import print_json, writing

if TYPE_CHECKING:
    from sb.analysis.verdict.fleet import Fleet
    from sb.analysis.verdict.judge import Verdict
    from sb.analysis.verdict.settings import Thresholds


def verdict(
    data: options.Results,
    limits: options.Limits = None,
    history: options.History = None,
    thresholds: options.Thresholds = None,
    output_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write verdict.json.  [default: beside the results]")
    ] = None,
    output: options.Output = None,
    _: options.Ignored = False,
) -> None:
    """Say which nodes are bad and why, with no rules or baseline to write.

    Exits 0 if all are accepted, warnings included; 1 if one is rejected; and 3 if one is incomplete.
    """
    from sb.results.folder import VERDICT, RunFolder

    data = data.expanduser()
    judged = judge_results(data, limits, history, thresholds)[1]
    folder = RunFolder(beside(data, output_dir))
    written = judged.as_json()
    with writing(VERDICT, folder.path):
        campaign = _campaign_folder(data)
        if not (campaign and campaign.samefile(folder.path)):  # A campaign's own says more.
            folder.write_json(VERDICT, written)
    if output == options.Format.json:
        print_json(written)
    else:
        from sb.report.findings import print_verdict

        print_verdict(judged, folder.path / VERDICT)
    raise typer.Exit(judged.exit_code)


def judge_results(
    data: Path, limits: str | None, history: Path | None, thresholds: Path | None
) -> tuple[Fleet, Verdict, Thresholds]:
    from sb.analysis.verdict.judge import judge, read_fleet, read_history
    from sb.analysis.verdict.settings import load_limits, load_thresholds
    from sb.errors import UsageError, collecting

    with collecting() as attempt:
        settings, floors = attempt(lambda: load_thresholds(thresholds)), attempt(lambda: load_limits(limits))
    if folder := _campaign_folder(data):
        from sb.accept.outcome import stored_outcome

        if limits or history or thresholds:
            fix = "judge it anew with 'sb accept --resume DIR --limits ... --thresholds ...'"
            raise UsageError(f"{folder}: 'sb accept' reached this verdict, and confirmed it by tests; {fix}")
        return *stored_outcome(folder, settings), settings
    past = read_history(history.expanduser(), data, settings) if history else []
    fleet = read_fleet(data, settings)
    return fleet, judge(fleet, settings, floors, past), settings


def _campaign_folder(data: Path) -> Path | None:
    from sb.results.folder import CAMPAIGN, SUMMARY

    folder = data.parent if data.name == SUMMARY else data
    return folder if (folder / CAMPAIGN).is_file() else None


def beside(data: Path, output_dir: Path | None) -> Path:
    """The folder to write to."""
    return (output_dir or (data if data.is_dir() else data.parent)).expanduser()
