"""Whom the verdict blames from other tools' logs. These logs are made up, in each tool's format."""

from itertools import product

import pytest

from sb import api
from sb.runner.importing.logs import import_logs


def each(count):
    return {f"gpu0{number + 1}": "node" for number in range(count)}


@pytest.mark.parametrize(
    ("folder", "tool", "state", "parts"),
    [
        ("nvbw-p2p", "nvbandwidth", "reject", {"gpu03": "GPU 5"}),
        ("nvbw-na", "nvbandwidth", "reject", {"gpu03": "GPU 5"}),
        ("nvbw-dirs", "nvbandwidth", "reject", {"gpu03": "GPU 6"}),
        ("pt-loop", "perftest", "reject", {"gpu03": "mlx5_5"}),
        ("pt-valid", "perftest", "reject", {"gpu03": "node"}),
        ("nccl-7gpus", "nccl-tests", "incomplete", {"gpu03": "GPUs"}),
        ("nccl-mixed-sizes", "nccl-tests", "reject", {"gpu03": "node"}),
        ("nccl-samehost", "nccl-tests", "reject", {"gpu03": "node"}),
        ("nccl-pdsh", "nccl-tests", "reject", {"gpu03": "node"}),
        ("nccl-models", "nccl-tests", "accept", {}),
        ("nccl-allslow", "nccl-tests", "incomplete", each(4)),
        ("nccl-minbw", "nccl-tests", "incomplete", each(4)),
        ("nccl-ofi-tcp", "nccl-tests", "incomplete", each(8)),
        ("nccl-two-copies", "nccl-tests", "incomplete", each(2)),
        ("rccl-inplace", "rccl-tests", "accept", {}),
        ("dcgm-dirs", "dcgmi", "reject", {**each(4), "gpu03": "GPU 1"}),  # The others have shown no speed.
        ("dcgm-busy", "dcgmi", "incomplete", {"gpu01": "GPU 2"}),
        ("dcgm-no-reading", "dcgmi", "incomplete", {"gpu01": "GPU 2"}),
        ("burn-slow", "gpu-burn", "reject", {"gpu03": "GPU 5"}),
        ("burn-not-ready", "gpu-burn", "incomplete", each(1)),
    ],
)
def test_the_right_part_is_blamed(corpus, tmp_path, folder, tool, state, parts):
    logs = sorted((corpus.parent / "faults/logs" / folder).rglob("*.log"))
    verdict = api.judge(import_logs(tool, logs, [], None, tmp_path).path)
    found = {node: own["findings"][0]["part"] for node, own in verdict["nodes"].items() if own["findings"]}
    assert (verdict["state"], found) == (state, parts)


def nvbandwidth_of_h100s(host_copies, slowest_pair):
    gpus = range(8)
    pairs = [["N/A" if row == column else "371.00" for column in gpus] for row in gpus]
    pairs[1][0] = f"{slowest_pair:.2f}"
    header = " ".join(map(str, gpus))
    lines = [
        "nvbandwidth Version: v0.4",
        *(f"Device {gpu}: NVIDIA H100 80GB HBM3" for gpu in gpus),
        "Running host_to_device_memcpy_ce.",
        "memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)",
        header,
        " ".join(["0", *(f"{one:.2f}" for one in host_copies)]),
        "Running device_to_device_memcpy_read_ce.",
        "memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)",
        header,
        *(" ".join([str(row), *cells]) for row, cells in enumerate(pairs)),
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("host_copies", "slowest_pair", "state"),
    [
        ([55] * 8, 370, "accept"),
        ([55] * 8, 162, "reject"),
        ([55] * 7 + [3], 370, "incomplete"),
        ([26] * 8, 370, "incomplete"),  # Its host may have PCIe 4.
    ],
)
def test_a_lone_nvbandwidth_log_is_held_to_its_models_floors(tmp_path, host_copies, slowest_pair, state):
    (log := tmp_path / "gpu01.log").write_text(nvbandwidth_of_h100s(host_copies, slowest_pair))
    assert api.judge(import_logs("nvbandwidth", [log], [], None, tmp_path / "out").path)["state"] == state


def bandwidth_test_of_an_h100(gpu, rate):
    lines = [
        "[CUDA Bandwidth Test] - Starting...",
        f" Device {gpu}: NVIDIA H100 80GB HBM3",
        " Host to Device Bandwidth, 1 Device(s)",
        " PINNED Memory Transfers",
        "   Transfer Size (Bytes)\tBandwidth(GB/s)",
        f"   32000000\t\t\t{rate:.1f}",
        "Result = PASS",
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("layout", ["node0{node}.log", "node0{node}/gpu{gpu}.log"])
@pytest.mark.parametrize(
    ("usual", "fifth", "state"), [(55, 55, "accept"), (55, 6, "reject"), (6, 6, "incomplete")]
)
def test_gpus_that_were_measured_in_turn_are_judged_apart(tmp_path, layout, usual, fifth, state):
    for node, gpu in product(range(3), range(8)):
        path = tmp_path / "logs" / layout.format(node=node, gpu=gpu)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            log.write(bandwidth_test_of_an_h100(gpu, fifth if (node, gpu) == (1, 5) else usual))
    verdict = api.judge(import_logs("bandwidthTest", [tmp_path / "logs"], [], None, tmp_path / "out").path)
    rejected = [one["part"] for one in verdict["nodes"]["node01"]["findings"] if one["severity"] == "reject"]
    assert (verdict["state"], rejected) == (state, ["GPU 5"] * (state == "reject"))
