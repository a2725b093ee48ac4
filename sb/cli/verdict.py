"""`sb result verdict`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sb.cli import options
from sb.cli.output import print_json


def verdict(
    data: Annotated[
        Path, Option("--data-file", "-d", metavar="RESULTS", help="A run folder, or a results-summary.jsonl.")
    ],
    limits: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="A machine type, or your own floors.  [default: by the nodes' GPUs]"
        ),
    ] = None,
    history: Annotated[
        Path | None, Option(metavar="DIR", help="A folder of earlier runs of these nodes.")
    ] = None,
    thresholds: Annotated[
        Path | None, Option(metavar="FILE", help="A site's thresholds, merged over the shipped ones.")
    ] = None,
    output_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write verdict.json.  [default: beside the results]")
    ] = None,
    output: options.Output = None,
    _: options.Ignored = False,
) -> None:
    """Say which nodes are bad and why, with no rules or baseline to write.

    Exits 0 if all are accepted, warnings included; 1 if one is rejected; and 3 if one is incomplete.
    """
    from sb.analysis.verdict.judge import judge, read_fleet, read_history
    from sb.analysis.verdict.settings import load_limits, load_thresholds
    from sb.errors import collecting
    from sb.results.folder import VERDICT, RunFolder

    with collecting() as attempt:
        settings, floors = attempt(lambda: load_thresholds(thresholds)), attempt(lambda: load_limits(limits))
    data = data.expanduser()
    past = read_history(history.expanduser(), data, settings) if history else []
    judged = judge(read_fleet(data, settings), settings, floors, past)
    folder = RunFolder((output_dir or (data if data.is_dir() else data.parent)).expanduser())
    written = judged.as_json()
    folder.write_json(VERDICT, written)
    if output == options.Format.json:
        print_json(written)
    else:
        from sb.report.findings import print_verdict

        print_verdict(judged, folder.path / VERDICT)
    raise typer.Exit(judged.exit_code)
