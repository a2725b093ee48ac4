"""How the verdict holds over several visits, where the conditions of a real delivery come together.

python -m tests.perf.visits [FLEETS]

Each fleet may have two kinds of node, a topology, a burn-in, and nodes that join late. Each visit is on a warmer
or a cooler day. After the first, some faults are repaired; after the second, the rest.
"""

import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.support.campaign import SLOW, Cluster, name_of, plant

FLEETS = 200
_KINDS = (*SLOW, "dead", "hang", "hang-pairs")  # Wrong bits last until a serial changes, and these have none.
_FOLLOW_THE_WEATHER = ("gemm", "gpu-burn", "cpu-burn")
_MOST_DRIFT = 0.04  # either way


def fleet_of(seed):
    choose = random.Random(seed)
    size = choose.choice([8, 12, 16])
    planted = (plant(size, 10 * seed + number, kinds=_KINDS) for number in range(choose.randint(1, 3)))
    faults = {one.where: one for (one,) in planted}
    others = choose.sample(range(size), choose.choice([0, 0, size // 2]))
    cluster = Cluster(
        size, list(faults.values()), seed, 4, choose.random() < 0.5, 0.01, 0.05, other_cpu=tuple(others)
    )
    cluster.lost = {name_of(n): "no answer" for n in choose.sample(range(size), choose.choice([0, 0, 1, 2]))}
    return cluster, choose


def visit(cluster, choose, **flags):
    day = 1 + choose.uniform(-_MOST_DRIFT, _MOST_DRIFT)

    def weather(check, _, job):
        return job.scaled(day) if check.name.startswith(_FOLLOW_THE_WEATHER) else None

    cluster.script = weather
    states = cluster.accept(**flags).verdict.states
    present = [one for one in cluster.faults if one.where not in cluster.lost]
    return Counter(
        faults=len(present),
        located=sum(map(cluster.located, present)),
        passed=sum(states[one.where] in ("accept", "warn") for one in present),
        healthy=len(cluster.healthy),
        rejected=sum(states[node] == "reject" for node in cluster.healthy),
    )


def outcome(seed):
    cluster, choose = fleet_of(seed)
    burn_in = choose.choice([0, 3 * 3600])
    counts = visit(cluster, choose, burn_in=burn_in)
    cluster.lost, cluster.faults = {}, [one for one in cluster.faults if choose.random() < 0.6]
    counts += visit(cluster, choose, burn_in=burn_in, recheck=True)
    cluster.faults = []
    counts += visit(cluster, choose, burn_in=burn_in, recheck=True)
    is_healthy = len(cluster.healthy) == cluster.size
    return counts + Counter(repaired=is_healthy, failed=is_healthy and cluster.verdict.exit_code != 0)


def main(fleets=FLEETS):
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(outcome, range(1000, 1000 + fleets)), Counter())
    print(
        f"{total['located']:,} of {total['faults']:,} faults located, and {total['passed']} passed; "
        f"{total['rejected']} of {total['healthy']:,} healthy nodes rejected; "
        f"{total['failed']} of {total['repaired']} repaired fleets failed"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
