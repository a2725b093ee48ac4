"""Turns JSON data back into the dataclasses that it was made from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

Kind = TypeVar("Kind")


def from_json(kind: type[Kind], data: Any) -> Kind:
    """Raises TypeError or KeyError for other data. Fields that a later version added are passed over."""
    loaded: Kind = _loader(kind)(data)  # type: ignore[arg-type]
    return loaded


@cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    arguments = get_args(kind)
    if is_dataclass(kind):
        fields = {name: _loader(hint) for name, hint in get_type_hints(kind).items()}
        return lambda data: kind(
            **{name: load(data[name]) for name, load in fields.items() if name in _a(dict, data)}
        )  # type: ignore[operator]
    if get_origin(kind) is list:
        item = _loader(arguments[0])
        return lambda data: [item(each) for each in _a(list, data)]
    if get_origin(kind) is dict:
        item = _loader(arguments[1])
        return lambda data: {name: item(each) for name, each in _a(dict, data).items()}
    if type(None) in arguments:
        present = _loader(arguments[0]) if len(arguments) == 2 else partial(_a, (int, *arguments))
        return lambda data: None if data is None else present(data)
    if get_origin(kind) is Literal:
        return dict(zip(arguments, arguments)).__getitem__
    return partial(_a, (int, float) if kind is float else kind)


def _a(kind: Any, data: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"{str(data)[:40]!r} is of the wrong type")
    return data
