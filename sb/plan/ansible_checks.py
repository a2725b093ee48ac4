"""Refuses an inventory that Ansible would misread, or try to expand without end."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from sb.errors import UsageError
from sb.plan.bounds import INVENTORY, MOST_HOSTS
from sb.plan.hosts import expand, too_many_hosts
from sb.plan.yaml_text import check_aliases

VARIABLE_FOLDERS = ("group_vars", "host_vars")

_RANGE = r"\[(?:\d*:\d+|[a-z]:[a-z]|[A-Z]:[A-Z])(?::[1-9]\d*)?\]"
# A host begins a line, or is a key within braces.
_WITH_RANGES = re.compile(rf"""(?:^|(?<!\{{)[{{,])[ \t"']*([\w.-]*(?:{_RANGE}[\w.-]*)+)""", re.MULTILINE)
_DASHED = re.compile(r"^[ \t]*[\w.-]+\[(\d+)-(\d+)\]", re.MULTILINE)


def check_inventory(path: Path, text: str | None) -> None:
    """`text` is the file's; a folder has none. What a script prints is its author's affair."""
    sources = dict(_files_in(path)) if text is None else {path: text}
    for folder in VARIABLE_FOLDERS if text is not None else ():
        sources |= _files_in(path.parent / folder)
    names: set[str] = set()
    for file, content in sources.items():
        if content.startswith("#!"):
            continue
        check_aliases(content, str(file), INVENTORY)
        if file == path or (text is None and set(file.relative_to(path).parts).isdisjoint(VARIABLE_FOLDERS)):
            _check_ranges(re.sub("#.*", "", content), file, names)


def _files_in(folder: Path) -> Iterator[tuple[Path, str]]:
    for file in sorted(folder.rglob("*")):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts):
            with file.open(encoding="utf-8", errors="replace") as handle:
                yield file, handle.read(INVENTORY.file_bytes)


def _check_ranges(text: str, file: Path, names: set[str]) -> None:
    """Adds the hosts that its ranges stand for to `names`."""

    def where(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.end()) + 1
        return f"{file}:{line}"

    if dashed := _DASHED.search(text):
        fix = f"write the range as [{dashed[1]}:{dashed[2]}]"
        raise UsageError(f"{where(dashed)}: in an Ansible inventory, {fix}")
    for pattern, match in {match[1]: match for match in _WITH_RANGES.finditer(text)}.items():
        names.update(expand(pattern.replace("[:", "[0:"), where(match)))
        if len(names) > MOST_HOSTS:
            raise too_many_hosts(where(match))
