"""Tables of pairs and of repeats, from a CSV file to the verdict."""

import random
import re
from itertools import combinations, permutations, product

import pytest

from sb import api
from sb.errors import UsageError
from sb.runner.importing.logs import import_logs
from tests.support.in_process import AllInProcessSb
from tests.support.tables import NODES, troubled

TRAINING = "bert_models/pytorch-bert-large/fp16_train_throughput"


@pytest.fixture
def pairs(judged):
    def judge(speed, nodes=NODES, ends=combinations, seed=0):
        noise = random.Random(seed)
        rows = [
            (a, b, "link/bw", 40 * speed(a, b) * noise.gauss(1, 0.01), "higher") for a, b in ends(nodes, 2)
        ]
        noise.shuffle(rows)
        return judged("node,peer,metric,value,better", rows)

    return judge


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sizes", [(9, 7), (14, 2), (6, 5, 5), (4, 4, 4, 4)])
def test_groups_are_found_whatever_their_nodes_are_called(pairs, sizes, seed):
    names = iter(random.Random(seed).sample(NODES, 16))
    group_of = {next(names): group for group, size in enumerate(sizes) for _ in range(size)}
    verdict = pairs(lambda a, b: 1 if group_of[a] == group_of[b] else 0.4, seed=seed)
    (finding,) = verdict["fabric"]
    assert (verdict["state"], troubled(verdict)) == ("reject", {})
    listed = [line.partition(": ")[2].split(", ") for line in finding["evidence"][1:]]
    assert sorted(listed) == sorted(
        [node for node in NODES if group_of[node] == group] for group in range(len(sizes))
    )


@pytest.mark.parametrize("seed", range(10))
def test_congestion_rejects_nobody(pairs, seed):
    busy = random.Random(seed)
    verdict = pairs(lambda a, b: 0.8 if busy.random() < 0.15 else 1, seed=seed)
    assert (verdict["state"], len(verdict["fabric"])) == ("warn", 1)
    assert len(troubled(verdict)) <= 1


def test_a_wide_but_healthy_spread_is_no_fault(pairs):
    spread = random.Random(0)
    assert pairs(lambda a, b: spread.uniform(39, 44) / 40)["state"] == "accept"


def test_one_pair_that_is_fast_blames_nobody(pairs):
    assert pairs(lambda a, b: 1.15 if (a, b) == ("n00", "n01") else 1, NODES[:8])["state"] == "accept"


@pytest.mark.parametrize(
    ("speed", "state", "nodes"),
    [
        (lambda a, b, run: 0 if {a, b} == {1, 2} else 24, "incomplete", {1: "incomplete", 2: "incomplete"}),
        (lambda a, b, run: 0 if 3 in (a, b) else 24, "reject", {3: "reject"}),
        (lambda a, b, run: 24 if 3 not in (a, b) else 22.7 if 0 in (a, b) else 2, "reject", {3: "reject"}),
        (lambda a, b, run: 2 if 3 in (a, b) and run == 1 else 24, "warn", {3: "warn"}),
        (lambda a, b, run: 5 if a == 3 else 24, "reject", {3: "reject"}),
        (lambda a, b, run: 24 if a + b == 1 else 5, "incomplete", dict.fromkeys(range(2, 8), "incomplete")),
    ],
    ids=[
        "a dead pair",
        "a dead end",
        "one partner is nearly fast",
        "at times",
        "one way",
        "one healthy pair",
    ],
)
def test_no_sick_fabric_passes(judged, speed, state, nodes):
    rows = [
        (a, b, "link/bw", speed(a, b, run), "higher", run)
        for a, b in permutations(range(8), 2)
        for run in range(3)
    ]
    verdict = judged(
        "node,peer,metric,value,better,repeat", [(f"n{a}", f"n{b}", *rest) for a, b, *rest in rows]
    )
    assert (verdict["state"], troubled(verdict)) == (state, {f"n{node}": one for node, one in nodes.items()})


def test_a_slow_pair_among_disjoint_ones_does_not_pass(judged):
    rows = [
        (a, b, "link/bw", 2 if a == "n04" else 24, "higher")
        for a, b in zip(NODES[::2], NODES[1::2], strict=True)
    ]
    assert judged("node,peer,metric,value,better", rows)["state"] == "incomplete"


def test_a_node_that_lacks_a_rail_is_incomplete(judged):
    rows = [
        (a, b, rail, "link/bw", 24, "higher")
        for a, b in combinations(NODES[:6], 2)
        for rail in ("mlx5_0", "mlx5_1")
        if rail == "mlx5_0" or "n03" not in (a, b)
    ]
    assert troubled(judged("node,peer,adapter,metric,value,better", rows)) == {"n03": "incomplete"}


def test_a_node_that_is_only_a_peer_is_like_its_partners(judged):
    kinds = ((NODES[:6], 48, "H"), (NODES[6:11], 24, "A"))
    rows = [
        (a, b, "link/bw", rate, "higher", model)
        for nodes, rate, model in kinds
        for a, b in combinations(nodes, 2)
    ]
    assert judged("node,peer,metric,value,better,model", rows)["state"] == "accept"


def test_a_waiver_for_a_shared_loss_hides_no_missing_gpu(sb):
    rows = [
        f"{node},{gpu},gemm-flops/fp32_flops,14000,NVIDIA A100-SXM4-80GB"
        for node in NODES[:8]
        for gpu in range(4 if node == "n03" else 8)
    ]
    folder = import_logs(
        "csv",
        [sb.write("t.csv", "\n".join(["node,gpu,metric,value,model", *rows]))],
        [],
        None,
        sb.folder / "out",
    )
    waivers = sb.write("w.yaml", "waivers: [{check: shared, reason: capped as ordered}]")
    done = AllInProcessSb(**vars(sb))("result", "verdict", "-d", folder.path, "--waivers", waivers).expect(3)
    assert "7 warn, 1 incomplete" in done.out


def test_a_node_that_is_slow_in_one_direction_is_named(pairs):
    verdict = pairs(lambda a, b: 0.7 if a == "n05" else 1, ends=permutations)
    assert (troubled(verdict), verdict["fabric"]) == ({"n05": "reject"}, [])
    assert "in one direction" in verdict["nodes"]["n05"]["findings"][0]["reason"]


@pytest.mark.parametrize(
    ("runs", "state"),
    [((10,), "incomplete"), ((34,), "warn"), ((10, 10, 10), "reject"), ((10, 40), "accept")],
)
def test_one_run_of_a_pair_is_never_sure(judged, runs, state):
    rows = [
        (a, b, "link/bw", value, "higher", repeat)
        for a, b in combinations(NODES[:6], 2)
        for repeat, value in enumerate(runs if (a, b) == ("n01", "n04") else (40,))
    ]
    verdict = judged("node,peer,metric,value,better,repeat", rows)
    assert (verdict["state"], troubled(verdict)) == (state, {})


@pytest.mark.parametrize(
    ("metric", "runs", "state"),
    [
        (TRAINING, [0.85], "warn"),
        (TRAINING, [0.5], "incomplete"),
        (TRAINING, [0.85] * 3, "reject"),
        (TRAINING, [0.5, 1, 1], "accept"),
        (TRAINING, [0.8, 0.8, 1, 1, 1], "warn"),
        ("gemm-flops/fp32_flops", [0.85], "reject"),
    ],
)
def test_how_sure_a_slow_gpu_is_depends_on_its_runs(judged, metric, runs, state):
    noise = random.Random(0)
    rows = [
        (node, gpu, metric, 100 * noise.gauss(1, 0.005) * (share if (node, gpu) == ("n03", 2) else 1), repeat)
        for node in NODES
        for gpu in range(4)
        for repeat, share in enumerate(runs)
    ]
    verdict = judged("node,gpu,metric,value,repeat", rows)
    assert verdict["state"] == verdict["nodes"]["n03"]["state"] == state
    assert [one["part"] for one in verdict["nodes"]["n03"]["findings"]] == ["GPU 2"] * (state != "accept")


@pytest.mark.parametrize(("loss", "states"), [(0.065, {"accept", "warn"}), (0.12, {"accept", "reject"})])
def test_what_all_gpus_of_a_node_share_is_the_nodes(judged, loss, states):
    noise = random.Random(0)
    rows = [
        (f"n{node}", gpu, "gemm-flops/fp32_flops", 100 * noise.gauss(1, 0.01) * (1 - loss * (node < 16)))
        for node in range(128)
        for gpu in range(8)
    ]
    nodes = judged("node,gpu,metric,value", rows)["nodes"].values()
    assert {node["state"] for node in nodes} == states
    assert {one["part"] for node in nodes for one in node["findings"]} == {"all GPUs"}


def test_models_are_judged_apart_and_adapters_by_name(judged):
    rows = [
        (node, f"mlx5_{port}", "loop/bw", rate * (0.5 if (node, port) == ("n01", 10) else 1), "higher", model)
        for nodes, rate, model in ((NODES[:12], 48, "X200"), (NODES[12:], 24, "X100"))
        for node in nodes
        for port in (2, 10)
    ]
    verdict = judged("node,adapter,metric,value,better,model", rows)
    assert troubled(verdict) == {"n01": "reject"}
    assert verdict["nodes"]["n01"]["findings"][0]["part"] == "mlx5_10"


@pytest.mark.parametrize("value", ["", "NaN", 0])
def test_a_node_without_a_value_is_not_accepted(judged, value):
    rows = [(node, "gemm-flops/fp32_flops", value if node == "n01" else 9) for node in NODES[:4]]
    assert troubled(judged("node,metric,value", rows)) == {"n01": "incomplete"}


def test_a_spreadsheets_file_reads_like_a_clean_one(sb):
    text = "\ufeffGEMM of week 3\r\n\r\nNode;GPU;Metric;Value;Remark\r\na;0.0;gemm-flops/fp32_flops;19,5;fine\r\n;;;;\r\n"
    (sb.folder / "t.csv").write_bytes(text.encode())
    done = AllInProcessSb(**vars(sb))(
        "result", "import", "--tool", "csv", "t.csv", "--output-dir", "out"
    ).expect(0)
    assert done.summary["a"]["gemm-flops/fp32_flops:0"] == 19.5


@pytest.mark.parametrize(
    ("titles", "row", "complaint"),
    [
        ("node,metric", ("a", "x/y"), "lacks the column value"),
        ("node,gpu_id,metric,value", ("a", 0, "x/y", 1), "did you mean 'gpu'"),
        ("node,metric,value", ("a", "speed", 1), "0.csv:2: metric: write 'speed' as BENCHMARK/METRIC"),
        ("node,metric,value", ("a", "x/y", 1), "0.csv:2: better: say whether"),
        ("node,metric,value", ("a", "gemm-flops/fp32_flops", '"1,234"'), "is not a number"),
        ("node,metric,value", ("a", "gemm-flops/fp32_flops", 1, 5), "more cells"),
        ("node,metric,value", ("../a", "x/y", 1), "is not a host name"),
        ("node,gpu,metric,value,better", ("a", 10**9, "x/y", 1, "lower"), "is not an index"),
    ],
)
def test_a_mistake_is_refused_with_its_line(judged, tmp_path, titles, row, complaint):
    with pytest.raises(UsageError, match=re.escape(complaint)):
        judged(titles, [row])
    assert not (tmp_path / "0").exists()


def both_ways(judged, speed, nodes=6, metric="link/bw", model=lambda node: ""):
    rows = [
        (f"n{a}", f"n{b}", metric, speed(a, b, run), "higher", run, model(a))
        for a, b in permutations(range(nodes), 2)
        for run in range(5)
    ]
    return judged("node,peer,metric,value,better,repeat,model", rows)


@pytest.mark.parametrize("metric", ["link/bw", "tcp-bw/send_bw"])
@pytest.mark.parametrize(
    ("speed", "nodes"),
    [
        (lambda a, b, run: 2 if {a, b} == {1, 2} and run else 24, {}),
        (lambda a, b, run: 2 if (a, b) == (1, 2) else 24, {}),
        (lambda a, b, run: 2 if a == 1 else 24, {"n1": "reject"}),
    ],
    ids=["a path in most runs", "a path one way", "a sender"],
)
def test_a_fault_in_one_direction_or_in_most_runs_rejects(judged, metric, speed, nodes):
    verdict = both_ways(judged, speed, metric=metric)
    assert (verdict["state"], troubled(verdict)) == ("reject", nodes)


def test_a_sender_without_values_is_incomplete(judged):
    assert troubled(both_ways(judged, lambda a, b, run: "NaN" if a == 1 else 24)) == {"n1": "incomplete"}


def test_one_sender_that_reads_high_rejects_nobody(judged):
    verdict = both_ways(judged, lambda a, b, run: 192 if a == 0 else 24, nodes=8)
    assert (verdict["state"], len(verdict["fabric"])) == ("incomplete", 1)


def test_a_node_whose_partners_are_all_at_fault_is_not(judged):
    assert troubled(both_ways(judged, lambda a, b, run: 2 if a < 2 else 24, nodes=3)) == {
        "n0": "reject",
        "n1": "reject",
    }


def own_floor(sb, folder, metric, least, *flags):
    limits = sb.write("l.yaml", f"types: {{any: {{floors: [{{metrics: {metric}, least: {least}}}]}}}}")
    return AllInProcessSb(**vars(sb))("result", "verdict", "-d", folder, "--limits", limits, *flags)


def test_a_floor_holds_for_pairs_of_unlike_nodes(sb, judged, tmp_path):
    both_ways(judged, lambda a, b, run: 2 if 3 in (a, b) else 24, nodes=4, model=lambda node: "AH"[node == 3])
    assert "reject: n3\n" in own_floor(sb, tmp_path / "0", "link/bw", 22).expect(1).out


def test_a_waiver_for_one_check_hides_no_other_fault_of_that_part(sb, judged, tmp_path):
    losses = {"fp16_flops": 97, "fp64_flops": 50}
    rows = [
        (n, 0, f"gemm-flops/{name}", low if n == "n00" else 101)
        for n in NODES
        for name, low in losses.items()
    ]
    judged("node,gpu,metric,value", rows)
    waivers = sb.write("w.yaml", "waivers: [{node: n00, part: GPU 0, check: limits, reason: agreed}]")
    assert (
        "50% below"
        in own_floor(sb, tmp_path / "0", "gemm-flops/fp16_flops", 100, "--waivers", waivers).expect(1).out
    )


@pytest.mark.parametrize(("nodes", "factor"), [(8, 0.85), (32, 0.85), (32, 0.8), (32, 0.7)])
def test_three_quarters_that_are_equally_slow_share_one_finding(judged, nodes, factor):
    noise, slow = random.Random(0), [f"n{node}" for node in range(3 * nodes // 4)]
    rows = [
        (
            f"n{node}",
            gpu,
            "gemm-flops/fp32_flops",
            noise.gauss(100, 0.5) * (factor if f"n{node}" in slow else 1),
        )
        for node in range(nodes)
        for gpu in range(4)
    ]
    verdict = judged("node,gpu,metric,value", rows)
    (finding,) = verdict["fabric"]
    assert (finding["nodes"], troubled(verdict)) == (slow, dict.fromkeys(slow, finding["severity"]))


@pytest.mark.parametrize("speeds", [(100, 40, 40, 40), range(100, 50, -7)])
def test_a_wide_spread_hides_no_gross_loss(judged, speeds):
    rows = [(f"n{node}", "gemm-flops/fp32_flops", speed) for node, speed in enumerate(speeds)]
    assert judged("node,metric,value", rows)["state"] != "accept"


@pytest.mark.parametrize(
    "lesser",
    [lambda a, b: 24 if max(a, b) < 2 else 17, lambda a, b: 24 if a // 4 == b // 4 else 17],
    ids=["a shared loss", "a split"],
)
def test_a_lesser_fault_hides_no_collapsed_path(judged, lesser):
    verdict = both_ways(judged, lambda a, b, run: 1 if {a, b} == {3, 6} else lesser(a, b), nodes=8)
    (path,) = (one for one in verdict["fabric"] if one["part"] == "path")
    assert (path["nodes"], path["severity"], len(verdict["fabric"])) == (["n3", "n6"], "reject", 2)


def test_partners_with_more_slow_tests_take_none_that_is_far_slower_than_theirs(judged):
    rows = [(f"n{a}", "n5", "link/bw", 0.2, "higher", 0) for a in range(5)]
    rows += [
        (f"n{a}", f"n{b}", "link/bw", 17 if run else 24, "higher", run)
        for a, b in combinations(range(5), 2)
        for run in range(4)
    ]
    assert judged("node,peer,metric,value,better,repeat", rows)["nodes"]["n5"]["state"] == "reject"


@pytest.mark.parametrize(("tcp", "parts"), [(0.6, ["CPU"]), (0.2, ["CPU", "network"])])
def test_a_slow_cpu_explains_as_much_of_its_tcp_loss(judged, tcp, parts):
    rows = [(node, "", "cpu-burn/sustained_rate", 60 if node == "n03" else 100) for node in NODES[:8]]
    rows += [(a, b, "tcp-bw/send_bw", tcp if "n03" in (a, b) else 1) for a, b in combinations(NODES[:8], 2)]
    verdict = judged("node,peer,metric,value", rows)
    assert sorted(one["part"] for one in verdict["nodes"]["n03"]["findings"]) == parts
    assert (troubled(verdict), verdict["fabric"]) == ({"n03": "reject"}, [])


@pytest.mark.parametrize("seed", range(12))
def test_pairs_that_are_a_little_faster_within_a_leaf_blame_no_node(judged, seed):
    rounds = [random.Random(2 * seed + number).sample(range(16), 16) for number in range(2)]
    rows = [
        (NODES[a], NODES[b], "ib-traffic/ib_write_bw_8388608", 24.5 if a // 4 == b // 4 else 23)
        for order in rounds
        for a, b in zip(order[::2], order[1::2], strict=True)
    ]
    assert troubled(judged("node,peer,metric,value", rows)) == {}


@pytest.mark.parametrize(("nodes", "step"), [(8, 0.02), (8, 0.06), (1, 0.06)])
def test_slots_that_have_each_lost_another_share_do_not_widen_the_margin_of_history(tmp_path, nodes, step):
    for name, loss in ("before", 0), ("now", step):
        rows = [
            f"{node},{gpu},mem-bw/h2d_bw,{25 * (1 - loss * gpu)},Z100"
            for node in NODES[:nodes]
            for gpu in range(8)
        ]
        (tmp_path / "table.csv").write_text("\n".join(["node,gpu,metric,value,model", *rows]))
        import_logs("csv", [tmp_path / "table.csv"], [], None, tmp_path / name)
    verdict = api.judge(tmp_path / "now", history=tmp_path / "before")
    assert set(troubled(verdict).values()) == {"incomplete"}
    assert "its earlier runs" in str(verdict["nodes"])


def test_nodes_that_are_faster_in_every_slot_do_not_make_a_slow_slot_a_fault(judged):
    noise = random.Random(0)
    rows = [
        (
            node,
            gpu,
            "mem-bw/h2d_bw",
            25 * (1.06 if number < 2 else 1) * (0.9 if gpu > 5 else 1) * noise.gauss(1, 0.003),
        )
        for number, node in enumerate(NODES)
        for gpu in range(8)
    ]
    assert judged("node,gpu,metric,value", rows)["state"] in ("accept", "warn")


def with_slow_slots(judged, metric, typical, slots, factor, healthy):
    noise = random.Random(0)
    rows = [
        (
            node,
            gpu,
            metric,
            typical * (factor if gpu < slots and number >= healthy else 1) * noise.gauss(1, 0.003),
        )
        for number, node in enumerate(NODES)
        for gpu in range(8)
    ]
    return judged("node,gpu,metric,value", rows)


@pytest.mark.parametrize("slots", [4, 5, 7])
@pytest.mark.parametrize(("factor", "healthy"), [(0.5, 1), (0.5, 4), (0.8, 3), (0.88, 6)])
def test_most_slots_being_slow_on_most_nodes_does_not_blame_the_healthy_ones(judged, slots, factor, healthy):
    states = troubled(with_slow_slots(judged, "mem-bw/h2d_bw", 25, slots, factor, healthy))
    assert states.keys() <= {*NODES[healthy:]}
    assert "reject" not in states.values()
    assert len(states) == len(NODES) - healthy or healthy == 1


@pytest.mark.parametrize("slots", [1, 4, 5, 7])
def test_gemm_at_half_speed_is_not_by_design_however_many_slots_have_it(judged, slots):
    verdict = with_slow_slots(judged, "gemm-flops/fp16_tc_flops", 280_000, slots, 0.5, 0)
    assert troubled(verdict) == dict.fromkeys(NODES, "incomplete")


@pytest.fixture
def two_models(judged):
    def judge(speed, newer):
        rows = [
            (a, b, "link/bw", speed(a, b), "higher", repeat, "H100" if a in newer else "A100")
            for a, b in permutations(NODES[:8], 2)
            for repeat in range(3)
        ]
        return judged("node,peer,metric,value,better,repeat,model", rows)

    return judge


def test_pairs_of_two_models_need_only_reach_the_slower_one(two_models):
    verdict = two_models(lambda a, b: 48 if min(a, b) >= "n04" else 24, NODES[4:8])
    assert (verdict["state"], verdict["fabric"]) == ("accept", [])


def test_a_node_without_enough_peers_is_judged_by_its_pairs_with_another_model(two_models):
    verdict = two_models(lambda a, b: 5 if "n07" in (a, b) else 24, NODES[6:8])
    assert troubled(verdict)["n07"] == "reject"
    assert list(troubled(verdict).values()).count("reject") == 1


def test_slow_links_between_two_models_are_found(two_models):
    verdict = two_models(lambda a, b: 24 if (a < "n04") == (b < "n04") else 2, NODES[4:8])
    assert [(one["part"], one["severity"]) for one in verdict["fabric"]] == [
        ("links between groups", "reject")
    ]


@pytest.mark.parametrize(
    ("ends", "held", "paths"),
    [
        (list(zip(NODES, NODES[1:] + NODES[:1], strict=True)), ["n03"], 0),
        ([("n00", node) for node in NODES[1:]], ["n03"], 1),
        (list(zip(NODES[::2], NODES[1::2], strict=True)), ["n02", "n03"], 1),
    ],
    ids=["ring", "star", "disjoint"],
)
def test_a_node_that_was_never_fast_with_its_few_partners_is_not_accepted(pairs, ends, held, paths):
    verdict = pairs(lambda a, b: 0.5 if "n03" in (a, b) else 1, ends=lambda *_: ends)
    assert (troubled(verdict), len(verdict["fabric"])) == (dict.fromkeys(held, "incomplete"), paths)


def test_retests_of_a_slow_node_with_its_own_model_do_not_clear_it(judged):
    fast, slow = NODES[:4], NODES[4:8]
    across = [*product(fast, slow), *product(slow, fast)]
    rows = [(a, b, 48) for a, b in permutations(fast, 2)]
    rows += [(a, b, 7 if "n04" in (a, b) else 24) for a, b in (*across, ("n04", "n05"), ("n04", "n06"))]
    rows = [(a, b, "link/bw", value, "higher", "A" if a in fast else "B") for a, b, value in rows]
    assert troubled(judged("node,peer,metric,value,better,model", rows))["n04"] == "reject"


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.parametrize("speeds", [(1, 1, 0.9, 0.8, 0.7), (1, 1, 1, 1, 0.85, 0.8, 0.75, 0.7)])
def test_losses_of_many_sizes_do_not_excuse_a_gross_one(judged, speeds, repeats):
    noise = random.Random(0)
    rows = [
        (NODES[2 * pair], NODES[2 * pair + 1], repeat, "link/bw", speed * noise.gauss(1, 0.005), "higher")
        for pair, speed in enumerate(speeds)
        for repeat in range(repeats)
    ]
    held = troubled(judged("node,peer,repeat,metric,value,better", rows))
    assert held[NODES[2 * len(speeds) - 1]] == "incomplete"
    assert NODES[0] not in held


@pytest.mark.parametrize(("blank", "state"), [({1}, "incomplete"), ({0, 1, 2}, "reject")])
def test_a_gap_among_good_repeats_rejects_nothing(judged, blank, state):
    rows = [
        (a, b, repeat, "link/bw", "" if "n03" in (a, b) and repeat in blank else 45, "higher")
        for a, b in zip(NODES, NODES[1:] + NODES[:1], strict=True)
        for repeat in range(3)
    ]
    assert troubled(judged("node,peer,repeat,metric,value,better", rows)) == {"n03": state}


@pytest.mark.parametrize("seed", range(5))
def test_the_two_tails_of_a_wide_scatter_are_no_gross_loss(pairs, seed):
    noise = random.Random(seed)
    assert pairs(lambda a, b: noise.lognormvariate(0, 0.07))["state"] == "accept"


@pytest.mark.parametrize("seed", range(3))
def test_nodes_that_have_each_lost_another_share_are_no_wide_scatter(pairs, seed):
    nodes = [f"n{number:02}" for number in range(32)]
    speeds = {node: min(1, 0.68 + 0.01 * n if n < 21 else 1) for n, node in enumerate(nodes)}
    held = troubled(pairs(lambda a, b: min(speeds[a], speeds[b]), nodes, seed=seed))
    assert {held.get(node) for node in nodes[:7]} <= {"reject", "incomplete"}
    assert held.keys().isdisjoint(nodes[21:])


@pytest.mark.parametrize("seed", range(8))
def test_rounded_values_do_not_make_a_noisy_fabric_look_quiet(judged, seed):
    noise = random.Random(seed)
    rows = [(a, b, "link/bw", round(noise.gauss(9.2, 0.5)), "higher") for a, b in combinations(NODES, 2)]
    assert judged("node,peer,metric,value,better", rows)["state"] in ("accept", "warn")


def test_the_floors_advised_for_one_model_of_gpu_are_none_for_another(judged, tmp_path):
    speeds = {"NVIDIA H100 80GB HBM3": 490_000, "NVIDIA A100-SXM4-80GB": 265_000}
    rows = [
        (f"{model[7]}{node}", gpu, "gemm-flops/bf16_tc_flops", speed, "GFLOPS", model)
        for (model, speed), node, gpu in product(speeds.items(), range(4), range(8))
    ]
    verdict = judged("node,gpu,metric,value,unit,model", rows)
    assert troubled(verdict) == {f"H{node}": "incomplete" for node in range(4)}
    (tmp_path / "limits.yaml").write_text(verdict["fabric"][0]["action"].partition("--limits: ")[2])
    assert api.judge(tmp_path / "0", limits=tmp_path / "limits.yaml")["state"] == "accept"
