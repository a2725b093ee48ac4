"""A recheck of some nodes sets their jobs aside, and must clear nothing else."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from sb.errors import Exit
from sb.results.findings import Finding
from sb.verdict.load.source import load
from sb.verdict.references.history import earlier_run
from sb.verdict.stored import CriteriaFlags, judge_results
from tests.perf import visits
from tests.support.campaign import Cluster, Fault, Job, plant, shipped

BAD, SOUND = "n0004", "n0000"
IN_GROUPS = ("nccl-bw", "nccl-bw:fleet")


def failing(status, cause):
    def script(check, nodes, job):
        return Job([], status, cause, "it stopped") if BAD in nodes and check.span == "group" else None

    return script


@pytest.mark.parametrize(
    ("faults", "script", "only"),
    [
        ([Fault("straggler", BAD, 3, 0.6)], None, ("pytorch-gpt2-medium",)),
        ([Fault("crowded", BAD, None, 0.6)], None, IN_GROUPS),
        ([], failing("timeout", "unknown"), IN_GROUPS),
        ([], failing("failed", "hardware"), IN_GROUPS),
    ],
    ids=["straggler", "slow in groups", "hang", "hardware error"],
)
def test_a_node_stays_rejected_when_its_witnesses_are_rechecked(faults, script, only):
    cluster = Cluster(
        6, list(faults), only=only, noise=0.3, **({"script": script} if script else {})
    ).accept()
    cluster.faults.clear()
    cluster.script = lambda *_: None
    for chosen in [SOUND], ["n0001", "n0002"], []:
        cluster.accept(recheck=bool(chosen), chosen=chosen)
        assert (cluster.troubled, cluster.verdict.fabric) == ({BAD: "reject"}, [])
    assert judge_results(cluster.save(), CriteriaFlags())[1].states == cluster.verdict.states


def test_its_own_recheck_clears_it():
    cluster = Cluster(6, [Fault("crowded", BAD, None, 0.6)], only=IN_GROUPS, noise=0.3).accept()
    cluster.faults.clear()
    cluster.accept(recheck=True, chosen=[SOUND])
    assert cluster.accept(recheck=True, chosen=[BAD]).troubled == {}


def with_a_slow_path():
    cluster = Cluster(16, only=("ib-traffic",), noise=0.3).accept()
    ends = sorted(cluster.batches[1].jobs[0].nodes)
    cluster = Cluster(16, [Fault("pair", " ".join(ends), 3, 0.5)], only=("ib-traffic",), noise=0.3).accept()
    assert [nodes for nodes, _ in cluster.verdict.fabric] == [ends]
    return cluster, ends


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize(("is_repaired", "exit_code"), [(False, 1), (True, 0)])
def test_the_ends_of_a_rejected_path_meet_again(end, is_repaired, exit_code):
    cluster, ends = with_a_slow_path()
    cluster.batches, cluster.faults = [], [] if is_repaired else cluster.faults
    assert cluster.accept(recheck=True, chosen=[ends[end]]).verdict.exit_code == Exit(exit_code)
    assert ends in [sorted(job.nodes) for batch in cluster.batches for job in batch.jobs]


def test_a_path_is_in_doubt_until_they_have():
    cluster, ends = with_a_slow_path()
    verdict = cluster.accept(seconds=0, recheck=True, chosen=ends[:1]).verdict
    assert [(nodes, one.severity) for nodes, one in verdict.fabric] == [(ends, "incomplete")]


def test_a_switch_stays_rejected_until_all_its_nodes_are_rechecked():
    fault = Fault("uplinks", "leaf1", None, 0.5)
    cluster = Cluster(16, [fault], leaf_size=4, only=("ib-traffic",), noise=0.3).accept()
    ((under, finding),) = cluster.verdict.fabric
    cluster.faults.clear()
    cluster.accept(recheck=True, chosen=[node for node in cluster.names if node not in under])
    assert cluster.verdict.parts_between("reject") == [finding.part]
    assert cluster.accept(recheck=True).verdict.exit_code == Exit(0)


def test_a_lost_value_is_measured_again_beside_a_rejected_partner():
    cluster = Cluster(
        4, [Fault("gpu", "n0001", 3, 0.5)], only=("gemm-flops", "ib-traffic"), noise=0.3
    ).accept()
    results = cluster.save() / "results.jsonl"
    lines = results.read_text().splitlines(keepends=True)
    lines.remove(next(one for one in lines if "ib-traffic@n0001+n0002" in one))
    results.write_text("".join(lines))
    assert judge_results(results.parent, CriteriaFlags())[1].states["n0002"] == "incomplete"
    assert cluster.accept().troubled == {"n0001": "reject"}


@pytest.mark.parametrize("seed", range(8))
def test_only_a_nodes_own_recheck_clears_it(seed):
    choose, kinds = random.Random(seed), ["gpu", "link", "send", "dead", "hang", "straggler"]
    faults = [*plant(8, seed, kinds=kinds), *plant(8, 100 + seed, kinds=kinds)]
    cluster = Cluster(8, faults, seed, noise=0.2).accept()
    left = set(cluster.troubled)
    assert set(cluster.troubled.values()) == {"reject"}
    cluster.faults.clear()
    for _ in range(3):
        chosen = choose.sample(cluster.names, 3)
        left.difference_update(chosen)
        assert cluster.accept(recheck=True, chosen=chosen).troubled == dict.fromkeys(left, "reject")
    assert cluster.accept(recheck=True).verdict.exit_code == Exit(0)


def ending_of(name, ending):
    return lambda check, nodes, job: check.name == name and BAD in nodes and ending(job)


HOT = Finding("GPU 1", "reject", "throttling", "thermal slowdown", "Cool it.")


@pytest.mark.parametrize("seconds", [200, 600])
@pytest.mark.parametrize(
    "script",
    [
        ending_of("cpu-memory-bw-latency", lambda job: job.scaled(0.5)),
        ending_of("gpu-copy-bw", lambda job: Job([], "timeout", "unknown", "it hung")),
        ending_of("gpu-burn:short", lambda job: replace(job, findings=[(BAD, HOT)])),
        ending_of("nccl-bw:alltoall", lambda job: job.scaled(0.4)),
    ],
    ids=["slow", "hung", "hot", "slow in groups"],
)
def test_a_short_recheck_does_not_drop_the_optional_check_that_rejected_the_node(script, seconds):
    cluster = Cluster(6, noise=0.3, script=script)
    assert cluster.accept().troubled == {BAD: "reject"}
    for _ in range(2):
        assert cluster.accept(seconds, recheck=True).troubled[BAD] in ("reject", "incomplete")
    cluster.script = None
    assert cluster.accept(recheck=True).troubled == {}


def test_an_optional_check_that_rejected_a_node_and_now_cannot_start_does_not_clear_it():
    cluster = Cluster(6, [Fault("memory", BAD)], noise=0.3).accept()
    cluster.script = ending_of("cpu-memory-bw-latency", lambda job: Job([], "failed", "setup", "no mlc"))
    assert cluster.accept(recheck=True).troubled == {BAD: "incomplete"}


def test_controls_that_have_become_as_slow_do_not_clear_a_node():
    cluster = Cluster(8, [Fault("memory", BAD, None, 0.6)], noise=0.3).accept()
    cluster.faults = [Fault("memory", node, None, 0.6) for node in cluster.names]
    assert (cluster.accept(recheck=True).troubled[BAD], cluster.verdict.exit_code) == ("incomplete", 3)


def slowed(factor, *checks):
    return lambda check, _, job: job.scaled(factor) if check.name.startswith(checks) else None


@pytest.mark.parametrize(
    ("factor", "checks", "hours"),
    [
        (0.88, ("gemm", "gpu-burn"), 3),
        (0.91, ("gemm", "gpu-burn"), 12),
        (0.94, ("gemm",), 0),
        (0.93, ("ib-traffic",), 0),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_fleet_that_has_slowed_since_the_first_visit_rejects_no_repaired_node(factor, checks, hours, seed):
    cluster = Cluster(8, [Fault("gpu", BAD, 3, 0.6)], seed).accept(burn_in=hours * 3600)
    cluster.faults, cluster.script = [], slowed(factor, *checks)
    assert cluster.accept(recheck=True, burn_in=hours * 3600).verdict.exit_code == Exit.OK


@pytest.mark.parametrize(("factor", "state"), [(0.93, "warn"), (0.78, "incomplete"), (0.7, "incomplete")])
def test_a_fabric_that_has_slowed_since_the_first_visit_is_one_loss(factor, state):
    cluster = Cluster(8, [Fault("link", BAD, 3, 0.6)], noise=0.3, only=["ib-traffic"]).accept()
    cluster.faults, cluster.script = [], slowed(factor, "ib-traffic")
    assert cluster.accept(recheck=True).verdict.state == state


def test_a_fabric_that_has_slowed_hides_no_link_that_is_slower_still():
    cluster = Cluster(8, [Fault("link", BAD, 3, 0.85)], noise=0.3, only=["ib-traffic"]).accept()
    cluster.script = slowed(0.93, "ib-traffic")
    assert cluster.accept(recheck=True).located(cluster.faults[0])
    assert [node for node, state in cluster.troubled.items() if state != "warn"] == [BAD]


@pytest.mark.parametrize(("kind", "speed", "warm"), [("gpu", 0.88, 0.94), ("cpu", 0.82, 0.88)])
def test_a_fleet_that_has_become_faster_clears_only_a_node_that_was_repaired(kind, speed, warm):
    only = ["gemm-flops", "cpu-burn:short"]
    faults = [Fault(kind, node, 3, speed) for node in (BAD, "n0006")]
    cluster = Cluster(8, faults, noise=0.3, only=only, script=slowed(warm, *only)).accept()
    cluster.faults, cluster.script = faults[:1], None
    assert cluster.accept(recheck=True).troubled == {BAD: "reject"}


def test_nodes_that_join_on_a_slower_day_are_not_rejected():
    cluster = Cluster(8, noise=0.3, only=["gemm-flops"])
    cluster.lost = {BAD: "no answer"}
    cluster.accept()
    cluster.lost, cluster.script = {}, slowed(0.88, "gemm")
    assert cluster.accept().verdict.exit_code == Exit.OK


@pytest.mark.parametrize(("kind", "speed", "control"), [("cpu", 0.87, 0.94), ("gpu", 0.85, 0.85)])
def test_one_control_that_has_slowed_clears_no_node(kind, speed, control):
    faults = [Fault(kind, BAD, 3, speed)]
    cluster = Cluster(8, faults, noise=0.3, only=["gemm-flops", "cpu-burn:short"]).accept()
    cluster.faults.append(Fault(kind, SOUND, None, control))
    assert cluster.accept(recheck=True).troubled[BAD] == "reject"


def test_two_controls_with_bad_links_are_no_drift_of_the_fabric():
    cluster = Cluster(5, [Fault("link", BAD, 3, 0.85)], noise=0.3, only=["ib-traffic"]).accept()
    cluster.faults += [Fault("link", node, 3, 0.85) for node in cluster.names[:2]]
    assert cluster.accept(recheck=True).troubled[BAD] in ("reject", "incomplete")


def test_healthy_nodes_that_join_slow_ones_are_accepted():
    slow = [f"n000{number}" for number in range(4)]
    cluster = Cluster(
        8, [Fault("cpu", node, None, 0.85) for node in slow], noise=0.3, only=["cpu-burn:short"]
    )
    cluster.lost = dict.fromkeys(cluster.names[4:], "no answer")
    cluster.accept()
    cluster.lost = {}
    assert cluster.accept().troubled == dict.fromkeys(slow, "incomplete")


@pytest.mark.parametrize("fault", [Fault("gpu", BAD, 5, 0.85), Fault("cpu", BAD), Fault("hbm", BAD, 1, 0.85)])
@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("others", [(0, 1), (0, 1, 2, 3)])
def test_nodes_of_other_hardware_clear_no_slow_node_at_a_later_visit(fault, joins, others):
    cluster = Cluster(10, [fault], only=["gemm-flops", "cpu-burn:short", "mem-bw"], other_cpu=others)
    cluster.lost = {BAD: "no answer"} if joins else {}
    cluster.accept().lost = {}
    assert cluster.accept(recheck=not joins).troubled == {BAD: "reject"}


@pytest.mark.parametrize("late", [2, 6])
def test_nodes_that_burn_in_on_a_cooler_day_are_not_rejected_and_blame_no_other(late):
    only = ["gemm-flops", "gpu-burn"]
    cluster = Cluster(12, only=only, script=slowed(0.93, *only))
    cluster.lost = dict.fromkeys(cluster.names[:late], "no answer")
    cluster.accept(burn_in=10800)
    cluster.lost, cluster.script = {}, slowed(1.03, *only)
    assert cluster.accept().verdict.exit_code == Exit.OK


@pytest.mark.parametrize("seed", range(6))
def test_a_control_is_not_held_to_what_the_others_reach_on_a_cooler_day(seed):
    only, warm = ["gemm-flops", "mem-bw"], slowed(0.91, "gemm")
    cluster = Cluster(16, [Fault("copy", BAD, 3, 0.8)], seed, only=only, script=warm)
    cluster.accept().accept(recheck=True)
    cluster.faults, cluster.script = [], None
    assert cluster.accept(recheck=True).verdict.exit_code == Exit.OK


def test_one_recheck_repeats_every_check_that_showed_a_slow_spine():
    cluster = Cluster(16, seed=1, leaf_size=4, across_leaves=0.7, noise=0.3).accept()
    assert cluster.verdict.parts_between("incomplete") == ["spine"]
    cluster.across_leaves = 1
    assert cluster.accept(recheck=True).verdict.state == "accept"


def test_wrong_bits_that_two_visits_found_are_one_finding_at_the_third():
    cluster = Cluster(6, [Fault("corruption", BAD, 1)], only=["digest", "gemm-flops"])
    cluster.lost = {SOUND: "no answer"}  # So the two visits count other numbers of devices.
    cluster.accept().lost = {}
    cluster.accept(recheck=True).faults = []
    assert cluster.accept(recheck=True).only_finding(BAD).check == "part-history"


@pytest.mark.parametrize("seed", range(8))
def test_over_three_visits_no_fault_passes_and_no_healthy_node_is_rejected(seed):
    counts = visits.outcome(seed)
    assert counts["located"] == counts["faults"] > 0
    assert (counts["rejected"], counts["failed"]) == (0, 0)


@pytest.mark.parametrize("is_repaired", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_cold_first_slice_of_a_control_is_no_drift(is_repaired, seed):
    def script(check, nodes, job):
        if check.name == "gpu-burn":
            slices[nodes] += 1
            return job.scaled(0.93 if slices[nodes] > 1 else 1).scaled(0.86 if nodes[0] in bad else 1, 3)
        return None

    slices, bad = Counter(), ["n0000", "n0001", "n0002"]
    cluster = Cluster(8, seed=seed, only=["gemm-flops", "gpu-burn:short", "gpu-burn"], script=script)
    assert cluster.accept(burn_in=4 * 3600).troubled == dict.fromkeys(bad, "reject")
    slices, bad = Counter(), [] if is_repaired else bad
    assert cluster.accept(recheck=True, burn_in=4 * 3600).troubled == dict.fromkeys(bad, "reject")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_repaired", [True, False])
def test_a_fabric_that_has_become_faster_holds_back_only_a_link_that_has_not(is_repaired, seed):
    check, link = "nccl-bw:pairs", Fault("link", BAD, 3, 0.85)
    cluster = Cluster(12, [link], seed, only=[check], script=slowed(0.85, check))
    assert cluster.accept().troubled[BAD] == "reject"
    cluster.faults, cluster.script = [link] * (not is_repaired), slowed(1.02, check)
    cluster.accept(recheck=True)
    assert (cluster.troubled, cluster.verdict.fabric) == ({} if is_repaired else {BAD: "reject"}, [])


@pytest.mark.parametrize("seed", range(2))
def test_a_rail_does_not_pass_because_the_whole_fabric_has_gained_a_little(seed):
    link = Fault("link", BAD, 3, 0.92)
    cluster = Cluster(16, [link], seed, only=["ib-traffic"], script=slowed(0.96, "ib-traffic")).accept()
    cluster.script = None
    assert cluster.accept(recheck=True).located(link)


def test_controls_that_fall_below_a_shipped_floor_draw_in_no_further_nodes():
    cluster = Cluster(64, [Fault("board", BAD, None, 0.7)], only=["nccl-bw"]).accept()
    cluster.faults, cluster.script = [], slowed(0.9, "nccl-bw")
    ((nodes, finding),) = cluster.accept(recheck=True).verdict.fabric
    assert (finding.severity, BAD in nodes) == ("incomplete", True)
    assert len(cluster.troubled) <= 3
    cluster.script = None
    assert cluster.accept(recheck=True).troubled == {}


def history_of(cluster):
    return (earlier_run(load(cluster.accept().save(), shipped()[1])),)


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_before_a_recheck_and_one_since_add_up_against_history(seed):
    only = ["gemm-flops"]
    history = history_of(Cluster(16, seed=seed, only=only))
    cluster = Cluster(16, [Fault("gpu", BAD, 2)], seed, only=only, script=slowed(0.93, *only))
    cluster.accept(history=history)
    cluster.faults, cluster.script = [], slowed(0.86, *only)
    assert cluster.accept(recheck=True, history=history).troubled[BAD] == "incomplete"


@pytest.mark.parametrize("factor", [0.94, 0.9])
def test_a_fabric_that_has_slowed_against_its_history_does_not_fall_into_groups(factor):
    only = ["ib-traffic"]
    history = history_of(Cluster(12, only=only))
    cluster = Cluster(12, [Fault("link", BAD, 2)], only=only).accept(history=history)
    cluster.faults, cluster.script = [], slowed(factor, *only)
    ((_, finding),) = cluster.accept(recheck=True, history=history).verdict.fabric
    assert (finding.part, finding.check, finding.severity) == ("all adapters", "shared", "incomplete")
