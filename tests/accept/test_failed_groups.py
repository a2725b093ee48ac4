"""A job across nodes that fails, or is slow now and then, is blamed on the part that spoils it."""

import random
from collections import Counter
from itertools import cycle

import pytest

from tests.support.campaign import Cluster, Fault, Job, name_of

TRAINING, ALL_TO_ALL, ALL_REDUCE = GROUP_CHECKS = "pytorch-gpt2-medium", "nccl-bw:alltoall", "nccl-bw:fleet"
HUNG = Job([], "timeout", "unknown", "not finished after 420 s")


def through_uplinks(leaf_size, share=1, seed=0):
    """Hang the jobs that leave the second leaf."""
    chance = random.Random(seed)

    def script(_, nodes, job):
        leaves = {int(node[1:]) // leaf_size for node in nodes}
        return 1 in leaves and len(leaves) > 1 and chance.random() < share and HUNG

    return script


def blocking(cluster):
    return [finding.part for _, finding in cluster.verdict.fabric if finding.severity != "warn"]


@pytest.mark.parametrize(("size", "leaf_size"), [(4, None), (16, None), (16, 4), (40, 2)])
@pytest.mark.parametrize(("share", "seed"), [(0.4, 0), (0.6, 1), (0.9, 2)])
def test_a_node_that_hangs_only_some_of_its_groups_is_rejected_and_no_path_is(size, leaf_size, share, seed):
    faults = [Fault("hang", name_of(3), chance=share)]
    cluster = Cluster(size, faults, seed, leaf_size, noise=0.3, only=GROUP_CHECKS).accept()
    failing = {node: state for node, state in cluster.troubled.items() if state != "warn"}
    assert (failing, blocking(cluster)) == ({name_of(3): "reject"}, [])


def test_the_others_take_every_check_without_a_node_that_only_the_last_one_convicts():
    bad, hangs = name_of(3), cycle([True, False])

    def script(check, nodes, job):
        if check.name != ALL_REDUCE:
            return bad in nodes and len(nodes) == 8 and HUNG
        return bad in nodes and next(hangs) and HUNG

    cluster = Cluster(8, noise=0.3, only=[TRAINING, ALL_REDUCE], script=script).accept()
    assert (cluster.troubled, blocking(cluster)) == ({bad: "reject"}, [])
    assert "runs in pairs, with" in cluster.only_finding(bad).reason


def test_two_nodes_that_hang_now_and_then_are_both_rejected():
    faults = [Fault("hang", name_of(number), chance=0.5) for number in (3, 20)]
    cluster = Cluster(32, faults, leaf_size=8, noise=0.3, only=GROUP_CHECKS).accept()
    assert (cluster.troubled, blocking(cluster)) == ({fault.where: "reject" for fault in faults}, [])


def test_one_hang_costs_seven_rounds_and_blames_no_node():
    def rounds(hangs):
        cluster = Cluster(16, noise=0.3, only=[ALL_REDUCE], script=lambda *_: next(hangs, None)).accept()
        assert (cluster.troubled, cluster.verdict.exit_code) == ({}, 0)
        return sum(batch.purpose == "in pairs" for batch in cluster.batches)

    assert (rounds(iter([])), rounds(iter([HUNG]))) == (0, 7)


@pytest.mark.parametrize(("size", "leaf_size"), [(12, 4), (16, 2), (16, 4), (20, 5), (64, 8)])
def test_uplinks_that_die_after_the_pair_tests_are_rejected_and_no_node_is(size, leaf_size):
    cluster = Cluster(
        size, leaf_size=leaf_size, noise=0.3, only=GROUP_CHECKS, script=through_uplinks(leaf_size)
    ).accept()
    assert (cluster.troubled, blocking(cluster)) == ({}, ["uplinks of leaf1"])


@pytest.mark.parametrize("seed", range(4))
def test_uplinks_that_fail_now_and_then_are_rejected_and_no_node_is(seed):
    script = through_uplinks(4, 0.6, seed)
    cluster = Cluster(16, [], seed, 4, noise=0.3, only=GROUP_CHECKS, script=script).accept()
    assert (cluster.troubled, blocking(cluster)) == ({}, ["uplinks of leaf1"])


def test_a_lucky_step_time_of_one_piece_of_the_fabric_does_not_blame_the_other_piece():
    def script(check, nodes, job):
        if len(nodes) == 4 and check.name == TRAINING:
            runs.append(nodes)
            for value in job.values:
                is_lucky = len(runs) == 1 and value["metric"].endswith("step_time")
                value["value"] *= 0.8 if is_lucky else 1
        return through_uplinks(4)(check, nodes, job)

    runs = []
    cluster = Cluster(8, leaf_size=4, noise=0.3, only=[ALL_TO_ALL, TRAINING], script=script).accept()
    assert (cluster.troubled, blocking(cluster)) == ({}, ["spine"])


@pytest.mark.parametrize(
    ("leaf_size", "share", "seed"), [(4, 0.7, 0), (4, 0.8, 1), (4, 0.9, 2), (None, 0.7, 0)]
)
def test_a_node_that_slows_most_of_its_groups_runs_is_rejected_and_no_link_is(leaf_size, share, seed):
    faults = [Fault("crowded", name_of(5), chance=share)]
    cluster = Cluster(16, faults, seed, leaf_size, noise=0.3, only=[ALL_TO_ALL, ALL_REDUCE]).accept()
    assert (cluster.troubled, blocking(cluster)) == ({name_of(5): "reject"}, [])


def through_switch(factor, share, seed=1):
    """Slow or hang the jobs of the second leaf of four nodes."""
    chance = random.Random(seed)

    def script(_, nodes, job):
        is_struck = any(int(node[1:]) // 4 == 1 for node in nodes) and chance.random() < share
        return is_struck and (job.scaled(factor) if factor else HUNG)

    return script


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize(("factor", "share"), [(0, 0.4), (0, 0.7), (0, 0.9), (0, 1), (0.5, 0.7), (0.5, 0.9)])
def test_a_switch_that_spoils_jobs_is_rejected_and_none_of_its_nodes_is(factor, share, size):
    script, under = through_switch(factor, share), map(name_of, range(4, 8))
    cluster = Cluster(size, leaf_size=4, noise=0.3, only=[ALL_TO_ALL, ALL_REDUCE], script=script).accept()
    assert (cluster.troubled, blocking(cluster)) == (dict.fromkeys(under, "incomplete"), ["switch leaf1"])
    assert len(cluster.batches) < 60


@pytest.mark.parametrize("seed", range(3))
def test_a_switch_that_is_slow_at_times_hides_no_node_that_always_is(seed):
    faults, script = [Fault("crowded", name_of(5))], through_switch(0.5, 0.25, seed)
    cluster = Cluster(16, faults, seed, 4, noise=0.3, only=[ALL_TO_ALL, ALL_REDUCE], script=script).accept()
    assert cluster.troubled[name_of(5)] in ("reject", "incomplete")


@pytest.mark.parametrize(("numbers", "share"), [((1, 2), 0.5), ((1, 2), 0.8), ((1, 2, 3), 1)])
@pytest.mark.parametrize("seed", range(3))
def test_bad_nodes_of_one_leaf_neither_excuse_each_other_nor_pass_for_their_switch(numbers, share, seed):
    faults = [Fault("hang", name_of(number), chance=share) for number in numbers]
    cluster = Cluster(16, faults, seed, 4, noise=0.3, only=GROUP_CHECKS).accept()
    assert (cluster.troubled, blocking(cluster)) == ({fault.where: "reject" for fault in faults}, [])


@pytest.mark.parametrize(("spoil", "exit_code"), [(lambda job: HUNG, 3), (lambda job: job.scaled(0.5), 0)])
def test_jobs_that_are_bad_every_other_time_are_reported_though_no_part_explains_it(spoil, exit_code):
    runs = Counter()

    def script(_, nodes, job):
        runs[frozenset(nodes)] += 1
        return len(nodes) in (2, 6) and runs[frozenset(nodes)] % 2 and spoil(job)

    cluster = Cluster(6, noise=0.3, only=["nccl-bw", ALL_REDUCE], script=script).accept()
    assert (cluster.verdict.exit_code, "reject" in cluster.troubled.values()) == (exit_code, False)
    parts = {
        finding.part for _, finding in cluster.verdict.fabric if finding.severity != "warn" or not exit_code
    }
    assert parts == {"group" if exit_code else "paths"}


def test_two_dead_nodes_that_fill_a_leaf_are_rejected_and_the_spine_is_not():
    faults = [Fault("hang", name_of(number)) for number in (4, 5)]
    cluster = Cluster(6, faults, leaf_size=4, noise=0.3, only=[ALL_REDUCE]).accept()
    assert (cluster.troubled, blocking(cluster)) == ({fault.where: "reject" for fault in faults}, [])
    assert len(cluster.batches) < 40


def test_the_ends_of_a_dead_path_are_cleared_by_three_passes():
    faults = [Fault("pair", f"{name_of(4)} {name_of(5)}", factor=0)]
    cluster = Cluster(16, faults, leaf_size=4, noise=0.3, only=[ALL_REDUCE]).accept()
    assert (cluster.troubled, blocking(cluster)) == ({}, ["path"])
    assert sum(batch.purpose == "in pairs" for batch in cluster.batches) <= 2 * 3


def test_nodes_that_always_hang_do_not_make_their_leaf_look_dead():
    faults = [Fault("hang", name_of(number)) for number in (16, 21, 40)]
    cluster = Cluster(64, faults, leaf_size=8, noise=0.3, only=[ALL_REDUCE]).accept()
    assert (cluster.troubled, blocking(cluster)) == ({fault.where: "reject" for fault in faults}, [])
    assert not any(batch.purpose == "in pairs" for batch in cluster.batches)


def test_the_others_run_again_without_a_node_that_is_found_only_after_the_last_run_of_all():
    bad, runs_of_all, hangs = name_of(3), [], cycle([HUNG, None])

    def script(_, nodes, job):
        runs_of_all.extend([nodes] * (len(nodes) == 8))
        return bad in nodes and len(runs_of_all) > 1 and next(hangs)

    cluster = Cluster(8, noise=0.3, only=[ALL_REDUCE], script=script).accept()
    assert (cluster.troubled, blocking(cluster)) == ({bad: "reject"}, [])
    assert 7 in [len(job.nodes) for batch in cluster.batches for job in batch.jobs]


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_that_hangs_often_but_passes_in_between_is_no_dead_path(seed):
    chance = random.Random(seed)

    def script(_, nodes, job):
        return len(nodes) > 1 and chance.random() < 0.35 and HUNG

    cluster = Cluster(16, seed=seed, leaf_size=4, noise=0.3, only=[ALL_REDUCE], script=script).accept()
    assert not cluster.verdict.parts_between("reject")


def test_a_straggler_is_measured_again_in_a_piece_where_a_dead_path_fails_the_whole():
    faults = [Fault("pair", f"{name_of(3)} {name_of(9)}", factor=0), Fault("straggler", name_of(7), 0, 0.6)]
    cluster = Cluster(16, faults, leaf_size=4, noise=0.3, only=GROUP_CHECKS).accept()
    assert (cluster.troubled, set(blocking(cluster))) == ({name_of(7): "reject"}, {"path"})
