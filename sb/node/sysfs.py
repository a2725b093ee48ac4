"""Reading /sys and /proc, where any file may be absent or refuse to be read."""

from __future__ import annotations

from pathlib import Path


def read(path: Path) -> str:
    """The file's text, or nothing."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
