"""Times two things in alternation, and reports their ratio against a target."""

import time
from statistics import median


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(title, ours, theirs, peer, *, most, rounds=5):
    """Returns whether the median ratio is within the target."""
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    ratios = sorted(a / b for a, b in pairs)
    held = most is None or median(ratios) <= most
    verdict = "no target" if most is None else f"target {most:g}: {'holds' if held else 'MISSED'}"
    print(
        f"{title}: sb {median(a for a, _ in pairs):.2f} s, {peer} {median(b for _, b in pairs):.2f} s, "
        f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), {verdict}"
    )
    return held
