"""Jobs that fail or excel by chance blame no part."""

import random

import pytest

from sb.verdict.load.source import load
from sb.verdict.references.history import earlier_run
from tests.perf.campaign import FABRIC
from tests.support.campaign import Cluster, Fault, Job, name_of, shipped

TRAINING, ALL_REDUCE = "pytorch-gpt2-medium", "nccl-bw:fleet"
FAILED = Job([], "failed", "unknown", "connection reset")


def failing(share, seed):
    chance = random.Random(seed)
    return lambda *_: chance.random() < share and FAILED


@pytest.mark.parametrize("only", [FABRIC, ("gemm-flops", "mem-bw")])
@pytest.mark.parametrize("seed", range(3))
def test_where_jobs_often_fail_by_chance_only_the_node_that_always_fails_is_rejected(only, seed):
    by_chance, bad = failing(0.08, seed), name_of(7)
    cluster = Cluster(
        64, seed=seed, only=only, script=lambda _, nodes, job: FAILED if bad in nodes else by_chance()
    )
    cluster.accept()
    assert {node: state for node, state in cluster.troubled.items() if state != "warn"} == {bad: "reject"}
    assert {finding.severity for _, finding in cluster.verdict.fabric} <= {"warn"}


@pytest.mark.parametrize(("check", "size", "number"), [(ALL_REDUCE, 4, 2), (TRAINING, 1, 1)])
def test_a_groups_check_is_repeated_whichever_of_its_runs_failed(check, size, number):
    sizes = []

    def script(_, nodes, job):
        sizes.append(len(nodes))
        return (len(nodes), sizes.count(size)) == (size, number) and FAILED

    cluster = Cluster(4, noise=0.3, only=[check], script=script).accept()
    assert sizes.count(size) > number
    assert cluster.verdict.state == "warn"


def test_one_lucky_run_of_a_pair_does_not_make_the_other_nodes_slow():
    def script(_, nodes, job):
        if len(cluster.batches) == 1:
            return FAILED
        is_lucky = len(cluster.batches) == 2 and name_of(0) in nodes
        for value in job.values if is_lucky else ():
            value["value"] *= 1.3 if value["better"] == "higher" else 1
        return job

    cluster = Cluster(4, noise=0.3, only=[TRAINING], script=script)
    assert (cluster.accept().troubled, cluster.verdict.exit_code) == ({}, 0)


def test_a_pair_that_repeats_its_lead_does_show_that_the_others_are_slow():
    faults = [Fault("crowded", name_of(number)) for number in (2, 3)]
    cluster = Cluster(4, faults, noise=0.3, only=[ALL_REDUCE]).accept()
    assert cluster.troubled == {fault.where: "reject" for fault in faults}


def test_two_of_four_nodes_that_hang_are_rejected_with_only_two_partners():
    faults = [Fault("hang", name_of(number)) for number in (0, 1)]
    cluster = Cluster(4, faults, noise=0.3, only=[TRAINING]).accept()
    assert cluster.troubled == {fault.where: "reject" for fault in faults}
    assert len(cluster.batches) < 10


@pytest.mark.parametrize("seed", range(6))
def test_a_node_that_hangs_is_rejected_though_other_groups_fail_by_chance(seed):
    cluster = Cluster(
        8, [Fault("hang", name_of(1))], seed, noise=0.3, only=[ALL_REDUCE], script=failing(0.05, seed)
    )
    held = {node: state for node, state in cluster.accept().troubled.items() if state != "warn"}
    assert held == {name_of(1): "reject"}


@pytest.mark.parametrize("factor", [0.96, 0.95])
@pytest.mark.parametrize("seed", range(4, 8))
def test_gpus_that_are_all_a_little_slower_in_their_repeats_pass(seed, factor):
    cluster = Cluster(
        16,
        seed=seed,
        slow_processes=0.02,
        only=["gemm-flops"],
        script=lambda _, nodes, job: len(cluster.batches) > 1 and job.scaled(factor),
    )
    assert cluster.accept().verdict.exit_code == 0


def test_a_collective_that_runs_again_after_a_later_rejection_is_repeated_if_it_meets_congestion():
    def script(check, nodes, job):
        if check.name == "nccl-bw:alltoall" and len(nodes) == 14:
            runs.append(nodes)
            return len(runs) == 1 and job.scaled(0.5)
        return None

    runs, faults = [], [Fault("hang", name_of(1)), Fault("straggler", name_of(2), 3)]
    cluster = Cluster(16, faults, noise=0.3, script=script).accept()
    assert len(runs) > 1
    assert cluster.troubled == {fault.where: "reject" for fault in faults}


@pytest.mark.parametrize("check", [ALL_REDUCE, TRAINING])
def test_two_nodes_repeat_a_job_that_failed_once(check):
    failures = iter([FAILED])
    cluster = Cluster(2, noise=0.3, only=[check], script=lambda *_: next(failures, None)).accept()
    assert (cluster.troubled, cluster.verdict.state) == ({}, "warn")


@pytest.mark.parametrize("seed", range(8))
def test_the_noise_of_training_does_not_make_a_lone_node_warn(seed):
    cluster = Cluster(1, seed=seed, slow_processes=0.01, only=[TRAINING]).accept()
    assert not [one for one in cluster.verdict.findings[name_of(0)] if one.check == "peers"]


@pytest.mark.parametrize(("factor", "state"), [(0.9, "accept"), (0.8, "incomplete")])
def test_training_across_nodes_must_lose_more_than_its_noise_against_history(factor, state):
    def script(_, nodes, job):
        for one in job.values:
            if one["peers"]:
                one["value"] *= factor if one["better"] == "higher" else 1 / factor

    fleet = {"noise": 0.01, "only": [TRAINING]}
    history = (earlier_run(load(Cluster(4, **fleet).accept().save(), shipped()[1])),)
    assert Cluster(4, script=script, **fleet).accept(history=history).verdict.state == state


def test_a_lucky_training_run_does_not_become_the_history_of_its_group():
    luck = iter([0.7])

    def script(_, nodes, job):
        factor = next(luck, 1) if nodes[1:] else 1
        for one in job.values:
            one["value"] *= factor if one["peers"] and one["better"] == "lower" else 1

    fleet = {"noise": 0.01, "only": [TRAINING]}
    earlier = Cluster(4, script=script, **fleet).accept()
    (check,) = (one for one in shipped()[0] if one.name == TRAINING)
    for _ in range(2):
        earlier.run(check, [tuple(earlier.names)])
    history = (earlier_run(load(earlier.save(), shipped()[1])),)
    assert not Cluster(4, **fleet).accept(history=history).troubled
