"""What an acceptance says of a part that hangs or slows only some of the runs across nodes.

python -m tests.perf.intermittent [FLEETS]

It has no target. The fleets are those of `campaign`, with 5% congestion.
"""

import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from tests.perf.campaign import cluster_of, leaf_size
from tests.support.campaign import Job, name_of

FLEETS, FIRST_SEED = 5, 2000  # of each size, with and without a topology
SIZES = (16, 64)
SHARES = (0.5, 0.8)
CONGESTION = 0.05
PARTS = ("a node", "two nodes", "a switch", "uplinks")
# A fault that spares the fabric's own pair tests is the harder one to find.
SPANS = {"all tests across nodes": ("pair", "group"), "group jobs only": ("group",)}
HUNG = Job([], "timeout", "unknown", "not finished after 420 s")
OUTCOMES = ("rejected", "held back", "warned", "passed", "with a sound part rejected")


def outcome(spans, part, effect, share, size, seed, has_topology):
    chance, names = random.Random(seed), [name_of(number) for number in range(size)]
    leaf = chance.randrange(size // leaf_size(size))
    under = set(names[leaf * leaf_size(size) :][: leaf_size(size)])
    sick = set(chance.sample(names, {"a node": 1, "two nodes": 2}.get(part, 0)))
    between = {"a switch": {f"switch leaf{leaf}"}, "uplinks": {f"uplinks of leaf{leaf}"}}.get(part, set())

    def script(check, nodes, job):
        is_through = not (sick or under).isdisjoint(nodes) and not (part == "uplinks" and under >= {*nodes})
        if check.span in SPANS[spans] and nodes[1:] and is_through and chance.random() < share:
            return HUNG if effect == "hangs" else job if check.name.startswith("pytorch") else job.scaled(0.5)
        return job

    cluster = cluster_of(size, [], seed, has_topology, CONGESTION, script=script)
    verdict = cluster.verdict
    nodes = {node for node, state in verdict.states.items() if state == "reject"}
    parts = set(verdict.parts_between("reject"))
    if parts - between or nodes & cluster.healthy - sick:
        return "with a sound part rejected"
    if sick <= nodes and between <= parts:
        return "rejected"
    states = {verdict.states[node] for node in sick} or {verdict.state}
    return "passed" if "accept" in states else "warned" if "warn" in states else "held back"


def _call(task):
    return outcome(*task)


def main(fleets=FLEETS):
    with ProcessPoolExecutor() as pool:
        for spans, part, effect, share in product(SPANS, PARTS, ("hangs", "halves"), SHARES):
            # Only a topology can name a switch or its uplinks.
            topologies = (True, False) if "node" in part else (True,)
            cases = product(SIZES, range(FIRST_SEED, FIRST_SEED + fleets), topologies)
            counts = Counter(pool.map(_call, [(spans, part, effect, share, *case) for case in cases]))
            told = ", ".join(f"{counts[name]} {name}" for name in OUTCOMES)
            print(f"{part}, {effect} {share:.0%} of {spans}: of {counts.total()} fleets {told}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
