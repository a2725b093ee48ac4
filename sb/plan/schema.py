"""Check plain data against type annotations, and collect every mistake."""

from __future__ import annotations

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from sb.benchmarks.definition.params import Bytes, aliases_of, option_of
from sb.plan.document import Key, Problem
from sb.text import as_truth, bytes_in, did_you_mean

INVALID: Any = object()

_THOUSANDS = re.compile(r",0\d\d")  # 1,024 is one number, and not 1 and 24.
_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Bytes: "a size such as 4096, 64K or 8G",
}


hints = cache(get_type_hints)


def describe_type(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        *most, last = map(str, arguments)
        return f"{', '.join(most)} or {last}" if most else last
    if origin in (Union, UnionType):
        return " or ".join(describe_type(option) for option in arguments if option is not NoneType)
    if is_list(kind):
        return f"a list of: {describe_type(arguments[0])}" if arguments else "a list"
    return _NAMES.get(kind, "a map of keys and values")


def is_list(kind: Any) -> bool:
    return (get_origin(kind) or kind) in (list, tuple, Sequence)


def read_fields(
    kinds: Sequence[type], data: Any, key: Key, problems: list[Problem], *, unknown: str | None = None
) -> dict[str, Any]:
    """Return the valid values that `data` gives for these dataclasses' fields; null stands for the default.

    A key that none has is a warning, unless `unknown` says what it should have been.
    """
    if not isinstance(data, Mapping):
        if data is not None:
            problems.append(Problem(key, f"expected a map of keys and values, got {_shown(data)}"))
        return {}
    known = {name: hint for kind in kinds for name, hint in hints(kind).items()}
    specs = [spec for kind in kinds if dataclasses.is_dataclass(kind) for spec in dataclasses.fields(kind)]
    minimums = {spec.name: option_of(spec).minimum for spec in specs}
    aliases = aliases_of(*kinds)
    values: dict[str, Any] = {}
    for written, given in data.items():
        name: str = aliases.get(written) or written
        if name not in known:
            what = f"not a {unknown}" if unknown else "unknown key, ignored"
            hint = _as_choice(name, known) or did_you_mean(name, [*known, *aliases])
            hint = hint or (f"; known: {', '.join(known)}" if unknown else "")
            problems.append(Problem((*key, name), what + hint, fatal=unknown is not None))
        elif given is not None:
            value = convert(given, known[name], (*key, written), problems)
            if value is INVALID:
                continue
            if complaint := _too_small(value, minimums.get(name)):
                problems.append(Problem((*key, written), complaint))
            elif values.setdefault(name, value) != value:
                other = next(other for other in data if aliases.get(other, other) == name)
                problems.append(Problem((*key, written), f"another name for {other}; give only one of them"))
    return values


def _too_small(value: Any, minimum: float | None) -> str:
    for number in value if isinstance(value, tuple) else [value]:
        if minimum is not None and isinstance(number, int | float) and number < minimum:
            return f"must be at least {minimum}, not {number}"
    return ""


def _as_choice(name: str, known: Mapping[str, Any]) -> str:
    """Return a hint for a key such as `dtoh: true`, which was meant as `mem_type: [dtoh]`."""
    for field, kind in known.items():
        item = get_args(kind)[0] if is_list(kind) and get_args(kind) else kind
        if get_origin(item) is Literal and name in get_args(item):
            return f"; write {field}: {f'[{name}]' if is_list(kind) else name}"
    return ""


def convert(value: Any, kind: Any, key: Key, problems: list[Problem]) -> Any:
    """Return `value` as that type, or INVALID. A faulty field of a dataclass falls back to its default."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in arguments):
        return value
    if origin in (Union, UnionType):
        options = [option for option in arguments if option is not NoneType]
        if len(options) == 1:
            if is_list(options[0]) and value == "None":  # A flag says null in this way.
                return None
            return convert(value, options[0], key, problems)
        attempts = (convert(value, option, key, []) for option in options)
        result = next((attempt for attempt in attempts if attempt is not INVALID), INVALID)
    elif is_list(kind):
        return _list(value, arguments[0] if arguments else Any, key, problems)
    elif (origin or kind) in (dict, Mapping) and isinstance(value, Mapping):
        item = arguments[1] if arguments else Any
        items = {name: convert(given, item, (*key, name), problems) for name, given in value.items()}
        return {name: given for name, given in items.items() if given is not INVALID}
    elif is_typeddict(kind) and isinstance(value, Mapping):
        return read_fields([kind], value, key, problems, unknown="known key")
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return kind(**read_fields([kind], value, key, problems))
    else:
        result = _scalar(value[0] if isinstance(value, list) and len(value) == 1 else value, kind)
    if result is INVALID:
        hint = (
            did_you_mean(value, map(str, arguments)) if origin is Literal and isinstance(value, str) else ""
        )
        problems.append(Problem(key, f"expected {describe_type(kind)}, got {_shown(value)}{hint}"))
    return result


def _list(value: Any, item: Any, key: Key, problems: list[Problem]) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = shlex.split(value)  # As in SuperBench, "a b" is two values.
    if not isinstance(value, list):
        value = [value]
    if item in (int, float, Bytes) or get_origin(item) is Literal:
        value = [piece for given in value for piece in _between_commas(given)]
    items = [convert(given, item, (*key, index), problems) for index, given in enumerate(value)]
    return INVALID if any(given is INVALID for given in items) else tuple(items)


def _between_commas(value: Any) -> list[Any]:
    if not isinstance(value, str) or "," not in value or _THOUSANDS.search(value):
        return [value]
    return value.removesuffix(",").split(",")  # "1, 2" arrives as "1," and "2".


def _scalar(value: Any, kind: Any) -> Any:
    if not isinstance(value, str | int | float):
        return INVALID
    text = str(value).strip()
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if str(choice) == text), INVALID)
    if kind is bool:
        return INVALID if (truth := as_truth(text)) is None else truth
    if kind is str:
        return text.lower() if isinstance(value, bool) else str(value)
    if kind is Bytes and (size := bytes_in(text)) is not None:
        return size
    if kind in (int, Bytes):
        with suppress(ValueError):
            return int(text)
    if kind in (int, Bytes, float):
        with suppress(ValueError):
            number = float(text)  # YAML 1.1 reads 1e-5 as text.
            if math.isfinite(number) and (kind is float or number.is_integer()):
                return number if kind is float else int(number)
    return INVALID


def _shown(value: Any) -> str:
    if isinstance(value, Mapping) and list(value.values()) == [None]:
        return f"the unfilled placeholder {{{next(iter(value))}}}"
    if isinstance(value, Mapping | list):
        return "a map" if isinstance(value, Mapping) else "a list"
    return "nothing" if value is None else repr(value)[:60]
