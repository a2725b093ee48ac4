"""Compare each part's burn-in with its own other slices, since its peers may all slow down alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sb.results.findings import Finding, Severity
from sb.results.parts import CPU, Part
from sb.text import counted
from sb.verdict.coverage.burn_in import NEARLY_ALL
from sb.verdict.load.fleet import Fleet, Rows, Samples, Series, Values
from sb.verdict.noise.runs import Runs, runs_of
from sb.verdict.outcome import SHARED, Doubts
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.late_losses import Endings, decide_on_endings
from sb.verdict.speeds.shortfalls import common_gap, explained_by, is_a_whole_leaf, is_shared

_OWN = "Check its cooling and its power supply under full load."
_OF_ALL = "Replace nothing yet: check the cooling and the power that they share, under full load."


class _Decay(NamedTuple):
    row: int
    loss: float
    finding: Finding
    is_common: bool  # Half of the nodes were slow in the same slices.
    is_open: bool  # More slow runs would reject it.

    @property
    def gap(self) -> float:
        return -math.log1p(-self.loss) if self.loss < 1 else math.inf


def decays(
    series: Series, fleet: Fleet, criteria: Criteria, doubts: Doubts
) -> Iterator[tuple[list[str], Finding]]:
    """Yield each finding with its node, or with all the nodes that share it. Add the runs that it wants."""
    parts, by_node = np.count_nonzero(~np.isnan(series.values), axis=1), defaultdict(list)
    thresholds, leaves = criteria.thresholds, defaultdict[str | None, set[int]](set)
    found, everyone = _worst_of_each_part(series, fleet, criteria), set(np.flatnonzero(parts).tolist())
    for row in sorted(everyone) if found else ():
        leaves[criteria.place_of(fleet.nodes[row]).leaf].add(row)
    kinds = [(None, everyone.intersection(rows.tolist())) for rows in fleet.cohorts.values()]
    racks = [(Part("rack", (leaf,)), members) for leaf, members in leaves.items() if leaf]
    for rack, members in sorted([(None, everyone), *kinds, *racks], key=lambda one: -len(one[1])):
        lasting = (one for one in found if one.is_common or one.finding.severity == "reject")
        shared = _alike([one for one in lasting if one.row in members], thresholds)
        rows = dict.fromkeys(one.row for one in shared)
        if (is_a_whole_leaf if rack else is_shared)(len(rows), len(members), thresholds):
            finding, most = _of_all(shared), max(one.loss for one in shared)
            reason = f"{finding.reason}, on {counted(len(rows), 'node')}"
            finding = replace(finding, severity="incomplete", check=SHARED, reason=reason, action=_OF_ALL)
            yield [fleet.nodes[row] for row in rows], replace(finding, part=str(rack or finding.part))
            found = [one for one in found if one.row not in rows or one.loss > most]
    for one in found:
        by_node[one.row].append(one)
        doubts.nodes |= {fleet.nodes[one.row]: None} if one.is_open else {}
    for row, own in by_node.items():
        severities = {one.finding.severity for one in own}
        is_the_nodes = len(_alike(own, thresholds)) == parts[row] and len(severities) == 1
        for finding in [_of_all(own)] if is_the_nodes else [one.finding for one in own]:
            yield [fleet.nodes[row]], finding


def _worst_of_each_part(series: Series, fleet: Fleet, criteria: Criteria) -> list[_Decay]:
    """Return the losses that show in the whole fleet, or only among one kind of node."""
    samples, worst = series.samples, dict[tuple[int, str], _Decay]()
    if samples is None or (attempts := samples.attempts) is None:
        return []
    slices, repeats = _of_own_burn_in(attempts, fleet, criteria)
    is_own = np.isin(attempts, [*slices, *repeats])

    def among(rows: Rows) -> Series:
        kept, values = is_own & np.isin(samples.cells // len(series.slots), rows), series.values * np.nan
        values[rows] = series.values[rows]
        own = Samples(samples.cells[kept], samples.values[kept], attempts[kept])
        return replace(series, values=values, samples=own)

    measured = samples.cells[is_own] // len(series.slots)
    kinds = [among(rows) for rows in fleet.cohorts.values() if np.isin(rows, measured).any()]
    thresholds = criteria.thresholds
    endings = {cell: one for kind in kinds for cell, one in decide_on_endings(kind, thresholds).items()}
    for own in [among(np.arange(len(fleet.nodes))), *kinds] if len(kinds) > 1 else kinds:
        for one in _of_each_part(own, fleet, thresholds, slices, endings):
            known = worst.get((one.row, one.finding.part), one)
            worst[one.row, one.finding.part] = max(known, one, key=lambda one: (one.loss, one.is_common))
    return list(worst.values())


def _of_own_burn_in(attempts: Rows, fleet: Fleet, criteria: Criteria) -> tuple[list[int], list[int]]:
    """Return the slices, and the repeats after them. Runs as a control in a later recheck are neither."""
    asked = criteria.burn_in(fleet.record.terms.burn_in if fleet.record else 0) or math.inf
    burned, ended_in, slices, repeats = defaultdict[str, float](float), dict[str, int](), [], []
    for place, period in zip((places := np.unique(attempts)).tolist(), fleet.periods_of(places), strict=True):
        node = fleet.attempts[place].nodes[0]
        if node not in ended_in:
            slices.append(place)
        elif ended_in[node] == period:
            repeats.append(place)
        burned[node] += fleet.loads[place].seconds if place in fleet.loads else 0
        if burned[node] >= NEARLY_ALL * asked:
            ended_in.setdefault(node, period)
    return slices, repeats


def _alike(found: Sequence[_Decay], thresholds: Thresholds) -> list[_Decay]:
    """Return those that one cause explains."""
    most = explained_by(common_gap([one.gap for one in found], thresholds), thresholds) if found else 0
    return [one for one in found if one.gap <= most]


def _of_all(found: Sequence[_Decay]) -> Finding:
    typical = sorted(found, key=lambda one: one.loss)[len(found) // 2].finding
    is_one_slot = all(one.finding.part == typical.part for one in found)
    return typical if is_one_slot else replace(typical, part=str(Part("gpu")))


def _of_each_part(
    series: Series, fleet: Fleet, thresholds: Thresholds, slices: Sequence[int], endings: Endings
) -> Iterator[_Decay]:
    if series.attempts is None or series.gpus is None:
        return
    runs, losses, least = runs_of(series, independent=True), defaultdict(list), thresholds.repeats.least
    for place in np.unique(series.attempts).tolist():
        for gpu, lost in fleet.loads[place].decay.items() if place in fleet.loads else ():
            losses[fleet.rows[fleet.attempts[place].nodes[0]], gpu].append(lost)
    common, before = _slow_together(runs, thresholds), _before_a_collapse(series, fleet, thresholds)
    counts = runs.count(np.isin(runs.attempts, slices))
    for row, column in np.argwhere(runs.counts >= least).tolist():
        gpu, scores = int(series.gpus[row, column]), runs.scores[own := runs.of(row, column)].tolist()
        good, worst = series.value_of(sorted(scores)[-2]), series.value_of(min(scores))
        first = float(np.fmax(max(series.value_of(scores[0]), good), before[row, column]))
        # A short repeat in a room that has cooled down does not undo what the last slices showed.
        last = series.value_of(min(max(scores[-2:]), max(scores[: max(counts[row, column], 2)][-2:])))
        together = runs.scores[own][common[own]].tolist()
        # A part cools between slices, so the loss within each counts too.
        within = median_low(losses[row, gpu]) if len(losses[row, gpu]) >= least else 0
        loss, value, expected = max(1 - last / first, within), None, None
        ending = endings.get((row, column)) if 1 - last / first > thresholds.decay else None
        lasts = ending is not None and ending.certainty == "sure"
        severity: Severity = "reject" if loss > thresholds.gross or lasts else "warn"
        if loss == within > thresholds.decay:
            when = "within most slices of"
        elif loss > thresholds.decay:
            when, value, expected = "during", last, first
        elif len(together) > 1:
            value, expected = series.value_of(median_low(together)), series.value_of(max(scores))
            when, loss = f"in {len(together)} slices of", 1 - value / expected
        elif (loss := 1 - worst / good) > thresholds.gross:  # A whole slice is too long for noise.
            times = sum(1 - series.value_of(one) / good > thresholds.gross for one in scores)
            when, value, expected = f"in {times} slices of" if times > 1 else "in one slice of", worst, good
        else:
            continue
        part = CPU if gpu < 0 else Part("gpu", (str(gpu),))
        reason, metric = f"it lost {loss:.0%} of its speed {when} the burn-in", series.full_name(column)
        finding = Finding(str(part), severity, "decay", reason, _OWN, value, expected, metric)
        is_open = severity == "warn" and ending is not None and ending.is_open
        yield _Decay(row, loss, finding, len(together) > 1, is_open)


def _before_a_collapse(series: Series, fleet: Fleet, thresholds: Thresholds) -> Values:
    """Return the speeds of the short burn if most parts have collapsed since, and otherwise NaN."""
    # Parts are cold in the short burn, so only a gross loss counts. Peers show one that is not typical.
    before = _in_the_short_burn(series, fleet)
    kept = (series.values / before)[~np.isnan(series.values + before)]
    return before if len(kept) and np.median(kept) < 1 - thresholds.gross else np.full_like(before, np.nan)


def _in_the_short_burn(series: Series, fleet: Fleet) -> Values:
    """Return each part's speed at the same work before the burn-in, whose first slice may be slow too."""
    for other in fleet.series():
        is_alike = (other.bare_name, other.slots) == (series.bare_name, series.slots)
        if is_alike and other.name != series.name:
            ours, theirs = fleet.recipes_of(series.name), fleet.recipes_of(other.name)
            is_same_work = np.array([[ours.get(node) == theirs.get(node)] for node in fleet.nodes])
            return np.where(is_same_work & other.is_valid(other.values), other.values, np.nan)
    return np.full(series.values.shape, np.nan)


def _slow_together(runs: Runs, thresholds: Thresholds) -> NDArray[np.bool_]:
    """Select the runs that are below their part's best, in a slice in which that slot is so on most nodes."""
    best, slots = np.full(runs.counts.size, -math.inf), runs.counts.shape[1]
    np.maximum.at(best, runs.cells, runs.scores)
    is_slow = runs.scores - best[runs.cells] < math.log1p(-thresholds.decay)
    keys = runs.numbers * slots + runs.cells % slots
    counts = zip(np.bincount(keys, is_slow).tolist(), np.bincount(keys).tolist(), strict=True)
    return is_slow & np.array([is_shared(int(slow), nodes, thresholds) for slow, nodes in counts], bool)[keys]
