"""Find the parts that have slowed down for good. Their many earlier runs would hide that in a median."""

from __future__ import annotations

from itertools import takewhile

import numpy as np

from sb.verdict.load.fleet import Series
from sb.verdict.noise.decision import Decision, Noise, decide
from sb.verdict.noise.runs import runs_of
from sb.verdict.settings.thresholds import Thresholds

Endings = dict[tuple[int, int], Decision]  # by row and column


def decide_on_endings(peers: Series, thresholds: Thresholds) -> Endings:
    """Decide on each part by the runs since its last fast one, against the last runs of its peers."""
    runs, repeats, margin = runs_of(peers, independent=True), thresholds.repeats, peers.tolerance
    if not len(runs.cells):
        return {}
    from_the_end = runs.counts.flat[runs.cells] - runs.numbers
    gaps = np.median(runs.scores[from_the_end <= repeats.least]) - runs.scores
    dips = runs.medians(runs.scores).flat[runs.cells] - runs.scores
    noise = Noise(
        thresholds,
        np.sort(dips),
        can_repeat=True,
        most=repeats.most,
        guess=repeats.slow_runs,
        sigma=runs.sigma,
        freedom=runs.freedom,
        parts=int(np.count_nonzero(runs.counts)) * repeats.most,  # A part may be unlucky after any run.
    )
    endings = Endings()
    for cell in runs.cells[(from_the_end == 1) & (gaps > margin)].tolist():
        own = runs.of(*(place := divmod(cell, len(peers.slots))))
        slow = list(takewhile(lambda gap: gap > margin, gaps[own][::-1]))
        endings[place] = decide(np.array(slow), margin, noise, dips[own])
    return endings
