"""Choose a rank's torch device, and time work on it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from sb.benchmarks.definition.extensions import Accelerator
from sb.benchmarks.harness.failures import BenchmarkError, SetupError, Unavailable
from sb.benchmarks.harness.timing import Batch
from sb.node.gpus import has_gpus, selected_gpus
from sb.node.placement import Claim
from sb.results.records import ReturnCode


def wants_gpu(requested: str, *, smoke: bool) -> bool:
    """Return whether to run on a GPU."""
    # Ask the hardware, not torch: a dead driver must not turn a GPU test into a CPU test.
    if requested == "cpu":
        return False
    selected = selected_gpus()
    if smoke:
        return selected != [] and has_gpus()  # A smoke run uses what is there.
    return requested != "auto" or (has_gpus() if selected is None else bool(selected))


def cpu_threads(asked: int, ranks_here: int) -> int:
    """Return a rank's thread count. Its OMP_NUM_THREADS=1, as under SuperBench, would measure one core."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return asked or max(1, min(usable, (os.cpu_count() or 1) // ranks_here))


def open_cpu(threads: int, ranks_here: int) -> Any:
    import torch

    torch.set_num_threads(cpu_threads(threads, ranks_here))
    return torch.device("cpu")


def own_gpu(local_rank: int, count: int, seen_by: str) -> int:
    """Return the index of this rank's GPU. Ranks share a GPU only if the environment selects a single one."""
    index = 0 if len(selected_gpus() or ()) == 1 else local_rank
    if index >= count:
        raise SetupError(
            f"rank {local_rank} has no GPU: {seen_by} sees only {count}; "
            "lower proc_num, or find the missing GPU",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    return index


def open_gpu(local_rank: int) -> Any:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        raise _no_gpu(torch)
    index = own_gpu(local_rank, count, "torch")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def open_accelerator(accelerator: Accelerator, local_rank: int) -> Any:
    import torch

    device = torch.device(accelerator.device_type, local_rank)
    device_module(device).set_device(device)
    return device


def _no_gpu(torch: Any) -> BenchmarkError:
    on_cpu = "to measure the CPU, set the parameter device: cpu"
    if not has_gpus():
        return Unavailable(
            f"a GPU was asked for and this node has none; {on_cpu}", ReturnCode.DEVICE_NOT_FOUND
        )
    if not (torch.version.cuda or torch.version.hip):
        return Unavailable(
            f"this node has a GPU, but torch {torch.__version__} is built for the CPU only; "
            f"install its CUDA or ROCm build or, {on_cpu}",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    selected = selected_gpus()
    which = f"GPU {','.join(selected)}" if selected else "this node's GPUs"
    fix = "check the driver and the device"
    try:
        torch.cuda.init()  # Unlike is_available, this raises the reason.
    except Exception as error:
        if "too old" in str(error):
            fix = (
                f"the driver is too old for its CUDA {torch.version.cuda}. CUDA 13 needs driver 580: "
                "upgrade the driver, or install torch from https://download.pytorch.org/whl/cu126"
            )
    return SetupError(f"torch cannot open {which}; {fix}", ReturnCode.DEVICE_NOT_FOUND)


def describe(device: Any) -> Claim:
    """Return what torch knows of the device. Older versions of torch know less."""
    import torch

    if device.type == "cpu":
        return {"kind": "cpu", "threads": torch.get_num_threads()}
    card = torch.cuda.get_device_properties(device)
    description = {"kind": "rocm" if torch.version.hip else "cuda", "model": card.name}
    if hasattr(card, "uuid"):
        description["uuid"] = str(card.uuid)
    if hasattr(card, "pci_bus_id"):
        description["pci"] = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    return description


def has_tf32(device: Any) -> bool:
    """Return whether the device has TF32. Without it, torch silently multiplies in float32."""
    import torch

    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    # These are gfx94x and Ampere or later.
    return bool(capability == (9, 4) if torch.version.hip else capability >= (8, 0))


def device_module(device: Any) -> Any:
    """Return `torch.cuda`, or the same module of another backend."""
    import torch

    return getattr(torch, device.type)


def synchronizer(device: Any) -> Callable[[], None]:
    return getattr(device_module(device), "synchronize", lambda: None)


def gpu_watts(device: Any) -> float | None:
    import torch

    try:
        drawn = float(torch.cuda.power_draw(device))
    except Exception:  # NVML and AMD SMI each have errors of their own, and either may be absent.
        return None
    return drawn if torch.version.hip else drawn / 1e3  # torch returns each vendor's own unit.


def host_timed(work: Callable[[], object], wait: Callable[[], None] | None = None) -> Batch:
    """Time `work` with the host's clock. `wait` synchronises a device that only queues work."""

    def run(calls: int) -> float:
        if wait:
            wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if wait:
            wait()
        return time.perf_counter() - start

    return run


def event_timed(work: Callable[[], object]) -> Batch:
    """Time `work` with events on the GPU's stream, because a call returns before its work is done."""
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def run(calls: int) -> float:
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return run
