"""Tell a run folder from a summary, and read either."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from sb.errors import UsageError
from sb.results.folder import CAMPAIGN, DATED, JOBS, SUMMARY
from sb.results.records import Attempt
from sb.text import natural_key
from sb.verdict.load.fleet import Fleet
from sb.verdict.load.run import read_run
from sb.verdict.load.summary import own_folder, read_summary
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.thresholds import Thresholds


def run_folder_of(path: Path) -> Path | None:
    """Return the run folder that the path is, or whose summary it is."""
    return _folder_with(JOBS, path)


def acceptance_folder(path: Path) -> Path | None:
    return _folder_with(CAMPAIGN, path)


def _folder_with(name: str, path: Path) -> Path | None:
    folder = own_folder(path)
    return folder if folder and (folder / name).is_file() else None


def find_runs(path: Path) -> list[Path]:
    """Return the run that this is, or else those that it holds."""
    if not path.is_dir():
        return [run_folder_of(path) or path]
    folders = (one for one in (path, *path.iterdir()) if one.is_dir())
    found = [one for one in folders if run_folder_of(one) or (one / SUMMARY).is_file()]
    if not found:
        raise UsageError(f"{path}: holds no run; name the folders of runs, or the folder that has them")
    return sorted(found, key=lambda one: natural_key(str(one)))


def load(path: Path, thresholds: Thresholds, checks: Sequence[Requirement] = ()) -> Fleet:
    folder, collecting = run_folder_of(path), gc.isenabled()
    gc.disable()  # A million objects that all stay would be scanned again and again.
    try:
        return read_run(folder, thresholds, checks) if folder else read_summary(path, thresholds)
    finally:
        if collecting:
            gc.enable()


def when_it_ran(path: Path, attempts: Sequence[Attempt]) -> datetime | None:
    """Return the start of the first job. A summary has no times, so its folder's name is read instead."""
    with suppress(ValueError):
        return datetime.fromisoformat(min(one.started for one in attempts)).astimezone(timezone.utc)
    with suppress(ValueError):
        return datetime.strptime((own_folder(path) or path).resolve().name, DATED).astimezone(timezone.utc)
    return None
