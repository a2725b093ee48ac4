"""Which nodes run together. A pattern yields rounds; the groups of a round run at the same time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

Group = tuple[str, ...]
Round = list[Group]


def batches(nodes: Sequence[str], size: int) -> Round:
    """Consecutive groups of `size`. Nodes that are left over sit out."""
    return [tuple(nodes[start : start + size]) for start in range(0, len(nodes) - size + 1, size)]


def pair_wise(nodes: Sequence[str]) -> Iterator[Round]:
    """Every pair once, by the circle method, in SuperBench's order."""
    seats: list[str | None] = [*nodes, *[None] * (len(nodes) % 2)]
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(left, right) for left, right in facing if left is not None and right is not None]
        seats = [seats[0], *seats[2:], seats[1]]


def by_distance(
    nodes: Sequence[str], distance: Callable[[str, str], int | None], wanted: range
) -> Iterator[Round]:
    """A round for each distance: every node takes the first later one that is free and just that far."""
    for cables in wanted:
        free, pairs = list(nodes), []
        while free:
            node = free.pop(0)
            partner = next((other for other in free if distance(node, other) == cables), None)
            if partner is not None:
                free.remove(partner)
                pairs.append((node, partner))
        if pairs:
            yield list(pairs)
