"""What commands print."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sb.cli.options import Format

if TYPE_CHECKING:
    from sb.results.folder import RunFolder
    from sb.results.records import Attempt
    from sb.runner.progress import Progress


def wants_json(chosen: Format | None) -> bool:
    """For the commands whose output SuperBench's users parse: JSON unless a person is looking."""
    return chosen == Format.json or (chosen is None and not sys.stdout.isatty())


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))


def progress_display(*, quiet: bool = False, verbose: bool = False, each_job: bool = True) -> Progress:
    from sb.report.terminal import make_console
    from sb.runner.progress import LiveProgress, PlainProgress, Progress

    console = make_console(stderr=True)
    if quiet:
        return Progress()
    if console.is_interactive and not verbose:
        return LiveProgress(console)
    return PlainProgress(console, each_job=each_job or verbose)


def print_run(folder: RunFolder, attempts: Sequence[Attempt], chosen: Format | None) -> None:
    from sb.analysis.support import Cases, matrices
    from sb.report.findings import print_findings
    from sb.report.overview import overview
    from sb.report.support import print_support
    from sb.report.terminal import make_console, print_overview, print_totals
    from sb.results.folder import FINDINGS

    cases = Cases()
    summary, findings = overview(attempts, cases.noting(folder.results(attempts))), folder.findings()
    support = matrices(cases, {"": {node for attempt in attempts for node in attempt.nodes}})
    if chosen == Format.json:
        found = {node: list(map(asdict, of_node)) for node, of_node in findings.items()}
        not_run = [asdict(reason) for matrix in support for reason in matrix.reasons(exact=True)]
        print_json({"output_dir": folder.path, **asdict(summary), "findings": found, "not_run": not_run})
        return
    console = make_console()
    print_overview(console, summary, folder.path)
    print_support(console, support)
    print_findings(console, findings, folder.path / FINDINGS)
    print_totals(console, summary, folder.path)
