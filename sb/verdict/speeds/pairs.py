"""Compare a series of pair tests, rail by rail, with other pairs and with the fixed references."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sb.results.findings import SEVERITIES, Severity
from sb.results.parts import NETWORK, NVLINK, Part
from sb.verdict.blame.fabric_parts import fabric_part
from sb.verdict.blame.fewest_parts import blame
from sb.verdict.blame.pair_table import Blamed, PairTests, numbered
from sb.verdict.blame.small_losses import with_small_losses
from sb.verdict.load.fleet import Fleet, Rows, Series, Values, pair_keys
from sb.verdict.noise.decision import Decision, Noise
from sb.verdict.noise.drift import drift_of_pairs
from sb.verdict.outcome import Doubts
from sb.verdict.references.pair_peers import PairPeers
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.thresholds import Thresholds
from sb.verdict.speeds.rails import Rail, rails_of
from sb.verdict.speeds.shortfalls import (
    Comparison,
    Doubt,
    Reference,
    Scope,
    Shortfall,
    as_before,
    common_gap,
    explained_by,
    severity_of,
    shared_severity,
    unless_ordered,
)
from sb.verdict.speeds.slow_slots import gaps_of_rails


def judge_pairs(
    series: Series,
    fleet: Fleet,
    criteria: Criteria,
    alike: Sequence[Rows],
    references: Sequence[Reference],
    *,
    both_ways: bool,
) -> Comparison:
    """Compare each rail's tests with their references.

    `alike` has the rows of each set of peers. With `both_ways`, a node must be fast as either end.
    """
    places = [criteria.place_of(node) for node in fleet.nodes]
    leaves, domains = (
        numbered([one.leaf for one in places]),
        numbered([one.nvlink_domain for one in places]),
    )
    comparison, doubts = Comparison(held=[set() for _ in references]), Doubts()
    ended = (one.nodes for one in fleet.ended(fleet.check_of(series)) if len(one.nodes) == 2)
    tried = np.array([fleet.rows[node] for nodes in ended for node in nodes], np.intp).reshape(-1, 2)
    for rail in rails_of(series):
        comparison.doubts = Doubts()
        links = _Links(
            series, fleet, criteria, domains if rail.over_nvlink else leaves, references, comparison
        )
        reached = np.full(len(fleet.nodes), np.nan)  # the least that each node's peers let pass
        for rows in alike:
            if (tests := np.isin(rail.ends, rows).all(axis=1)).any():
                own = links.without_drift(rail.only(tests))
                reached[rows] = links.against_peers(own, both_ways=both_ways)
                rail.drift[tests] = np.maximum(own.scores - rail.scores[tests], 0)
        links.against_the_slowest_kind(rail, alike)
        # A loss may be shared by one kind of node alone, unless tests join the kinds.
        apart = [rail.among(rows) for rows in fleet.cohorts.values()]
        apart = apart if sum(len(one.scores) for one in apart) == len(rail.scores) else [rail]
        for reference, held in zip(references, comparison.held, strict=True):
            for own in apart:
                held.update(links.against_fixed(own, reference, reached))
        _stop_asking_in_vain(comparison.doubts, rail, tried, fleet, criteria.thresholds)
        doubts.add(comparison.doubts)
    comparison.doubts, comparison.slow_slots = doubts, gaps_of_rails(series)
    comparison.shortfalls = list(
        _with_all_adapters(comparison.shortfalls, len(series.slots), criteria.thresholds)
    )
    return comparison


def _stop_asking_in_vain(
    doubts: Doubts, rail: Rail, tried: Rows, fleet: Fleet, thresholds: Thresholds
) -> None:
    """Drop the requests that keep giving no value, as from a link that is dead in one direction."""
    size, repeats = len(fleet.nodes), thresholds.repeats
    tried = tried[(np.bincount(rail.ends.ravel(), minlength=size) > 0)[tried].all(axis=1)]
    if len(tried) - len(rail.ends) < repeats.least:
        return
    lost = tried[~np.isin(pair_keys(tried, directed=True), pair_keys(rail.ends, directed=True))]
    pairs, times = np.unique(lost, axis=0, return_counts=True)
    is_dead = times >= repeats.least
    for first, second in pairs[is_dead].tolist():
        doubts.groups.pop((fleet.nodes[first], fleet.nodes[second]), None)
    # A node behind dead uplinks also loses many tests, but few of those are repeated.
    on_dead_paths = np.bincount(pairs[is_dead].ravel(), np.repeat(times[is_dead], 2), size)
    in_all = np.bincount(lost.ravel(), minlength=size)
    for row in np.flatnonzero((on_dead_paths >= 2 * repeats.least) | (in_all >= repeats.most_pair_tests)):
        doubts.nodes.pop(fleet.nodes[row], None)


def _with_all_adapters(
    shortfalls: Sequence[Shortfall], rails: int, thresholds: Thresholds
) -> Iterator[Shortfall]:
    """Name all of a node's adapters at once if each is slow, and most to the same degree."""
    of_nodes = defaultdict(list)
    for one in shortfalls:
        of_nodes[one.rows, one.basis, one.scope].append(one)
    for one in shortfalls:
        own = of_nodes[one.rows, one.basis, one.scope]
        grades = [SEVERITIES.index(other.severity) for other in own]
        are_all = one.scope == "own" and len(own) == rails > 1 and 2 * grades.count(min(grades)) >= rails
        is_like_them = are_all and one.gap <= explained_by(
            common_gap([other.gap for other in own], thresholds), thresholds
        )
        yield replace(one, part=Part("nic")) if is_like_them else one


@dataclass(frozen=True)
class _Links:
    series: Series
    fleet: Fleet
    criteria: Criteria
    leaves: Rows
    fixed: Sequence[Reference]
    comparison: Comparison

    def against_peers(self, rail: Rail, *, both_ways: bool) -> float:
        """Return the score below which a test of these nodes is slow, or NaN if they have no peers."""
        series, nodes = self.series, np.unique(rail.ends)
        least, suspects = math.nan, set[int]()
        if len(nodes) > 2 and series.has_ratios:
            peers = self._peers(rail)
            least = peers.least
            self.comparison.note_margin(peers.usual.margin, series)
            self.comparison.doubts.groups |= dict.fromkeys(
                (self.fleet.nodes[first], self.fleet.nodes[second]) for first, second in peers.to_measure()
            )
            suspects = self._against(rail, peers.usual, finds_small_losses=not self.fleet.record)
            for reference in peers.higher():
                suspects |= self._against(rail, reference)
            self.comparison.compared.update(nodes.tolist())
        if self.fleet.record and not series.kind.only_warns:
            # A node with one slow rail must still pass on its others.
            unsuspected = np.setdiff1d(nodes, list(suspects))
            self._ask_for_fast_tests(rail, ~(rail.scores < least), unsuspected, both_ways=both_ways)
        return least

    def _peers(self, rail: Rail) -> PairPeers:
        return PairPeers(rail, self.series, self.criteria.thresholds, bool(self.fleet.record))

    def against_the_slowest_kind(self, rail: Rail, alike: Sequence[Rows]) -> None:
        """Judge the tests between unlike nodes, as in a table. They must reach the slower's level."""
        kind = np.full(len(self.fleet.nodes), -1)
        for number, rows in enumerate(alike):
            kind[rows] = number
        ends = kind[rail.ends]
        is_mixed = ends[:, 0] != ends[:, 1]
        if not (is_mixed.any() and self.series.has_ratios):
            return
        levels = []
        for number in np.unique(ends[is_mixed]).tolist():
            # A kind reaches at least what it does with others, even if its few own tests are all slow.
            own, any_ = (rail.only(are(ends == number, axis=1)) for are in (np.all, np.any))
            found = map(self._peers, [own, any_] if len(np.unique(own.ends)) > 2 else [any_])
            levels.append(max(found, key=lambda one: one.least))
        slowest = min(levels, key=lambda one: one.least)
        self.comparison.note_margin(slowest.usual.margin, self.series)
        if (rail.scores[is_mixed] < slowest.least).any():
            self._against(rail.among(np.flatnonzero(np.isin(kind, ends[is_mixed]))), slowest.usual)

    def without_drift(self, rail: Rail) -> Rail:
        """Take off each recheck's tests what the nodes that had passed before it have lost or gained too."""
        thresholds, periods = self.criteria.thresholds, self.fleet.periods_of(rail.attempts)
        for period in np.unique(periods)[1:].tolist() if self.series.has_ratios else ():
            earlier, these = self._peers(rail.only(periods < period)), periods == period
            peers, gaps = earlier.usual, earlier.norm.centre - rail.scores
            passed = np.unique(rail.ends[(periods < period) & (gaps <= peers.margin)])
            controls = np.flatnonzero(these & np.isin(rail.ends, passed).all(axis=1))
            drift = drift_of_pairs(rail.ends[controls], gaps[controls], thresholds)
            if drift is None and len(passed) >= 2 * thresholds.shares.nodes:
                self.comparison.doubts.needs_controls |= bool((abs(gaps[these]) > peers.margin).any())
            if drift is None or abs(drift) <= peers.margin / 2:
                continue
            if drift > peers.margin:  # It is no part's own, but it is still a loss.
                self._add_shared(rail, controls, drift, as_before(peers, drift, thresholds))
            rail = replace(rail, scores=rail.scores + drift * these)
        return rail

    def _add_shared(self, rail: Rail, tests: Rows, gap: float, reference: Reference) -> None:
        rows = tuple(np.unique(rail.ends[tests]).tolist())
        loss = Blamed("most", rows, Decision("sure", gap, len(tests), len(tests)), tests)
        expected = float(np.median(reference.expected[rail.ends[tests], rail.column].min(axis=1)))
        self.comparison.shortfalls.append(self._shortfall(loss, rail, reference, expected))

    def against_fixed(self, rail: Rail, reference: Reference, reached: Values) -> list[int]:
        """Compare with a fixed reference where it asks more than the peers, and return the rows it is for."""
        rail = rail.among(np.flatnonzero(~np.isnan(reference.expected[:, rail.column])))
        least = reference.expected[rail.ends, rail.column].min(axis=1) - reference.margin
        if reference.basis != "own floor" and len(drifted := np.flatnonzero(rail.drift)):
            # The drift is one loss. Left in, it would part the earlier tests from the later ones.
            if (beyond := float(np.median((least - rail.scores)[drifted]))) > 0:
                self._add_shared(rail, drifted, reference.margin + beyond, reference)
            rail = replace(rail, scores=rail.scores + rail.drift)
        is_new = ~(least <= reached[rail.ends].min(axis=1)) | (reference.basis == "own floor")
        if (is_new & (rail.scores < least)).any():
            self._against(rail, replace(reference, spread=self._peers(rail).norm.spread))
        rows: list[int] = np.unique(rail.ends).tolist()
        return rows

    def _ask_for_fast_tests(
        self, rail: Rail, is_fast: NDArray[np.bool_], nodes: Rows, *, both_ways: bool
    ) -> None:
        """Ask for more tests of the nodes that have had no fast one, perhaps because of a bad partner."""
        doubts, taken = self.comparison.doubts, np.bincount(rail.ends.ravel())
        proofs = (
            {True: rail.ends[is_fast, 0], False: rail.ends[is_fast, 1]}
            if both_ways
            else {None: rail.ends[is_fast]}
        )
        for is_first, proven in proofs.items():
            for row in np.setdiff1d(nodes, proven).tolist():
                node, most = self.fleet.nodes[row], 2 * self.criteria.thresholds.repeats.most_pair_tests
                self.comparison.unproven.add(row)
                if taken[row] < most:
                    doubts.ask_for(node, is_first)
                else:
                    self.comparison.tried_in_vain.add(row)

    def _against(self, rail: Rail, reference: Reference, *, finds_small_losses: bool = False) -> set[int]:
        """Blame the tests that miss the reference, and return the suspected rows."""
        series, thresholds, can_repeat = self.series, self.criteria.thresholds, bool(self.fleet.record)
        expected = reference.expected[rail.ends, rail.column].min(axis=1)
        gaps, repeats = expected - rail.scores, thresholds.repeats
        noise = Noise(
            thresholds,
            np.empty(0),
            can_repeat,
            repeats.most_pair_tests,
            repeats.slow_pair_tests,
            sigma=0 if reference.basis == "own floor" else reference.spread,
            freedom=len(gaps) - 1,
            parts=len(np.unique(rail.ends)),
        )
        # A single fast pair that is only a little ahead does not put two other nodes at fault.
        is_slight = reference.basis == "peers" and gaps.max() < thresholds.gross_gap
        directed = not series.kind.symmetric or (not can_repeat and rail.has_both_directions)
        tests = PairTests(
            rail.ends, gaps, reference.margin, self.leaves, directed, is_slight, not rail.over_nvlink
        )
        found = blame(tests, noise)
        if finds_small_losses and reference.margin > series.tolerance and not series.kind.only_warns:
            found = with_small_losses(found, tests, series.tolerance, noise)
        for one in found.parts:
            own = reference
            if one.culprit == "most":
                own = replace(reference, doubt="divided") if is_slight and len(one.rows) == 2 else reference
                own = unless_ordered(own, self.fixed, one.rows)
            shortfall = self._shortfall(one, rail, own, float(np.median(expected[one.tests])))
            # A part that has been fast is not unknown, where other pairs come and go just as it does.
            is_flickering = one.culprit in ("end", "path") and one.decision.slow < one.decision.runs
            if found.is_erratic and is_flickering and shortfall.severity == "incomplete":
                shortfall = replace(shortfall, severity="warn", doubt="noisy")
            if series.matters(shortfall.value, shortfall.expected) or reference.basis == "own floor":
                self.comparison.shortfalls.append(shortfall)
                may_pass = shortfall.severity == "warn" and reference.basis != "own floor"
                if not (can_repeat or one.ends_are_cleared or may_pass):
                    self.comparison.unproven.update(
                        np.setdiff1d(one.rows, rail.ends[gaps <= reference.margin]).tolist()
                    )
        if series.kind.only_warns and reference.basis != "own floor":
            return set()
        self.comparison.doubts.add(found.as_doubts(self.fleet.nodes))
        return found.suspects

    def _shortfall(self, one: Blamed, rail: Rail, reference: Reference, expected: float) -> Shortfall:
        series, (severity, doubt) = self.series, self._grade(one, reference)
        scopes: dict[str, Scope] = {"end": "own", "most": "shared"}
        slowest = one.tests[np.argsort(rail.scores[one.tests], kind="stable")]
        return Shortfall(
            one.rows,
            self._part_of_nvlink(one) if rail.over_nvlink else self._part(one, rail.column),
            severity,
            reference.basis,
            reference.name,
            series.kind,
            series.full_name(rail.column),
            series.unit,
            series.value_of(expected - one.decision.gap),
            series.value_of(expected),
            scopes.get(one.culprit, "between"),
            doubt,
            one.decision.slow,
            one.decision.runs,
            tuple(
                (int(rail.ends[test, 0]), int(rail.ends[test, 1]), series.value_of(rail.scores[test]))
                for test in slowest[:64]
            ),
            one.one_way,
            one.groups,
        )

    def _grade(self, one: Blamed, reference: Reference) -> tuple[Severity, Doubt | None]:
        series, thresholds, decision = self.series, self.criteria.thresholds, one.decision
        can_repeat = bool(self.fleet.record)
        severity, doubt = severity_of(decision, series, reference, thresholds, can_repeat=can_repeat)
        if one.culprit == "most":
            severity, doubt = shared_severity(decision.gap, series, reference, thresholds), reference.doubt
            if severity == "reject" and decision.is_open and self.fleet.is_being_tested:
                return "incomplete", "unconfirmed"
            if (
                severity == "incomplete"
                and not can_repeat
                and len(one.tests) == 1
                and decision.gap < thresholds.gross_gap
            ):
                return "warn", "one run"
        elif (
            one.culprit in ("spine", "groups")
            and reference.basis != "own floor"
            and not series.kind.only_warns
        ):
            # A fabric may be oversubscribed by design, which only the user can say.
            is_split = (
                one.culprit == "groups" and severity == "reject" and decision.gap >= thresholds.gross_gap
            )
            return "reject" if is_split else "incomplete", doubt if decision.is_open else None
        elif doubt == "noisy" and not one.ends_are_cleared and decision.slow == decision.runs:
            severity = "incomplete"  # Only the number of its partners is too small.
        return severity, doubt if one.ends_are_cleared else "ends"

    def _part_of_nvlink(self, one: Blamed) -> Part:
        if one.culprit == "switch":
            return Part("domain", (str(self.criteria.place_of(self.fleet.nodes[one.rows[0]]).nvlink_domain),))
        return NVLINK if one.culprit in ("end", "most") else self._part(one, 0)

    def _part(self, one: Blamed, column: int) -> Part:
        row, device = one.rows[0], self.series.part(one.rows[0], column)
        if one.culprit in ("end", "most"):
            return device
        place = self.criteria.place_of(self.fleet.nodes[row])
        rail = str(device) if len(self.series.slots) > 1 and device != NETWORK else None
        return fabric_part(one.culprit, place, rail)
