"""A YAML file as plain data, with its overrides and interpolations applied, that knows where each key is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sb.errors import UsageError
from sb.text import read_text

Key = tuple[str | int, ...]

_MOST_VALUES = 200_000
_YAML = "tag:yaml.org,2002:"
_VERBATIM_MAPS = ("env", "mca")  # their values are text for other programs: 010 is not 8, nor `no` false
_FOR_THE_SHELL = "for a shell variable write $NAME, or escape it as \\${NAME}"


@dataclass(frozen=True)
class Problem:
    key: Key
    message: str
    fatal: bool = True


@dataclass
class Document:
    name: str
    data: Any
    problems: list[Problem] = field(default_factory=list)
    root: yaml.Node | None = None
    overridden: list[Key] = field(default_factory=list)
    base: Document | None = None  # the one that this extends

    def describe(self, problem: Problem) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem.key)
        return ": ".join(filter(None, [self._origin(problem.key), key.lstrip("."), problem.message]))

    def assign(self, key: Key, value: Any) -> None:
        _assign(self.data, key, value)

    def _origin(self, key: Key) -> str:
        if any(key[: len(given)] == given for given in self.overridden):
            return "-C"
        depth, place = self._deepest(key)
        return (
            "-C" if depth < len(key) and any(given[: len(key)] == key for given in self.overridden) else place
        )

    def _deepest(self, key: Key) -> tuple[int, str]:
        """How many parts of the key a file has, and where the last of them is."""
        node, depth, place = self.root, 0, self.name
        for part in key:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if pair[0].value == str(part)]
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                found = [(item, item) for item in node.value[part : part + 1]]
            else:
                found = []
            if not found:
                break
            node, depth, place = found[-1][1], depth + 1, f"{self.name}:{found[-1][0].start_mark.line + 1}"
        inherited = self.base._deepest(key) if self.base else (0, "")
        return inherited if inherited[0] > depth else (depth, place)


def load_document(path: Path, what: str) -> Document:
    text = read_text(path, what)
    try:
        roots = [root for root in yaml.compose_all(text, _Loader) if root.tag != f"{_YAML}null"]
        if len(roots) != 1:
            state = "holds several YAML documents; remove the '---' between them" if roots else "is empty"
            raise UsageError(f"{path}: the {what} {state}")
        problems = _prepare(roots[0], str(path))
        return Document(str(path), _Loader("").construct_document(roots[0]), problems, roots[0])
    except yaml.YAMLError as error:
        raise UsageError(_explain(error, path, text)) from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply, or an alias refers to itself") from None


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        # YAML refuses control characters even in comments, where pasted text often has them.
        super().__init__(re.sub("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", " ", text))

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again; PyYAML does not
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, IndexError):  # as for `!!int x`, or `0x_`
            raise yaml.MarkedYAMLError(None, None, "the value is not of its type", node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key must be plain text", key.start_mark)
            mapping[key.value] = self.construct_object(value, deep)  # as text: the keys `n` and `on` stay so
        return mapping


for _kind in ("timestamp", "value"):
    _Loader.add_constructor(_YAML + _kind, lambda loader, node: node.value)


def _prepare(root: yaml.Node, name: str) -> list[Problem]:
    """Bounds the aliases' expansion, keeps verbatim values as written, and finds repeated keys."""
    problems = []
    sizes: dict[int, int] = {}

    def size(node: yaml.Node, key: Key) -> int:
        if id(node) not in sizes:
            children: list[tuple[str | int, yaml.Node]] = []
            if isinstance(node, yaml.SequenceNode):
                children = list(enumerate(node.value))
            elif isinstance(node, yaml.MappingNode):
                children = [(str(part.value), value) for part, value in node.value]
            seen = set()
            for part, child in children:
                if part in seen and part != "<<":
                    problems.append(Problem((*key, part), "given twice; only this one counts", fatal=False))
                seen.add(part)
                if part in _VERBATIM_MAPS:
                    _keep_verbatim(child)
            sizes[id(node)] = 1 + sum(size(child, (*key, part)) for part, child in children)
        return sizes[id(node)]

    if size(root, ()) > _MOST_VALUES:
        raise UsageError(f"{name}: with its aliases expanded it has over {_MOST_VALUES:,} values")
    return problems


def _keep_verbatim(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    for index, (key, value) in enumerate(node.value):
        if key.value == "<<":
            for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                _keep_verbatim(merged)
        elif isinstance(value, yaml.ScalarNode) and value.tag != f"{_YAML}null":
            node.value[index] = (
                key,
                yaml.ScalarNode(f"{_YAML}str", value.value, value.start_mark, value.end_mark),
            )


def _explain(error: yaml.YAMLError, path: Path, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path}: not valid YAML: {str(error).splitlines()[0]}"
    line = [*text.split("\n"), ""][error.problem_mark.line]
    problem = error.problem or ""
    if "undefined alias" in problem:
        fix = "define it earlier in the file with &name, or correct its spelling"
    elif "\t" in line:
        fix = "use spaces, not tabs"
    elif "plain text" in problem:
        fix = "fill in the {placeholder}, or quote a value that starts with '{'"
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        fix = "replace the curly quotes with straight ones"
    elif "escape character" in problem:
        fix = "put text with backslashes in single quotes"
    else:
        fix = "check the indentation, and quote values that hold ': ' or start with a symbol"
    return f"{path}:{error.problem_mark.line + 1}: not valid YAML: {problem}; {fix}"


def apply_overrides(document: Document, overrides: Sequence[str]) -> None:
    """`a.b=value` words: maps merge, lists are replaced, and missing keys are created."""
    for override in overrides:
        dotted, _, text = override.partition("=")
        key: Key = tuple(re.sub(r"\[(\d+)\]", r".\1", dotted.strip()).split("."))
        try:
            value = yaml.load(text, _Loader)
            if len(key) > 1 and key[-2] in _VERBATIM_MAPS and not isinstance(value, str | None):
                value = text
            key = _assign(document.data, key, value)
        except (yaml.YAMLError, LookupError) as error:
            why = f"its value is not valid YAML; quote it: {dotted}=\"'...'\""
            raise UsageError(
                f"-C {dotted}: {error.args[0] if isinstance(error, LookupError) else why}"
            ) from None
        document.overridden.append(key)


def _assign(tree: Any, key: Key, value: Any) -> Key:
    """Copies what it changes, since aliases share data. Returns the key with its indices as numbers."""
    part, rest = key[0], key[1:]
    if part == "":
        raise LookupError("write it as dotted.key=value")
    if isinstance(tree, list):
        if not str(part).isdigit() or int(part) >= len(tree):
            raise LookupError(f"'{part}' is no index into a list of {len(tree)}; they start at 0")
        part = int(part)
        current = tree[part]
    else:
        current = tree.get(part)
    if rest:
        tree[part] = current.copy() if isinstance(current, dict | list) else {}
        return (part, *_assign(tree[part], rest, value))
    tree[part] = merged(current, value)
    return (part,)


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return {**old, **{name: merged(old.get(name), value) for name, value in new.items()}}
    return new


def interpolate(document: Document) -> None:
    """Resolve each `${...}` on its own, so that one mistake does not hide the next."""
    pending = [(key, text) for key, text in strings(document.data) if "${" in text]
    if not pending:
        return
    for key, text in list(pending):
        try:
            OmegaConf.create([text])
        except OmegaConfBaseException:
            pending.remove((key, text))
            _unresolved(document, key, f"is not a valid ${{...}} reference; {_FOR_THE_SHELL}")
    tree = OmegaConf.create(document.data, flags={"allow_objects": True})
    for key, _ in pending:
        try:
            value: Any = tree
            for part in key:
                value = value[part]
            plain = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            unset = re.search(r"Environment variable '(\w+)' not found", str(error))
            why = f"cannot be resolved ({str(error).splitlines()[0]}); {_FOR_THE_SHELL}"
            _unresolved(
                document, key, f"needs the environment variable {unset[1]}; export it" if unset else why
            )
        else:
            document.assign(key, plain)


def _unresolved(document: Document, key: Key, why: str) -> None:
    document.problems.append(Problem(key, why))
    document.assign(key, None)


def strings(tree: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    if isinstance(tree, str):
        yield key, tree
    elif isinstance(tree, dict | list):
        for part, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from strings(child, (*key, part))
