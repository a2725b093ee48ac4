"""Jobs across many nodes: their sizes, their references, and what a slow one is blamed on."""

from dataclasses import replace

import pytest

from sb.errors import Exit
from sb.report.acceptance.data import ReportData
from sb.report.acceptance.fleet_sections import group_sizes
from sb.verdict.load.run import read_run
from sb.verdict.settings.limits import Floor, MachineType
from sb.verdict.stored import read_history
from tests.support.campaign import Cluster, Fault, name_of, shipped
from tests.support.machines import MACHINES
from tests.support.stand_in_node import surveyed

FLEET, ALL_TO_ALL, TRAINING = "nccl-bw:fleet", "nccl-bw:alltoall", "pytorch-gpt2-medium"
N1 = name_of(1)


def cluster(size, *faults, only=(ALL_TO_ALL, FLEET), **conditions):
    return Cluster(size, list(faults), only=("nccl-bw", *only), noise=0.2, **conditions)


def floor(least, metrics=f"{FLEET}/allreduce_.*_busbw"):
    limits = shipped()[2]
    own = {"ordered": MachineType(floors=(Floor(metrics, least),))}
    return replace(limits, types=own, from_a_file=True, shipped=limits.types)


def sizes(done, check):
    batches = (batch.jobs for batch in done.batches if batch.jobs[0].check.name == check)
    return [[len(job.nodes) for job in probes] for probes in batches]


def between(done):
    return [(one.severity, one.part, len(nodes)) for nodes, one in done.verdict.fabric]


def test_collectives_run_in_each_leaf_in_doubling_groups_and_last_across_all():
    done = cluster(18, leaf_size=6).accept()
    assert done.verdict.state == "accept"
    expected = [[18], [6, 6, 6], [4, 4, 4, 4, 2], [8, 8], [18]]
    assert sizes(done, ALL_TO_ALL) == sizes(done, FLEET) == expected
    before = len(done.batches)
    assert len(done.accept().batches) == before


def test_a_short_budget_goes_to_the_whole():
    done = cluster(16, only=[FLEET]).accept(seconds=140)
    assert (done.verdict.state, sizes(done, FLEET)) == ("accept", [[16]])


@pytest.mark.parametrize("size", [3, 4, 16])
def test_a_slow_group_is_narrowed_to_its_node_and_runs_again_without_it_and_after_its_repair(size):
    done = cluster(size, Fault("crowded", N1, factor=0.6), congestion=0.15).accept(limits=floor(170))
    assert (done.troubled, between(done), sizes(done, FLEET)[-1]) == ({N1: "reject"}, [], [size - 1])
    assert done.only_finding(N1).value == pytest.approx(0.6 * done.only_finding(N1).expected, rel=0.03)
    done.faults.clear()
    assert done.accept(recheck=True, limits=floor(170)).verdict.state == "accept"
    assert sizes(done, FLEET)[-1] == [size]


def test_nodes_are_not_accepted_until_they_have_run_together_without_the_slow_one():
    def slow():
        return cluster(8, Fault("crowded", N1, factor=0.6), only=[FLEET])

    rounds = sizes(slow().accept(), FLEET).index([7])
    done = slow().accept(seconds=30 + 40 * rounds + 39)
    assert done.troubled == {**dict.fromkeys(done.names, "incomplete"), N1: "reject"}
    assert done.accept().troubled == {N1: "reject"}


@pytest.mark.parametrize(
    ("faults", "conditions", "part", "nodes"),
    [
        ([Fault("crowded", "leaf1")], {}, "switch leaf1", 6),
        ([Fault("crowded", "leaf1", "uplinks")], {}, "uplinks of leaf1", 6),
        ([], {"across_leaves": 0.5}, "spine", 24),
        ([], {"across_leaves": 0.5, "knows_leaves": False}, "links between groups", None),
        ([Fault("crowded", f"leaf{leaf}") for leaf in range(4)], {}, "group", 24),
    ],
)
def test_what_many_nodes_share_is_one_finding_and_rejects_none_of_them(faults, conditions, part, nodes):
    done = cluster(24, *faults, leaf_size=6, **conditions).accept()
    ((severity, named, members),) = between(done)
    assert (severity, named, nodes in (None, members)) == ("reject", part, True)
    assert "reject" not in done.troubled.values()


@pytest.mark.parametrize("nodes", [2, 3, 4])
def test_a_switch_that_slows_collectives_is_one_finding_in_a_small_leaf_and_in_training(nodes):
    fault = Fault("crowded", "leaf4", factor=0.6)
    done = cluster(16 + nodes, fault, only=(ALL_TO_ALL, TRAINING, FLEET), leaf_size=4).accept()
    assert between(done) == [("reject", "switch leaf4", nodes)]
    assert done.troubled == dict.fromkeys(done.names[16:], "incomplete")
    assert done.rounds[ALL_TO_ALL] < 20


def test_a_suspect_meets_partners_of_several_leaves_since_one_leafs_uplinks_may_be_slow():
    fault = Fault("crowded", "leaf1", "uplinks", 0.6)
    done = Cluster(8, [fault], 2, leaf_size=2, slow_processes=0.01, congestion=0.15).accept()
    assert (done.troubled, between(done)) == ({}, [("reject", "uplinks of leaf1", 2)])


@pytest.mark.parametrize("seed", range(4))
def test_congestion_rejects_nothing(seed):
    done = cluster(16, leaf_size=4, congestion=0.15, seed=seed).accept(limits=floor(180))
    assert (done.troubled, between(done)) == ({}, [])


@pytest.mark.parametrize("seed", range(3))
def test_a_leaf_that_loses_just_the_tolerance_gets_none_of_its_nodes_rejected(seed):
    faults = [Fault("crowded", "leaf2", None, 0.9)]
    done = Cluster(32, faults, seed, leaf_size=4, only=("nccl-bw", ALL_TO_ALL, FLEET)).accept()
    assert "reject" not in done.troubled.values()


def test_a_floor_is_about_the_largest_group_and_blames_no_node():
    """Two of these nodes reach 190 GB/s, and more of them 184."""
    done = cluster(6).accept(limits=floor(187))
    assert (done.troubled, done.verdict.exit_code) == ({}, Exit.FAILED)
    ((nodes, finding),) = done.verdict.fabric
    assert (nodes, finding.part, finding.check, finding.expected) == (done.names, "group", "limits", 187)


def test_a_floor_decides_on_a_fleet_that_is_below_its_history(tmp_path):
    history = read_history(cluster(8).accept().save(), tmp_path, shipped()[1])
    done = cluster(8, script=lambda check, _, job: check.name == FLEET and job.scaled(0.85))
    assert done.accept(history=history).verdict.state == "incomplete"
    assert done.accept(history=history, limits=floor(145)).verdict.state == "warn"


def test_a_floor_for_one_nodes_all_reduce_is_not_the_fleets():
    assert cluster(4).accept(limits=floor(220, "nccl-bw/allreduce_.*_busbw")).verdict.state == "accept"


@pytest.mark.parametrize(("name", "size"), [("hgx-h100", 2), ("hgx-h100", 12), ("gb200", 36)])
@pytest.mark.parametrize("check", [ALL_TO_ALL, FLEET])
def test_the_rails_are_the_measure_of_a_fleet_that_is_slow_throughout(name, size, check):
    def state(factor):
        def script(running, nodes, job):
            crosses = len({done.rack(node) or node for node in nodes}) > 1
            return running.name == check and crosses and job.scaled(factor)

        done = cluster(size, only=[check], machine=MACHINES[name], surveyed=surveyed(name), script=script)
        return done.accept().verdict.exit_code

    assert (state(1), state(0.6) != Exit.OK) == (Exit.OK, True)


def test_all_to_all_is_one_metric_though_its_size_is_rounded_to_the_ranks():
    def script(check, nodes, job):
        size = 2**31 // (128 * len(nodes)) * 128 * len(nodes)
        values = [{**one, "metric": f"alltoall_{size}_busbw"} for one in job.values]
        return check.name == ALL_TO_ALL and replace(job, values=values)

    done = cluster(7, only=[ALL_TO_ALL], script=script)
    assert done.accept(limits=floor(20, f"{ALL_TO_ALL}/alltoall_2147483648_busbw")).verdict.state == "accept"


@pytest.mark.parametrize(("factor", "code"), [(0.85, Exit.OK), (0.6, Exit.INCOMPLETE), (0.3, Exit.FAILED)])
def test_training_is_held_against_single_nodes(factor, code):
    def script(_, nodes, job):
        joint = [{**one, "value": one["value"] * factor} for one in job.values if one["rank"] is None]
        return len(nodes) > 1 and replace(
            job, values=[one for one in job.values if one["rank"] is not None] + joint
        )

    done = cluster(4, only=[TRAINING], script=script).accept()
    assert (done.verdict.exit_code, sizes(done, TRAINING)[:2]) == (code, [[4], [1, 1, 1]])
    assert ["single nodes" in one.reason for _, one in done.verdict.fabric] == [True] * (code != Exit.OK)
    assert "reject" not in done.troubled.values()


def test_the_report_draws_each_size_and_the_largest_group_stands_for_a_node():
    done = cluster(13, Fault("crowded", name_of(12))).accept()
    folder, thresholds = done.save(), done.criteria.thresholds
    fleet = read_run(folder, thresholds, done.criteria.checks)
    (series,) = (one for one in fleet.series() if one.name.startswith(ALL_TO_ALL))
    assert series.values[:12] == pytest.approx(0.85 * 25 * 95 / 88, rel=0.01)
    html = group_sizes(ReportData(folder, fleet, done.verdict, thresholds))
    assert html.count("by the size of the group") == 2
    assert html.count("what is usual for its rails") == 2
    assert (html.count("on 12"), html.count("with a rejected node")) == (2, 1)


@pytest.mark.parametrize("seed", [0, 3, 8, 9])
def test_the_runs_on_single_nodes_raise_no_doubt_of_their_own(seed):
    done = Cluster(8, seed=seed, only=(TRAINING,), slow_processes=0.01).accept()
    assert "on single nodes" in [batch.purpose for batch in done.batches]
    assert done.troubled == {}
    assert done.rounds[TRAINING] <= 11


@pytest.mark.parametrize(("size", "slow"), [(3, 1), (5, 4), (7, 6), (9, 8), (11, 9), (17, 16)])
def test_a_node_that_is_left_over_by_groups_of_each_size_is_still_compared(size, slow):
    done = Cluster(size, [Fault("crowded", name_of(slow), None, 0.8)], noise=0.3, only=[FLEET]).accept()
    assert done.troubled == {name_of(slow): "reject"}


@pytest.mark.parametrize(
    ("faults", "is_rejected"), [([], False), ([Fault("crowded", "n0008", None, 0.3)], True)]
)
def test_the_only_node_of_a_leaf_is_rejected_only_if_it_is_slower_than_the_spine(faults, is_rejected):
    done = cluster(9, *faults, leaf_size=4, across_leaves=0.5).accept()
    assert [node for node, state in done.troubled.items() if state == "reject"] == ["n0008"] * is_rejected


def test_the_only_whole_leaf_of_its_size_is_compared_with_groups_that_cross():
    done = cluster(16, Fault("crowded", N1, None, 0.7), only=(FLEET,), leaf_size=4, other_cpu=(6, 8, 13, 14))
    assert done.accept(limits=floor(100)).troubled == {N1: "reject"}
