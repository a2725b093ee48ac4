from collections import Counter

import pytest
import torch

from sb.benchmarks.operators import deepbench_kernels
from sb.benchmarks.operators.deepbench_problems import Conv, Gemm, Rnn, problems
from sb.plan.entries import read_entry
from tests.support.cli import entry
from tests.support.harness import measure
from tests.support.operators import one_millisecond_a_call, spoil  # noqa: F401 - a fixture

pytestmark = pytest.mark.usefixtures("one_millisecond_a_call")

SETS = ["training", "server", "device"]


def run(**parameters):
    return measure("deepbench", **parameters)


def test_the_sets_have_deepbenchs_distinct_problems():
    sizes = {
        "gemm": [160, 75, 13],
        "conv": [90, 103, 15],
        "rnn": [53, 69, 3],
        "sparse": [0, 24, 8],
        "allreduce": [7, 0, 0],
    }
    assert {kernel: [len(set(problems(kernel, name))) for name in SETS] for kernel in sizes} == sizes


def test_flops_follow_deepbenchs_formulas():
    speech = problems("conv", "training")[0]
    assert speech == Conv(4, 1, 161, 700, 32, 5, 20, 0, 0, 2, 2)
    assert speech.flops == 2 * 4 * 32 * 79 * 341 * 5 * 20
    assert Rnn("gru", 10, 2, 7).flops == 4 * 3 * 7 * 2 * 100


def test_every_kernel_runs_in_every_format_with_a_mean_for_each_set():
    measured = run(sets=SETS, dtypes=["fp32", "fp16", "bf16", "int8"]).ok()
    assert {name for name, state in measured.support.items() if state != "ran"} == {"allreduce"}
    shown = Counter(name.split("_")[0] for name, value in measured.metrics.items() if not value["detail"])
    assert shown == {"gemm": 11, "conv": 9, "rnn": 9, "sparse": 2}
    assert any(name.startswith("conv_training") and "backward_filter" in name for name in measured.support)
    assert not any("backward" in name for name in measured.support if "training" not in name)
    padded = measured.metrics["gemm_server_fp16_24x1x40_nn_forward_flops"]
    assert padded["notes"] == {"run as": "24x8x40_nn"}
    assert padded["value"] * 1e9 == pytest.approx(2 * 24 * 1 * 40)
    useful = measured["sparse_server_fp32_96x2x64_z90_forward_flops"] * 1e9
    assert useful == pytest.approx(0.1 * 2 * 96 * 2 * 64, rel=0.15)


def test_gemm_swaps_the_operands_and_each_keeps_its_transposition(monkeypatch):
    seen = set()

    def mm(left, right):
        seen.add((*left.shape, left.is_contiguous(), *right.shape, right.is_contiguous()))
        return left @ right

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr("sb.benchmarks.operators.deepbench.problems", lambda *_, **__: [Gemm(3, 5, 7, "tn")])
    run(kernels=["gemm"], sets=["training"]).ok()
    assert seen == {(5, 7, True, 7, 3, False)}


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_one_wrong_element_is_noticed_in_every_kernel(monkeypatch, dtype):
    def spoiling(real):
        def faulty(*arguments, **limits):
            *timing, result = real(*arguments, **limits)
            spoil(result[-1] if isinstance(result, tuple) else result)
            return *timing, result

        return faulty

    for name in ("measure_kernel", "measure_call", "measure_backward"):
        monkeypatch.setattr(deepbench_kernels, name, spoiling(getattr(deepbench_kernels, name)))
    monkeypatch.setattr("gc.collect", lambda: None)  # a tenth of a second for each case
    measured = run(kernels=["gemm", "conv", "rnn", "sparse"], dtypes=[dtype])
    assert (measured.outcome.cause, set(measured.support.values())) == ("wrong-data", {"wrong"})
    assert all(name.endswith("_support") for name in measured.metrics)


def test_max_gflop_keeps_the_cheap_problems_at_their_real_size():
    chosen = {"kernels": ["rnn"], "sets": ["device"], "smoke": False}
    assert list(run(**chosen, max_gflop=0.002).ok().support) == [
        "rnn_device_fp32_vanilla_h64_b1_t96_inference"
    ]
    assert "raise it" in run(**chosen, max_gflop=1e-6).outcome.reason


def test_a_choice_without_a_problem_is_refused():
    found = []
    parameters = {"kernels": ["sparse"], "sets": ["training"]}
    read_entry("deepbench", {"parameters": parameters}, (), found, launching=False)
    assert "sparse only in server and device" in found[0].message


@pytest.mark.workloads
def test_two_ranks_reduce_and_go_on_to_problems_from_the_nodes_archive(sb):
    parameters = {"kernels": ["allreduce", "gemm"], "device": "cpu"}
    results = sb.run({"deepbench": entry(parameters, proc_num=2)}, "--smoke").expect(0).results
    shown = Counter(line["metric"] for line in results if not line.get("detail"))
    assert (shown["allreduce_geomean_busbw"], shown["gemm_training_fp32_geomean_flops"]) == (1, 2)
    assert "allreduce_400000_algbw" in {line["metric"] for line in results}
