"""A switch or uplinks that spoil only some of the tests through them are named, and none of their nodes."""

import random

import pytest

from tests.perf.campaign import FABRIC
from tests.support.campaign import Cluster, Fault, Job, name_of

HUNG = Job([], "timeout", "unknown", "not finished after 180 s")
LEAF = [name_of(number) for number in range(4, 8)]
ACROSS_NODES = (*FABRIC, "nccl-bw", "nccl-bw:fleet")


def spoiling(is_through, effect, share, seed):
    chance = random.Random(seed)

    def script(_, nodes, job):
        is_bad = len(nodes) > 1 and is_through(set(nodes)) and chance.random() < share
        return is_bad and (HUNG if effect == "hangs" else job.scaled(0.5))

    return script


def accepted(script, seed, faults=(), leaf_size=4):
    return Cluster(
        16, list(faults), seed, leaf_size, congestion=0.05, only=ACROSS_NODES, script=script
    ).accept()


def held(cluster):
    return {node: state for node, state in cluster.troubled.items() if state != "warn"}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("effect", "share"), [("hangs", 0.6), ("hangs", 0.8), ("halves", 0.8)])
def test_a_switch_is_rejected_and_its_nodes_wait(effect, share, seed):
    cluster = accepted(spoiling(lambda nodes: nodes & {*LEAF}, effect, share, seed), seed)
    assert {*cluster.verdict.parts_between("reject")} == {"switch leaf1"}
    assert held(cluster) == dict.fromkeys(LEAF, "incomplete")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("effect", ["hangs", "halves"])
def test_uplinks_are_rejected_and_no_path_is(effect, seed):
    cluster = accepted(spoiling(lambda nodes: nodes & {*LEAF} and nodes - {*LEAF}, effect, 0.7, seed), seed)
    assert ({*cluster.verdict.parts_between("reject")}, held(cluster)) == ({"uplinks of leaf1"}, {})


@pytest.mark.parametrize("seed", range(6))
def test_a_spine_that_slows_most_tests_across_gets_no_uplinks_rejected(seed):
    script = spoiling(lambda nodes: len({int(node[1:]) // 4 for node in nodes}) > 1, "halves", 0.7, seed)
    cluster = Cluster(16, [], seed, 4, only=FABRIC, script=script).accept()
    assert (cluster.verdict.parts_between("reject"), held(cluster)) == ([], {})
    assert "spine" in [finding.part for _, finding in cluster.verdict.fabric]


@pytest.mark.parametrize("seed", range(4))
def test_a_switch_that_slows_a_third_of_its_tests_hides_no_bad_link(seed):
    fault = Fault("link", LEAF[1], 3, 0.5)
    cluster = accepted(spoiling(lambda nodes: nodes & {*LEAF}, "halves", 0.35, seed), seed, [fault])
    assert fault.where in held(cluster)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("leaf_size", [4, None])
def test_nodes_that_hang_now_and_then_leave_no_path_rejected(leaf_size, seed):
    sick = {LEAF[0], name_of(13)}
    cluster = accepted(spoiling(sick.intersection, "hangs", 0.7, seed), seed, leaf_size=leaf_size)
    assert (held(cluster), cluster.verdict.parts_between("reject")) == (dict.fromkeys(sick, "reject"), [])


@pytest.mark.parametrize("seed", range(6))
def test_without_a_topology_no_link_is_rejected_for_a_node_that_slows_most_of_its_groups(seed):
    script = spoiling(lambda nodes: LEAF[0] in nodes, "halves", 0.8, seed)
    cluster = Cluster(16, seed=seed, only=["nccl-bw:alltoall", "nccl-bw:fleet"], script=script).accept()
    assert (held(cluster), cluster.verdict.parts_between("reject")) == ({LEAF[0]: "reject"}, [])


@pytest.mark.parametrize("seed", range(4))
def test_a_path_that_hangs_most_of_its_runs_explains_the_groups_around_it(seed):
    script = spoiling({name_of(0), name_of(1)}.issubset, "hangs", 0.8, seed)
    cluster = Cluster(
        4, seed=seed, only=(*FABRIC, "nccl-bw:fleet", "nccl-bw:alltoall"), script=script
    ).accept()
    assert (held(cluster), {*cluster.verdict.parts_between("reject")}) == ({}, {"path n0000 + n0001"})


@pytest.mark.parametrize("seed", range(4))
def test_uplinks_are_not_blamed_for_two_nodes_that_are_slow_with_each_other_too(seed):
    script = spoiling(set(LEAF[:2]).intersection, "halves", 0.8, seed)
    cluster = Cluster(16, [], seed, 2, only=FABRIC, script=script).accept()
    # Their switch would leave the same tests.
    assert held(cluster) == dict.fromkeys(LEAF[:2], "incomplete")
    assert cluster.verdict.parts_between("reject") in ([], ["switch leaf2"])


@pytest.mark.parametrize(
    ("leaf_size", "share", "slot", "seed"),
    [
        *((2, share, slot, seed) for share in (0.8, 0.9) for slot, seed in ((3, 2), (None, 8), (None, 12))),
        (2, 0.7, None, 8),
        (3, 0.9, None, 0),
        (3, 0.9, 3, 10),
        (3, 0.97, None, 8),
    ],
)
def test_a_small_switch_that_lets_a_few_tests_pass_gets_none_of_its_nodes_rejected(
    leaf_size, share, slot, seed
):
    fault = Fault("switch", "leaf1", slot, 0.5, share)
    cluster = Cluster(4 * leaf_size, [fault], seed, leaf_size, only=FABRIC).accept()
    assert cluster.located(fault)
    assert set(cluster.troubled.values()) == {"incomplete"}


@pytest.mark.parametrize(("leaf_size", "rails"), [(2, (0, 1)), (3, (0, 1, 2)), (4, (None, 3, 5))])
def test_links_that_fill_a_leaf_on_different_rails_are_no_switch(leaf_size, rails):
    faults = [Fault("link", name_of(number), rail, 0.6) for number, rail in enumerate(rails)]
    cluster = Cluster(4 * leaf_size, faults, 0, leaf_size, only=FABRIC).accept()
    assert all(map(cluster.located, faults))
    assert not cluster.verdict.fabric
