"""The native programs, built by the real compiler and run on real GPUs."""

import pytest
import torch

from tests.support.cli import entry

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def measured(sb, name, parameters):
    done = sb.run({name: entry(parameters, 900)}).expect(0)
    assert not done.lines("findings.jsonl"), done.out
    return {line["metric"]: line["value"] for line in done.results}


@pytest.mark.parametrize("k", [512, 32768])
def test_every_format_passes_its_check_and_narrower_ones_are_faster(sb, k):
    found = measured(sb, "gemm-flops", {"m": 4096, "n": 4096, "k": k, "soak": 0, "duration": 0.5})
    if torch.version.hip:
        assert found["fp16_xdlops_flops"] > found["fp32_xdlops_flops"]
    else:
        assert found["fp16_tc_flops"] > 2 * found["fp32_flops"]


def test_batches_and_shapes_that_are_no_round_numbers(sb):
    name = "hipblaslt-gemm" if torch.version.hip else "cublaslt-gemm"
    parameters = {"in_types": ["fp32", "fp16"], "shapes": ["1000,333,777"], "batch": "3", "duration": 0.2}
    assert measured(sb, name, {**parameters, "soak": 0}).keys() == {
        "fp32_3_1000_333_777_flops",
        "fp16_3_1000_333_777_flops",
    }


def test_a_copy_within_the_gpu_beats_one_over_the_bus(sb):
    found = measured(sb, "mem-bw", {"duration": 0.5})
    assert found["d2d_bw"] > 3 * max(found["h2d_bw"], found["d2h_bw"])


def test_kernels_and_copy_engines_agree_roughly(sb):
    found = measured(sb, "gpu-copy-bw", {"mem_type": ["htod", "dtoh"]})
    for way in ("cpu_to_gpu", "gpu_to_cpu"):
        assert found[f"{way}_by_sm_min_bw"] == pytest.approx(found[f"{way}_by_dma_min_bw"], rel=0.4)


@pytest.mark.skipif(
    GPUS < 2 or not torch.cuda.can_device_access_peer(0, 1), reason="needs GPUs with peer access"
)
def test_both_ways_carry_more_than_one(sb):
    one_way = measured(sb, "gpu-copy-bw", {"mem_type": ["dtod", "all_to_all"]})
    (sb.folder / "out").rename(sb.folder / "one-way")
    both = measured(sb, "gpu-copy-bw", {"mem_type": "dtod", "bidirectional": True})
    assert both["gpu0_and_gpu1_write_by_dma_bw"] > 1.3 * one_way["gpu0_to_gpu1_write_by_dma_bw"]


def test_stream_stays_below_the_memorys_rated_bandwidth(sb):
    found = measured(sb, "gpu-stream", {"size": "1G", "duration": 0.1})
    assert 50 < max(value for name, value in found.items() if name.endswith("_ratio")) <= 100


def test_a_launch_takes_microseconds(sb):
    found = measured(sb, "kernel-launch", None)
    assert all(1e-4 < found[name] < 0.2 for name in ("event_time", "wall_time"))


@pytest.mark.parametrize("kind", [{}, {"tensor_core": True}, {"doubles": True, "size": 4096}])
def test_a_sound_gpu_repeats_every_bit(sb, kind):
    found = measured(sb, "gpu-burn", {"time": 5, "memory_passes": 8, **kind})
    assert [found[f"gpu_{index}_pass"] for index in range(GPUS)] == [1] * GPUS
