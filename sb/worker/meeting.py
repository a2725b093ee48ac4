"""A barrier that carries values. A worker holds one for its ranks, the runner one for a group's nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Meeting:
    """Both methods return everyone's values once nobody is left to wait for, and None until then."""

    def __init__(self, members: Iterable[int]) -> None:
        self._members = list(members)
        self.present = set(self._members)
        self._arrived: dict[int, Any] = {}

    def arrive(self, member: int, value: Any) -> list[Any] | None:
        self._arrived[member] = value
        return self._conclude()

    def leave(self, member: int) -> list[Any] | None:
        """A member that has ended keeps nobody waiting."""
        self.present.discard(member)
        self._arrived.pop(member, None)
        return self._conclude()

    def _conclude(self) -> list[Any] | None:
        if not self._arrived or len(self._arrived) < len(self.present):
            return None
        arrived, self._arrived = self._arrived, {}
        return [arrived.get(member) for member in self._members]
