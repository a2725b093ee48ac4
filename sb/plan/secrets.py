"""Keeps secrets out of everything that sb writes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from sb.plan.document import strings

MASK = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASS|PASSWD|PASSWORD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)($|_)",
    re.IGNORECASE,
)
# Masking a short value wherever it occurs would wreck the text, and so give the value away.
_SHORTEST = 6


def secret_variables(tree: Any) -> dict[str, str]:
    """The values in a config's `env` maps whose names mark them as secret, each with its name."""
    return {
        text: str(key[-1])
        for key, text in strings(tree)
        if key[-2:-1] == ("env",) and _SECRET_NAME.search(str(key[-1])) and len(text) >= _SHORTEST
    }


def for_saving(tree: Any, secrets: dict[str, str]) -> Any:
    """A resolved config that loads as itself, given its secrets in the environment."""
    if isinstance(tree, dict):
        return {name: for_saving(value, secrets) for name, value in tree.items()}
    if isinstance(tree, list):
        return [for_saving(value, secrets) for value in tree]
    if not isinstance(tree, str):
        return tree
    references = {secret: f"${{oc.env:{name}}}" for secret, name in secrets.items()} | {"${": "\\${"}
    either = "|".join(map(re.escape, sorted(references, key=len, reverse=True)))
    # Backslashes escape only when they come just before a reference.
    return re.sub(rf"(\\*)({either})", lambda match: match[1] * 2 + references[match[2]], tree)


class Mask:
    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self._secrets = sorted({s for s in secrets if s and len(s) >= _SHORTEST}, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        """Text, or JSON data, with each secret replaced."""
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, MASK)
        elif self._secrets and isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        elif self._secrets and isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value
