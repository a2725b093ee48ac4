"""A leaf's fault may show in one check or on one kind of hardware, while another blames its nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sb.verdict.blame.whole_leaves import with_whole_leaves
from sb.verdict.load.fleet import Fleet
from sb.verdict.noise.stats import chance_of_at_least
from sb.verdict.settings.criteria import Criteria
from sb.verdict.speeds.shortfalls import Shortfall


def beside_faulty_leaves(
    shortfalls: Sequence[Shortfall], fleet: Fleet, criteria: Criteria
) -> list[Shortfall]:
    """Give each slow switch and uplinks all the nodes of their leaf, and remove what they explain."""

    def with_all_nodes(one: Shortfall) -> Shortfall:
        nodes = criteria.leaf_mates(fleet.nodes[one.rows[0]])
        return replace(one, rows=tuple(sorted(fleet.rows[node] for node in nodes if node in fleet.rows)))

    shortfalls = [
        with_all_nodes(one) if one.part.kind in ("switch", "uplinks") else one
        for one in with_whole_leaves(shortfalls, fleet, criteria)
    ]
    leaves = [one for one in shortfalls if one.part.kind in ("switch", "uplinks")]
    spines = [one for one in shortfalls if one.part.kind == "spine" and one.pairs]
    shortfalls = [
        replace(one, severity="incomplete", doubt="ends")
        if _is_of_the_spine(one, spines, fleet, criteria)
        else one
        for one in shortfalls
    ]
    return [left for one in shortfalls for left in _beside(leaves, one, criteria)]


def _is_of_the_spine(slow: Shortfall, spines: Sequence[Shortfall], fleet: Fleet, criteria: Criteria) -> bool:
    """Tell whether a node is rejected only for tests across a spine that another check finds as slow."""
    if not (spines and slow.pairs and (slow.scope, slow.severity) == ("own", "reject")):
        return False
    leaves = ({criteria.leaf_of.get(fleet.nodes[row]) for row in pair[:2]} for pair in slow.pairs)
    return all(len(own) > 1 for own in leaves) and any(_is_no_greater(slow, one) for one in spines)


def _beside(leaves: Sequence[Shortfall], slow: Shortfall, criteria: Criteria) -> Iterator[Shortfall]:
    """Yield what is left of the loss, if anything."""
    involved = {*slow.rows, *(row for pair in slow.pairs for row in pair[:2])}
    near = (one for one in leaves if not involved.isdisjoint(one.rows))
    for leaf in (one for one in near if _may_explain(one, slow, criteria)):
        is_under = (any if slow.part.kind == "path" else all)(row in leaf.rows for row in slow.rows)
        if leaf.part.kind == "switch" and is_under:
            if leaf.severity != "warn":
                return  # It holds all its nodes back.
            chance = chance_of_at_least(slow.slow, slow.runs, leaf.slow, max(leaf.runs - leaf.slow, 1))
            if (
                slow.severity == "reject"
                and slow.scope != "shared"
                and chance > criteria.thresholds.false_alarms
            ):
                slow = replace(slow, severity="incomplete", doubt="noisy")
        elif (slow.scope, slow.severity, leaf.severity) == ("own", "reject", "reject") and _crosses(
            slow, leaf
        ):
            slow = replace(slow, severity="incomplete", doubt="ends")
    yield slow


def _crosses(slow: Shortfall, leaf: Shortfall) -> bool:
    """Tell whether all its slow tests were between that leaf and another."""
    return bool(slow.pairs) and all(
        (one in leaf.rows) != (other in leaf.rows) for one, other, _ in slow.pairs
    )


def _may_explain(leaf: Shortfall, slow: Shortfall, criteria: Criteria) -> bool:
    """Tell whether the loss is of the network, and could be the leaf's."""
    if slow is leaf or slow.part.kind == "switch":
        return False
    if slow.part.kind in ("gpu", "rank", "nvlink") or not (slow.pairs or criteria.is_of_groups(slow.metric)):
        return False
    # A steady fault would have shown in the loss's own kind of test.
    if leaf.slow == leaf.runs and (leaf.kind, bool(leaf.pairs)) != (slow.kind, bool(slow.pairs)):
        return False
    return _is_no_greater(slow, leaf)


def _is_no_greater(slow: Shortfall, cause: Shortfall) -> bool:
    """Tell whether the loss is on the cause's rail, and within its loss. Nothing excuses the user's floor."""
    return slow.basis != "own floor" and slow.shares_a_rail(cause) and slow.is_within(cause.loss)
