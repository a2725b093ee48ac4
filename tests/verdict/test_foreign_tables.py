"""Tables in other people's names, units and layouts."""

import random
from itertools import combinations, permutations

import pytest

from sb import api
from sb.errors import UsageError
from sb.verdict.stored import CriteriaFlags, judge_results
from tests.support.tables import NODES, troubled

OF_GPUS, OF_PAIRS = "node,gpu,repeat,metric,value,unit,better", "node,peer,repeat,metric,value,unit,better"


def of_gpus(metric, speed, nodes=NODES, runs=3, unit="", better="higher"):
    noise = random.Random(0)
    return [
        (node, gpu, run, metric, speed(node, gpu) * noise.gauss(1, 0.005), unit, better)
        for node in nodes
        for gpu in range(4)
        for run in range(runs)
    ]


def of_pairs(ends, speed, metric="link/bw", unit="GB/s", better="higher"):
    noise = random.Random(0)
    return [
        (a, b, run, metric, speed(a, b) * noise.gauss(1, 0.002), unit, better)
        for a, b in ends
        for run in range(3)
    ]


def both_ways(ends):
    return [pair for one in ends for pair in (one, one[::-1])]


@pytest.mark.parametrize(
    "metric",
    ["gemm/bf16_tflops", "llama/bf16_mfu", "bert/forward_pass", "inference/llama_b32_rate", "operators/mm"],
)
def test_a_metric_counts_though_sbs_own_of_that_name_would_not(judged, metric):
    rows = of_gpus(metric, lambda *part: 50 if part == ("n03", 1) else 100) + of_gpus("a/b", lambda *_: 1)
    assert troubled(judged(OF_GPUS, rows)) == {"n03": "reject"}


@pytest.mark.parametrize(
    ("metric", "state"),
    [
        *(
            (name, "warn")
            for name in ("resnet/images_per_sec", "bert/train_throughput", "gpt/Tokens_s", "bert/throughput")
        ),
        *(
            (name, "reject")
            for name in ("pagerank/edges_per_sec", "solver/constraints", "vllm/tokens_per_sec")
        ),
    ],
)
def test_one_run_of_training_rejects_nothing_under_another_name(judged, metric, state):
    rows = of_gpus(metric, lambda node, _: 80 if node == "n03" else 100, runs=1)
    assert troubled(judged(OF_GPUS, rows)) == {"n03": state}


@pytest.mark.parametrize(
    ("metric", "near", "unit"),
    [("osu/latency", 1.1, "us"), ("imb/t_avg", 1.1, "usec"), ("ping/rtt", 30, "μs")],
)
def test_the_latency_of_a_further_switch_is_no_fault(judged, metric, near, unit):
    def latency(a, b):
        return near if (a < "n08") == (b < "n08") else 1.5 * near

    rows = of_pairs(combinations(NODES, 2), latency, metric, unit, "lower")
    assert judged(OF_PAIRS, rows)["state"] == "accept"


def test_a_models_latency_is_a_speed(judged):
    rows = of_gpus("bert/latency", lambda node, _: 20 if node == "n03" else 10, unit="ms", better="lower")
    assert troubled(judged(OF_GPUS, rows)) == {"n03": "reject"}


@pytest.mark.parametrize(
    ("metric", "value", "unit", "state"),
    [
        ("gemm-flops/bf16_tc_flops", 750, "TFLOPS", "accept"),
        ("gemm-flops/bf16_tc_flops", 400, "tflops", "incomplete"),
        ("mem-bw/h2d_bw", 27, "gigabytes", "incomplete"),
        ("mem-bw/h2d_bw", 55_000, "MB/s", "accept"),
        ("mem-bw/h2d_bw", 27_000, "MB/s", "incomplete"),
        ("mem-bw/h2d_bw", 216, "Gb/s", "incomplete"),
    ],
)
def test_shipped_floors_hold_in_any_unit(judged, metric, value, unit, state):
    rows = [(*row, "NVIDIA H100 80GB HBM3") for row in of_gpus(metric, lambda *_: value, unit=unit)]
    assert judged(f"{OF_GPUS},model", rows)["state"] == state


@pytest.mark.parametrize("seed", range(8))
def test_repeats_across_slow_uplinks_reject_no_node(judged, seed):
    order, ends = random.Random(seed).sample(NODES, 16), []
    for _ in range(3):
        ends += zip(order[:8], order[:7:-1], strict=True)
        order = [order[0], order[-1], *order[1:-1]]
    verdict = judged(OF_PAIRS, of_pairs(ends, lambda a, b: 12 if (a < "n08") == (b < "n08") else 6))
    assert verdict["state"] == "reject"
    assert "reject" not in troubled(verdict).values()


def test_a_star_with_losses_of_many_sizes_does_not_pass(judged):
    speeds = dict(zip(NODES[1:], (12, 10.6, 10, 9.2, 8.2, 8.1, 6.9), strict=False))
    rows = of_pairs([(NODES[0], node) for node in speeds], lambda _, node: speeds[node])
    assert troubled(judged(OF_PAIRS, rows)).items() >= dict.fromkeys(NODES[5:8], "incomplete").items()


def test_a_slow_sender_in_a_ring_is_not_cleared_by_what_it_receives(judged):
    ring = both_ways(zip(NODES, NODES[1:] + NODES[:1], strict=True))
    rows = of_pairs(ring, lambda sender, _: 1.2 if sender == "n05" else 12)
    assert troubled(judged(OF_PAIRS, rows)) == {"n05": "incomplete"}


def test_a_sender_that_reads_zero_holds_back_no_partner(judged):
    rows = of_pairs(permutations(NODES, 2), lambda sender, _: 0 if sender == "n03" else 12)
    assert troubled(judged(OF_PAIRS, rows)).keys() == {"n03"}


@pytest.mark.parametrize("nothing", [0, ""])
def test_the_diagonal_of_a_matrix_is_no_test(judged, nothing):
    diagonal = [(node, node, 0, "link/bw", nothing, "GB/s", "higher") for node in NODES]
    assert judged(OF_PAIRS, diagonal + of_pairs(permutations(NODES, 2), lambda *_: 12))["state"] == "accept"


@pytest.mark.parametrize("nothing", [0, ""])
def test_a_matrix_may_be_a_triangle(judged, nothing):
    rows = [(a, b, 0, "link/bw", 12 if a < b else nothing, "", "higher") for a in NODES for b in NODES]
    assert judged(OF_PAIRS, rows)["state"] == "accept"


def with_a_slow_rail(judged, speed, ends):
    rows = [
        (*row, f"mlx5_{rail}")
        for rail, own in enumerate((12, speed, 12))
        for row in of_pairs(ends, lambda *_, own=own: own, "ib/ib_write_bw_65536")
    ]
    return judged(f"{OF_PAIRS},adapter", rows)


RAIL_TESTS = {"pairs": list(combinations(NODES, 2)), "loopback": [(node, "") for node in NODES]}


@pytest.mark.parametrize("tests", RAIL_TESTS)
def test_a_rail_that_is_a_little_slower_on_every_node_gets_a_note(judged, tests):
    verdict = with_a_slow_rail(judged, 10.2, RAIL_TESTS[tests])
    assert verdict["state"] == "accept"
    assert "Slower on every node, by up to 15%" in str(verdict["notes"])


@pytest.mark.parametrize("tests", RAIL_TESTS)
def test_a_rail_that_is_far_slower_on_every_node_passes_only_by_a_floor(judged, tmp_path, tests):
    verdict = with_a_slow_rail(judged, 3, RAIL_TESTS[tests])
    (finding,) = verdict["fabric"]
    assert (finding["part"], finding["severity"], finding["nodes"]) == ("mlx5_1", "incomplete", NODES)
    assert "75% below the other adapters" in finding["reason"]
    assert "by design" not in str(verdict["notes"])
    (tmp_path / "limits.yaml").write_text(finding["action"].partition("--limits: ")[2])
    assert api.judge(tmp_path / "0", limits=tmp_path / "limits.yaml")["state"] == "accept"


@pytest.mark.parametrize(("nodes", "runs"), [(2, 1), (2, 2), (12, 2)])
def test_one_node_that_is_far_ahead_in_several_values_holds_back_the_others(judged, nodes, runs):
    rows = of_gpus("gemm-flops/fp32_flops", lambda node, _: 100 if node == "n00" else 70, NODES[:nodes], runs)
    assert troubled(judged(OF_GPUS, rows)) == dict.fromkeys(NODES[1:nodes], "incomplete")


def test_two_nodes_whose_gpus_are_all_far_ahead_count_in_one_run_of_training(judged):
    rows = of_gpus("bert/fp16_train_throughput", lambda node, _: 100 if node < "n02" else 70, runs=1)
    assert troubled(judged(OF_GPUS, rows)) == dict.fromkeys(NODES[2:], "incomplete")


def test_no_gpu_trains_at_half_speed_by_design(judged):
    rows = of_gpus("bert/fp16_train_throughput", lambda _, gpu: 50 if gpu == 1 else 100)
    assert troubled(judged(OF_GPUS, rows)) == dict.fromkeys(NODES, "incomplete")


def test_a_deep_shared_loss_takes_in_no_part_that_is_within_its_tolerance(judged):
    def speed(node, gpu):
        return 100 if gpu != 1 else 10 if node < "n10" else 94.5 if node == "n12" else 100

    assert troubled(judged(OF_GPUS, of_gpus("gemm-flops/fp32_flops", speed))).keys() == {*NODES[:10]}


@pytest.mark.parametrize(("title", "meant"), [("device", "gpu"), ("hca", "adapter"), ("dst", "peer")])
def test_a_column_that_tells_parts_apart_is_not_ignored(judged, title, meant):
    with pytest.raises(UsageError, match=f"did you mean '{meant}'"):
        judged(f"node,{title},metric,value,better", [("a", n, "a/b", 1, "higher") for n in range(2)])
    rows = [(node, node, "a/b", 1, "higher") for node in NODES]
    assert judged(f"node,{title},metric,value,better", rows)["state"] == "accept"


def test_an_own_floor_is_in_the_unit_of_the_table(judged, tmp_path):
    judged(OF_GPUS, of_gpus("gemm-flops/fp32_flops", lambda *_: 11.5, unit="TFLOPS"))
    for least, state in ((18, "reject"), (11, "accept")):
        limits = tmp_path / "ours.yaml"
        limits.write_text(f"types: {{ours: {{floors: [{{metrics: 'gemm-flops/.*', least: {least}}}]}}}}")
        assert api.judge(tmp_path / "0", limits=str(limits))["state"] == state


@pytest.mark.parametrize("seed", range(4))
def test_the_luckiest_of_many_disjoint_pairs_is_no_reference(judged, seed):
    noise = random.Random(seed)
    rows = [(f"a{n}", f"b{n}", 0, "link/bw", noise.lognormvariate(0, 0.06), "", "higher") for n in range(64)]
    assert judged(OF_PAIRS, rows)["state"] in ("accept", "warn")


@pytest.mark.parametrize("nothing", [0, ""])
def test_pairs_that_were_not_measured_reject_nobody(judged, nothing):
    skipped = both_ways(random.Random(0).sample(list(combinations(NODES, 2)), 20))
    rows = [
        (*ends, 0, "link/bw", nothing if ends in skipped else 12, "", "higher")
        for ends in permutations(NODES, 2)
    ]
    assert judged(OF_PAIRS, rows)["state"] == "incomplete"


def test_a_node_with_many_times_the_latency_is_rejected(judged):
    rows = of_pairs(
        combinations(NODES, 2), lambda *ends: 30 if "n03" in ends else 1.5, "osu/latency", "us", "lower"
    )
    assert troubled(judged(OF_PAIRS, rows)) == {"n03": "reject"}


def test_the_power_that_gpus_draw_is_no_speed(judged):
    power = of_gpus("bert/fp32_train_power", lambda node, _: 300 if node < "n04" else 200, better="lower")
    assert judged(OF_GPUS, power + of_gpus("a/b", lambda *_: 1))["state"] == "accept"


def test_a_tenth_is_beyond_the_tolerance_of_any_speed(judged):
    rows = of_gpus("hpl/gflops", lambda node, _: 90 if node == "n03" else 100)
    assert troubled(judged(OF_GPUS, rows)) == {"n03": "reject"}


def test_a_bandwidth_is_no_latency_whatever_its_name(judged):
    rows = of_pairs(
        combinations(NODES, 2), lambda *ends: 7 if "n03" in ends else 12, "osu_latency_bw/bandwidth"
    )
    assert troubled(judged(OF_PAIRS, rows)) == {"n03": "reject"}


@pytest.mark.parametrize("spokes", [1, 2, 15])
def test_a_hub_that_receives_nothing_is_no_triangle(judged, spokes):
    star = both_ways((NODES[0], node) for node in NODES[1 : spokes + 1])
    assert judged(OF_PAIRS, of_pairs(star, lambda a, _: 12 * (a == "n00")))["state"] in (
        "reject",
        "incomplete",
    )


def test_a_dead_loopback_is_no_diagonal(judged):
    rows = of_pairs(zip(NODES, NODES, strict=True), lambda node, _: 12 * (node != "n03"))
    assert troubled(judged(OF_PAIRS, rows)) == {"n03": "incomplete"}


def test_a_value_under_both_directions_is_no_repeat(judged):
    noise = random.Random(0)
    values = {(f"a{n}", f"b{n}"): noise.lognormvariate(0, 0.08) for n in range(40)}
    rows = [
        (*ends, 0, "link/bw", value, "", "higher")
        for pair, value in values.items()
        for ends in both_ways([pair])
    ]
    assert judged(OF_PAIRS, rows)["state"] in ("accept", "warn")


@pytest.mark.parametrize("sizes", [("8", "1024", "4194304"), ("8B", "1K", "4MiB")])
@pytest.mark.parametrize("name", ["osu_bw/{}", "osu/write_{}_gbps"])
def test_the_smaller_sizes_of_a_sweep_have_the_tolerance_of_a_latency(judged, name, sizes):
    def rows(size, speed):
        return of_pairs(combinations(NODES, 2), speed, name.format(size))

    *small, largest = sizes
    by_leaf = [
        row for size in small for row in rows(size, lambda a, b: 1 - 0.35 * ((a < "n08") != (b < "n08")))
    ]
    assert judged(OF_PAIRS, by_leaf + rows(largest, lambda *_: 24))["state"] == "accept"
    slow = rows(largest, lambda *ends: 12 if "n03" in ends else 24)
    assert troubled(judged(OF_PAIRS, by_leaf + slow)) == {"n03": "reject"}
    collapsed = rows(small[0], lambda *ends: 0.2 if "n03" in ends else 1)
    assert troubled(judged(OF_PAIRS, collapsed + rows(largest, lambda *_: 24))) == {"n03": "reject"}


@pytest.mark.parametrize("numbers", [(0, 1), (20260105, 20260106)])
def test_bandwidths_that_are_only_numbered_are_no_sweep(judged, numbers):
    first, second = (f"link/bw_{number}" for number in numbers)
    slow = of_pairs(combinations(NODES, 2), lambda *ends: 70 if "n03" in ends else 100, first)
    rows = slow + of_pairs(combinations(NODES, 2), lambda *_: 100, second)
    assert troubled(judged(OF_PAIRS, rows)) == {"n03": "reject"}


def test_each_size_of_a_nodes_own_sweep_has_the_usual_tolerance(judged):
    small = of_gpus("fio/read_bw_4k", lambda node, _: 80 if node == "n03" else 100)
    assert troubled(judged(OF_GPUS, small + of_gpus("fio/read_bw_1M", lambda *_: 100))) == {"n03": "reject"}


def noisy_pairs(seed, scatter, speed):
    noise = random.Random(seed)
    return [
        (a, b, 0, "link/bw", speed(a, b) * noise.gauss(1, scatter), "GB/s", "higher")
        for a, b in permutations(NODES, 2)
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("scatter", "speed"), [(0.02, 0.86), (0.04, 0.83), (0.06, 0.78)])
def test_the_many_tests_of_a_node_show_a_loss_that_one_would_not(judged, seed, scatter, speed):
    verdict = judged(OF_PAIRS, noisy_pairs(seed, scatter, lambda *ends: speed if "n03" in ends else 1))
    assert (troubled(verdict), verdict["fabric"]) == ({"n03": "reject"}, [])
    assert troubled(judged(OF_PAIRS, noisy_pairs(seed, scatter, lambda *_: 1))) == {}


RING = list(zip(NODES, [*NODES[1:], NODES[0]], strict=True))


@pytest.mark.parametrize(("runs", "state"), [(1, "warn"), (3, "incomplete")])
def test_a_node_that_is_slow_with_both_neighbours_in_a_ring_is_named(judged, runs, state):
    rows = [row for row in of_pairs(RING, lambda *ends: 78 if "n03" in ends else 100) if row[2] < runs]
    verdict = judged(OF_PAIRS, rows)
    assert (troubled(verdict), verdict["fabric"]) == ({"n03": state}, [])


@pytest.mark.parametrize(
    ("ends", "states"), [(RING, {"n03": "reject"}), (RING[::2], {"n02": "incomplete", "n03": "incomplete"})]
)
def test_a_node_that_never_reached_your_floor_does_not_pass(judged, tmp_path, ends, states):
    judged(OF_PAIRS, of_pairs(ends, lambda *ends: 85 if "n03" in ends else 100)[::3])
    (tmp_path / "limits.yaml").write_text("types: {ours: {floors: [{metrics: link/bw, least: 90}]}}")
    assert troubled(api.judge(tmp_path / "0", limits=tmp_path / "limits.yaml")) == states


@pytest.mark.parametrize("metric", ["gemm/bf16_tflops", "copy/bw"])
@pytest.mark.parametrize("runs", [1, 3])
def test_the_few_fast_gpus_of_many_nodes_show_that_the_others_are_slow(judged, metric, runs):
    rows = of_gpus(metric, lambda node, gpu: 100 if gpu == NODES.index(node) % 6 else 70, runs=runs)
    assert troubled(judged(OF_GPUS, rows)) == dict.fromkeys(NODES, "incomplete")


def test_one_gpu_that_gains_from_an_idle_neighbour_holds_back_no_node(judged):
    assert troubled(judged(OF_GPUS, of_gpus("copy/bw", lambda *at: 24 if at == ("n03", 1) else 12))) == {}


@pytest.mark.parametrize("metric", ["hpl/gflops", "own/speed"])
def test_a_lone_nodes_gpu_at_half_speed_is_rejected_under_any_name(judged, metric):
    rows = of_gpus(metric, lambda _, gpu: 50 if gpu == 2 else 100, NODES[:1])
    assert troubled(judged(OF_GPUS, rows)) == {"n00": "reject"}


@pytest.mark.parametrize(
    ("speed", "unit", "state"),
    [(1000, "GFLOPS", "accept"), (700, "GFLOPS", "incomplete"), (0.1, "points", "accept")],
)
def test_history_is_converted_to_the_tables_unit(judged, tmp_path, speed, unit, state):
    judged(OF_GPUS, of_gpus("hpl/rmax", lambda *_: 1, unit="TFLOPS"))
    judged(OF_GPUS, of_gpus("hpl/rmax", lambda *_: speed, unit=unit))
    verdict = api.judge(tmp_path / "1", history=tmp_path / "0")
    assert verdict["state"] == state
    assert ("since it is in TFLOPS" in str(verdict["notes"])) == (unit == "points")


@pytest.mark.parametrize(
    ("ordered", "met"),
    [
        ("gpu_model: Z100, gpus: 4", True),
        ("gpu_model: Z200", False),
        ("gpus: 8", None),
        ("rdma_rate: 400", None),
    ],
)
def test_a_contract_takes_the_hardware_that_a_table_names(judged, tmp_path, ordered, met):
    judged(f"{OF_GPUS},model", [(*row, "Z100") for row in of_gpus("hpl/rmax", lambda *_: 1)])
    (tmp_path / "order.yaml").write_text(f"contract: {{hardware: {{{ordered}}}}}")
    _, verdict, _ = judge_results(tmp_path / "0", CriteriaFlags(contract=tmp_path / "order.yaml"))
    assert verdict.contract.met is met


@pytest.mark.parametrize("seed", range(8))
def test_a_small_leaf_of_a_noisy_fabric_is_no_fault_of_its_nodes(judged, seed):
    rows = noisy_pairs(seed, 0.04, lambda a, b: 0.85 if (a < "n13") != (b < "n13") else 1)
    assert troubled(judged(OF_PAIRS, [row for row in rows if row[0] < row[1]])) == {}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slow", [6, 8])
def test_many_slow_nodes_do_not_pass_for_the_noise_of_a_table(judged, seed, slow):
    rows = noisy_pairs(seed, 0.03, lambda a, b: 0.82 if min(a, b) < NODES[slow] else 1)
    assert list(troubled(judged(OF_PAIRS, rows))) == NODES[:slow]


@pytest.mark.parametrize(
    ("metric", "state"),
    [("hbm/read_bw", "incomplete"), ("llm/tokens_per_sec", "incomplete"), ("train/h2d_bw", "accept")],
)
def test_only_a_slots_link_to_the_host_is_far_slower_by_design(judged, metric, state):
    assert judged(OF_GPUS, of_gpus(metric, lambda _, gpu: 50 if gpu == 3 else 100))["state"] == state
