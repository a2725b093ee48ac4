"""The campaign's and the judge's decisions about single nodes, on simulated fleets."""

from dataclasses import replace

import msgspec
import pytest

from sb.errors import Exit
from sb.node.topology import Socket
from sb.report.exports import to_drain
from sb.results.findings import Finding
from sb.results.folder import SYS_INFO
from sb.verdict.load.source import load
from sb.verdict.references.history import earlier_run
from sb.verdict.settings.limits import Floor, Limits, MachineType, load_limits
from sb.verdict.settings.waivers import Waiver
from tests.perf.campaign import FABRIC, with_a_shared_loss, with_faults
from tests.support.campaign import Cluster, Fault, Job, name_of, shipped

N0, N1, N2, N3 = map(name_of, range(4))
TRAINING, CPU = "pytorch-gpt2-medium", "cpu-burn:short"


def on_all(size, kind, slot, factor, count=None):
    return [Fault(kind, name_of(number), slot, factor) for number in range(count or size)]


@pytest.mark.parametrize("size", [2, 3, 5, 16])
def test_a_sound_fleet_is_accepted(size):
    cluster = Cluster(size, noise=0.2).accept()
    assert (cluster.troubled, cluster.verdict.fabric, cluster.verdict.exit_code) == ({}, [], Exit.OK)
    assert not [batch for batch in cluster.batches if batch.purpose == "confirming"]
    stages = list(dict.fromkeys(batch.jobs[0].check.stage for batch in cluster.batches))
    assert stages == ["device", "node", "fabric", "training"]


@pytest.mark.parametrize("seed", range(3))
def test_faults_of_every_kind_are_located_despite_slow_processes_and_congestion(seed):
    counts = with_faults(64, seed, True, 0.15)
    assert (counts["located"], counts["faults"], counts["reject"], counts["sound_fabric"]) == (5, 5, 0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_a_large_loss_on_many_nodes_never_passes(seed):
    counts = with_a_shared_loss(8, seed, seed % 2, 0.05)
    assert (counts["passed"], counts["one"]) == (0, counts["shared"])


@pytest.mark.parametrize("size", [2, 4, 16])
@pytest.mark.parametrize("repeats", [True, False])
def test_one_node_that_is_far_ahead_is_evidence_if_it_repeats_that(size, repeats):
    def script(check, nodes, job):
        return nodes == (N1,) and (repeats or len(cluster.joined(N1)) == 1) and job.scaled(3)

    cluster = Cluster(size, only=[CPU], script=script)
    others = set(cluster.names) - {N1} if repeats else ()
    assert cluster.accept().troubled == dict.fromkeys(others, "incomplete")
    assert (len(cluster.verdict.fabric), list(to_drain(cluster.verdict))) == (repeats, [])


@pytest.mark.parametrize(("slow_runs", "troubled"), [(1, []), (9, ["incomplete"] * 3)])
def test_half_a_fleet_that_was_slow_only_once_is_cleared(slow_runs, troubled):
    def script(check, nodes, job):
        return nodes[0] in (N0, N1, N2) and len(cluster.joined(nodes[0])) <= slow_runs and job.scaled(0.8)

    cluster = Cluster(6, only=[CPU], script=script)
    assert list(cluster.accept().troubled.values()) == troubled


def test_two_clean_peaks_are_one_finding():
    cluster = Cluster(64, only=["gemm-flops"])
    cluster.parts["gpu"] = cluster.parts["gpu"] / 3 - [[0.07 * (row < 32)] for row in range(64)]
    ((nodes, finding),) = cluster.accept().verdict.fabric
    assert (nodes, finding.severity, finding.part) == (cluster.names[:32], "warn", "all GPUs")


def test_a_slot_that_is_slow_on_most_nodes_is_one_finding_with_a_floor_that_accepts_it(tmp_path):
    cluster = Cluster(16, on_all(16, "gpu", 3, 0.5, 12), only=["gemm-flops"]).accept()
    ((nodes, finding),) = cluster.verdict.fabric
    assert (len(nodes), finding.part, cluster.troubled) == (12, "GPU 3", dict.fromkeys(nodes, "incomplete"))
    assert cluster.accept(limits=advised(finding, tmp_path)).verdict.exit_code == Exit.OK


def advised(finding, folder):
    (folder / "limits.yaml").write_text(finding.action.partition("--limits: ")[2])
    return load_limits(str(folder / "limits.yaml"))


def test_the_floor_that_either_of_two_slow_adapters_advises_accepts_both(tmp_path):
    faults = [Fault("adapter", N0, 3, 0.78), Fault("adapter", N0, 5, 0.68)]
    cluster = Cluster(1, faults, only=["ib-loopback"]).accept()
    first, second = (advised(one, tmp_path) for one in cluster.verdict.findings[N0])
    assert first == second
    assert cluster.accept(limits=first).verdict.exit_code == Exit.OK


def test_a_rack_that_is_slow_is_one_finding():
    cluster = Cluster(16, on_all(16, "gpu", None, 0.85, 4), leaf_size=4, only=["gemm-flops"]).accept()
    ((nodes, finding),) = cluster.verdict.fabric
    assert (finding.part, cluster.troubled) == (
        "nodes of leaf0",
        dict.fromkeys([N0, N1, N2, N3], "incomplete"),
    )
    assert nodes == [N0, N1, N2, N3]


@pytest.mark.parametrize(("factor", "severity"), [(0.75, "incomplete"), (0.5, "reject")])
def test_adapters_that_all_loop_back_slowly_are_held_to_their_ports(factor, severity):
    cluster = Cluster(4, on_all(4, "adapter", None, factor), only=["ib-loopback"]).accept()
    ((_, finding),) = cluster.verdict.fabric
    assert (finding.severity, set(cluster.troubled.values())) == (severity, {"incomplete"})


def test_a_lone_node_is_held_to_its_ratings():
    cluster = Cluster(1, on_all(1, "adapter", None, 0.25)).accept()
    assert (cluster.only_finding(N0).part, cluster.only_finding(N0).check) == ("all adapters", "rating")
    assert cluster.troubled == {N0: "reject"}


def test_half_of_a_lone_nodes_gpus_are_not_grossly_slow_by_design():
    cluster = Cluster(1, [Fault("gpu", N0, slot, 0.7) for slot in range(4)]).accept()
    assert all(map(cluster.located, cluster.faults))


def test_a_node_whose_rails_no_peer_could_test_is_incomplete_until_that_is_waived():
    cluster = Cluster(4, [Fault("link", N0, 3, 0)], noise=0.3)
    other = replace(cluster.topology, sockets=[Socket(0, "AMD EPYC 7V13", 48, 96)])
    (cluster.folder.path / "nodes" / N0 / SYS_INFO).write_bytes(msgspec.json.encode({"topology": other}))
    assert cluster.accept().troubled == {N0: "incomplete"}
    waiver = Waiver("tested with perftest", N0, check="untested")
    assert cluster.accept(waivers=(waiver,)).troubled == {N0: "warn"}


def test_a_lone_node_without_any_reference_warns():
    cluster = Cluster(1, only=[CPU, "ib-traffic"]).accept()
    assert (cluster.troubled, cluster.only_finding(N0).check) == ({N0: "warn"}, "unjudged")
    assert cluster.verdict.acceptance.left_out["ib-traffic"] == "it needs two nodes with the same hardware"


def test_a_value_above_its_rating_is_invalid():
    cluster = Cluster(4, [Fault("hbm", N1, 2, 1.6)], only=["mem-bw"]).accept()
    assert cluster.troubled == {N1: "incomplete"}


def test_a_gpu_model_without_floors_warns_until_it_has_a_history():
    first = Cluster(4, model="NVIDIA X900", only=["gemm-flops"]).accept()
    assert (first.verdict.state, len(first.verdict.fabric)) == ("warn", 1)
    history = (earlier_run(load(first.save(), shipped()[1])),)
    assert (
        Cluster(4, model="NVIDIA X900", only=["gemm-flops"]).accept(history=history).verdict.state == "accept"
    )
    worse = Cluster(8, on_all(8, "gpu", None, 0.8), model="NVIDIA X900", only=["gemm-flops"])
    assert worse.accept(history=history).troubled == dict.fromkeys(worse.names, "incomplete")


def test_a_floor_of_the_users_own_that_all_miss_is_one_finding_and_rejects_them():
    limits = Limits(
        {"ordered": MachineType(floors=(Floor("cpu-burn/sustained_rate", 4200),))}, from_a_file=True
    )
    cluster = Cluster(4, only=[CPU]).accept(limits=limits)
    assert (cluster.troubled, len(cluster.verdict.fabric)) == (dict.fromkeys(cluster.names, "reject"), 1)


def test_noise_does_not_excuse_a_grossly_slow_gpu_in_a_small_fleet():
    cluster = Cluster(2, [Fault("gpu", N1, 3, 0.7)], noise=25, only=["gemm-flops"]).accept()
    assert cluster.troubled[N1] == "reject"


def test_a_peer_that_is_far_ahead_does_not_excuse_a_slow_node():
    cluster = Cluster(7, [Fault("cpu", N1, None, 0.6), Fault("cpu", N2, None, 3)], only=[CPU])
    assert cluster.accept().troubled[N1] == "reject"


def test_a_slow_gpu_is_confirmed_beside_a_control_is_one_finding_and_joins_no_group():
    cluster = Cluster(8, [Fault("gpu", N2, 5, 0.8)], noise=0.2).accept()
    assert cluster.troubled == {N2: "reject"}
    finding = cluster.only_finding(N2)
    assert (finding.part, finding.reason.endswith("in 4 metrics; seen in 3 of 3 runs")) == ("GPU 5", True)
    assert cluster.joined(N0).count("gemm-flops") == cluster.joined(N2).count("gemm-flops") == 3
    assert {*FABRIC, TRAINING} & {*cluster.joined(N2)} == {"ib-traffic"}
    assert any(
        f"repair of {N2}, and may find more faults: nccl-bw," in note for note in cluster.verdict.notes
    )


@pytest.mark.parametrize(
    ("factors", "state", "words"),
    [
        ([0.7, 1, 1], None, ""),
        ([0.7, 1, 0.7, 1, 1, 0.7], "warn", "at times 30% below"),
        ([0.7, 1, 0.7, 0.7, 0.7], "reject", "30% below"),
        ([0.88, 0.88, 0.88], "reject", "seen in 3 of 3 runs"),
    ],
)
def test_what_the_repeats_make_of_a_doubtful_number(factors, state, words):
    coming = iter(factors)
    cluster = Cluster(
        20, only=[CPU], noise=0.2, script=lambda _, nodes, job: N1 in nodes and job.scaled(next(coming, 1))
    )
    assert cluster.accept().troubled == ({N1: state} if state else {})
    assert words in "".join(finding.reason for finding in cluster.verdict.findings[N1])


def test_three_slow_runs_reject_nobody_where_sound_nodes_are_often_slow():
    def script(check, nodes, job):
        slow_runs = 3 if nodes == (N1,) else cluster.rows[nodes[0]] % 4 == 2
        return len(cluster.joined(nodes[0])) <= slow_runs and job.scaled(0.8)

    cluster = Cluster(16, only=[CPU], script=script)
    assert "reject" not in cluster.accept().troubled.values()


def test_no_node_is_rejected_while_its_control_is_slow_too():
    cluster = Cluster(
        10,
        only=[CPU],
        script=lambda _, nodes, job: (N1 in nodes or len(cluster.batches) > 1) and job.scaled(0.7),
    )
    assert "reject" not in cluster.accept().troubled.values()


@pytest.mark.parametrize(
    ("cause", "times", "state"),
    [
        ("setup", 1, "incomplete"),
        ("wrong-data", 1, "reject"),
        ("unknown", 1, "warn"),
        ("unknown", 2, "warn"),
        ("unknown", 3, "reject"),
    ],
)
def test_a_failure_counts_by_its_cause(cause, times, state):
    def script(check, nodes, job):
        return N1 in nodes and len(cluster.batches) <= times and Job([], "failed", cause, "it broke")

    cluster = Cluster(4, only=["gemm-flops"], script=script)
    assert cluster.accept().troubled == {N1: state}


@pytest.mark.parametrize("check", ["gemm-flops", "ib-traffic", TRAINING])
@pytest.mark.parametrize("cause", ["setup", "unknown", "wrong-data"])
def test_what_fails_on_every_node_rejects_none_and_accepts_none(check, cause):
    def script(running, nodes, _):
        return running.name == check and Job([], "failed", cause, "it broke")

    cluster = Cluster(20, only=["mem-bw", check], script=script).accept()
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete")
    assert cluster.rounds[check] <= 4


def test_an_optional_check_that_cannot_start_is_only_left_out():
    def script(check, nodes, _):
        return check.name == "gpu-copy-bw" and Job([], "failed", "setup", "no compiler")

    cluster = Cluster(4, script=script).accept()
    left_out = cluster.verdict.acceptance.left_out
    assert (cluster.troubled, set(left_out)) == ({}, {"gpu-copy-bw", "DCGM"})
    assert left_out["gpu-copy-bw"] == "no compiler"


@pytest.mark.parametrize("check", ["ib-traffic", TRAINING])
def test_one_nodes_setup_failure_in_a_group_is_its_own_and_no_fault(check):
    def script(running, nodes, _):
        return running.name == check and N2 in nodes and Job([], "failed", "setup", "no tool")

    assert Cluster(9, noise=0.2, script=script).accept().troubled == {N2: "incomplete"}


def test_a_hanging_job_is_bisected_and_then_run_across_the_rest():
    hanging = [name_of(7), name_of(50)]
    cluster = Cluster(100, [Fault("hang", node) for node in hanging], noise=0, only=[TRAINING]).accept()
    assert cluster.troubled == dict.fromkeys(hanging, "reject")
    assert "hung with each of" in cluster.only_finding(hanging[0]).reason
    assert len(cluster.batches[-1].jobs[0].nodes) == 98
    assert cluster.rounds[TRAINING] <= 8


def test_a_job_that_fails_only_across_two_sound_nodes_blames_neither():
    cluster = Cluster(16, [Fault("pair", f"{N1} {name_of(12)}", None, 0)], noise=0, only=[TRAINING]).accept()
    ((nodes, finding),) = cluster.verdict.fabric
    assert (nodes, finding.severity, cluster.troubled) == ([N1, name_of(12)], "reject", {})


def test_of_three_nodes_the_one_that_hangs_is_found():
    assert Cluster(3, [Fault("hang", N1)], noise=0, only=[TRAINING]).accept().troubled == {N1: "reject"}


@pytest.mark.parametrize("fatal", ["ib-traffic", TRAINING])
def test_a_node_that_dies_costs_only_itself(fatal):
    def script(check, nodes, _):
        if check.name == fatal and N2 in nodes:
            cluster.lost[N2] = "no response"
            return Job([], "unreachable")
        return None

    cluster = Cluster(8, noise=0.2, script=script)
    assert (cluster.accept().troubled, cluster.only_finding(N2).check) == ({N2: "incomplete"}, "unreachable")
    assert 7 in [len(batch.jobs[0].nodes) for batch in cluster.batches]


def test_nodes_that_trained_only_in_parts_are_not_accepted_until_they_have_trained_together():
    faults = [Fault("hang", N1)]
    needed = Cluster(16, faults, noise=0, only=[TRAINING]).accept().time
    cluster = Cluster(16, faults, noise=0, only=[TRAINING]).accept(seconds=needed - 1)
    assert cluster.troubled == {**dict.fromkeys(cluster.names, "incomplete"), N1: "reject"}
    assert "never across them all" in cluster.only_finding(N0).reason
    assert cluster.accept().troubled == {N1: "reject"}


@pytest.mark.parametrize(("failures", "severity"), [(1, "warn"), (9, "reject")])
def test_a_job_that_failed_runs_again_though_each_suspect_was_cleared(failures, severity):
    def script(check, nodes, _):
        runs = sum(set(job.nodes) == set(nodes) for batch in cluster.batches for job in batch.jobs)
        return N0 in nodes and N1 in nodes and runs <= failures and Job([], "timeout", "unknown", "it hung")

    cluster = Cluster(6, noise=0, only=[TRAINING], script=script)
    for _ in range(2):
        assert ({finding.severity for _, finding in cluster.accept().verdict.fabric}, cluster.troubled) == (
            {severity},
            {},
        )


def test_a_straggler_is_confirmed_though_it_shared_groups_with_a_hanging_node():
    cluster = Cluster(16, [Fault("hang", N1), Fault("straggler", N2, 2, 0.7)], only=[TRAINING]).accept()
    assert (cluster.troubled, cluster.only_finding(N2).part) == ({N1: "reject", N2: "reject"}, "GPU 2")


@pytest.mark.parametrize("seconds", [45, 200, 400, 600, 900])
def test_a_budget_is_kept_and_whoever_missed_a_required_check_is_incomplete(seconds):
    cluster = Cluster(8, noise=0.2).accept(seconds=seconds)
    assert 0 < cluster.time <= seconds
    left_out, criteria = cluster.verdict.acceptance.left_out, cluster.criteria
    assert left_out.pop("DCGM").startswith("there is no dcgmi")
    applying = [one for one in criteria.checks if criteria.required_of(one, [N0]) and one.stage != "burn-in"]
    assert {one.name for one in applying} == {*left_out, *cluster.rounds}
    assert set(left_out.values()) <= {"the budget had no time left"}
    missed = any(one.required and one.name in left_out for one in applying)
    assert cluster.troubled == (dict.fromkeys(cluster.names, "incomplete") if missed else {})
    assert missed == (seconds < 600)
    assert cluster.batches[0].jobs[0].check.name == "ib-loopback"  # It finds the most in a minute.


def test_a_suspect_that_there_is_no_time_to_confirm_is_neither_rejected_nor_accepted():
    cluster = Cluster(8, [Fault("adapter", N1, 1)], only=["ib-loopback"]).accept(seconds=45)
    assert cluster.troubled == {N1: "incomplete"}


def test_going_on_repeats_nothing_and_ends_as_one_invocation_would():
    faults = [Fault("gpu", N1, 0), Fault("link", N2, 1), Fault("hang", N3)]
    cluster = Cluster(12, faults, noise=0.2).accept(seconds=400)
    assert cluster.accept().troubled == dict.fromkeys([N1, N2, N3], "reject")
    assert cluster.joined(name_of(9)).count("ib-loopback") == 1
    before = len(cluster.batches)
    assert (cluster.accept().troubled, len(cluster.batches)) == (
        dict.fromkeys([N1, N2, N3], "reject"),
        before,
    )


def test_a_burn_in_loads_all_at_once_beyond_the_budget_and_judges_what_it_saw():
    throttled = Finding("GPU 1", "reject", "throttling", "thermal slowdown", "Cool it.")

    def script(check, nodes, job):
        if check.stage != "burn-in" or cluster.rounds["gpu-burn"] < 3:
            return None
        faults = {N1: replace(job, findings=[(N1, throttled)]), N2: Job([], "failed", "wrong-data", "bits")}
        return faults.get(nodes[0]) or (N3 in nodes and job.scaled(0.7, slot=4))

    cluster = Cluster(8, noise=0.2, only=["gemm-flops", "gpu-burn", TRAINING], script=script)
    cluster.accept(seconds=2000, concurrency=1, burn_in=8 * 3600)
    burns = [batch for batch in cluster.batches if batch.at_once]
    assert [len(batch.jobs) for batch in burns] == [8, 8, 8, 6, 5, 5, 5, 5]
    assert sum(batch.jobs[0].check.workload.parameters["time"] for batch in burns) == 8 * 3600
    assert cluster.troubled == dict.fromkeys([N1, N2, N3], "reject")
    assert ("GPU 4", "decay", "reject") in {
        (one.part, one.check, one.severity) for one in cluster.verdict.findings[N3]
    }
    assert max(len(one.nodes) for batch in cluster.batches for one in batch.jobs) == 5
    assert cluster.verdict.acceptance.depth == "screened, and burned in for 8h"


@pytest.mark.parametrize(
    "ending", [("failed", "setup"), ("timeout", "unknown"), ("skipped", None), ("ok", None)]
)
def test_a_node_that_did_not_bear_the_whole_burn_in_does_not_pass(ending):
    def script(check, nodes, _):
        return N1 in nodes and cluster.rounds["gpu-burn"] > 1 and Job([], *ending)

    cluster = Cluster(4, only=["gemm-flops", "gpu-burn"], script=script)
    has_hung = ending[0] == "timeout"
    assert cluster.accept(burn_in=3 * 3600).troubled == {N1: "reject" if has_hung else "incomplete"}
    if not has_hung:
        assert "burned in for 1h of the 3h" in cluster.verdict.findings[N1][-1].reason
        assert cluster.verdict.acceptance.depth == "screened, and only 3 of 4 burned in for 3h"


def test_an_interrupted_burn_in_is_not_claimed_and_goes_on_where_it_was():
    def script(*_):
        cluster.budget.stopped = cluster.rounds["gpu-burn"] == 2

    cluster = Cluster(4, only=["gemm-flops", "gpu-burn"], script=script)
    assert cluster.accept(burn_in=4 * 3600).troubled == dict.fromkeys(cluster.names, "incomplete")
    assert cluster.verdict.acceptance.depth == "screened, not burned in"
    assert (cluster.accept().troubled, cluster.rounds["gpu-burn"]) == ({}, 4)


def test_a_node_that_no_burn_applies_to_is_not_burned_in():
    cluster = Cluster(4, only=["gemm-flops"]).accept(burn_in=60)
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete")


@pytest.mark.parametrize(("percent", "state"), [(4, None), (12, "warn"), (30, "incomplete")])
def test_gpus_that_all_fade_within_each_slice_are_seen(percent, state):
    def script(check, nodes, job):
        decay = job.values[4] | {"metric": "decay", "value": percent, "unit": "%", "better": None}
        return check.stage == "burn-in" and replace(job, values=[*job.values, decay])

    cluster = Cluster(3, only=["gemm-flops", "gpu-burn"], script=script).accept(burn_in=3600)
    assert cluster.troubled == (dict.fromkeys(cluster.names, state) if state else {})


def test_a_node_that_passed_earlier_and_is_gone_now_warns():
    cluster = Cluster(4, noise=0.2).accept()
    cluster.lost[N1] = "no route"
    assert cluster.accept().troubled == {N1: "warn"}


@pytest.mark.parametrize("hours", [3, 12])
def test_a_gpu_that_collapses_in_the_last_slice_is_measured_again(hours):
    def script(check, nodes, job):
        return N1 in nodes and cluster.rounds["gpu-burn"] >= hours and job.scaled(0.3, slot=2)

    cluster = Cluster(6, only=["gemm-flops", "gpu-burn"], script=script)
    assert cluster.accept(burn_in=hours * 3600).troubled == {N1: "reject"}


@pytest.mark.parametrize("check", ["gpu-burn", "digest"])
def test_a_gpu_that_falls_silent_in_a_job_that_passes_is_no_proof(check):
    def script(running, nodes, job):
        is_silent = running.name == check and N1 in nodes and cluster.rounds["gpu-burn"] != 1
        return is_silent and replace(job, values=[one for one in job.values if one["rank"] != 5])

    cluster = Cluster(4, only=["gemm-flops", "digest", "gpu-burn"], script=script)
    assert cluster.accept(burn_in=3 * 3600).troubled == {N1: "incomplete"}


def test_one_node_that_has_a_slot_at_full_speed_shows_that_the_others_do_not():
    cluster = Cluster(8, on_all(8, "gpu", 3, 0.3, 7), model="NVIDIA X900", only=["gemm-flops"]).accept()
    assert [state for state in cluster.troubled.values() if state != "warn"] == ["incomplete"] * 7


@pytest.mark.parametrize(("nodes", "factor"), [(6, 0.8), (8, 0.5)])
def test_a_gpu_that_trains_slowly_in_one_slot_of_most_nodes_is_not_so_by_design(nodes, factor):
    faults = [Fault("straggler", name_of(number), 3, factor) for number in range(nodes)]
    cluster = Cluster(8, faults, noise=0.4, only=[TRAINING]).accept()
    assert cluster.troubled == {fault.where: "incomplete" for fault in faults}


@pytest.mark.parametrize("name", ["gpu-copy-bw", "cpu-memory-bw-latency", "gpu-burn:short"])
def test_a_speed_of_zero_in_an_optional_check_does_not_pass(name):
    cluster = Cluster(
        4, noise=0.3, script=lambda check, nodes, job: check.name == name and N1 in nodes and job.scaled(0)
    )
    assert cluster.accept().troubled == {N1: "incomplete"}


def test_a_floor_on_the_all_reduce_within_a_node_is_none_for_pairs_or_the_fleet():
    limits = Limits({"so": MachineType(floors=(Floor("nccl-bw/allreduce_.*_busbw", 220),))}, from_a_file=True)
    assert not Cluster(8, only=["nccl-bw", "nccl-bw:pairs", "nccl-bw:fleet"]).accept(limits=limits).troubled
