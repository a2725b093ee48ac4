"""The campaign's and the judge's decisions about links, on simulated fleets."""

import random
from dataclasses import replace
from itertools import cycle

import pytest

from sb.errors import Exit
from sb.results.findings import Finding
from sb.verdict.settings.waivers import Waiver
from tests.perf.campaign import FABRIC, fabric_rounds
from tests.support.campaign import Cluster, Fault, Job, name_of

N0, N1, N2, N3 = map(name_of, range(4))


def parts_between(cluster):
    return {finding.part: finding.severity for _, finding in cluster.verdict.fabric}


@pytest.mark.parametrize(("size", "seed"), [(64, 0), (65, 1), (100, 2), (201, 3)])
def test_four_rounds_locate_bad_nodes_and_adapters(size, seed):
    assert fabric_rounds(size, seed, seed % 2) <= 4


def test_every_survivor_runs_the_collective_and_no_bad_node_does():
    cluster = Cluster(17, [Fault("link", N1, 3)], leaf_size=4, only=FABRIC).accept()
    assert [node for node in cluster.names if "nccl-bw:pairs" not in cluster.joined(node)] == [N1]


@pytest.mark.parametrize("size", [3, 4, 6, 7])
@pytest.mark.parametrize("kind", ["link", "send", "receive"])
def test_in_a_small_fleet_the_partners_of_a_bad_rail_are_not_blamed(size, kind):
    cluster = Cluster(size, [Fault(kind, N1, 3, 0.9)], only=FABRIC).accept()
    assert (cluster.troubled, cluster.only_finding(N1).part, cluster.verdict.fabric) == (
        {N1: "reject"},
        "mlx5_3",
        [],
    )


@pytest.mark.parametrize("bad", range(0, 16, 3))
def test_a_rail_that_is_slow_in_one_direction_is_named_wherever_it_is(bad):
    cluster = Cluster(16, [Fault("send", name_of(bad), 5, 0.3)], leaf_size=4, only=FABRIC).accept()
    assert (cluster.troubled, cluster.only_finding(name_of(bad)).part) == ({name_of(bad): "reject"}, "mlx5_5")
    assert not cluster.verdict.fabric


@pytest.mark.parametrize("seed", range(4))
def test_two_slow_nodes_of_four_are_found_though_no_rating_shows_them(seed):
    faults = [Fault("link", node, None, 0.1) for node in (N1, N2)]
    cluster = Cluster(4, faults, seed, model="NVIDIA X900", only=["nccl-bw:pairs"]).accept()
    assert cluster.troubled == {N1: "reject", N2: "reject"}


def test_a_rail_that_is_slow_on_half_the_nodes_is_one_finding():
    cluster = Cluster(8, [Fault("link", name_of(n), 2, 0.8) for n in range(4)], only=FABRIC).accept()
    assert (parts_between(cluster), cluster.troubled) == (
        {"mlx5_2": "incomplete"},
        dict.fromkeys([N0, N1, N2, N3], "incomplete"),
    )


@pytest.mark.parametrize("size", [4, 6, 16, 32])
@pytest.mark.parametrize("seed", [0, 1, 3])  # With seed 2, congestion strikes seven of one node's nine tests.
def test_congestion_rejects_nothing(size, seed):
    cluster = Cluster(size, seed=seed, leaf_size=4, congestion=0.15, only=FABRIC).accept()
    assert cluster.verdict.exit_code == Exit.OK


def test_one_lucky_pair_test_blames_nobody():
    factors = iter([1.15])
    cluster = Cluster(4, only=["nccl-bw:pairs"], script=lambda _, nodes, job: job.scaled(next(factors, 1)))
    assert cluster.accept().verdict.state == "accept"


def test_a_link_that_flickers_warns():
    factors = cycle([0.5, 1, 0.5, 1, 1])
    cluster = Cluster(
        64, only=["nccl-bw:pairs"], script=lambda _, nodes, job: N1 in nodes and job.scaled(next(factors))
    )
    assert (cluster.accept().troubled, cluster.only_finding(N1).check) == ({N1: "warn"}, "repeats")


def with_latency(microseconds):
    def script(_, nodes, job):
        latency = {"metric": "ping_lat", "unit": "us", "better": "lower", "value": microseconds(nodes)}
        return replace(job, values=[*job.values, *(value | latency for value in job.values)])

    return Cluster(64, only=["nccl-bw:pairs"], script=script).accept()


def test_one_late_round_trip_is_no_fault_of_either_end():
    times = iter([13.5])
    assert with_latency(lambda _: next(times, 10)).verdict.state == "accept"


def test_a_node_whose_round_trips_are_all_late_warns():
    assert with_latency(lambda nodes: 13.5 if N1 in nodes else 10).troubled == {N1: "warn"}


def test_two_nodes_cannot_tell_whose_link_is_dead():
    assert Cluster(2, [Fault("link", N0, 3, 0)]).accept().troubled == {N0: "incomplete", N1: "incomplete"}


def test_a_rail_that_is_slow_on_all_nodes_is_held_to_its_ports_rate():
    cluster = Cluster(4, [Fault("link", name_of(n), 2, 0.4) for n in range(4)], only=FABRIC).accept()
    assert (parts_between(cluster), cluster.verdict.exit_code) == ({"mlx5_2": "reject"}, Exit.FAILED)
    assert set(cluster.troubled.values()) == {"incomplete"}


def test_a_collective_that_is_slow_between_all_nodes_is_held_to_the_sum_of_the_rails():
    cluster = Cluster(
        8, only=FABRIC, script=lambda check, _, job: check.name == FABRIC[1] and job.scaled(0.2)
    )
    assert parts_between(cluster.accept()) == {"network": "reject"}


@pytest.mark.parametrize("leaves", [2, 6])
def test_a_bad_switch_is_named_and_its_nodes_are_not_rejected(leaves):
    cluster = Cluster(4 * leaves, [Fault("switch", "leaf1", 2)], leaf_size=4, noise=0.2).accept()
    assert parts_between(cluster) == {"switch leaf1 (mlx5_2)": "reject"}
    assert cluster.troubled == {name_of(n): "incomplete" for n in range(4, 8)}


@pytest.mark.parametrize(
    ("size", "leaf_size", "slot", "factor"),
    [(18, 4, None, 0.6), (18, 4, 3, 0), (8, 2, 3, 0.85), (4, 2, None, 0)],
)
def test_a_bad_switch_with_only_two_nodes_is_named(size, leaf_size, slot, factor):
    fault = Fault("switch", f"leaf{(size - 1) // leaf_size}", slot, factor)
    cluster = Cluster(size, [fault], leaf_size=leaf_size, only=FABRIC).accept()
    assert cluster.located(fault)
    assert cluster.troubled == dict.fromkeys(cluster.names[-2:], "incomplete")


@pytest.mark.parametrize(
    ("second", "fleet", "state"),
    [
        # A switch that loses 20% would leave the same tests.
        (Fault("link", N3, 3, 0.8), {"leaf_size": 2}, "incomplete"),
        (Fault("link", N3, 4, 0.5), {"leaf_size": 2}, "reject"),
        (Fault("link", N3, 3, 0.5), {"leaf_size": 4, "other_cpu": (0, 1, 4, 5)}, "reject"),
    ],
    ids=["another loss", "another rail", "other nodes of the leaf are fast"],
)
def test_two_bad_links_in_a_leaf_do_not_pass_for_its_switch(second, fleet, state):
    cluster = Cluster(12, [Fault("link", N2, 3, 0.5), second], only=FABRIC, **fleet).accept()
    assert (cluster.troubled, parts_between(cluster)) == ({N2: "reject", N3: state}, {})


def test_one_rails_bad_uplinks_are_one_finding_though_a_collective_would_show_them_too():
    cluster = Cluster(32, [Fault("uplinks", "leaf2", 4)], leaf_size=4, only=FABRIC).accept()
    assert (parts_between(cluster), cluster.troubled) == ({"uplinks of leaf2 (mlx5_4)": "reject"}, {})


@pytest.mark.parametrize("across_leaves", [1, 0.6])
def test_bad_uplinks_are_told_from_oversubscription_and_from_their_nodes(across_leaves):
    faults = [Fault("uplinks", "leaf2", None, 0.3), Fault("link", name_of(17), 1, 0.3)]
    cluster = Cluster(48, faults, leaf_size=8, across_leaves=across_leaves, only=FABRIC).accept()
    assert parts_between(cluster) == {
        "uplinks of leaf2": "reject",
        **({"spine": "incomplete"} if across_leaves < 1 else {}),
    }
    assert cluster.troubled == {name_of(17): "reject"}


@pytest.mark.parametrize("size", [8, 32, 64])
def test_a_fabric_that_is_split_in_two_is_found_without_a_topology(size):
    cluster = Cluster(size, leaf_size=size // 2, knows_leaves=False, across_leaves=0.3, only=FABRIC).accept()
    assert (parts_between(cluster), cluster.troubled) == ({"links between groups": "reject"}, {})


def test_a_pair_that_stays_slow_between_sound_nodes_is_the_paths_fault():
    pair = sorted(Cluster(8, only=["ib-traffic"]).accept().batches[0].jobs[0].nodes)
    cluster = Cluster(8, [Fault("pair", " ".join(pair), 4)], only=["ib-traffic"]).accept()
    ((nodes, finding),) = cluster.verdict.fabric
    assert (nodes, finding.part, finding.severity, cluster.troubled) == (pair, "path (mlx5_4)", "reject", {})


def test_a_path_that_is_slow_in_most_of_its_tests_does_not_pass():
    pair, factors = (
        Cluster(4, only=["nccl-bw:pairs"]).accept().batches[0].jobs[0].nodes,
        cycle([0.1, 0.1, 1]),
    )
    cluster = Cluster(
        4,
        only=["nccl-bw:pairs"],
        script=lambda _, nodes, job: {*nodes} == {*pair} and job.scaled(next(factors)),
    )
    assert (list(parts_between(cluster.accept())), cluster.troubled) == (["path"], {})
    assert cluster.verdict.exit_code != Exit.OK


def test_a_waiver_for_an_oversubscribed_spine_hides_no_bad_uplinks():
    cluster = Cluster(32, [Fault("uplinks", "leaf2", None, 0.2)], leaf_size=4, across_leaves=0.6, only=FABRIC)
    cluster.accept(waivers=(Waiver("by design", part="spine", check="peers"),))
    assert parts_between(cluster) == {"spine": "warn", "uplinks of leaf2": "reject"}


def test_wrong_data_between_two_nodes_outlasts_a_recheck():
    errors = [Job([], "failed", "wrong-data", "the sum is wrong")]
    cluster = Cluster(4, only=["nccl-bw:pairs"], script=lambda *_: errors and errors.pop())
    for recheck in (False, True, True):
        assert (parts_between(cluster.accept(recheck=recheck)), cluster.troubled) == ({"path": "reject"}, {})


def test_a_members_bad_disk_does_not_explain_it():
    disk = Finding("nvme1n1", "reject", "disk-error", "a medium error", "Replace it.", 1)
    errors = [Job([], "failed", "wrong-data", "the sum is wrong", findings=[("n0000", disk)])]
    cluster = Cluster(2, only=["nccl-bw:pairs"], script=lambda *_: errors and errors.pop())
    for recheck in (False, True):
        cluster.accept(recheck=recheck, waivers=(Waiver("a scratch disk", "n0000", "nvme1n1"),))
        assert parts_between(cluster) == {"path": "reject"}


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_fabric_on_which_half_the_tests_are_slow_at_random_warns_and_hides_no_slow_node(seed):
    def cluster(*faults):
        busy = random.Random(seed)

        def script(check, nodes, job):
            return job.scaled(busy.choice([0.67, 1]))

        return Cluster(
            6, list(faults), seed, model="NVIDIA X900", only=["nccl-bw:pairs"], script=script
        ).accept()

    assert (cluster().troubled, parts_between(cluster())) == ({}, {"paths": "warn"})
    assert cluster(Fault("link", N1, None, 0.1)).troubled == {N1: "reject"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("slot", "rail"), [(2, " (mlx5_2)"), (None, "")])
@pytest.mark.parametrize(("kind", "part"), [("uplinks", "uplinks of leaf1"), ("switch", "switch leaf1")])
def test_a_dead_part_of_the_fabric_is_named_and_no_node_is_rejected(kind, part, slot, rail, seed):
    cluster = Cluster(16, [Fault(kind, "leaf1", slot, 0)], seed, leaf_size=4, only=FABRIC).accept()
    assert parts_between(cluster) == {part + rail: "reject"}
    assert cluster.troubled == {name_of(n): "incomplete" for n in range(4, 8) if kind == "switch"}
    cluster.faults.clear()
    assert cluster.accept(recheck=True).verdict.exit_code == Exit.OK


def test_dead_uplinks_hide_no_dead_adapter_behind_them():
    faults = [Fault("uplinks", "leaf1", 2, 0), Fault("link", name_of(9), 2, 0)]
    cluster = Cluster(32, faults, leaf_size=8).accept()
    assert (parts_between(cluster), cluster.only_finding(name_of(9)).part) == (
        {"uplinks of leaf1 (mlx5_2)": "reject"},
        "mlx5_2",
    )
    assert [node for node, state in cluster.troubled.items() if state != "warn"] == [name_of(9)]


def test_a_node_whose_first_partner_is_dead_is_not_blamed_for_its_dead_uplinks():
    faults = [Fault("uplinks", "leaf2", 2, 0), Fault("link", name_of(10), 2, 0)]
    assert Cluster(16, faults, 123, leaf_size=4, only=FABRIC).accept().troubled == {name_of(10): "reject"}


def test_two_nodes_meet_each_other_before_they_are_blamed_for_a_slow_spine():
    slow = [name_of(number) for number in (0, 1, 2, 3, 4, 5, 6, 7, 10, 12, 15)]
    faults = [Fault("link", node, None, 0.7) for node in slow]
    cluster = Cluster(16, faults, leaf_size=4, across_leaves=0.7, only=FABRIC).accept()
    assert set(cluster.troubled.values()) == {"incomplete"}


def test_a_rail_that_is_dead_in_one_direction_is_not_tried_without_end():
    cluster = Cluster(16, [Fault("send", N1, 2, 0)], leaf_size=4, only=FABRIC).accept()
    assert (cluster.troubled, cluster.only_finding(N1).part) == ({N1: "reject"}, "mlx5_2")
    assert cluster.fabric_rounds <= 12


@pytest.mark.parametrize("factor", [0, 0.5])
@pytest.mark.parametrize("seconds", [60, 120, 200])
def test_a_short_recheck_clears_no_uplinks_that_it_did_not_cross(seconds, factor):
    cluster = Cluster(16, [Fault("uplinks", "leaf1", None, factor)], 1, leaf_size=4, only=FABRIC).accept()
    assert "uplinks of leaf1" in parts_between(cluster.accept(seconds, recheck=True))
    assert (parts_between(cluster.accept()), cluster.troubled) == ({"uplinks of leaf1": "reject"}, {})


@pytest.mark.parametrize("factor", [0, 0.5])
def test_the_uplinks_of_two_leaves_in_four_are_no_spine(factor):
    cluster = Cluster(
        16, [Fault("uplinks", f"leaf{n}", None, factor) for n in (1, 2)], leaf_size=4, only=FABRIC
    )
    assert parts_between(cluster.accept()) == {f"uplinks of leaf{n}": "reject" for n in (1, 2)}


def test_dead_switches_over_half_of_the_nodes_reject_none():
    cluster = Cluster(16, [Fault("switch", f"leaf{n}", None, 0) for n in (0, 1)], leaf_size=4, only=FABRIC)
    assert parts_between(cluster.accept()) == {f"switch leaf{n}": "reject" for n in (0, 1)}
    assert cluster.troubled == dict.fromkeys(cluster.names[:8], "incomplete")


def test_a_switch_through_which_one_node_passes_is_not_dead():
    cluster = Cluster(
        16, [Fault("link", node, 2, 0) for node in (N0, N1, N2)], leaf_size=4, only=FABRIC
    ).accept()
    assert (parts_between(cluster), cluster.troubled) == ({}, dict.fromkeys((N0, N1, N2), "reject"))


def test_a_dead_spine_explains_the_failures_of_every_check():
    faults = [*(Fault("uplinks", f"leaf{n}", None, 0) for n in range(3)), Fault("send", name_of(9), 5)]
    cluster = Cluster(37, faults, leaf_size=16, only=FABRIC).accept()
    assert ([one.part for _, one in cluster.verdict.fabric], cluster.troubled) == (
        ["spine"],
        {name_of(9): "reject"},
    )


@pytest.mark.parametrize("seed", [1, 40, 43])
def test_a_slow_spine_does_not_make_a_busy_fabric_look_quiet(seed):
    cluster = Cluster(16, [], seed, 4, congestion=0.15, across_leaves=0.5, only=FABRIC)
    assert (
        cluster.accept(waivers=(Waiver("by design", part="spine", check="peers"),)).verdict.exit_code
        == Exit.OK
    )


@pytest.mark.parametrize(("size", "leaf_size"), [(16, 4), (64, 16)])
@pytest.mark.parametrize(("slot", "factor"), [(None, 0), (2, 0), (None, 0.5), (2, 0.7)])
def test_without_a_topology_bad_uplinks_reject_none_of_their_nodes(size, leaf_size, slot, factor):
    faults = [Fault("uplinks", "leaf1", slot, factor), Fault("link", N1, 5)]
    cluster = Cluster(size, faults, leaf_size=leaf_size, knows_leaves=False, only=FABRIC).accept()
    ((_, finding),) = cluster.verdict.fabric
    assert (finding.part.partition(" (")[0], finding.severity) == ("links between groups", "reject")
    assert any(line.startswith(f"group 2: {name_of(leaf_size)}, ") for line in finding.evidence)
    assert cluster.troubled == {N1: "reject"}


def test_without_a_topology_two_leaves_may_be_cut_off_on_different_rails():
    faults = [Fault("uplinks", "leaf0"), Fault("uplinks", "leaf1", 2)]
    cluster = Cluster(64, faults, leaf_size=8, knows_leaves=False, only=FABRIC).accept()
    assert (cluster.troubled, cluster.verdict.exit_code) == ({}, 1)


def test_a_mild_split_is_not_taken_for_the_congestion_beside_it():
    faults = [Fault("uplinks", "leaf0", None, 0.85)]
    cluster = Cluster(16, faults, 67, 4, knows_leaves=False, congestion=0.15, only=FABRIC).accept()
    assert parts_between(cluster)["links between groups"] == "incomplete"


def test_bad_adapters_that_are_slow_with_each_other_too_stay_rejected():
    faults = [Fault("link", name_of(number), 2) for number in range(5)]
    cluster = Cluster(64, faults, only=FABRIC).accept()
    assert (all(map(cluster.located, faults)), cluster.verdict.fabric, cluster.fabric_rounds) == (True, [], 4)


def test_a_pair_that_never_gives_a_value_is_not_asked_for_without_end():
    faults = [Fault("uplinks", "leaf1", 3), Fault("receive", name_of(5), None, 0)]
    cluster = Cluster(18, faults, 17, 6, knows_leaves=False, noise=0.3, only=FABRIC).accept()
    assert cluster.troubled == {name_of(5): "reject"}
    assert cluster.fabric_rounds < 40


def test_a_node_that_begins_to_hang_after_one_test_is_not_tried_without_end():
    hung = Job([], "timeout", "unknown", "not finished")
    cluster = Cluster(
        4, only=FABRIC, script=lambda _, nodes, job: cluster.batches[1:] and N1 in nodes and hung
    )
    assert cluster.accept().troubled == {N1: "reject"}
    assert cluster.fabric_rounds < 25


@pytest.mark.parametrize("size", [3, 5, 7, 9])
def test_a_rail_at_half_speed_on_an_odd_number_of_nodes_is_rejected(size):
    faults = [Fault("link", name_of(number), 3) for number in range(size)]
    assert parts_between(Cluster(size, faults, only=FABRIC).accept()) == {"mlx5_3": "reject"}


def test_a_node_that_must_cross_a_slow_spine_for_a_partner_is_not_rejected_for_it():
    faults = [Fault("link", "n0005", 5, 0.7), Fault("uplinks", "leaf1", 3)]
    cluster = Cluster(6, faults, leaf_size=4, only=FABRIC).accept()
    assert cluster.troubled == {"n0004": "incomplete", "n0005": "reject"}


def test_most_links_do_not_pass_because_each_is_slow_to_another_degree():
    faults = [Fault("link", name_of(number), None, 0.89 - 0.014 * number) for number in range(17)]
    assert Cluster(32, faults, only=["ib-traffic"]).accept().troubled[name_of(16)] != "warn"


def test_a_node_that_no_test_can_prove_is_not_told_to_resume():
    cluster = Cluster(9, leaf_size=4, across_leaves=0.5, only=["ib-traffic"]).accept()
    assert (cluster.troubled, cluster.verdict.can_resume) == ({"n0008": "incomplete"}, False)
    waivers = (
        Waiver("by design", part="spine", check="peers"),
        Waiver("tested by hand", node="n0008", check="left-out"),
    )
    assert cluster.accept(waivers=waivers).verdict.exit_code == Exit.OK
