import json
import shutil

import numpy as np
import pytest

from sb.errors import UsageError
from sb.results.findings import state_of
from sb.superbench.table import Table
from sb.verdict.judge import judge
from sb.verdict.load.source import load
from sb.verdict.load.summary import fleet_of
from sb.verdict.references.history import earlier_run
from sb.verdict.settings.criteria import Criteria
from sb.verdict.settings.limits import load_limits
from sb.verdict.settings.thresholds import load_thresholds
from sb.verdict.stored import read_history
from tests.support.cli import command
from tests.support.simulated import attempt, simulate

THRESHOLDS, LIMITS = load_thresholds(), load_limits()
BF16 = "gemm-flops/bf16_tc_flops"


def judged(fleet, limits=LIMITS):
    return judge(
        fleet_of(Table(fleet.nodes, fleet.metrics, fleet.values), THRESHOLDS), Criteria(THRESHOLDS, limits)
    )


def judged_file(path, limits=LIMITS, history=()):
    return judge(load(path, THRESHOLDS), Criteria(THRESHOLDS, limits, history=tuple(history)))


def troubled(verdict):
    return {node: state for node, found in verdict.findings.items() if (state := state_of(found)) != "accept"}


def slow_gpu(fleet, node, gpu, factor):
    for metric in (metric for metric in fleet.metrics if "_flops:" in metric and metric.endswith(f":{gpu}")):
        fleet.scale(node, metric, factor)


def append(path, *lines):
    with path.open("a") as out:
        out.writelines(json.dumps(line) + "\n" for line in lines)


@pytest.mark.parametrize("nodes", [2, 3, 4, 8, 50])
def test_a_sound_fleet_is_accepted_whatever_its_slots_and_noise(nodes):
    assert [troubled(judged(simulate(nodes, seed=seed))) for seed in range(3)] == [{}] * 3


@pytest.mark.parametrize("source", ["summary", "run"])
def test_a_slow_gpu_is_one_finding_that_names_it(tmp_path, source):
    fleet = simulate(16)
    slow_gpu(fleet, "n00004", 3, 0.82)
    path = fleet.write_run(tmp_path / "run") if source == "run" else fleet.write_summary(tmp_path / "s.jsonl")
    verdict = judged_file(path)
    assert troubled(verdict) == {"n00004": "reject"}
    (finding,) = verdict.findings["n00004"]
    assert (finding.part, finding.check, finding.metric[-2:]) == ("GPU 3", "peers", ":3")
    assert finding.reason.endswith("% below 127 other GPUs, in 6 metrics")
    assert finding.value / finding.expected == pytest.approx(0.82, abs=0.03)


def test_planted_faults_are_caught_and_credited():
    fleet = simulate(400, faulty=0.2)
    verdict = judged(fleet)
    assert troubled(verdict).keys() == fleet.faults.keys()
    assert all(verdict.findings[node][0].metric in metrics for node, (_, metrics) in fleet.faults.items())


def test_better_is_no_fault_and_context_is_no_speed():
    fleet = simulate(4)
    fleet.scale("n00001", "gemm-flops/fp", 1.3)
    fleet.scale("n00002", "monitor/", 1.5)
    fleet.scale("n00003", "allreduce_8_", 0.2)
    assert troubled(judged(fleet)) == {}


def test_latency_only_warns():
    fleet = simulate(10)
    fleet.scale("n00001", "event_time:2", 3)
    assert troubled(judged(fleet)) == {"n00001": "warn"}


@pytest.mark.parametrize(("bad", "state"), [(8, "reject"), (10, "incomplete")])
def test_many_bad_nodes_are_judged_against_the_better_side(bad, state):
    fleet = simulate(20)
    for node, factor in zip(fleet.nodes[:bad], np.linspace(0.78, 0.88, bad), strict=True):
        fleet.scale(node, "d2h_bw", factor)
    verdict = judged(fleet)
    assert troubled(verdict) == dict.fromkeys(fleet.nodes[:bad], state)
    (finding,) = verdict.findings["n00000"]
    assert finding.part == "all GPUs"
    assert (finding.check, len(verdict.fabric)) == (("peers", 0) if state == "reject" else ("shared", 1))


def test_a_divided_fleet_does_not_excuse_a_node_that_is_far_below_both_halves():
    fleet = simulate(6)
    for node, factor in zip(fleet.nodes, (0.2, 0.77, 0.78, 0.8), strict=False):
        fleet.scale(node, "triad", factor)
    assert troubled(judged(fleet)) == {"n00000": "reject", **dict.fromkeys(fleet.nodes[1:4], "incomplete")}


def test_a_slot_that_is_fast_on_a_few_nodes_is_not_slow_by_design():
    fleet = simulate(16)
    for node in fleet.nodes[:12]:
        slow_gpu(fleet, node, 3, 0.5)
    assert troubled(judged(fleet)) == dict.fromkeys(fleet.nodes[:12], "incomplete")


def test_tiny_fleets():
    two, three = simulate(2), simulate(3)
    two.scale("n00001", "triad", 0.85)
    three.scale("n00001", "triad", 0.85)
    assert "peers cannot decide" in judged(two).findings["n00001"][0].reason
    assert (troubled(judged(two)), troubled(judged(three))) == ({"n00001": "warn"}, {"n00001": "reject"})
    slow_gpu(two, "n00000", 2, 0.8)
    assert troubled(judged(two))["n00000"] == "reject"


def test_a_noisy_metric_needs_a_larger_gap_and_says_so():
    fleet = simulate(100)
    column = fleet.metrics.index("cpu-stream/triad_throughput")
    fleet.values[:, column] *= np.exp(np.random.default_rng(1).normal(0, 0.05, 100))
    fleet.values[7, column] = 310_000 * 0.88
    verdict = judged(fleet)
    assert troubled(verdict) == {}
    assert any("triad_throughput is noisy: only a loss of " in note for note in verdict.notes)


def test_another_gpu_model_in_a_summary_is_a_cohort_of_its_own():
    fleet = simulate(12)
    for node in fleet.nodes[:7]:
        fleet.scale(node, "_flops", 2.6)
        fleet.scale(node, "d2d_bw", 2.2)
    assert troubled(judged(fleet)) == {}


def test_a_node_that_lacks_a_metric_or_failed_is_never_accepted():
    fleet = simulate(8)
    fleet.scale("n00001", "name_case_3_time:5", np.nan)
    fleet.scale("n00002", "d2d_bw:1", -1 / 1156)
    fleet.values[3, fleet.metrics.index("gemm-flops/return_code:4")] = 124
    fleet.scale("n00004", "h2d_bw:0", 0)
    assert troubled(judged(fleet)) == dict.fromkeys(fleet.nodes[1:5], "incomplete")


def test_limits_catch_a_fleet_that_is_bad_throughout(tmp_path):
    fleet, shipped = simulate(8), load_limits("a100-sxm-40gb")
    assert troubled(judged(fleet, shipped)) == {}
    for factor, state in ((0.86, "warn"), (0.9, "incomplete")):  # the second on top of the first
        for node in fleet.nodes:
            fleet.scale(node, "d2d_bw", factor)
        assert set(troubled(judged(fleet, shipped)).values()) == {state}
    (floor,) = {
        found[0].action.partition("--limits: ")[2] for found in judged(fleet, shipped).findings.values()
    }
    (tmp_path / "so.yaml").write_text(floor)
    assert judged(fleet, load_limits(str(tmp_path / "so.yaml"))).state == "accept"
    assert troubled(judged(fleet)) == {}
    assert "a fault that all share would pass" in judged(fleet).notes[0]

    own = tmp_path / "ours.yaml"
    own.write_text("types:\n  ours:\n    floors: [{metrics: cpu-stream/triad_throughput, least: 330000}]\n")
    assert set(troubled(judged(simulate(1), load_limits(str(own)))).values()) == {"reject"}


def test_history_sees_what_all_peers_share(tmp_path):
    for seed in (1, 2):
        (tmp_path / f"run{seed}").mkdir()
        simulate(8, seed=seed).write_summary(tmp_path / f"run{seed}/results-summary.jsonl")
    now = simulate(9, seed=3)
    for node in now.nodes:
        now.scale(node, "d2d_bw", 0.88)
    path = now.write_summary(tmp_path / "now.jsonl")
    verdict = judged_file(path, history=read_history(tmp_path, path, THRESHOLDS))
    assert troubled(verdict) == dict.fromkeys(now.nodes[:8], "incomplete")
    assert "below its earlier runs" in verdict.findings["n00000"][0].reason


def test_later_runs_in_the_same_folder_are_no_history(tmp_path):
    runs = [tmp_path / f"2026-01-0{day}_09-00-00" for day in range(1, 5)]
    for seed, run in enumerate(runs):
        run.mkdir()
        simulate(4, seed=seed).write_summary(run / "results-summary.jsonl")
    assert [len(read_history(tmp_path, run, THRESHOLDS)) for run in runs[1:]] == [1, 2, 3]
    assert len(read_history(runs[3], runs[0], THRESHOLDS)) == 1


def test_failures_count_by_their_cause(tmp_path):
    fleet = simulate(8)
    run, nodes = fleet.write_run(tmp_path / "run"), fleet.nodes

    def failed(entry, members, cause, **more):
        return attempt(entry, members, status="failed", cause=cause, reason="because", **more)

    append(
        run / "jobs.jsonl",
        failed("burn", nodes[:1], "wrong-data"),
        attempt("burn", nodes[:1], attempt=2),
        failed("burn", nodes[1:2], "setup"),
        failed("burn", nodes[2:3], "setup"),
        attempt("burn", nodes[2:3], attempt=2),
        failed("burn", nodes[3:4], "unknown"),
        attempt("burn", nodes[3:4], attempt=2),
        failed("pair", nodes[4:6], "wrong-data"),
    )
    (run / "plan.json").write_text(
        json.dumps({"jobs": [{"job": "late@x", "benchmark": "late", "nodes": nodes[6:7]}]})
    )
    verdict = judged_file(run)
    states = [state_of(verdict.findings[node]) for node in nodes]
    assert states == [
        "reject",
        "incomplete",
        "accept",
        "warn",
        "incomplete",
        "incomplete",
        "incomplete",
        "accept",
    ]
    assert [members for members, _ in verdict.fabric] == [nodes[4:6]]

    append(run / "jobs.jsonl", *(failed("new", [node], "wrong-data") for node in nodes))
    assert state_of(judged_file(run).findings[nodes[7]]) == "incomplete"


def test_telemetry_explains_and_a_repeat_that_was_slow_is_not_forgotten(tmp_path):
    fleet = simulate(8)
    slow_gpu(fleet, "n00005", 5, 0.86)
    run = fleet.write_run(tmp_path / "run")
    hot = {
        "part": "GPU 5",
        "severity": "warn",
        "check": "throttling",
        "reason": "thermal slowdown in 80% of 60 samples",
        "action": "Cool it.",
    }
    append(run / "findings.jsonl", {"job": "j", "attempt": 1, "node": "n00005", **hot})
    first = json.loads((run / "results.jsonl").read_text().partition("\n")[0])
    append(run / "results.jsonl", {**first, "value": first["value"] * 0.7})
    with (run / "results.jsonl").open("a") as out:
        out.write('\r\n{"schema": 1, "job": "cut o')
    verdict = judged_file(run)
    assert verdict.findings["n00005"][0].reason.endswith("metrics; thermal slowdown in 80% of 60 samples")
    assert troubled(verdict) == {"n00000": "warn", "n00005": "reject"}
    assert "GEMM at times" in verdict.findings["n00000"][0].reason


def test_a_slow_end_is_told_from_its_partners_and_from_a_slow_path(tmp_path):
    nodes, random = [f"n{number}" for number in range(8)], np.random.default_rng(0)
    for first, second in ((a, b) for a in nodes for b in nodes if a < b):
        job = attempt("tcp-bw", [first, second])
        value = (6 if "n2" in (first, second) or (first, second) == ("n4", "n7") else 11) * random.normal(
            1, 0.01
        )
        line = {
            "job": job["job"],
            "attempt": 1,
            "benchmark": "tcp-bw",
            "metric": "recv_bw",
            "rank": 0,
            "value": value,
            "unit": "GB/s",
            "better": "higher",
        }
        append(tmp_path / "jobs.jsonl", job)
        append(
            tmp_path / "results.jsonl",
            {**line, "node": first, "peers": [second]},
            {**line, "node": second, "peers": [first]},
        )
    verdict = judged_file(tmp_path)
    assert troubled(verdict) == {"n2": "reject"}
    assert [members for members, _ in verdict.fabric] == [["n4", "n7"]]


def test_a_real_run_from_end_to_end(sb, gpu_node):
    run = "[ $NODE_RANK$CUDA_VISIBLE_DEVICES = 26 ] && echo value=80 || echo value=100"
    benchmarks = {"command": command(run, proc_num=8, prefix="CUDA_VISIBLE_DEVICES={proc_rank}")}
    sb.run(benchmarks, *sb.local_nodes("a", "b", "c")).expect(0)
    done = sb("result", "verdict", "-d", "out").expect(1)
    assert "reject  c: GPU 6\n  command 20% below 23 other GPUs" in done.out
    states = {
        node: found["state"]
        for node, found in json.loads((sb.folder / "out/verdict.json").read_text())["nodes"].items()
    }
    assert states == {"a": "accept", "b": "accept", "c": "reject"}

    shutil.rmtree(sb.folder / "out")
    sb.run(benchmarks, *sb.local_nodes("a", "b"), "--smoke").expect(0)
    assert "smoke run" in sb("result", "verdict", "-d", "out/results-summary.jsonl").expect(3).out


def test_a_site_sets_thresholds_and_is_told_of_mistakes(tmp_path):
    site = tmp_path / "site.yaml"
    site.write_text("kinds:\n  gemm: {loss: 0.3}\n  mine: {metrics: 'command/.*', loss: 0.02}\n")
    thresholds = load_thresholds(site)
    assert (thresholds.kind_of(BF16)[0].loss, thresholds.kind_of("command/x")[0].loss) == (0.3, 0.02)
    site.write_text("sigma: 3\nkinds:\n  gemm: {loss: 8}\n  disk: {metrics: '('}\n")
    with pytest.raises(UsageError) as raised:
        load_thresholds(site)
    for words in (
        "site.yaml:1: sigma: unknown key; did you mean 'sigmas'",
        "site.yaml:3: kinds.gemm.loss: is a fraction",
        "not a regular expression",
    ):
        assert words in str(raised.value)
    with pytest.raises(UsageError, match="did you mean 'h100-sxm'"):
        load_limits("h100sxm")


@pytest.mark.parametrize(
    ("folder", "machine", "slow"),
    [
        ("Azure-NDv4-A100", "a100-sxm-40gb", set()),
        ("V100", "v100", set()),
        ("HPE-MI100", "mi100", {"adapter 2", "adapter 3"}),
    ],
)
def test_published_nodes_are_not_rejected(corpus, folder, machine, slow):
    (path,) = (corpus / "superbench/published/v0.2.1" / folder).glob("results-summary*")
    (findings,) = judged_file(path, load_limits(machine)).findings.values()
    assert state_of(findings) in ("accept", "warn")
    assert {finding.part for finding in findings if finding.part.startswith("adapter")} == slow


def of_values(metrics):
    """The findings of each node, of a summary with these columns."""
    values = np.array(list(metrics.values()), float).T
    table = Table([str(row) for row in range(len(values))], list(metrics), values)
    return list(judge(fleet_of(table, THRESHOLDS), Criteria(THRESHOLDS, LIMITS)).findings.values())


def initials(metrics):
    return "".join(state_of(found)[0] for found in of_values(metrics))


@pytest.mark.parametrize(
    ("values", "states"),
    [
        ([100, 50], "ai"),
        ([100, 85], "aw"),
        ([100, 50, 50], "aww"),
        ([100, 70, 66], "aww"),
        ([100, 70, 50], "awr"),
        ([100, 100, 60, 50, 45], "aaiii"),
        ([100, 100, 85, 85, 85], "aaiii"),
        ([100, 100, *[85] * 5], "aawwwww"),
        ([100, 100, 50, 50, *[10] * 8], "aa" + "i" * 10),
        ([100, 100, *[88] * 5, 68], "aawwwwwr"),
        ([*[100] * 4, *[85] * 4, *[30] * 4], "aaaaiiiirrrr"),
        ([100] * 3 + [50] * 7, "aaaiiiiiii"),
        ([130, 100, 100, 100], "aaaa"),
        ([0, 0, 0], "iii"),
        ([100, 100, np.nan, np.nan, np.nan], "aaiii"),
    ],
)
def test_where_most_are_low_nothing_passes_in_silence(values, states):
    assert initials({"cpu-stream/triad_throughput": values}) == states


def test_one_nodes_larger_size_does_not_end_the_sweep_for_the_rest():
    sizes = {
        "nccl-bw/allreduce_8_busbw": [235, 235, 235, 50],
        "nccl-bw/allreduce_16_busbw": [240, np.nan, np.nan, np.nan],
    }
    assert initials(sizes) == "aaar"


@pytest.mark.parametrize(("dip", "states"), [(100, "aaaar"), (40, "aaaai")])
def test_repeats_count_by_their_median_and_against_the_dips_of_sound_nodes(dip, states):
    repeats = {
        f"cpu-stream/{run}/triad_throughput": [100, 100, 100, 100 if run else dip, 40 if run else 100]
        for run in range(3)
    }
    assert initials(repeats) == states


def test_two_equally_slow_nodes_do_not_pass_as_another_model():
    fleet = simulate(16)
    for node in fleet.nodes[:2]:
        fleet.scale(node, "d2d_bw", 0.5)
    assert troubled(judged(fleet)) == dict.fromkeys(fleet.nodes[:2], "warn")


def test_a_floor_that_matches_nothing_is_no_pass(tmp_path):
    own = tmp_path / "ours.yaml"
    own.write_text("types:\n  ours:\n    floors: [{metrics: gemm-flops/bf16_flops, least: 1}]\n")
    assert set(troubled(judged(simulate(2), load_limits(str(own)))).values()) == {"incomplete"}


def test_slow_links_that_share_an_end_are_that_gpus():
    links = {
        f"gpu-copy-bw/gpu{a}_to_gpu{b}_write_by_sm_bw": [270, 270, 270, 130 if 2 in (a, b) else 270]
        for a in range(4)
        for b in range(4)
        if a != b
    }
    (finding,) = of_values(links)[3]
    assert (finding.part, finding.severity) == ("GPU 2", "reject")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("disk-benchmark/nvme0n1_rand_read_read_lat_ns_99.0", "latency"),
        ("disk-benchmark/nvme0n1_seq_read_read_bw", "disk"),
        ("gpu-burn/gpu_0_pass", "flag"),
        ("gpu-burn/sustained_flops", "gemm"),
        ("tcp-connectivity/success_rate_worst", "flag"),
        ("gpu-copy-bw/within_gpu_by_sm_min_bw", "device-memory"),
        ("gpu-copy-bw/gpu3_to_gpu3_by_sm_bw", "device-memory"),
        ("gpu-copy-bw/cpu_to_gpu_by_dma_min_bw", "host-copy"),
        ("gpu-copy-bw/gpu_to_gpu_write_by_sm_fast_min_bw", "gpu-link"),
        ("nvbandwidth/host_to_device_memcpy_ce_min_bw", "host-copy"),
        ("perftest/ib_write_bw_65536", "rdma"),
        ("ib-traffic/ib_write_lat_8_cpu-to-cpu", "latency"),
        ("torch-collectives/allreduce_1024_time", "small-message"),
        ("sharding-matmul/allreduce_time", "step"),
    ],
)
def test_real_metrics_are_of_the_right_kind(name, kind):
    assert THRESHOLDS.kind_of(name)[0] is THRESHOLDS.kinds[kind]


def test_one_large_group_has_no_peers_and_says_so(tmp_path):
    job = attempt("nccl-bw", [f"n{number}" for number in range(20)])
    line = {
        "job": job["job"],
        "attempt": 1,
        "benchmark": "nccl-bw",
        "metric": "allreduce_8_busbw",
        "rank": None,
        "value": 1,
        "unit": "GB/s",
        "better": "higher",
    }
    append(tmp_path / "jobs.jsonl", job)
    append(tmp_path / "results.jsonl", *({**line, "node": node} for node in job["nodes"]))
    verdict = judged_file(tmp_path)
    assert (set(troubled(verdict).values()), verdict.fabric) == ({"warn"}, [])
    assert "were not judged: nccl-bw/allreduce_8_busbw" in verdict.notes[0]


@pytest.mark.parametrize(("factor", "states"), [(1.3, {}), (1.5, {"n1": "warn"})])
def test_a_latency_must_be_two_microseconds_off(factor, states):
    values = np.full((20, 2), [0.0057, 26.0])
    values[1, 0] *= factor
    table = Table([f"n{n}" for n in range(20)], ["kernel-launch/event_time", "mem-bw/h2d_bw"], values)
    assert troubled(judge(fleet_of(table, THRESHOLDS), Criteria(THRESHOLDS, LIMITS))) == states


def test_a_slow_adapter_goes_by_its_name(tmp_path):
    fleet = simulate(8)
    fleet.scale("n00002", "ib_write_bw_8388608:6", 0.5)
    results = fleet.write_run(tmp_path / "run") / "results.jsonl"
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    results.write_text("")
    append(results, *({**line, "notes": {"adapter": f"mlx5_1{line['rank']}"}} for line in lines))
    assert [finding.part for finding in judged_file(results.parent).findings["n00002"]] == ["mlx5_16"]


def test_history_notices_a_slot_that_all_nodes_have_lost(tmp_path):
    fleet = simulate(4)
    before = load(fleet.write_summary(tmp_path / "before.jsonl"), THRESHOLDS)
    for node in fleet.nodes:
        fleet.scale(node, "ib_write_bw_8388608:7", np.nan)
    path = fleet.write_summary(tmp_path / "after.jsonl")
    assert troubled(judged_file(path)) == {}
    verdict = judged_file(path, history=[earlier_run(before)])
    assert troubled(verdict) == dict.fromkeys(fleet.nodes, "incomplete")
    assert "in earlier runs: ib-loopback/ib_write_bw_8388608:7" in verdict.findings["n00000"][0].reason


def test_a_summary_that_cannot_tell_gpu_models_apart_says_so():
    table = Table(["a", "b", "c"], [BF16], np.full((3, 1), 265_000.0))
    assert "all nodes count as peers" in fleet_of(table, THRESHOLDS).notes[0]


def test_an_infinite_speed_is_no_pass(tmp_path):
    fleet = simulate(4)
    fleet.scale("n00001", "bf16_tc_flops:2", np.inf)
    assert troubled(judged_file(fleet.write_run(tmp_path / "run"))) == {"n00001": "incomplete"}


def test_damage_to_a_run_folder_is_named_and_costs_only_its_node(tmp_path):
    folder = simulate(4).write_run(tmp_path / "run")
    (folder / "nodes/n00002").mkdir(parents=True)
    (folder / "nodes/n00002/sys_info.json").write_text('{"topol')
    with (folder / "results.jsonl").open("a") as results:
        results.write('{"schema": 1, "jo')
    verdict = judged_file(folder)
    assert troubled(verdict) == {"n00002": "incomplete"}
    assert "The last line of results.jsonl is cut off, and was left out." in verdict.notes


def test_values_that_a_crash_kept_from_the_disk_cost_only_their_node(sb):
    done = sb.run({"command": command("echo value=1")}, *sb.local_nodes("a", "b", "c")).expect(0)
    lines = [json.dumps(line) if line["node"] != "b" else "\0" * 4096 for line in done.results]
    sb.write("out/results.jsonl", "\n".join(lines) + "\n")
    verdict = judged_file(done.folder)
    assert troubled(verdict) == {"b": "incomplete"}
    assert "are gone from results.jsonl" in verdict.findings["b"][0].reason


def test_a_lone_node_is_not_rejected_for_slots_that_may_be_its_design():
    fleet = simulate(1)
    assert troubled(judged(fleet)) == {"n00000": "warn"}
    slow_gpu(fleet, "n00000", 3, 0.8)
    assert troubled(judged(fleet)) == {"n00000": "reject"}


def test_nodes_that_only_joined_an_mpi_job_of_superbenchs_lack_nothing():
    own = {"mem-bw/h2d_bw": [25] * 4, "nccl-bw/return_code": [0] * 4}
    assert initials(own | {"nccl-bw/allreduce_8589934592_busbw": [190, np.nan, np.nan, np.nan]}) == "aaaa"


def test_a_slightly_slower_model_that_a_summary_does_not_name_is_not_rejected():
    noise = np.random.default_rng(0).normal(1, 0.01, (8, 248)) * np.repeat([1, 0.935], [216, 32])
    assert "r" not in initials({f"{BF16}:{gpu}": 265_000 * noise[gpu] for gpu in range(8)})


def test_half_a_fleet_in_a_slower_peak_warns_as_one_finding():
    noise = np.random.default_rng(0).normal(1, 0.005, (8, 64)) * np.repeat([1, 0.93], 32)
    assert initials({f"{BF16}:{gpu}": 265_000 * noise[gpu] for gpu in range(8)}) == "a" * 32 + "w" * 32


def test_slow_links_of_a_matrix_are_blamed_on_their_common_gpu(tmp_path):
    for node in "abcd":
        links = {f"gpu{a}_to_gpu{b}_write_by_dma_bw": 270 for a in range(4) for b in range(4) if a != b}
        links |= {name: 130 for name in links if node == "c" and "gpu2" in name}
        job, slowest = attempt("gpu-copy-bw", [node]), min(links, key=links.get)
        line = {"job": job["job"], "attempt": 1, "node": node, "benchmark": "gpu-copy-bw", "rank": 0}
        line |= {"unit": "GB/s", "better": "higher"}
        headline = {
            "metric": "gpu_to_gpu_write_by_dma_min_bw",
            "value": links[slowest],
            "notes": {"case": slowest},
        }
        details = ({"metric": name, "value": value, "detail": True} for name, value in links.items())
        append(tmp_path / "jobs.jsonl", job)
        append(tmp_path / "results.jsonl", *(line | one for one in (headline, *details)))
    assert [one.part for found in judged_file(tmp_path).findings.values() for one in found] == ["GPU 2"]
