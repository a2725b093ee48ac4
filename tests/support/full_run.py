"""A simulated run with something for each section of the report."""

import json
from dataclasses import asdict

import numpy as np

from sb.node.topology import Gpu, GpuLink, Nic, NumaNode, Platform, Port, Socket, Topology
from sb.results.folder import RunFolder, node_folder, trace_name
from tests.support.simulated import attempt, simulate
from tests.support.sysroots import GPU_ADDRESSES, NIC_ADDRESSES

HOT, SLOW_COLLECTIVE, OLD_DRIVER, SLOW_PATH = "n00001", "n00002", "n00003", ("n00004", "n00005")
_PARTNERS = 12


def serial(node, gpu):
    return f"13240{node[1:]}0{gpu}"


def full_run(path, nodes, faulty=0.0):
    """GPU 5 of one node is hot and slow, one's collective is slow, one has an old driver, one path is slow."""
    fleet = simulate(nodes, faulty=faulty)
    for column, metric in enumerate(fleet.metrics):
        if metric.startswith("nccl-bw/"):
            size = int(metric.split("_")[1])
            fleet.values[:, column] *= 235 / fleet.of_metric[column].typical * size / (size + 2**23)
        if metric.startswith("gemm-flops/") and metric.endswith("flops:5"):
            fleet.scale(HOT, metric, 0.8)
    fleet.scale(SLOW_COLLECTIVE, "nccl-bw/", 0.6)
    folder, random = RunFolder(fleet.write_run(path)), np.random.default_rng(0)
    for node in fleet.nodes:
        folder.write_json(f"{node_folder(node)}/sys_info.json", {"topology": asdict(_topology(node))})
    for node in {HOT, *fleet.faults}:
        folder.append(trace_name(node, f"gemm-flops@{node}", 1), _samples(node, random))
    _add_pairs(folder, fleet.nodes, random)
    return path


def _topology(node):
    gpus = [
        Gpu(
            index,
            "nvidia",
            pci,
            "NVIDIA A100-SXM4-40GB",
            f"GPU-5b1e000{index}-7c3a-4d21-9f60-a1b2c3{node}",
            serial(node, index),
            "92.00.45.00.06",
            index // 4,
            links=[GpuLink("nvlink", link, True) for link in range(12)],
        )
        for index, pci in enumerate(GPU_ADDRESSES)
    ]
    port = Port(1, "ACTIVE", "LinkUp", "InfiniBand", 200)
    return Topology(
        Platform(node, "Example", "GX-8"),
        [Socket(index, "AMD EPYC 7V12", 48, 96) for index in range(2)],
        [NumaNode(index, f"{48 * index}-{48 * index + 47}", 1 << 39) for index in range(2)],
        gpus=gpus,
        nics=[
            Nic(f"mlx5_{n}", pci, "MT4123", numa_node=n // 4, ports=[port])
            for n, pci in enumerate(NIC_ADDRESSES)
        ],
        versions={"kernel": "5.15.0", "driver": "535.54.03" if node == OLD_DRIVER else "550.90.07"},
    )


def _samples(node, random):
    for second in range(120):
        sample, warmth = {"time": f"2026-01-05 09:{30 + second // 60}:{second % 60:02}"}, 1 - 0.94**second
        for gpu in range(8):
            hot = (node, gpu) == (HOT, 5)
            slowed = hot and second >= 24
            sample |= {
                f"gpu_temperature:{gpu}": round(
                    35 + warmth * (56 if hot else 26 + gpu) + random.normal(0, 0.4)
                ),
                f"gpu_core_clock:{gpu}": round(random.normal(1110, 20)) if slowed else 1410,
                f"gpu_power:{gpu}": round(random.normal(305 if slowed else 385, 4)),
                f"gpu_throttle:{gpu}": ["sw-thermal"] if slowed else [],
            }
        yield sample


def _add_pairs(folder, nodes, random):
    fixed = {
        "attempt": 1,
        "benchmark": "tcp-bw",
        "metric": "send_bw",
        "rank": None,
        "unit": "GB/s",
        "better": "higher",
    }
    with (folder.path / "jobs.jsonl").open("a") as jobs, (folder.path / "results.jsonl").open("a") as results:
        for index, first in enumerate(nodes):
            for second in nodes[index + 1 : index + 1 + _PARTNERS]:
                job = attempt("tcp-bw", [first, second])
                print(json.dumps(job), file=jobs)
                for node, peer in (first, second), (second, first):
                    value = random.normal(11.6, 0.1) * (0.5 if (first, second) == SLOW_PATH else 1)
                    line = {"job": job["job"], "node": node, "peers": [peer], "value": value, **fixed}
                    print(json.dumps(line), file=results)
