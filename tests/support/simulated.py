"""Simulated fleets: parts that differ, slots that differ, heavy-tailed measuring noise, and planted faults."""

import json
from dataclasses import dataclass, field

import numpy as np

SIZES = [1 << power for power in range(3, 34)]


@dataclass(frozen=True)
class Family:
    """Metrics that one part's speed sets."""

    names: list[str]
    typical: float
    slots: int = 8
    parts: float = 0.009  # their spread, and then that of one measurement
    noise: float = 0.003
    slot_effect: float = 0.0  # of the last two slots
    better: str = "higher"
    decides: bool = True
    unit: str = "GB/s"


def families(breadth=1):
    """A node like NDv4 has some 320 metrics; `breadth` repeats them under further tags."""
    gemms = [
        f"gemm-flops{{}}/{name}_flops" for name in ("fp64", "fp32", "fp16", "tf32_tc", "bf16_tc", "fp16_tc")
    ]
    sweep = [f"nccl-bw{{}}/allreduce_{size}_{what}" for size in SIZES[:-1] for what in ("busbw", "algbw")]
    cases = [f"cublas-function{{}}/name_case_{number}_time" for number in range(17)]
    models = [f"bert_models{{}}/pytorch-bert-{size}/fp16_train_throughput" for size in ("base", "large")]
    templates = [
        Family(gemms, 265_000, slot_effect=0.03, unit="GFLOPS"),
        Family(["mem-bw{}/h2d_bw", "mem-bw{}/d2h_bw"], 25.9, parts=0.005, slot_effect=0.12),
        Family(["mem-bw{}/d2d_bw"], 1156, parts=0.007),
        Family(["ib-loopback{}/ib_write_bw_8388608"], 24.9, parts=0.005),
        Family([f"nccl-bw{{}}/allreduce_{SIZES[-1]}_busbw"], 235, slots=1, parts=0.007),
        Family(models, 410, slots=1, noise=0.005, unit="samples/s"),
        Family(["cpu-stream{}/triad_throughput"], 310_000, slots=1, unit="MB/s"),
        Family(["disk-benchmark{}/nvme0n1_seq_read_read_iops"], 26_000, slots=1, unit="IOPS"),
        Family(
            ["kernel-launch{}/event_time", "kernel-launch{}/wall_time"],
            0.0057,
            parts=0.03,
            noise=0.02,
            better="lower",
            decides=False,
            unit="ms",
        ),
        Family(sweep, 90, slots=1, noise=0.08, decides=False),
        Family(cases, 19, noise=0.03, better="lower", decides=False, unit="us"),
        Family(
            ["monitor{}/gpu_temperature", "monitor{}/gpu_power"],
            60,
            parts=0.1,
            slot_effect=-0.2,
            decides=False,
            unit="C",
        ),
        Family(["gemm-flops{}/return_code"], 0, decides=False),
    ]
    return [
        Family(**{**vars(family), "names": [name.format(f":{tag}" if tag else "") for name in family.names]})
        for tag in range(breadth)
        for family in templates
        if not (tag and family.names[0].startswith("monitor"))
    ]


@dataclass
class Simulated:
    nodes: list[str]
    metrics: list[str]
    values: np.ndarray
    of_metric: list[Family]
    faults: dict[str, tuple[float, set[str]]] = field(default_factory=dict)  # each one's loss and metrics

    def scale(self, node, pattern, factor):
        columns = [column for column, metric in enumerate(self.metrics) if pattern in metric]
        assert columns, pattern
        self.values[self.nodes.index(node), columns] *= factor

    def write_summary(self, path):
        with path.open("w") as out:
            for node, row in zip(self.nodes, self.values.round(7), strict=True):
                present = {
                    name: value
                    for name, value in zip(self.metrics, row.tolist(), strict=True)
                    if value == value
                }
                out.write(json.dumps({**present, "node": node}) + "\n")
        return path

    def write_run(self, folder, sys_info=None):
        """As `sb run` leaves it, with every value annotated."""
        folder.mkdir(parents=True)
        lines = [
            (metric, family, _line(metric, family))
            for metric, family in zip(self.metrics, self.of_metric, strict=True)
        ]
        entries = {
            line["benchmark"]: family.slots for _, family, line in lines if line["benchmark"] != "monitor"
        }
        with (folder / "results.jsonl").open("w") as results, (folder / "jobs.jsonl").open("w") as jobs:
            for node, row in zip(self.nodes, self.values, strict=True):
                for (metric, _, line), value in zip(lines, row.tolist(), strict=True):
                    if value == value and "return_code" not in metric:
                        job = f"{line['benchmark']}@{node}"
                        results.write(
                            json.dumps({"schema": 1, "job": job, "node": node, "value": value, **line}) + "\n"
                        )
                jobs.writelines(
                    json.dumps(attempt(entry, [node], ranks=ranks)) + "\n" for entry, ranks in entries.items()
                )
                if sys_info:
                    (folder / "nodes" / node).mkdir(parents=True)
                    (folder / "nodes" / node / "sys_info.json").write_text(sys_info)
        return folder


def attempt(entry, nodes, *, ranks=1, **changes):
    return {
        "schema": 1,
        "job": f"{entry}@{'+'.join(nodes)}",
        "attempt": 1,
        "benchmark": entry,
        "nodes": nodes,
        "started": "2026-01-05T09:30:00.000+00:00",
        "smoke": False,
        "status": "ok",
        "cause": None,
        "reason": None,
        "seconds": 1.0,
        "log": None,
        "return_codes": {node: [0] * ranks for node in nodes},
        "suffixes": list(range(ranks)) if ranks > 1 else None,
        **changes,
    }


def _line(metric, family):
    entry, _, rest = metric.partition("/")
    name, _, slot = rest.partition(":")
    rank = int(slot or 0)
    return {
        "attempt": 1,
        "benchmark": entry,
        "metric": rest if entry.startswith("ib-loopback") else name,
        "rank": rank,
        "unit": family.unit,
        "better": family.better,
        "spread": family.noise,
        "samples": 50,
        "extremes": [0.98 * family.typical, 1.02 * family.typical],
        "converged": True,
        "device": {
            "kind": "cuda",
            "index": rank,
            "pci": f"0000:{rank:02x}:00.0",
            "uuid": f"GPU-5b1e000{rank}-7c3a-4d21-9f60-a1b2c3d4e5f0",
            "model": "NVIDIA A100-SXM4-40GB",
        },
        "topology": {
            "numa_node": rank // 2,
            "pcie": {"speed": 16.0, "width": 16, "max_speed": 16.0, "max_width": 16},
            "nearest_nic": f"mlx5_{rank}",
            "bound": True,
        },
        **({} if family.decides or entry.startswith("kernel-launch") else {"detail": True}),
    }


def simulate(nodes, *, seed=0, breadth=1, faulty=0.0, losses=(0.1, 0.25)):
    """Each faulty node has one part that is slower by a loss drawn from that range."""
    random, names = np.random.default_rng(seed), [f"n{number:05}" for number in range(nodes)]
    kinds, blocks, metrics, of_metric = families(breadth), [], [], []
    deciding = [index for index, family in enumerate(kinds) if family.decides]
    struck = {int(row): random.choice(deciding) for row in random.permutation(nodes)[: round(faulty * nodes)]}
    faults = {}
    for index, family in enumerate(kinds):
        speed = random.normal(0, family.parts, (nodes, family.slots))
        speed[:, -2:] += np.log(1 - family.slot_effect)
        suffixes = [f":{slot}" for slot in range(family.slots)] if family.slots > 1 else [""]
        for row in (row for row, chosen in struck.items() if chosen == index):
            slot, loss = random.integers(family.slots), random.uniform(*losses)
            speed[row, slot] += np.log(1 - loss)
            faults[names[row]] = loss, {name + suffixes[slot] for name in family.names}
        for name in family.names:
            measured = speed + family.noise * random.standard_t(6, speed.shape)
            blocks.append(family.typical * np.exp(measured if family.better == "higher" else -measured))
            metrics += [name + suffix for suffix in suffixes]
            of_metric += [family] * family.slots
    return Simulated(names, metrics, np.hstack(blocks), of_metric, faults)
