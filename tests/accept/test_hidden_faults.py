"""A lesser fault hides no greater one, so its waiver lets none pass."""

import numpy as np
import pytest

from sb.verdict.settings.waivers import Waiver
from tests.perf.campaign import FABRIC
from tests.support.campaign import Cluster, Fault, name_of

N2 = name_of(2)
GEMM = ("gemm-flops",)
SHARED = (Waiver("as ordered", check="shared"),)
SWITCH = (Waiver("to be replaced", part="switch"), Waiver("to be replaced", check="fabric"))


def on(nodes, kind, slot, factor):
    return [Fault(kind, name_of(number), slot, factor) for number in range(nodes)]


HIDDEN = {
    "a shared rail": (FABRIC, on(12, "link", 2, 0.7), Fault("link", N2, 2, 0.2), SHARED),
    "a shared rail, one way": (FABRIC, on(12, "link", 2, 0.7), Fault("send", N2, 2, 0.2), SHARED),
    "a switch": (
        FABRIC,
        [Fault("switch", "leaf0", 2, 0.8)],
        Fault("link", N2, 2, 0.3),
        SWITCH,
    ),
    "a rack": (GEMM, on(4, "gpu", None, 0.8), Fault("gpu", N2, 3, 0.5), SHARED),
    "all GPUs": (
        GEMM,
        [Fault("gpu", N2, None, 0.8)],
        Fault("gpu", N2, 3, 0.5),
        (Waiver("capped", part="all GPUs"),),
    ),
    "all adapters": (
        FABRIC,
        [Fault("link", N2, None, 0.8)],
        Fault("link", N2, 3, 0.5),
        (Waiver("old cables", part="all adapters"),),
    ),
    "a rack's collectives": (
        ("nccl-bw:fleet",),
        on(4, "crowded", None, 0.7),
        Fault("crowded", N2, None, 0.2),
        SHARED,
    ),
}


@pytest.mark.parametrize("is_waived", [False, True])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_part_that_is_far_slower_than_the_fault_around_it_is_rejected(name, is_waived):
    checks, lesser, greater, waivers = HIDDEN[name]
    cluster = Cluster(16, [*lesser, greater], leaf_size=4, only=checks).accept(waivers=waivers * is_waived)
    parts = ["node"] if greater.kind == "crowded" else greater.parts
    (finding,) = (
        one for one in cluster.verdict.findings[N2] if one.part in parts and one.severity == "reject"
    )
    assert finding.value / finding.expected == pytest.approx(greater.factor, abs=0.05)
    assert [node for node, state in cluster.troubled.items() if state == "reject"] == [N2]


@pytest.mark.parametrize("name", HIDDEN)
def test_a_waiver_accepts_the_lesser_fault_alone(name):
    checks, lesser, _, waivers = HIDDEN[name]
    assert (
        "reject"
        not in Cluster(16, lesser, leaf_size=4, only=checks).accept(waivers=waivers).troubled.values()
    )


def rejected(cluster):
    """Return each rejected part, with its node's number if it has one, and its loss in tenths."""
    found = [(cluster.rows[node], one) for node, own in cluster.verdict.findings.items() for one in own]
    found += [(None, one) for _, one in cluster.verdict.fabric]
    return {
        (row, one.part): round(10 - 10 * one.value / one.expected)
        for row, one in found
        if one.severity == "reject"
    }


@pytest.mark.parametrize(
    ("checks", "faults", "waivers", "losses"),
    [
        (
            FABRIC,
            [Fault("switch", "leaf0", 2, 0.8), *on(2, "link", 2, 0.3)],
            SWITCH,
            {(0, "mlx5_2"): 7, (1, "mlx5_2"): 7},
        ),
        (
            FABRIC,
            [Fault("switch", "leaf0", 2, 0.8), Fault("uplinks", "leaf0", 2, 0.3)],
            SWITCH,
            {(None, "uplinks of leaf0 (mlx5_2)"): 7},
        ),
        (
            FABRIC,
            [*on(16, "link", 2, 0.8), Fault("switch", "leaf1", 2, 0.16)],
            (),
            {(None, "switch leaf1 (mlx5_2)"): 8},
        ),
        (
            GEMM,
            [*on(1, "gpu", None, 0.8), *(Fault("gpu", name_of(0), slot, 0.5) for slot in range(4))],
            (Waiver("capped", part="all GPUs"),),
            {(0, f"GPU {slot}"): 5 for slot in range(4)},
        ),
        (
            GEMM,
            [*on(4, "gpu", None, 0.85), *on(2, "gpu", None, 0.5)],
            SHARED,
            {(0, "all GPUs"): 5, (1, "all GPUs"): 5},
        ),
        (GEMM, [*on(10, "gpu", None, 0.8), Fault("gpu", N2, 3, 0.4)], SHARED, {(2, "GPU 3"): 6}),
    ],
    ids=["half a leaf", "uplinks", "a switch", "half the GPUs", "half a rack", "one GPU"],
)
def test_each_of_two_faults_keeps_its_own_figure(checks, faults, waivers, losses):
    assert rejected(Cluster(16, faults, leaf_size=4, only=checks).accept(waivers=waivers)) == losses


@pytest.mark.parametrize(
    ("fault", "losses"),
    [
        (Fault("link", N2, 2, 0.9), {(2, "mlx5_2"): 1}),
        (Fault("link", N2, 2, 0.8), {(2, "mlx5_2"): 2}),
        (Fault("uplinks", "leaf1", 2, 0.3), {(None, "uplinks of leaf1 (mlx5_2)"): 7}),
    ],
)
def test_a_slow_spine_hides_no_fault_and_changes_no_figure(fault, losses):
    assert rejected(Cluster(16, [fault], leaf_size=4, across_leaves=0.7, only=FABRIC).accept()) == losses


def test_a_slow_sender_in_a_split_fabric_does_not_take_its_group_with_it():
    faults = [Fault("send", name_of(5), 2, 0.6)]
    cluster = Cluster(16, faults, leaf_size=4, knows_leaves=False, across_leaves=0.5, only=["ib-traffic"])
    assert cluster.accept().troubled == {name_of(5): "reject"}


@pytest.mark.parametrize(("size", "slow", "state"), [(12, 8, "incomplete"), (16, 11, "warn")])
def test_links_that_are_a_little_slow_on_most_nodes_do_not_pass_in_silence(size, slow, state):
    cluster = Cluster(size, on(slow, "link", None, 0.85), only=FABRIC).accept()
    assert cluster.troubled == dict.fromkeys(cluster.names[:slow], state)


def test_two_waived_links_do_not_clear_seven_that_are_less_slow():
    faults, deep = [*on(9, "link", 2, 0.88), *on(2, "link", 2, 0.3)], [name_of(0), name_of(1)]
    cluster = Cluster(16, faults, only=FABRIC).accept(waivers=tuple(Waiver("known", node) for node in deep))
    assert cluster.troubled == dict.fromkeys(cluster.names[:9], "incomplete") | dict.fromkeys(deep, "warn")


@pytest.mark.parametrize("seed", range(12))
def test_a_busy_fabric_with_a_slow_spine_has_only_its_bad_link_rejected(seed):
    fault, waivers = Fault("send", N2, 5, 0.8), (Waiver("by design", part="spine", check="peers"),)
    cluster = Cluster(16, [fault], seed, 4, congestion=0.15, across_leaves=0.8, only=["ib-traffic"])
    assert rejected(cluster.accept(waivers=waivers)).keys() == {(2, "mlx5_5")}


def with_digests(change):
    def script(check, nodes, job):
        for value in job.values if (check.name, nodes[0]) == ("digest", N2) else ():
            value |= change(value["rank"])

    return Cluster(8, noise=0.3, only=[*GEMM, "digest"], script=script).accept()


def test_other_software_on_one_node_does_not_excuse_gpus_whose_results_waver():
    cluster = with_digests(lambda gpu: {"notes": {"digests": f"right {gpu}", "alike": "another driver"}})
    assert cluster.troubled == {N2: "incomplete"}


def test_a_digest_of_no_trials_proves_nothing():
    assert with_digests(lambda gpu: {"value": int(gpu != 5)}).troubled == {N2: "incomplete"}


@pytest.mark.parametrize("check", FABRIC)
@pytest.mark.parametrize(
    ("size", "slow", "least", "most"), [(32, 16, 0.07, 0.3), (32, 27, 0.05, 0.28), (6, 4, 0.18, 0.27)]
)
def test_links_that_have_each_lost_another_share_excuse_no_gross_loss(check, size, slow, least, most):
    losses = dict(enumerate(np.linspace(least, most, slow)))
    faults = [Fault("link", name_of(number), 3, 1 - loss) for number, loss in losses.items()]
    cluster = Cluster(size, faults, only=(check,)).accept()
    states = cluster.verdict.states
    assert {states[name_of(n)] for n, loss in losses.items() if loss > 0.255} <= {"reject", "incomplete"}
    assert {states[node] for node in cluster.healthy} == {"accept"}


@pytest.mark.parametrize(
    ("size", "slow"), [(12, (1, 8, 10, 11)), (12, (1, 2, 3, 4, 5)), (16, (0, 2, 3, 4, 10, 14))]
)
@pytest.mark.parametrize("kind", ["send", "receive"])
def test_one_way_faults_in_most_of_a_leaf_reject_no_uplinks_and_no_healthy_node(kind, size, slow):
    faults = [Fault(kind, name_of(number), 3, 0.7) for number in slow]
    cluster = Cluster(size, faults, leaf_size=4, only=("ib-traffic",)).accept()
    assert not [part for part in cluster.verdict.parts_between("reject") if part.startswith("uplinks")]
    assert "reject" not in {cluster.verdict.states[node] for node in cluster.healthy}
    assert {cluster.verdict.states[fault.where] for fault in faults} <= {"reject", "incomplete"}


@pytest.mark.parametrize("seed", range(3))
def test_the_only_mate_of_a_bad_link_is_not_rejected_for_their_uplinks(seed):
    link = Fault("link", name_of(4), 3, 0.5)
    cluster = Cluster(6, [Fault("uplinks", "leaf1", 3, 0.7), link], seed, 4, only=FABRIC).accept()
    assert cluster.located(link)
    assert cluster.troubled == {name_of(4): "reject", name_of(5): "incomplete"}


def test_one_node_beyond_a_leaf_cannot_show_that_its_uplinks_are_slow():
    faults = [Fault("receive", name_of(2), 3, 0.8), Fault("receive", name_of(4), 3, 0.67)]
    cluster = Cluster(5, faults, 121, 4, congestion=0.05, only=("ib-traffic",)).accept()
    assert all(map(cluster.located, faults))
    assert not cluster.verdict.fabric


@pytest.mark.parametrize(
    ("kind", "check", "factors"),
    [
        ("gpu", "gemm-flops", [0.74]),
        ("hbm", "mem-bw", [0.74]),
        ("copy", "mem-bw", [0.74]),
        ("adapter", "ib-loopback", [0.74]),
        ("board", "nccl-bw", [0.74]),
        ("link", "nccl-bw:pairs", [0.74, 0.79, 0.8]),
        ("link", "nccl-bw:pairs", [0.74, 0.78, 0.78, 0.79, 0.8]),
    ],
)
def test_a_gross_loss_that_no_peer_can_show_is_held_back_by_a_rating_or_floor(kind, check, factors):
    faults = [Fault(kind, name_of(number), None, factor) for number, factor in enumerate(factors)]
    cluster = Cluster(len(faults), faults, only=(check,)).accept()
    assert cluster.verdict.exit_code == 3
    assert "accept it with these floors" in cluster.only_finding(name_of(0)).action


def test_a_lone_node_within_the_tolerance_of_a_shipped_floor_only_warns():
    cluster = Cluster(1, [Fault("gpu", name_of(0), None, 0.86)], only=GEMM).accept()
    assert cluster.troubled == {name_of(0): "warn"}


def test_a_slight_shared_loss_hides_no_large_one_of_a_node_without_peers():
    faults, only = [Fault("board", N2, None, 0.8)], ("nccl-bw",)
    cluster = Cluster(8, faults, only=only, other_cpu=(2,), script=lambda *given: given[-1].scaled(0.95))
    assert cluster.accept().troubled == dict.fromkeys(cluster.names, "warn") | {N2: "incomplete"}


@pytest.mark.parametrize("seed", range(20))
def test_congestion_does_not_turn_one_slow_node_into_its_small_switch(seed):
    link = Fault("link", N2, None, 0.7)
    cluster = Cluster(12, [link], seed, 2, only=FABRIC, congestion=0.1).accept()
    assert (cluster.located(link), cluster.verdict.parts_between("reject")) == (True, [])


def test_a_neighbour_that_is_just_below_a_floor_excuses_no_node_that_is_far_below():
    faults = [Fault("board", name_of(0), None, 0.9), Fault("board", name_of(1), None, 0.965)]
    assert Cluster(2, faults, noise=0.1, only=("nccl-bw",)).accept().troubled[name_of(0)] == "incomplete"


@pytest.mark.parametrize(
    "factors",
    [(0.71, 0.72, 0.73, 0.74, 0.76, 0.79, 0.81, 0.81, 0.86, 0.86, 0.86), np.linspace(0.68, 0.89, 14)],
)
def test_nodes_that_have_each_lost_another_share_excuse_no_gross_loss(factors):
    faults = [Fault("cpu", name_of(number), None, factor) for number, factor in enumerate(factors)]
    cluster = Cluster(16, faults, noise=0.3, only=("cpu-burn:short",)).accept()
    states = cluster.verdict.states
    assert {states[one.where] for one in faults if one.factor < 0.735} <= {"reject", "incomplete"}
    assert {states[node] for node in cluster.healthy} == {"accept"}
