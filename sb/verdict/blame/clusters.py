"""Find the groups and the common ends in a set of pairs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

# For two nodes or clusters, this holds their fast pairs less their slow ones.
_Links = Mapping[int, Mapping[int, int]]
_FAST = 3  # A fast pair says more than a slow one, which may be congested.
_MOST_SWEEPS = 20


def groups_apart(
    gaps: Mapping[tuple[int, int], float], margin: float, share: float
) -> tuple[tuple[int, ...], ...]:
    """Return the groups, the largest first, if `share` of the pairs that lead out of some are slow."""
    links: dict[int, dict[int, int]] = defaultdict(dict)
    for (one, other), gap in sorted(gaps.items(), key=lambda item: item[1]):  # Names must not matter.
        links[one][other] = links[other][one] = -1 if gap > margin else _FAST
    members = defaultdict(set)
    for row, label in _labels(links).items():
        members[label].add(row)
    clusters = sorted((rows for rows in members.values() if len(rows) > 1), key=len, reverse=True)
    placed, apart = set[int]().union(*clusters), []
    for rows in clusters[1:]:
        outward = [
            sign
            for row in rows
            for other, sign in links[row].items()
            if other in placed and other not in rows
        ]
        # In a sparse table, a few slow paths cut off some nodes by chance.
        if outward.count(-1) >= max(2 * len(rows), share * len(outward)):
            apart.append(tuple(sorted(rows)))
    if not apart:
        return ()
    rest = placed.difference(*apart)
    # A small cluster that is only slow with the rest has not shown where it belongs.
    unsure = [
        rows
        for rows in clusters[1:]
        if {sign for row in rows for other, sign in links[row].items() if other in rest and other not in rows}
        == {-1}
    ]
    return (tuple(sorted(rest.difference(*unsure))), *apart)


def _labels(links: _Links) -> dict[int, int]:
    """Return a label for each node's cluster, found by correlation clustering.

    Each node moves to where its fast pairs most outnumber its slow ones. Then the clusters do the same,
    which joins the pieces of a sparse table.
    """
    label = {row: row for row in links}
    for _ in range(_MOST_SWEEPS):
        before = dict(label)
        for row, own in links.items():
            votes: Counter[int] = Counter({label[row]: 0})
            for other, weight in own.items():
                votes[label[other]] += weight
            label[row] = votes.most_common(1)[0][0]
        if label == before:
            break
    between: dict[int, Counter[int]] = {name: Counter() for name in label.values()}
    if len(between) == len(links):
        return label
    for row, own in links.items():
        for other, weight in own.items():
            if label[row] != label[other]:
                between[label[row]][label[other]] += weight
    merged = _labels(between)
    return {row: merged[name] for row, name in label.items()}


def common_ends(pairs: Sequence[tuple[str, ...]]) -> dict[str, list[tuple[str, ...]]]:
    """Return the fewest ends that explain two or more of these pairs each, with their pairs."""
    found, left = {}, list(pairs)
    while left and (busiest := Counter(end for pair in left for end in pair).most_common(1)[0])[1] > 1:
        found[busiest[0]] = [pair for pair in left if busiest[0] in pair]
        left = [pair for pair in left if busiest[0] not in pair]
    return found
