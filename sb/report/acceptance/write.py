"""Writes the report in one of its formats."""

from __future__ import annotations

from pathlib import Path

from sb.report.acceptance.page import as_html
from sb.report.acceptance.subject import Subject
from sb.report.acceptance.tables import as_csv, as_markdown, write_xlsx
from sb.results.folder import RunFolder

_TEXTS = {"html": as_html, "md": as_markdown, "csv": as_csv}


def write_report(subject: Subject, folder: Path, form: str = "html") -> Path:
    path = folder / f"report.{form}"
    if form == "xlsx":
        write_xlsx(subject, path)
    else:
        text = _TEXTS[form](subject)
        with RunFolder(folder).replacing(path.name) as handle:
            handle.write(text)
    return path
