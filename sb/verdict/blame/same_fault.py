"""Tell which nodes fall short in the same way, so that one part may be behind them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from sb.results.findings import Finding
from sb.verdict.outcome import Verdict

_ALIKE = 0.1  # Losses that differ by more have different causes.


def with_the_same_fault(nodes: Iterable[str], entry: str, verdict: Verdict) -> Iterator[set[str]]:
    """Yield the sets of these nodes in which the benchmark finds the same parts about equally slow."""
    by_parts = defaultdict(list)
    for node in nodes:
        own = [
            one
            for one in verdict.findings[node]
            if one.severity != "warn" and (one.metric or "").startswith(f"{entry}/")
        ]
        if own:
            by_parts[frozenset(one.part for one in own)].append((_share_reached(own[0]), node))
    for ranked in map(sorted, by_parts.values()):
        alike = {ranked[0][1]}
        for (last, _), (share, node) in pairwise(ranked):
            if share - last > _ALIKE:
                yield alike
                alike = set()
            alike.add(node)
        yield alike


def _share_reached(finding: Finding) -> float:
    """Return its share of the expected speed. A job that fails has none."""
    value, expected = finding.value, finding.expected
    return value / expected if isinstance(value, float) and isinstance(expected, float) and expected else 0
