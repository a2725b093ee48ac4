"""Cut a fleet into groups of each size, made of neighbours so that they cross as few leaves as possible."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from sb.accept.stages.slow_groups import by_leaf
from sb.accept.state import Campaign
from sb.accept.suite import Check
from sb.benchmarks.distributed.patterns import Group
from sb.verdict.speeds.group_runs import is_nearly_all

_SMALLEST = 4  # Pairs have a check of their own, so only a fleet without two such groups runs in pairs.


def groups_by_size(
    campaign: Campaign, check: Check, sets: Sequence[Group]
) -> Iterator[tuple[str, list[Group]]]:
    """Yield the groups of each batch, with its purpose. `sets` has the nodes that may run together."""
    leaves = {members: by_leaf(campaign, members) for members in sets}
    ordered = [tuple(chain.from_iterable(one)) for one in leaves.values()]

    def new(groups: Iterable[Group], members: Group) -> list[Group]:
        """Return the groups whose size is new to some member."""
        done = {(node, len(one.nodes)) for one in campaign.ended(check) for node in one.nodes}
        pieces = (one for one in groups if len(one) > 1 and not is_nearly_all(len(one), len(members)))
        return [one for one in pieces if any((node, len(one)) not in done for node in one)]

    yield "within each leaf", [one for members in sets for one in new(leaves[members], members)]
    for size in (2**power for power in range(1, max(map(len, sets), default=0).bit_length())):
        large_enough = (members for members in ordered if size >= _first_size(members))
        yield (
            f"in groups of {size}",
            [one for members in large_enough for one in new(_cut(members, size), members)],
        )
    for turn in (1, 2):  # Three nodes need both, so that each pair has met.
        lacking = (members for members in ordered if not _have_peers(campaign, check, members))
        yield "with the remaining nodes", [one for members in lacking for one in _shifted(members, turn)]


def _first_size(members: Group) -> int:
    return _SMALLEST if len(members) >= 2 * _SMALLEST else 2


def _cut(members: Group, size: int) -> list[Group]:
    return [members[at : at + size] for at in range(0, len(members), size)]


def _have_peers(campaign: Campaign, check: Check, members: Group) -> bool:
    """Tell whether each node has been in a group that can be compared with one of that size without it."""
    own = set(members)
    groups = {frozenset(one.nodes) for one in campaign.ended(check) if one.nodes[1:] and one.nodes[0] in own}
    sizes, times = Counter(map(len, groups)), Counter((node, len(one)) for one in groups for node in one)
    compared = {node for (node, size), count in times.items() if count < sizes[size]}
    return len(members) <= 2 or compared.issuperset(members)


def _shifted(members: Group, turn: int) -> list[Group]:
    """Return whole groups that leave out other nodes than the last."""
    size = _first_size(members)
    shift = turn * (len(members) % size)
    return [one for one in _cut(members[shift:] + members[:shift], size) if len(one) == size]
