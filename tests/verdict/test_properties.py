"""What holds for every acceptance's folder, shown on seeded simulated fleets with faults and congestion."""

import json
import random
import re
import shutil
from operator import itemgetter

import pytest

from sb import api
from sb.results.findings import Finding
from tests.perf.campaign import cluster_of
from tests.support.campaign import Cluster, Fault, name_of, plant

SEEDS = range(6)


@pytest.fixture(scope="module", params=SEEDS)
def cluster(request):
    return cluster_of(
        12, plant(12, request.param) + plant(12, 100 + request.param), request.param, request.param % 2, 0.1
    )


@pytest.fixture
def copy(cluster, tmp_path):
    return shutil.copytree(cluster.save(), tmp_path / "copy")


def states(folder):
    verdict = api.judge(folder)
    return verdict["state"], {node: own["state"] for node, own in verdict["nodes"].items()}


def rewrite(path, change):
    lines = change([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def test_judging_the_folder_again_gives_the_very_same_verdict(cluster, copy):
    assert api.judge(copy) == cluster.verdict.as_json()


def test_the_order_of_values_does_not_matter(cluster, copy):
    rewrite(copy / "results.jsonl", lambda lines: random.Random(0).sample(lines, len(lines)))
    assert states(copy) == (cluster.verdict.state, cluster.verdict.states)


def test_the_names_of_nodes_do_not_matter(cluster, copy):
    names = dict(zip(cluster.names, random.Random(0).sample([f"x{n}" for n in range(12)], 12), strict=True))
    for path in copy.glob("*.json*"):
        path.write_text(re.sub(r"n\d{4}", lambda found: names[found[0]], path.read_text()))
    for old, new in names.items():
        (copy / "nodes" / old).rename(copy / "nodes" / new)
    assert states(copy) == (
        cluster.verdict.state,
        {names[n]: one for n, one in cluster.verdict.states.items()},
    )


@pytest.mark.parametrize("damage", ["delete", "zero", "skip"])
def test_no_node_passes_without_a_required_value(cluster, copy, damage):
    choose, required = random.Random(damage), {one.entry for one in cluster.criteria.checks if one.required}
    node = choose.choice(sorted(set(cluster.names) - cluster.troubled.keys()))
    lines = [json.loads(line) for line in (copy / "results.jsonl").read_text().splitlines()]
    target = choose.choice(
        [one for one in lines if one["node"] == node and one["better"] and one["benchmark"] in required]
    )
    if damage == "skip":
        skipped = {"status": "skipped", "reason": "it does not apply", "values": 0}
        jobs = {one["job"] for one in lines if (one["node"], one["benchmark"]) == (node, target["benchmark"])}
        rewrite(
            copy / "jobs.jsonl", lambda own: [one | (skipped if one["job"] in jobs else {}) for one in own]
        )
        rewrite(copy / "results.jsonl", lambda own: [one for one in own if one["job"] not in jobs])
    else:
        zeroed = [target | {"value": 0}] if damage == "zero" else []
        cell = itemgetter("job", "node", "metric", "rank")
        rewrite(
            copy / "results.jsonl", lambda own: [*(one for one in own if cell(one) != cell(target)), *zeroed]
        )
    assert states(copy)[1][node] in ("incomplete", "reject"), target


def test_exit_0_never_goes_with_a_rejection(cluster):
    assert '"reject"' in json.dumps(cluster.verdict.as_json())
    assert cluster.verdict.exit_code == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hardware_error_survives_every_resume_and_recheck(seed):
    choose = random.Random(seed)
    node, strikes = (
        name_of(choose.randrange(4)),
        choose.choice(["mem-bw", "nccl-bw", "ib-traffic", "pytorch-gpt2-medium"]),
    )
    errors = [Finding("GPU 3", "reject", "xid", "Xid 48", "Replace it.")]

    def script(check, nodes, job):
        job.findings = [(node, errors.pop())] if check.name == strikes and node in nodes and errors else []

    cluster = Cluster(4, seed=seed, noise=0.2, script=script).accept()
    for _ in range(4):
        assert cluster.accept(recheck=choose.random() < 0.6).troubled == {node: "reject"}


@pytest.mark.parametrize("size", [7, 10, 12, 16, 24])
@pytest.mark.parametrize("speed", [0.89, 0.87, 0.85, 0.8])
def test_a_slow_minority_of_any_size_does_not_pass(size, speed):
    for count in range(1, (size + 1) // 2):
        faults = [Fault("cpu", name_of(number), None, speed) for number in range(count)]
        done = Cluster(size, faults, count, only=["cpu-burn:short"]).accept()
        held = {node for node, state in done.troubled.items() if state != "warn"}
        assert held == {fault.where for fault in faults}, count
