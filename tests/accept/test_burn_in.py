"""What a burn-in shows while the speeds change from slice to slice."""

import random
from collections import Counter

import pytest

from tests.support.campaign import Cluster, Job, name_of

BAD = name_of(4)


def burned_in(factor, hours=3, **options):
    """`factor` gets the node, the GPU and the number of the slice, from 0."""
    slices = Counter()

    def script(check, nodes, job):
        if check.stage == "burn-in":
            for value in (one for one in job.values if one["better"]):
                value["value"] *= factor(nodes[0], value["rank"], slices[nodes])
            slices[nodes] += 1

    options = {"size": 8, "only": ["gemm-flops", "gpu-burn:short", "gpu-burn"]} | options
    cluster = Cluster(seed=1, noise=0.3, script=script, **options)
    return cluster.accept(burn_in=hours * 3600)


@pytest.mark.parametrize("hours", [3, 8])
@pytest.mark.parametrize("warm", [1, 0.95, 0.93])
def test_gpus_that_all_warm_up_hide_no_slow_one(warm, hours):
    cluster = burned_in(
        lambda *where: (warm if where[2] else 1) * (0.87 if where[:2] == (BAD, 3) else 1), hours
    )
    assert (cluster.troubled, cluster.only_finding(BAD).part) == ({BAD: "reject"}, "GPU 3")


@pytest.mark.parametrize("hours", [3, 8])
def test_a_fleet_that_collapses_in_the_last_slice_is_one_finding(hours):
    cluster = burned_in(lambda node, gpu, number: 0.5 if number >= hours - 1 else 1, hours)
    ((nodes, finding),) = cluster.verdict.fabric
    assert (nodes, finding.part, finding.check) == (cluster.names, "all GPUs", "shared")
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete")


def test_a_fleet_that_collapses_hides_no_gpu_that_loses_far_more():
    cluster = burned_in(lambda *where: 1 if where[2] < 2 else 0.2 if where[:2] == (BAD, 3) else 0.6)
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete") | {BAD: "reject"}


def test_a_node_that_was_slow_for_one_whole_slice_has_one_warning():
    cluster = burned_in(lambda node, gpu, number: 0.3 if (node, number) == (BAD, 1) else 1)
    finding = cluster.only_finding(BAD)
    assert (cluster.troubled, finding.part) == ({BAD: "warn"}, "all GPUs")
    assert finding.reason == "it lost 70% of its speed in one slice of the burn-in"


@pytest.mark.parametrize(
    "speeds", [[1, 0.6, 0.6, 0.6, 0.6, 1], [0.5, 0.5, 0.5, 0.5, 1, 1], [1, 0.85, 0.85], [1, 0.85, 0.85, 1]]
)
def test_a_loss_that_the_fleet_has_in_two_slices_is_one_finding_even_if_it_recovers(speeds):
    cluster = burned_in(lambda node, gpu, number: speeds[min(number, len(speeds) - 1)], len(speeds))
    ((nodes, finding),) = cluster.verdict.fabric
    assert (nodes, finding.check, cluster.verdict.exit_code) == (cluster.names, "shared", 3)


@pytest.mark.parametrize(("speed", "exit_code"), [(0.5, 3), (0.88, 0)])
def test_a_fleet_that_is_slow_from_the_first_slice_is_compared_with_its_short_burn(speed, exit_code):
    verdict = burned_in(lambda *_: speed).verdict
    assert (verdict.exit_code, len(verdict.fabric)) == (exit_code, bool(exit_code))


@pytest.mark.parametrize("speed", [0.756, 0.753, 0.75, 0.747])
def test_a_loss_of_all_gpus_that_is_just_gross_rejects_none_by_chance(speed):
    assert "reject" not in burned_in(lambda *_: speed, size=16).troubled.values()


def test_a_slow_first_slice_does_not_excuse_a_gpu_that_ends_slow():
    def factor(node, gpu, number):
        return 0.5 if (node, gpu) == (BAD, 3) and number in (0, 6, 7) else 1

    assert burned_in(factor, 8, only=["gemm-flops", "gpu-burn"]).troubled == {BAD: "reject"}


@pytest.mark.parametrize("first", [5, 6, 7])
@pytest.mark.parametrize("speed", [0.87, 0.8])
def test_a_gpu_that_slows_down_for_good_late_in_the_burn_in_is_rejected(speed, first):
    cluster = burned_in(lambda node, gpu, n: speed if (node, gpu) == (BAD, 3) and n >= first else 1, 8)
    assert (cluster.troubled, cluster.only_finding(BAD).part) == ({BAD: "reject"}, "GPU 3")


@pytest.mark.parametrize(("speed", "late", "state"), [(2, 0.8, "reject"), (0.85, 0.95, "warn")])
def test_a_late_loss_is_held_against_nodes_of_the_same_kind(speed, late, state):
    def factor(node, gpu, number):
        warm, own = 0.96 if number else 1, late if (node, gpu) == (BAD, 3) and number >= 5 else 1
        return warm * own * (speed if name_of(4) <= node < name_of(8) else 1)

    cluster = burned_in(factor, 8, size=16, other_cpu=range(4, 8), only=["gemm-flops", "gpu-burn"])
    assert cluster.troubled == {BAD: state}


@pytest.mark.parametrize("first", [5, 7])
def test_a_late_loss_on_one_of_two_nodes_does_not_reject_the_other(first):
    cluster = burned_in(lambda node, _, n: 0.8 if node == name_of(0) and n >= first else 1, 8, size=2)
    assert cluster.troubled.keys() == {name_of(0)}


def test_a_fast_repeat_does_not_undo_a_racks_last_two_slices():
    under = [name_of(number) for number in range(4)]
    cluster = burned_in(
        lambda node, _, n: 0.85 if node in under and n in (6, 7) else 1, 8, size=16, leaf_size=4
    )
    assert cluster.troubled == dict.fromkeys(under, "warn")


@pytest.mark.parametrize("seed", range(3))
def test_slow_processes_at_the_end_of_a_burn_in_reject_nothing(seed):
    cluster = Cluster(64, seed=seed, slow_processes=0.05, only=["gemm-flops", "gpu-burn"])
    assert "reject" not in cluster.accept(burn_in=8 * 3600).troubled.values()


def test_a_gpu_that_recovers_from_two_slow_slices_only_warns():
    cluster = burned_in(lambda node, gpu, n: 0.8 if (node, gpu) == (BAD, 3) and n in (6, 7) else 1, 8)
    assert cluster.troubled == {BAD: "warn"}


@pytest.mark.parametrize("speed", [0.65, 0.85])
@pytest.mark.parametrize("first", [1, 5])
def test_a_leaf_that_collapses_rejects_none_of_its_nodes(first, speed):
    under = [name_of(number) for number in range(4)]
    cluster = burned_in(
        lambda node, _, number: speed if node in under and number >= first else 1, 8, size=16, leaf_size=4
    )
    assert cluster.troubled == dict.fromkeys(under, "incomplete")
    assert {finding.part for _, finding in cluster.verdict.fabric} == {"nodes of leaf0"}


def test_slow_processes_in_a_long_burn_in_are_no_shared_loss():
    cluster = Cluster(8, slow_processes=0.02, noise=0.3, only=["gemm-flops", "gpu-burn"])
    assert (cluster.accept(burn_in=48 * 3600).verdict.fabric, cluster.verdict.exit_code) == ([], 0)


def with_failures(fails, size=8, hours=8):
    """`fails` gets the node and the number of its attempt, from 0."""
    tries = Counter()

    def script(check, nodes, job):
        tries.update(nodes if check.stage == "burn-in" else ())
        is_failed = check.stage == "burn-in" and fails(nodes[0], tries[nodes[0]] - 1)
        return is_failed and Job([], "failed", "unknown", "exit code 1")

    cluster = Cluster(size, noise=0.3, only=["gemm-flops", "gpu-burn"], script=script)
    return cluster.accept(burn_in=hours * 3600)


def test_a_node_that_fails_two_slices_where_no_other_fails_is_rejected():
    assert with_failures(lambda node, number: node == BAD and number in (1, 4)).troubled == {BAD: "reject"}


def test_a_slice_that_fails_on_all_nodes_excuses_no_other_failure_and_adds_to_none():
    cluster = with_failures(lambda node, number: number == 1 or (node == BAD and number in (3, 5)))
    assert cluster.troubled == dict.fromkeys(cluster.names, "warn") | {BAD: "reject"}
    once = with_failures(lambda node, number: number == 1 or (node, number) == (BAD, 3))
    assert once.troubled == dict.fromkeys(cluster.names, "warn")
    assert "failed 2 times, and then passed" in once.only_finding(BAD).reason


@pytest.mark.parametrize("count", [2, 3])
def test_nodes_that_keep_failing_do_not_excuse_each_other(count):
    own = {name_of(number): range(number, 9, 3) for number in range(count)}
    cluster = with_failures(lambda node, number: number in own.get(node, ()))
    assert cluster.troubled == dict.fromkeys(own, "reject")


@pytest.mark.parametrize(("numbers", "state"), [(range(1, 3), "warn"), (range(1, 99), "incomplete")])
def test_slices_that_fail_on_all_nodes_at_once_reject_none(numbers, state):
    cluster = with_failures(lambda node, number: number in numbers)
    assert cluster.troubled == dict.fromkeys(cluster.names, state)


@pytest.mark.parametrize("seed", range(2))
def test_where_slices_fail_by_chance_only_the_node_that_keeps_failing_is_rejected(seed):
    chance = random.Random(seed)
    cluster = with_failures(lambda node, number: (node == BAD and number) or chance.random() < 0.03, 32, 12)
    assert {node: state for node, state in cluster.troubled.items() if state != "warn"} == {BAD: "reject"}
