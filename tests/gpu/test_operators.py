"""operators, deepbench and tensor-ops at full size, on real GPUs. With no GPU they skip."""

import pytest
import torch

from tests.support.cli import entry
from tests.support.harness import measure

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def on_gpu(name, **parameters):
    return measure(name, smoke=False, device="auto", **parameters).ok()


def test_a_healthy_gpu_gets_every_operator_right_within_40_gb_and_below_its_peaks():
    torch.cuda.reset_peak_memory_stats()
    measured = on_gpu("operators")
    assert torch.cuda.max_memory_allocated() < 36e9
    assert {state for name, state in measured.support.items() if "_fp32_" in name} == {"ran"}
    shares = [value["value"] for name, value in measured.metrics.items() if name.endswith("geomean_of_peak")]
    assert all(1 < share < 105 for share in shares)


@pytest.mark.skipif(
    not GPUS or torch.version.hip or torch.cuda.get_device_capability() < (8, 0), reason="needs TF32"
)
def test_fp32_is_not_tf32():
    measured = on_gpu(
        "operators", operators=["mm"], dtypes=["fp32", "tf32"], sizes=["16M"], passes=["forward"]
    )
    assert measured[f"mm_tf32_forward_{16 << 20}_error"] > 20 * measured[f"mm_fp32_forward_{16 << 20}_error"]


@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16", "int8"])
def test_a_healthy_gpu_gets_every_deepbench_problem_right_within_40_gb(dtype):
    torch.cuda.reset_peak_memory_stats()
    measured = on_gpu("deepbench", dtypes=[dtype], duration=0.02)
    assert torch.cuda.max_memory_allocated() < 36e9
    if dtype in ("fp32", "fp16"):
        assert [name for name, state in measured.support.items() if state != "ran"] == ["allreduce"]


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_healthy_gpus_reduce_deepbenchs_sizes(sb):
    results = sb.run({"deepbench": entry({"kernels": ["allreduce"]}, 600, proc_num=GPUS)}).expect(0).results
    assert sum(line["metric"].endswith("_algbw") for line in results) == 7


def test_the_copy_of_tensor_ops_agrees_with_tensor_copy():
    assert on_gpu("tensor-ops")["copy_rate"] == pytest.approx(on_gpu("tensor-copy")["copy_bw"], rel=0.05)
