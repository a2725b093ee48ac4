"""How well the real campaign locates planted faults on simulated fleets.

python -m tests.perf.campaign
"""

import sys
from collections import Counter

from tests.support.campaign import Cluster, plant

FLEETS = {16: 300, 64: 80, 256: 20, 1024: 6, 4096: 2}  # how many of each size
FABRIC = ("ib-traffic", "nccl-bw:pairs")


def leaf_size(size):
    return min(32, size // 4 if size < 64 else size // 8)


def tally(size, seeds):
    counts = Counter()
    for seed in seeds:
        faults = plant(size, leaf_size(size), seed)
        cluster = Cluster(size, faults, seed, leaf_size(size)).accept()
        for fault in faults:
            # No test can locate a fault that never struck while it looked.
            seen = fault.chance == 1 or fault in cluster.struck
            counts.update(faults=seen, located=seen and cluster.located(fault), unseen=not seen)
            counts.update(intermittent=fault.chance < 1)
        faulty = {fault.where for fault in faults}
        hidden = {fault.where for fault in faults if fault.kind == "switch"}
        healthy = [node for node in cluster.names if node not in faulty]
        states = Counter(
            state
            for node, state in cluster.troubled.items()
            if node not in faulty and (state == "reject" or cluster.leaf(node) not in hidden)
        )
        counts.update(states, healthy=len(healthy))
    return counts


def most_rounds(size, seeds):
    """For faults of nodes and adapters in 5% of the nodes, with and without a topology."""
    rounds = []
    for seed in seeds:
        faults = plant(size, leaf_size(size), seed, kinds=["link", "dead", "host"], switches=False)
        cluster = Cluster(size, faults, seed, leaf_size(size) if seed % 2 else None, only=FABRIC).accept()
        assert all(map(cluster.located, faults))
        rounds.append([cluster.rounds[name] for name in FABRIC])
    return [max(column) for column in zip(*rounds, strict=True)]


def main():
    held = True
    for size, fleets in FLEETS.items():
        counts, (rdma, collective) = tally(size, range(fleets)), most_rounds(size, range(fleets))
        located, rejected = counts["located"] / counts["faults"], counts["reject"] / counts["healthy"]
        print(
            f"{fleets} fleets of {size}: {located:.1%} of {counts['faults']} faults located; of healthy nodes "
            f"{rejected:.3%} rejected, {counts['warn'] / counts['healthy']:.2%} warned, {counts['incomplete']} incomplete; "
            f"{counts['unseen']} of {counts['intermittent']} intermittent faults never struck; "
            f"at most {rdma} rounds, and then {collective} of collectives",
            flush=True,
        )
        held &= located >= 0.99 and rejected < 0.001 and rdma <= 4
    return held


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
