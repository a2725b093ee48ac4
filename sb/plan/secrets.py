"""Keeps secrets out of everything that sb writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from sb.plan.document import strings

MASK = "***"
_SECRET_NAME = re.compile(
    r"PASSWORD|PASSWD|PASSPHRASE|SECRET|(^|_)(TOKEN|PASS|CREDENTIALS?|(API)?KEY)($|_)", re.IGNORECASE
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([A-Z][A-Z0-9_]*)=(?:'([^']*)'|"([^"$]*)"|([^\s'";&|$]+))""")
# Masking a short value wherever it occurs would wreck the text, and so give the value away.
_SHORTEST = 6


def secret_variables(tree: Any) -> dict[str, str]:
    """The values of variables whose names mark them as secret, each with its name.

    They may stand in an `env` map, be assigned in shell text, or come from the environment.
    """
    found: list[tuple[str, str]] = []
    for key, text in strings(tree):
        found += [(str(key[-1]), text)] if key[-2:-1] == ("env",) else []
        found += [(name, "".join(quoted)) for name, *quoted in _ASSIGNMENT.findall(text)]
        found += [(name, os.environ.get(name, "")) for name in re.findall(r"\$\{oc\.env:\s*(\w+)", text)]
    return {
        value: name
        for name, value in found
        if _SECRET_NAME.search(name)
        and len(value) >= _SHORTEST
        and not re.fullmatch(r"\d+|/.*|.*\$\{.*", value)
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
