"""SuperBench's config schema, checked in full."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from sb.benchmarks.params import option
from sb.errors import UsageError
from sb.plan import plugins
from sb.plan.document import (
    Document,
    Key,
    Problem,
    apply_overrides,
    load_document,
    merged,
    strings,
)
from sb.plan.entries import Entry, read_entry
from sb.plan.interpolation import interpolate
from sb.plan.modes import check_env
from sb.plan.schema import convert, read_fields
from sb.plan.secrets import Mask, for_saving, secret_variables
from sb.shipped import data_folder
from sb.text import did_you_mean

DEFAULT = "default"
_ENTRIES: Key = ("superbench", "benchmarks")
_VARIABLES: Key = ("superbench", "var")


@dataclass(frozen=True)
class Monitor:
    enable: bool = False
    sample_duration: float = 0
    sample_interval: float = option(1, "Seconds between samples.", minimum=0)


@dataclass(frozen=True)
class _Top:
    version: Any
    superbench: Any


@dataclass(frozen=True)
class _Section:
    enable: list[str]
    monitor: Monitor
    var: Any
    env: dict[str, str | None]
    plugins: list[str]
    benchmarks: dict[str, Any]


@dataclass(frozen=True)
class Config:
    name: str
    entries: list[Entry]  # those that are enabled
    env: dict[str, str | None]
    monitor: Monitor
    warnings: list[str]
    saved: dict[str, Any]  # resolved, and without secrets
    secrets: list[str]

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.saved, sort_keys=False, allow_unicode=True, width=1000)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.saved, default=str).encode()).hexdigest()


def shipped_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(data_folder("configs").glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """A path, or else the name of a shipped config."""
    path = Path(name).expanduser()
    shipped = shipped_configs()
    if path.is_file() or str(path) != path.name:
        return path
    if found := shipped.get(path.name.removesuffix(".yaml")):
        return found
    nearby = [file.name for file in (*shipped.values(), *Path().glob("*.y*ml"))]
    raise UsageError(f"{name}: no such config file{_suggestion(path.name, nearby)}")


def _suggestion(name: str, candidates: Iterable[str]) -> str:
    return did_you_mean(name, candidates) or f"; the shipped ones are: {', '.join(shipped_configs())}"


def load_config(
    name: str | Path | None,
    overrides: Sequence[str] = (),
    *,
    launching: bool = True,
    may_be_empty: bool = False,
) -> Config:
    """Raises every mistake at once. Modes matter only when `launching`."""
    path = find_config(name or DEFAULT)
    document = _load_with_bases(path)
    in_files = _variables(document)
    apply_overrides(document, overrides)
    document.problems.extend(_misspelt_variables(document, in_files))
    secrets = secret_variables(document.data)  # while it still shows what comes from the environment
    interpolate(document)
    return check_config(document, path.parent, secrets, launching=launching, may_be_empty=may_be_empty)


def _load_with_bases(path: Path, extending: tuple[Path, ...] = ()) -> Document:
    """`superbench.extends` names a config that this one is merged over, as overrides are."""
    document = load_document(path, "config file")
    if not isinstance(document.data, dict):
        raise UsageError(f"{path}: not a config: it should be a map with the key 'superbench'")
    section = document.data.get("superbench")
    name = section.pop("extends", None) if isinstance(section, dict) else None
    if name is None:
        return document
    chain = (*extending, path.resolve())
    try:
        base = _find_base(name, path)
        if base.resolve() in chain:
            raise UsageError(f"{name} leads back to this file; remove one of the two keys")
    except UsageError as error:
        raise UsageError(document.describe(Problem(("superbench", "extends"), str(error)))) from None
    document.base = _load_with_bases(base, chain)
    for key, text in _named_files(document.base):
        if "${" not in text:
            document.base.assign(key, str(_beside(base.parent, text)))
    document.data = merged(document.base.data, document.data)
    document.problems[:0] = document.base.problems
    return document


def _find_base(name: object, extending: Path) -> Path:
    if not isinstance(name, str):
        raise UsageError("expected one file, or the name of a shipped config")
    beside = extending.parent / Path(name).expanduser()
    if beside.is_file() and beside.resolve() != extending.resolve():
        return beside
    # A user's h100.yaml may well extend the shipped one.
    if found := shipped_configs().get(name.removesuffix(".yaml")):
        return found
    if beside.is_file():
        return beside
    raise UsageError(f"no such config file: {beside}{_suggestion(name, shipped_configs())}")


def _misspelt_variables(document: Document, in_files: Sequence[str]) -> Iterator[Problem]:
    """`gpu: 4`, over a base that has `gpus`, would quietly change nothing."""
    files = [document]
    while files[0].base:
        files.insert(0, files[0].base)
    layers = [*map(_variables, files[:-1]), in_files, _variables(document)]
    references = [text for _, text in strings(document.data) if "${" in text]
    anchored = {name for file in files for name in _anchored_variables(file)}
    for inherited, names in pairwise(layers):
        for name in names:
            reference = re.compile(rf"\$\{{[^}}]*\b{re.escape(name)}\b")
            is_used = name in anchored or any(map(reference.search, references))
            if name not in inherited and not is_used and (hint := did_you_mean(name, inherited)):
                yield Problem((*_VARIABLES, name), f"nothing refers to it{hint}", fatal=False)


def _variables(document: Document) -> list[str]:
    section = document.data.get("superbench")
    variables = section.get("var") if isinstance(section, dict) else None
    return list(variables) if isinstance(variables, dict) else []


def _anchored_variables(document: Document) -> Iterator[str]:
    """Those that begin with `&name`. Aliases leave no trace in the data."""

    def members(node: yaml.Node | None) -> dict[str, Any]:
        return {key.value: value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}

    for name, node in members(members(members(document.root).get("superbench")).get("var")).items():
        if node.start_mark.buffer.startswith("&", node.start_mark.pointer):
            yield name


def check_config(
    document: Document,
    folder: Path,
    secrets: Mapping[str, str] | None = None,
    *,
    launching: bool = True,
    may_be_empty: bool = False,
) -> Config:
    _anchor_paths(document, folder)
    problems = document.problems
    top = read_fields([_Top], document.data, (), problems)
    if "superbench" not in top:
        hint = did_you_mean("superbench", document.data).replace("did you mean", "is it misspelt as")
        problems.append(Problem(("superbench",), f"missing; everything goes under this key{hint}"))
    section = read_fields([_Section], top.get("superbench"), ("superbench",), problems)
    problems.extend(check_env(section.get("env", {}), ("superbench", "env")))
    _load_plugins(document, problems)

    specs: dict[str, Any] = section.get("benchmarks", {})
    enabled = _enabled(section.get("enable", ()), specs, problems)
    entries = [read_entry(key, spec, (*_ENTRIES, key), problems, launching) for key, spec in specs.items()]
    if not enabled and not may_be_empty and "superbench" in top:
        problems.append(_nothing_enabled(section.get("enable", ()), specs))
    # A mistake in an entry that is off harms nobody today; nor does one in `var`, which is only copied from.
    dormant = [_VARIABLES, *((*_ENTRIES, key) for key in specs if key not in enabled)]
    problems = [
        replace(problem, fatal=False) if any(problem.key[: len(key)] == key for key in dormant) else problem
        for problem in _first_for_each_key(problems)
    ]

    secrets = {**secret_variables(document.data), **(secrets or {})}
    mask = Mask(secrets)
    errors = [mask(document.describe(problem)) for problem in problems if problem.fatal]
    warnings = [*plugins.load_installed(), *(mask(document.describe(p)) for p in problems if not p.fatal)]
    if errors:
        raise UsageError(*errors, warnings=warnings)
    return Config(
        document.name,
        [entry for entry in entries if entry.key in enabled],
        section.get("env", {}),
        section.get("monitor", Monitor()),
        warnings,
        for_saving(document.data, secrets),
        list(secrets),
    )


def _enabled(listed: Sequence[str], specs: dict[str, Any], problems: list[Problem]) -> set[str]:
    if not listed:
        flags = {
            key: spec.get("enable") if isinstance(spec, dict) else bool(spec) for key, spec in specs.items()
        }
        # A flag that cannot be read counts as on, so that it is an error and not a skipped benchmark.
        return {key for key, flag in flags.items() if flag is not None and convert(flag, bool, (), [])}
    for index, name in enumerate(listed):
        if name not in specs and name != "none":
            hint = "; write several as [a, b]" if "," in name else did_you_mean(name, specs)
            problems.append(
                Problem(("superbench", "enable", index), f"'{name}' is no entry of benchmarks{hint}")
            )
    return specs.keys() & set(listed)


def _nothing_enabled(listed: Sequence[str], specs: dict[str, Any]) -> Problem:
    if not specs:
        return Problem(_ENTRIES, "has no entries, so nothing would run")
    if listed:
        return Problem(("superbench", "enable"), f"enables nothing; the entries are: {', '.join(specs)}")
    fix = "add 'enable: true' to an entry, or list entries in superbench.enable"
    return Problem(_ENTRIES, f"enables nothing, since an entry without 'enable' is off; {fix}")


def _anchor_paths(document: Document, folder: Path) -> None:
    """Files that a config names lie beside it, or else in the current folder. Saved, they stay findable."""
    for key, text in _named_files(document):
        path = _beside(folder, text)
        document.assign(key, str(path))
        if not path.is_file():
            document.problems.append(Problem(key, f"no such file: {path}"))


def _named_files(document: Document) -> list[tuple[Key, str]]:
    of_patterns = (("pattern", "ibstat"), ("pattern", "ibnetdiscover"))
    found = strings(document.data)
    return [
        (key, text) for key, text in found if key[:2] == ("superbench", "plugins") or key[-2:] in of_patterns
    ]


def _beside(folder: Path, name: str) -> Path:
    path = Path(name).expanduser()
    return (path if path.exists() and not (folder / path).exists() else folder / path).absolute()


def _load_plugins(document: Document, problems: list[Problem]) -> None:
    plugins.load_installed()
    for key, path in strings(document.data):
        if key[:2] == ("superbench", "plugins"):
            try:
                plugins.load_file(Path(path))
            except UsageError as error:
                problems.append(Problem(key, str(error)))


def _first_for_each_key(problems: list[Problem]) -> list[Problem]:
    """A value that was wrong is then also missing; saying so would not help."""
    first: dict[tuple[Key, bool], Problem] = {}
    for problem in problems:
        first.setdefault((problem.key, problem.fatal), problem)
    return list(first.values())
