"""One visit lists all of a node's faults, and a waived part keeps it from none of its other tests."""

from dataclasses import replace

import numpy as np
import pytest

from sb import api
from sb.benchmarks.tools.ib_fabric import failed_rail
from sb.errors import UsageError
from sb.results.findings import Finding
from sb.verdict.load.run import RunReader
from sb.verdict.load.visits import Visit
from sb.verdict.settings.waivers import Waiver
from sb.verdict.speeds.single_nodes import judge_single_nodes
from tests.support.campaign import Cluster, Fault, Job

BAD = "n0004"
ECC = Finding("GPU 5", "reject", "uncorrected_ecc", "uncorrectable memory errors: 2", "Reset it.", 2, 0)
DOWN = Finding("mlx5_3 port 1", "reject", "port-state", "it is DOWN (Polling)", "Check it.", "DOWN", "ACTIVE")
HALF = Finding("mlx5_3 port 1", "reject", "port-rate", "it runs at 100 Gb/s", "Check it.", 100, 200)
LOST = Finding("GPU 1", "reject", "gpu-lost", "it cannot be read", "Reseat it.")
MARCH = Waiver("to be cabled in March", BAD, "mlx5_3")


def cluster_with(*faults, health=(), size=6, **more):
    cluster = Cluster(size, list(faults), noise=0.3, **more)
    cluster.record.visits[BAD] = [Visit(health=list(health))]
    return cluster


def dead(*rails, loopback=True):
    """Return a script in which these rails of the bad node fail, as the benchmarks report it."""

    def script(check, nodes, job):
        if BAD in nodes and (check.name == "ib-traffic" or (loopback and check.name == "ib-loopback")):
            named = [(node, failed_rail(f"mlx5_{rail}", rail)) for node in nodes for rail in rails]
            values = [one for one in job.values if one["rank"] not in rails]
            return Job(values, "failed", "unknown", "perftest got no answer", named)
        return None

    return script


def parts(cluster, severity="reject"):
    return sorted(one.part for one in cluster.verdict.findings[BAD] if one.severity == severity)


def note(cluster):
    (found,) = [one for one in cluster.verdict.notes if BAD in one and one.startswith("These checks")]
    return found


@pytest.mark.parametrize("size", [5, 16])
@pytest.mark.parametrize(
    ("faults", "health", "script", "cable"),
    [
        ([Fault("link", BAD, 3)], [], None, "mlx5_3"),
        ([Fault("send", BAD, 3)], [], None, "mlx5_3"),
        ([], [], dead(3, loopback=False), "mlx5_3"),
        ([], [DOWN], dead(3), "mlx5_3 port 1"),
        ([Fault("link", BAD, 3), Fault("adapter", BAD, 3)], [HALF], None, "mlx5_3 port 1"),
    ],
)
def test_the_first_visit_names_each_fault_once(size, faults, health, script, cable):
    cluster = cluster_with(
        Fault("gpu", BAD, 2, 0.7), *faults, health=[ECC, *health], size=size, script=script
    )
    cluster.accept(burn_in=60)
    assert parts(cluster) == ["GPU 2", "GPU 5", cable]
    assert len(cluster.verdict.findings[BAD]) == 3
    assert cluster.troubled == {BAD: "reject"}
    assert not cluster.verdict.fabric
    assert cluster.joined(BAD).count("gemm-flops") >= 3
    for name in ("nccl-bw", "nccl-bw:pairs", "pytorch-gpt2-medium", "nccl-bw:fleet"):
        assert name not in cluster.joined(BAD)
        assert f"{name}," in note(cluster)
    assert "gpu-burn" not in cluster.joined(BAD)
    assert "the burn-in" in note(cluster)


def test_a_node_whose_gpu_is_lost_takes_nothing():
    cluster = cluster_with(health=[LOST]).accept()
    assert not cluster.joined(BAD)
    assert "gemm-flops" in note(cluster)
    assert "ib-traffic" in note(cluster)


def test_a_slow_adapter_does_not_keep_a_slow_board_from_being_found():
    cluster = cluster_with(Fault("adapter", BAD, 1), Fault("board", BAD)).accept()
    assert {"mlx5_1", "node"} <= set(parts(cluster))
    assert "nccl-bw:pairs" not in cluster.joined(BAD)


def test_a_rejected_node_is_no_control():
    cluster = cluster_with(Fault("gpu", "n0001", 2, 0.7), size=5, only=("gemm-flops",))
    cluster.record.visits["n0000"] = [Visit(health=[ECC])]
    assert cluster.accept().joined("n0000") == ["gemm-flops"]


@pytest.mark.parametrize("first_of_the_control", [0.97, 0.955, 0.94])
@pytest.mark.parametrize(("own", "state"), [(0.965, "accept"), (0.85, "reject")])
def test_a_control_that_began_low_hides_no_drift(first_of_the_control, own, state):
    # The whole fleet slows for the first two runs, and again for the repeats.
    weather = iter([first_of_the_control, 0.94, 1, 1, 1, 1])
    cluster = Cluster(6, [Fault("cpu", "n0001", None, own)], noise=0.3, only=("cpu-burn:short",))
    cluster.script = lambda check, nodes, job: job.scaled(next(weather, 0.94))
    assert cluster.accept().verdict.states["n0001"] == state
    assert cluster.joined("n0001").count("cpu-burn:short") >= 3


def under_changing_weather(seed, factor):
    """The speed of the whole fleet jumps by up to 15% between rounds of repeats."""
    random, weather = np.random.default_rng(seed), [1.0]
    for _ in range(40):
        is_new = random.random() < 0.5
        weather.append((1.0 if random.random() < 0.5 else random.uniform(0.85, 1)) if is_new else weather[-1])
    cluster = Cluster(6, [Fault("cpu", "n0003", None, factor)], seed, only=("cpu-burn:short",))
    cluster.script = lambda check, nodes, job: job.scaled(weather[len(cluster.batches) - 1])
    return cluster.accept()


@pytest.mark.parametrize("seed", [916, 1032, 1283, 1438])
def test_a_control_that_joins_late_is_compared_with_the_runs_of_its_own_time(seed):
    cluster = under_changing_weather(seed, 0.9)
    assert {cluster.verdict.states[node] for node in cluster.healthy} <= {"accept", "warn"}


@pytest.mark.parametrize("seed", [10, 17, 34, 58, 90, 126])
def test_a_slowdown_that_has_passed_neither_excuses_a_fault_nor_counts_as_noise(seed):
    assert under_changing_weather(seed, 0.87).verdict.states["n0003"] == "reject"


@pytest.mark.parametrize("seed", [12, 73, 90, 145])
def test_nodes_that_were_repeated_in_a_slow_hour_are_no_slower_side(seed):
    cluster = under_changing_weather(seed, 0.85)
    assert cluster.verdict.states["n0003"] == "reject"
    assert {cluster.verdict.states[node] for node in cluster.healthy} <= {"accept", "warn"}


@pytest.mark.parametrize("control", [0.94, 0.8])
def test_a_control_that_slows_by_itself_clears_nobody(control):
    cluster = Cluster(12, [Fault("cpu", "n0002", None, 0.87)], only=("cpu-burn:short",))
    cluster.script = lambda check, nodes, job: job.scaled(
        control if cluster.batches[1:] and nodes == ("n0000",) else 1
    )
    assert cluster.accept().verdict.states["n0002"] == "reject"
    assert len(cluster.joined("n0000")) > 1


def test_a_damaged_time_of_a_repeat_is_named():
    cluster = Cluster(6, [Fault("cpu", "n0003")], only=("cpu-burn:short",)).accept()
    jobs = cluster.save() / "jobs.jsonl"
    jobs.write_text(jobs.read_text().replace('"started":"2026', '"started":"x'))
    with pytest.raises(UsageError, match=r"jobs\.jsonl: `started` is damaged"):
        api.judge(jobs.parent)


def test_nodes_that_arrived_with_a_slowing_fault_do_not_set_the_norm():
    narrow = Finding("GPU 2", "reject", "pcie-link", "its link is x8", "Reseat it.")
    cluster = Cluster(6, [Fault("copy", f"n000{n}", 2, 0.7) for n in range(4)], noise=0.3, only=("mem-bw",))
    cluster.record.visits |= {f"n000{n}": [Visit(health=[narrow], unhealthy=[narrow])] for n in range(3)}
    criteria = cluster.accept().criteria
    fleet = RunReader(cluster.folder, criteria.thresholds, criteria.checks, cluster.record).fleet
    series = next(one for one in fleet.series() if one.name == "mem-bw/h2d_bw")
    weighed = judge_single_nodes(series, fleet, criteria, list(fleet.cohorts.values()), ())
    assert [(one.scope, one.severity) for one in weighed.shortfalls if 3 in one.rows] == [("own", "reject")]
    assert {row for one in weighed.shortfalls for row in one.rows} == {0, 1, 2, 3}


def test_a_failure_beside_a_rejected_node_blames_neither_its_partner_nor_the_path():
    partners = []

    def script(check, nodes, job):
        if BAD in nodes:
            partners.append(nodes)
            if len(partners) == 2:
                return Job([], "failed", "hardware", "uncorrectable ECC error")
        return None

    cluster = cluster_with(health=[ECC], only=("ib-traffic",), script=script).accept()
    assert len(partners) > 2
    assert cluster.troubled == {BAD: "reject"}
    assert not cluster.verdict.fabric


@pytest.mark.parametrize("size", [5, 16])
@pytest.mark.parametrize(
    ("faults", "health", "script", "part"),
    [
        ([], [DOWN], dead(3), "mlx5_3"),
        ([], [], dead(3), "mlx5_3"),
        ([], [], dead(3, loopback=False), "mlx5_3"),
        ([Fault("link", BAD, 3)], [], None, "mlx5_3"),
        ([Fault("link", BAD, 3), Fault("adapter", BAD, 3)], [HALF], None, "mlx5_3"),
        ([Fault("gpu", BAD, 2, 0.7)], [], None, "GPU 2"),
    ],
)
def test_a_node_with_a_waived_part_gets_through(size, faults, health, script, part):
    cluster = cluster_with(*faults, health=health, size=size, script=script)
    cluster.accept(burn_in=60, waivers=(replace(MARCH, part=part),))
    assert cluster.troubled == {BAD: "warn"}
    assert not cluster.verdict.fabric
    assert all(one.reason.endswith("waived: to be cabled in March") for one in cluster.verdict.findings[BAD])
    assert cluster.verdict.exit_code == 0
    assert cluster.verdict.acceptance.burned_in[BAD] == 60
    assert {"nccl-bw", "pytorch-gpt2-medium"} <= set(cluster.joined(BAD))
    pairs = [one.nodes for batch in cluster.batches for one in batch.jobs if one.check.name == "ib-traffic"]
    assert {pair.index(BAD) for pair in pairs if BAD in pair} == {0, 1}
    assert ("nccl-bw:pairs" in cluster.joined(BAD)) == (script is None)
    if part == "GPU 2":
        assert "nccl-bw:fleet" in cluster.joined(BAD)
    else:
        assert "nccl-bw:fleet" not in cluster.joined(BAD)
        assert "nccl-bw:fleet" in note(cluster)


@pytest.mark.parametrize(
    ("faults", "script", "part"),
    [
        ([Fault("send", BAD, 5)], dead(3), "mlx5_5"),
        ([Fault("receive", BAD, 5)], dead(3), "mlx5_5"),
        ([Fault("straggler", BAD, 6, 0.6)], dead(3), "GPU 6"),
        ([], dead(3, 5), "mlx5_5"),
    ],
)
def test_a_waived_port_hides_no_other_fault(faults, script, part):
    cluster = cluster_with(*faults, health=[DOWN], script=script).accept(waivers=(MARCH,))
    assert parts(cluster) == [part]
    assert cluster.troubled == {BAD: "reject"}


@pytest.mark.parametrize("kind", ["send", "receive"])
def test_a_waived_slow_rail_hides_no_later_rail(kind):
    cluster = cluster_with(Fault("link", BAD, 3), Fault(kind, BAD, 5)).accept(waivers=(MARCH,))
    assert parts(cluster) == ["mlx5_5"]


def test_a_waived_slow_rail_excuses_no_more_of_a_collective_than_it_explains():
    def script(check, nodes, job):
        return job.scaled(0.4) if check.name == "nccl-bw:pairs" and BAD in nodes else None

    cluster = cluster_with(Fault("link", BAD, 3, 0.8), script=script).accept(waivers=(MARCH,))
    assert parts(cluster) == ["network"]


def test_a_waived_port_excuses_no_other_rail_that_gave_no_value():
    def script(check, nodes, job):
        if failed := dead(3)(check, nodes, job):
            return replace(failed, values=[one for one in failed.values if one["rank"] != 6])
        return None

    cluster = cluster_with(health=[DOWN], script=script).accept(waivers=(MARCH,))
    assert cluster.troubled == {BAD: "incomplete"}


def test_a_rail_that_met_only_a_dead_one_is_not_proven():
    cluster = cluster_with(health=[DOWN], size=5, only=("ib-traffic",), script=dead(3))
    cluster.lost = dict.fromkeys(["n0000", "n0001", "n0002"], "no route")
    (finding,) = cluster.accept(waivers=(MARCH,)).verdict.findings["n0003"]
    assert (finding.part, finding.severity) == ("mlx5_3", "incomplete")


def test_a_waiver_for_a_rail_of_every_node_excuses_no_collective():
    cluster = Cluster(4, only=("nccl-bw:pairs", "nccl-bw:fleet"))
    cluster.record.visits = {node: [Visit(health=[DOWN])] for node in cluster.names}
    cluster.accept(waivers=(replace(MARCH, node=None),))
    assert all({"nccl-bw:pairs", "nccl-bw:fleet"} == set(cluster.joined(node)) for node in cluster.names)
