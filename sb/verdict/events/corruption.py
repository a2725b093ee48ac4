"""Find silent data corruption: devices of one model that do the same work must give the same bits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from sys import intern

from sb.results.findings import Finding
from sb.text import counted, some

CHECK = "corruption"
_LEAST_VOTERS = 3
_REPLACE = "Replace it, however fast it is: it computes wrong results without reporting an error."


@dataclass(frozen=True, slots=True)
class Vote:
    """A vote holds one device's digests of one piece of work. It has several only if its repeats differed."""

    node: str
    part: str
    metric: str
    alike: str  # all that may change the bits without a fault: model, libraries, shapes
    digests: frozenset[str]


def vote(node: str, metric: str, slot: int | None, gpu: int | None, digests: str, alike: str) -> Vote:
    """Return the vote in a value's notes `digests` and `alike`."""
    part = f"GPU {gpu}" if gpu is not None else "CPU" if slot is None else f"rank {slot}"
    return Vote(intern(node), intern(part), intern(metric), intern(alike), _split(digests))


@lru_cache(maxsize=1024)
def _split(digests: str) -> frozenset[str]:
    """A fleet casts hundreds of thousands of votes, nearly all alike."""
    return frozenset(digests.split())


Device = tuple[str, str]  # node and part


def count_votes(cast: Iterable[Vote]) -> tuple[list[tuple[str, Finding]], list[str]]:
    """Return a finding for each device that is outvoted or undecided, and notes on what had no vote."""
    votes: dict[tuple[str, str], dict[Device, set[str]]] = defaultdict(lambda: defaultdict(set))
    for one in cast:
        votes[one.metric, one.alike][one.node, one.part] |= one.digests
    found: dict[Device, list[Finding]] = defaultdict(list)
    unsteady: dict[str, None] = {}
    too_few: dict[str, None] = {}
    repeatable = _mostly_steady(votes)
    for (metric, _), devices in votes.items():
        steady = Counter(min(digests) for digests in devices.values() if len(digests) == 1)
        wavers = 2 * steady.total() < len(devices) > 1 and max(steady.values(), default=0) < _LEAST_VOTERS
        # Other software or another model may differ by design, but a node or two do not show that.
        if wavers and (metric not in repeatable or len({node for node, _ in devices}) >= _LEAST_VOTERS):
            unsteady[metric] = None
            continue
        if len(devices) < _LEAST_VOTERS:
            too_few |= dict.fromkeys(node for node, _ in devices)
        for device, finding in _dissenters(metric, devices, steady):
            found[device].append(finding)
    notes = []
    if unsteady:
        notes.append(
            f"Most devices give different bits on each run of {some(unsteady)}, so these prove nothing."
        )
    if too_few:
        notes.append(
            f"Too few devices have the same model and software to compare the results of {some(too_few)}."
        )
    return [(node, _merged(findings)) for (node, _), findings in found.items()], notes


def _mostly_steady(votes: Mapping[tuple[str, str], Mapping[Device, set[str]]]) -> set[str]:
    """Return the metrics in which most devices of the fleet always give the same bits."""
    excess = Counter[str]()
    for (metric, _), devices in votes.items():
        excess[metric] += sum(1 if len(digests) == 1 else -1 for digests in devices.values())
    return set(+excess)


def _dissenters(
    metric: str, devices: Mapping[Device, set[str]], steady: Counter[str]
) -> Iterator[tuple[Device, Finding]]:
    """`steady` counts the digests of the devices that always gave the same."""
    answer, count = steady.most_common(1)[0] if steady else ("", 0)
    decided = 2 * count > steady.total() >= _LEAST_VOTERS
    for (node, part), digests in devices.items():
        own = " ".join(sorted(digests))
        if len(digests) > 1 and 2 * steady.total() >= len(devices):
            reason = "it gave different results for the same work, while its peers always give the same"
            yield (node, part), Finding(part, "reject", CHECK, reason, _REPLACE, own, answer, metric)
        elif decided and len(digests) == 1 and own != answer:
            reason = f"its result differs from the one that {counted(count, 'other device')} agree on"
            yield (node, part), Finding(part, "reject", CHECK, reason, _REPLACE, own, answer, metric)
        elif len(digests) > 1 or (not decided and len(steady) > 1):
            reason = "results of the same work differ, and no majority says which is right"
            action = "Run it again together with at least two more devices of the same model."
            yield (node, part), Finding(part, "incomplete", CHECK, reason, action, own, metric=metric)


def _merged(findings: Sequence[Finding]) -> Finding:
    worst = next((finding for finding in findings if finding.severity == "reject"), findings[0])
    evidence = [
        f"{one.metric}: {one.value}" + (f", against {one.expected}" if one.expected else "")
        for one in findings
    ]
    return replace(worst, evidence=evidence)
