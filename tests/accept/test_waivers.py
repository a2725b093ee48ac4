"""A waived fault breaks no clause, and holds up no other node."""

import pytest

from sb.report.acceptance.data import ReportData
from sb.report.acceptance.tables import as_markdown
from sb.results.findings import Finding
from sb.verdict.settings.waivers import Waiver
from sb.verdict.stored import CriteriaFlags, judge_results
from tests.accept.test_contract import FLEET, GEMM, RAILS, clauses, floor, measured
from tests.accept.test_machines import cluster as cluster_of
from tests.support.campaign import Cluster, Fault, Job, name_of

BAD, TRAINING = "n0004", "pytorch-gpt2-medium/fp16_train_throughput"
PAIRS = "nccl-bw:pairs/allreduce_.*_busbw"


def not_tested(cluster):
    signed = as_markdown(ReportData(folder := cluster.save(), *judge_results(folder, CriteriaFlags())))
    return signed.partition("### Not tested")[2].partition("###")[0]


@pytest.mark.parametrize("size", [5, 12])
@pytest.mark.parametrize("factor", [0.8, 0.55])
@pytest.mark.parametrize("kind", ["gpu", "straggler"])
def test_a_waived_slow_gpu_trains_alone_and_joins_the_collectives(order, kind, factor, size):
    cluster = Cluster(size, [Fault(kind, BAD, 3, factor)], noise=0.3)
    cluster.accept(contract=order(floor(TRAINING, "16 samples/s")), waivers=(Waiver("agreed", BAD, "GPU 3"),))
    assert (cluster.troubled, cluster.verdict.fabric, cluster.verdict.exit_code) == ({BAD: "warn"}, [], 0)
    assert measured(cluster.verdict, TRAINING).endswith(
        f"{size - 1} nodes, without {BAD} because of a waived fault"
    )
    assert "nccl-bw:fleet" in cluster.joined(BAD)
    assert cluster.joined(BAD).count("pytorch-gpt2-medium") <= 6
    assert f"On {BAD}: pytorch-gpt2-medium with other nodes" in not_tested(cluster)


def test_a_waived_slow_gpu_hides_no_other_and_lowers_no_reference():
    faults = [Fault("gpu", BAD, 3, 0.6), Fault("straggler", BAD, 5, 0.7)]
    waivers = (Waiver("agreed", BAD, "GPU 3"),)
    assert Cluster(6, faults, noise=0.3).accept(waivers=waivers).located(faults[1])

    def slow_together(check, nodes, job):
        is_joint = check.name.startswith("pytorch") and nodes[1:]
        for value in job.values if is_joint else ():
            value["value"] *= 0.55 if value["metric"].endswith("throughput") else 1

    cluster = Cluster(6, faults[:1], noise=0.3, script=slow_together).accept(waivers=waivers)
    assert cluster.verdict.exit_code != 0


@pytest.mark.parametrize("metrics", [PAIRS, RAILS])
def test_a_floor_on_pairs_names_a_waived_dead_rail(order, metrics):
    cluster = Cluster(6, [Fault("link", BAD, 3, 0)], noise=0.3)
    cluster.accept(contract=order(floor(metrics, "20 GB/s")), waivers=(Waiver("agreed", BAD, "mlx5_3"),))
    assert (cluster.troubled, cluster.verdict.exit_code) == ({BAD: "warn"}, 0)
    assert measured(cluster.verdict, metrics).endswith(f"; waived on {BAD}")


@pytest.mark.parametrize(
    ("fault", "part", "left"),
    [
        (Fault("uplinks", "leaf1"), "uplinks", 12),
        (Fault("pair", "n0002 n0009", None, 0), "path", 15),
    ],
)
def test_a_floor_across_all_goes_without_the_nodes_behind_a_waived_part(order, fault, part, left):
    cluster = Cluster(16, [fault], leaf_size=4, noise=0.3)
    cluster.accept(contract=order(floor(FLEET, "170 GB/s")), waivers=(Waiver("agreed", part=part),))
    assert (cluster.troubled, cluster.verdict.exit_code) == ({}, 0)
    assert f"across {left} nodes, without n00" in measured(cluster.verdict, FLEET)
    assert "nccl-bw:fleet" in not_tested(cluster)


def test_the_nodes_under_a_waived_switch_say_how_to_accept_them(order):
    cluster, switch = (
        Cluster(16, [Fault("switch", "leaf1")], leaf_size=4, noise=0.3),
        Waiver("ok", part="switch"),
    )
    contract = order(floor(FLEET, "170 GB/s"))
    cluster.accept(contract=contract, waivers=(switch,))
    assert "waive the check `fabric`" in cluster.only_finding(BAD).action
    cluster.accept(contract=contract, waivers=(switch, Waiver("ok", check="fabric")))
    assert (set(cluster.troubled.values()), cluster.verdict.exit_code) == ({"warn"}, 0)
    assert "across 12 nodes, without n0004" in measured(cluster.verdict, FLEET)


@pytest.mark.parametrize("fault", [Fault("crowded", BAD, None, 0.7), Fault("straggler", BAD, 3, 0.6)])
def test_a_recheck_of_others_leaves_a_waived_node_as_it_was(fault):
    cluster, waivers = Cluster(6, [fault], noise=0.3), (Waiver("agreed", BAD),)
    assert cluster.accept(waivers=waivers).troubled == {BAD: "warn"}
    others = [name for name in cluster.names if name != BAD]
    cluster.accept(waivers=waivers, recheck=True, chosen=others)
    assert (cluster.troubled, cluster.verdict.exit_code) == ({BAD: "warn"}, 0)


def rails(factors, same=None):
    """Return a slow or dead rail on each of the first nodes, with their waivers."""
    faults = [Fault("link", name_of(n), same or n, factor) for n, factor in enumerate(factors)]
    if same:
        return faults, tuple(Waiver("agreed", None, f"mlx5_{same}", check) for check in ("shared", None))
    return faults, tuple(Waiver("agreed", one.where, *one.parts) for one in faults)


def with_others(names, change):
    """Return a script for the bad node's jobs with other nodes."""
    return lambda check, nodes, job: (
        change(job) if BAD in nodes and nodes[1:] and check.name in names else None
    )


@pytest.mark.parametrize(
    ("size", "factors", "same", "metrics", "least"),
    [
        (6, [0.85, 0.6, 0.4], None, PAIRS, 150),
        (6, [0.6] * 3, 3, RAILS, 20),
        (6, [0.6] * 3, 3, FLEET, 170),
        (6, [0] * 4, 3, FLEET, 170),
        (4, [0.6] * 4, 3, FLEET, 100),
        (5, [0.88] * 4 + [0.5], None, FLEET, 100),
    ],
)
def test_waived_rails_on_half_of_the_nodes_or_more_meet_a_contract(
    order, size, factors, same, metrics, least
):
    faults, waivers = rails(factors, same)
    cluster = Cluster(size, faults, noise=0.3)
    cluster.accept(contract=order(floor(metrics, f"{least} GB/s")), waivers=waivers)
    assert (cluster.troubled, cluster.verdict.exit_code) == ({one.where: "warn" for one in faults}, 0)


@pytest.mark.parametrize(("factors", "same", "crowded"), [([0.6] * 5, 3, 0.45), ([0.85] * 5, None, 0.3)])
def test_a_waived_rail_on_every_node_hides_no_node_that_slows_its_groups(factors, same, crowded):
    faults, waivers = rails(factors, same)
    cluster = Cluster(5, [*faults, Fault("crowded", BAD, None, crowded)], noise=0.3)
    assert cluster.accept(waivers=waivers).verdict.exit_code == 1


def test_waived_rails_on_half_of_the_nodes_hide_no_slower_collective():
    faults, waivers = rails([1, 1, 0.6, 0.6, 0.6])
    script = with_others(["nccl-bw:pairs"], lambda job: job.scaled(0.5))
    cluster = Cluster(6, faults[2:], noise=0.3, script=script).accept(waivers=waivers)
    assert cluster.troubled == {"n0002": "warn", "n0003": "warn", BAD: "reject"}
    assert not cluster.verdict.fabric


@pytest.mark.parametrize(("size", "slow"), [(2, [3]), (3, [3, 3]), (3, [3, 4])])
def test_a_few_nodes_train_with_their_waived_gpus(order, size, slow):
    faults = [Fault("gpu", name_of(n), slot, 0.6) for n, slot in enumerate(slow)]
    waivers = tuple(Waiver("agreed", one.where, *one.parts) for one in faults)
    cluster = Cluster(size, faults, noise=0.3).accept(waivers=waivers)
    assert (cluster.troubled, cluster.verdict.fabric) == ({one.where: "warn" for one in faults}, [])
    contract = order(floor(TRAINING, "16 samples/s"))
    assert cluster.accept(contract=contract, waivers=waivers).verdict.exit_code == 1
    waivers += (Waiver("agreed", part="group"),)
    assert cluster.accept(contract=contract, waivers=waivers).verdict.exit_code == 0


def test_a_node_whose_partners_have_waived_dead_rails_warns():
    faults, waivers = rails([1, 0, 0])
    cluster = Cluster(3, faults[1:], noise=0.3).accept(waivers=waivers)
    assert (cluster.only_finding("n0000").check, cluster.verdict.exit_code) == ("unjudged", 0)
    assert "nccl-bw:pairs did not test" in not_tested(cluster)


def test_the_only_partner_of_a_waived_slow_rail_is_not_blamed():
    faults, waivers = rails([0.6])
    cluster = Cluster(3, [*faults, Fault("gpu", "n0002", 3)], noise=0.3).accept(waivers=waivers)
    assert cluster.troubled == {"n0000": "warn", "n0002": "reject"}


@pytest.mark.parametrize(
    ("faults", "code"),
    [([], 0), ([Fault("crowded", BAD, None, 0.6)], 1), ([Fault("crowded", "leaf1", "uplinks", 0.45)], 1)],
)
def test_a_waived_spine_excuses_just_its_own_loss_in_jobs_across_all(faults, code):
    cluster = Cluster(12, faults, leaf_size=4, across_leaves=0.6, noise=0.3)
    assert (
        cluster.accept(waivers=(Waiver("by design", part="spine", check="peers"),)).verdict.exit_code == code
    )


def test_a_floor_across_all_does_not_break_one_on_pairs(order):
    cluster = Cluster(8, leaf_size=4, across_leaves=0.6, noise=0.3)
    floors = f"floors: [{{metrics: '{PAIRS}', least: 150 GB/s}}, {{metrics: '{FLEET}', least: 170 GB/s}}]"
    waivers = tuple(Waiver("by design", part="spine", check=check) for check in ("peers", "limits"))
    cluster.accept(contract=order(floors), waivers=waivers)
    assert clauses(cluster.verdict) == {"nodes": True, PAIRS: True, FLEET: False}


def test_a_waived_nvlink_stays_out_of_its_racks_collectives():
    script = with_others(["nccl-bw:fleet", "nccl-bw:alltoall"], lambda job: job.scaled(0.6))
    cluster = cluster_of("gb200", 6, Fault("nvlink", BAD, None, 0.6), noise=0.3, script=script)
    assert cluster.accept(waivers=(Waiver("agreed", BAD, "NVLink"),)).troubled == {BAD: "warn"}


def test_a_node_that_is_waived_for_hanging_its_groups_trains_alone():
    names = ["nccl-bw:fleet", "nccl-bw:alltoall", "pytorch-gpt2-medium"]
    cluster = Cluster(
        6, noise=0.3, script=with_others(names, lambda _: Job([], "timeout", "unknown", "hung"))
    )
    assert cluster.accept(waivers=(Waiver("agreed", BAD, "node"),)).troubled == {BAD: "warn"}


def test_a_waived_failure_of_one_nodes_job_hides_no_fault_in_its_groups(order):
    def script(check, nodes, job):
        return Job([], "failed", "unknown", "boom") if (check.name, *nodes) == ("gemm-flops", BAD) else None

    waivers, fault = (Waiver("agreed", BAD, check="job"),), Fault("crowded", BAD, None, 0.6)
    assert Cluster(6, [fault], noise=0.3, script=script).accept(waivers=waivers).troubled == {BAD: "reject"}
    cluster, waivers = Cluster(6, noise=0.3, script=script), (*waivers, Waiver("agreed", BAD, check="limits"))
    cluster.accept(contract=order(floor(GEMM, "200 TFLOPS")), waivers=waivers)
    assert (cluster.verdict.exit_code, measured(cluster.verdict, GEMM)[-15:]) == (0, f"waived on {BAD}")


def test_the_sign_off_names_each_waived_fault_and_each_waived_gap():
    cluster = Cluster(6, [Fault("gpu", BAD, 3), Fault("corruption", BAD, 3)], noise=0.3)
    cluster.lost = {"n0001": "no route"}
    cluster.accept(waivers=(Waiver("agreed", BAD, "GPU 3"), Waiver("later", check="unreachable")))
    signed = as_markdown(ReportData(folder := cluster.save(), *judge_results(folder, CriteriaFlags())))
    waived = signed.partition("### Waived")[2].partition("###")[0]
    assert "GEMM" in waived
    assert "its result differs" in waived
    assert "| n0001 | no route |" in not_tested(cluster)


def test_a_waiver_that_comes_later_says_why_checks_are_owed(tmp_path):
    cluster = Cluster(5, [Fault("gpu", BAD, 3)], noise=0.3).accept()
    (tmp_path / "waivers.yaml").write_text(f"waivers: [{{node: {BAD}, reason: agreed}}]")
    verdict = judge_results(cluster.save(), CriteriaFlags(waivers=tmp_path / "waivers.yaml"))[1]
    assert verdict.acceptance.left_out["nccl-bw:fleet"] == "the node was rejected at the time"


def test_a_repaired_part_is_measured_again_once_its_waiver_is_gone():
    cluster = Cluster(4, [Fault("gpu", "n0001", 3)], only=("gemm-flops",))
    cluster.accept(waivers=(Waiver("agreed", "n0001"),))
    cluster.faults = []
    assert cluster.accept(recheck=True).troubled == {}


@pytest.mark.parametrize("slow", [1, 2])
def test_nodes_with_a_waived_port_still_show_that_the_few_others_are_slow(slow):
    cluster = Cluster(8, [Fault("cpu", f"n000{number}") for number in range(slow)], only=["cpu-burn:short"])
    cluster.record.set_nodes(cluster.names)
    for node in cluster.names[slow:]:
        cluster.record.add_first_health(
            node, [Finding("mlx5_7 port 1", "reject", "port-rate", "100 Gb/s", "")]
        )
    troubled = cluster.accept(waivers=(Waiver("agreed", check="port-rate"),)).troubled
    assert [node for node, state in troubled.items() if state == "reject"] == cluster.names[:slow]


@pytest.mark.parametrize(("loss_in_collectives", "code"), [(0, 0), (0.4, 1)])
def test_a_waived_rail_of_a_switch_excuses_as_much_of_its_collectives_as_it_explains(
    loss_in_collectives, code
):
    def script(check, nodes, job):
        return check.name == "nccl-bw:pairs" and min(nodes) < BAD and job.scaled(1 - loss_in_collectives)

    faults = [Fault("switch", "leaf0", 3, 0.8)]
    cluster = Cluster(16, faults, leaf_size=4, only=("ib-traffic", "nccl-bw:pairs"), script=script)
    waivers = (Waiver("agreed", part="switch leaf0 (mlx5_3)"), Waiver("agreed", check="fabric"))
    assert cluster.accept(waivers=waivers).verdict.exit_code == code
