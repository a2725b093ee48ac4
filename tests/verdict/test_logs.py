"""Whom the verdict blames from other tools' logs. These logs are made up, in each tool's format."""

import pytest

from sb import api
from sb.runner.importing import import_logs


@pytest.mark.parametrize(
    ("folder", "tool", "state", "parts"),
    [
        ("nvbw-p2p", "nvbandwidth", "reject", {"gpu03": "GPU 5"}),
        ("pt-loop", "perftest", "reject", {"gpu03": "mlx5_5"}),
        ("nccl-7gpus", "nccl-tests", "incomplete", {"gpu03": "GPUs"}),
        ("nccl-mixed-sizes", "nccl-tests", "reject", {"gpu03": "node"}),
        ("nccl-models", "nccl-tests", "accept", {}),
        ("nccl-allslow", "nccl-tests", "incomplete", {f"gpu0{number}": "node" for number in range(1, 5)}),
    ],
)
def test_the_right_part_is_blamed(corpus, tmp_path, folder, tool, state, parts):
    logs = sorted((corpus.parent / "faults/logs" / folder).iterdir())
    verdict = api.judge(import_logs(tool, logs, [], None, tmp_path).path)
    found = {node: one["part"] for node, own in verdict["nodes"].items() for one in own["findings"]}
    assert (verdict["state"], found) == (state, parts)
