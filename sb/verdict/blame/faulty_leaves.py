"""A leaf's fault may show in one check or on one kind of hardware, while another blames its nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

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
        with_all_nodes(one) if one.part.kind in ("switch", "uplinks") else one for one in shortfalls
    ]
    leaves = [one for one in shortfalls if one.part.kind in ("switch", "uplinks")]
    return [left for one in shortfalls for left in _beside(leaves, one, criteria)]


def _beside(leaves: Sequence[Shortfall], slow: Shortfall, criteria: Criteria) -> Iterator[Shortfall]:
    """Yield what is left of the loss, if anything."""
    for leaf in (one for one in leaves if _may_explain(one, slow, criteria)):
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
    """Tell whether the loss is of the network, on the same rail, and no greater."""
    if slow is leaf or slow.part.kind == "switch" or slow.basis == "own floor":
        return False
    if slow.part.kind in ("gpu", "rank", "nvlink") or not (slow.pairs or criteria.is_of_groups(slow.metric)):
        return False
    # A steady fault would have shown in the loss's own kind of test.
    if leaf.slow == leaf.runs and (leaf.kind, bool(leaf.pairs)) != (slow.kind, bool(slow.pairs)):
        return False
    rail = str(slow.part) if slow.part.kind == "nic" and slow.part.ids else slow.part.rail
    return len({rail, leaf.part.rail} - {None}) < 2 and slow.is_within(leaf.loss)
