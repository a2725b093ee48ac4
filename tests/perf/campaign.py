"""How well the real campaign locates planted faults on simulated fleets.

python -m tests.perf.campaign
"""

import sys
from collections import Counter

from sb.results.findings import state_of
from tests.support.campaign import Cluster, plant

FLEETS = {16: 1000, 64: 200, 256: 40, 1024: 10, 4096: 3}  # how many of each size
FABRIC = ("ib-traffic", "nccl-bw:pairs")
NOISES, SMALL_FLEETS, SMALL_NODES = (0.015, 0.03), (2, 3, 4, 8), 600
CONGESTIONS, CONGESTED_FLEETS, CONGESTED_NODES = (0.05, 0.15), (6, 16, 64), 3840
BURN_IN = 8 * 3600


def leaf_size(size):
    return min(32, size // 4 if size < 64 else size // 8)


def tally(size, seeds, burn_in=0):
    counts = Counter()
    for seed in seeds:
        faults = plant(size, leaf_size(size), seed)
        cluster = Cluster(size, faults, seed, leaf_size(size)).accept(burn_in=burn_in)
        for fault in faults:
            # No test can locate a fault that never struck while it looked.
            seen = fault.chance == 1 or fault in cluster.struck
            counts.update(planted=1, faults=seen, located=seen and cluster.located(fault))
        faulty = {fault.where for fault in faults}
        hidden = {fault.where for fault in faults if fault.kind == "switch"}
        healthy = [node for node in cluster.names if node not in faulty]
        states = Counter(
            state
            for node, state in cluster.troubled.items()
            if node not in faulty and (state == "reject" or cluster.leaf(node) not in hidden)
        )
        counts.update(states, healthy=len(healthy), sound_fabric_rejected=len(wrongly_rejected(cluster)))
    return counts


def wrongly_rejected(cluster):
    """Switches, uplinks and paths."""
    names = {"switch": "switch {}", "uplinks": "uplinks of {}"}
    planted = {names[fault.kind].format(fault.where) for fault in cluster.faults if fault.kind in names}
    rejected = (finding.part for _, finding in cluster.verdict.fabric if finding.severity == "reject")
    return [part for part in rejected if part.partition(" (")[0] not in planted]


def most_rounds(size, seeds):
    """Of all pair checks together, for faults of nodes and adapters in 5%, with and without a topology."""
    rounds = []
    for seed in seeds:
        faults = plant(size, leaf_size(size), seed, kinds=["link", "dead", "host"], switches=False)
        cluster = Cluster(size, faults, seed, leaf_size(size) if seed % 2 else None, only=FABRIC).accept()
        assert all(map(cluster.located, faults))
        rounds.append(cluster.fabric_rounds)
    return max(rounds)


def states_of_sound_nodes(size, seeds, noise):
    verdicts = (Cluster(size, seed=seed, noise=noise).accept().verdict for seed in seeds)
    return Counter(state_of(found) for verdict in verdicts for found in verdict.findings.values())


def rejections_under_congestion(size, seeds, congestion):
    """Of sound nodes, counted by the check that rejected them."""
    clusters = (Cluster(size, seed=seed, congestion=congestion, only=FABRIC[1:]).accept() for seed in seeds)
    findings = (one for cluster in clusters for found in cluster.verdict.findings.values() for one in found)
    return Counter(one.check for one in findings if one.severity == "reject")


def report(title, counts):
    located, rejected = counts["located"] / counts["faults"], counts["reject"] / counts["healthy"]
    print(
        f"{title}: {located:.2%} located of {counts['faults']} faults that struck, "
        f"{counts['located'] / counts['planted']:.2%} of {counts['planted']} planted; of {counts['healthy']} healthy "
        f"nodes {counts['reject']} rejected, {counts['warn']} warned, {counts['incomplete']} incomplete; "
        f"{counts['sound_fabric_rejected']} sound switches or paths rejected",
        flush=True,
    )
    return located >= 0.99 and rejected < 0.001


def main():
    held = True
    for size, fleets in FLEETS.items():
        held &= report(f"{fleets} fleets of {size}", tally(size, range(fleets)))
        print(f"  at most {(rounds := most_rounds(size, range(fleets)))} fabric rounds", flush=True)
        held &= rounds <= 4
    held &= report("20 fleets of 256, burned in", tally(256, range(20), BURN_IN))
    for noise in NOISES:
        for size in SMALL_FLEETS:
            states = states_of_sound_nodes(size, range(SMALL_NODES // size), noise)
            print(
                f"{SMALL_NODES} sound nodes in fleets of {size}, noise {noise:.1%}: {dict(states)}",
                flush=True,
            )
    for congestion in CONGESTIONS:
        for size in CONGESTED_FLEETS:
            rejected = rejections_under_congestion(size, range(CONGESTED_NODES // size), congestion)
            print(
                f"{CONGESTED_NODES} sound nodes in fleets of {size}, congestion {congestion:.0%}: rejected {dict(rejected)}",
                flush=True,
            )
    return held


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
