"""Nodes pair only with their peers, but a fault of the fabric that they share is found for all."""

import random

import pytest

from sb.errors import Exit
from sb.verdict.settings.waivers import Waiver
from tests.perf.campaign import FABRIC
from tests.support.campaign import Cluster, Fault, Job, name_of

ONE_IN_EACH_LEAF = 3, 7, 11, 15


@pytest.mark.parametrize(("kind", "part"), [("switch", "switch leaf0"), ("uplinks", "uplinks of leaf0")])
def test_a_slow_leaf_gets_no_node_of_either_kind_rejected(kind, part):
    cluster = Cluster(
        16, [Fault(kind, "leaf0")], leaf_size=4, only=FABRIC, other_cpu=ONE_IN_EACH_LEAF
    ).accept()
    assert cluster.verdict.parts_between("reject") == [part]
    assert "reject" not in cluster.troubled.values()


def test_a_slow_switch_holds_back_the_kind_that_lives_only_under_it():
    cluster = Cluster(
        24, [Fault("switch", "leaf1", None, 0.85)], leaf_size=8, only=FABRIC, other_cpu=(13, 14, 15)
    )
    assert cluster.accept().troubled == dict.fromkeys(map(name_of, range(8, 16)), "incomplete")
    assert cluster.verdict.parts_between("reject") == ["switch leaf1"]


def test_a_slower_spine_is_named_though_one_kind_only_ever_meets_across_it():
    cluster = Cluster(16, leaf_size=4, across_leaves=0.8, only=FABRIC, other_cpu=ONE_IN_EACH_LEAF).accept()
    assert "spine" in [finding.part for _, finding in cluster.verdict.fabric]
    assert cluster.verdict.state == "incomplete"


def test_a_slow_link_of_the_smaller_kind_is_still_named():
    fault = Fault("link", name_of(7), 2, 0.85)
    cluster = Cluster(16, [fault], leaf_size=4, only=FABRIC, other_cpu=ONE_IN_EACH_LEAF).accept()
    assert (cluster.troubled, cluster.located(fault)) == ({fault.where: "reject"}, True)


def test_two_nodes_of_a_kind_with_a_slow_link_do_not_pass_beside_other_nodes():
    cluster = Cluster(8, [Fault("link", name_of(7), 3, 0.78)], only=FABRIC, other_cpu=(6, 7)).accept()
    assert cluster.troubled == {name_of(6): "incomplete", name_of(7): "incomplete"}


def test_uplinks_that_no_pair_of_peers_can_cross_do_not_pass_until_they_are_waived():
    cluster = Cluster(
        12, [Fault("uplinks", "leaf2", None, 0)], leaf_size=4, only=FABRIC, other_cpu=(8, 9, 10, 11)
    )
    ((_, finding),) = cluster.accept().verdict.fabric
    assert (finding.part, finding.check) == ("uplinks of leaf2", "untested")
    assert cluster.verdict.exit_code == Exit.INCOMPLETE
    assert (
        cluster.accept(waivers=(Waiver(reason="No job leaves it.", check="untested"),)).verdict.exit_code == 0
    )


def test_two_nodes_without_a_peer_in_their_leaves_meet_before_they_are_blamed_for_other_uplinks():
    fault = Fault("uplinks", "leaf0", 3, 0.7)
    cluster = Cluster(9, [fault], leaf_size=4, only=FABRIC, other_cpu=(4, 5, 6)).accept()
    assert cluster.located(fault)
    assert "reject" not in cluster.troubled.values()


def test_the_verdict_says_that_unlike_nodes_never_met():
    notes = Cluster(4, only=FABRIC, other_cpu=(0, 1)).accept().verdict.notes
    assert [note for note in notes if "different hardware were not tested" in note]


@pytest.mark.parametrize("name", ["gemm-flops", "gpu-burn"])
def test_a_job_that_fails_on_all_nodes_of_one_kind_rejects_none(name):
    def script(check, nodes, _):
        return (
            check.name == name and nodes[0] >= name_of(6) and Job([], "failed", "unknown", "no kernel image")
        )

    cluster = Cluster(10, only=["gemm-flops", "gpu-burn"], other_cpu=(6, 7, 8, 9), script=script)
    assert cluster.accept(burn_in=3600).troubled == dict.fromkeys(cluster.names[6:], "incomplete")


def test_one_of_three_peers_that_hangs_is_found_though_other_nodes_pass():
    cluster = Cluster(7, [Fault("hang", name_of(5))], only=["nccl-bw", "nccl-bw:fleet"], other_cpu=(4, 5, 6))
    assert cluster.accept().troubled == {name_of(5): "reject"}


def shared_by(cluster):
    return [(one.part, nodes) for nodes, one in cluster.verdict.fabric]


@pytest.mark.parametrize(("kind", "check"), [("copy", "mem-bw"), ("gpu", "gemm-flops")])
def test_a_loss_that_all_nodes_of_one_kind_share_is_one_finding(kind, check):
    faults = [Fault(kind, name_of(number), None, 0.6) for number in range(6, 10)]
    cluster = Cluster(10, faults, only=[check], other_cpu=(6, 7, 8, 9)).accept()
    assert cluster.troubled == dict.fromkeys(cluster.names[6:], "incomplete")
    assert shared_by(cluster) == [("all GPUs", cluster.names[6:])]


def test_so_is_their_decay_in_a_burn_in():
    def script(check, nodes, job):
        is_hot = check.name == "gpu-burn" and cluster.joined(nodes[0]).count("gpu-burn") > 1
        return is_hot and nodes[0] >= name_of(6) and job.scaled(0.72)

    cluster = Cluster(10, only=["gemm-flops", "gpu-burn"], other_cpu=(6, 7, 8, 9), script=script)
    assert cluster.accept(burn_in=4 * 3600).troubled == dict.fromkeys(cluster.names[6:], "incomplete")


def test_so_is_their_collapse_since_the_short_burn():
    def script(check, nodes, job):
        return check.name == "gpu-burn" and nodes[0] >= name_of(6) and job.scaled(0.5)

    cluster = Cluster(
        10, only=["gemm-flops", "gpu-burn:short", "gpu-burn"], other_cpu=(6, 7, 8, 9), script=script
    )
    assert cluster.accept(burn_in=3 * 3600).troubled == dict.fromkeys(cluster.names[6:], "incomplete")


@pytest.mark.parametrize(("hot", "others"), [(16, (15,)), (4, tuple(range(0, 16, 2)))], ids=["room", "rack"])
def test_heat_that_several_kinds_share_is_one_finding(hot, others):
    def script(check, nodes, job):
        is_hot = check.name == "gpu-burn" and cluster.joined(nodes[0]).count("gpu-burn") > 2
        return is_hot and nodes[0] < name_of(hot) and job.scaled(0.7)

    cluster = Cluster(16, only=["gemm-flops", "gpu-burn"], leaf_size=4, other_cpu=others, script=script)
    assert cluster.accept(burn_in=4 * 3600).troubled == dict.fromkeys(cluster.names[:hot], "incomplete")
    assert [nodes for _, nodes in shared_by(cluster)] == [cluster.names[:hot]]


@pytest.mark.parametrize("seed", range(8))
def test_other_kinds_show_that_a_burn_in_fails_by_chance(seed):
    def script(check, nodes, _):
        return (
            check.name == "gpu-burn" and chance.random() < 0.05 and Job([], "failed", "unknown", "it stopped")
        )

    chance = random.Random(seed)
    cluster = Cluster(
        16, seed=seed, only=["gemm-flops", "gpu-burn"], other_cpu=(12, 13, 14, 15), script=script
    )
    assert cluster.accept(burn_in=8 * 3600).verdict.state != "reject"
