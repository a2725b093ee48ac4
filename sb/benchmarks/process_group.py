"""A torch.distributed process group over a job's ranks, whichever launcher started them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from sb.benchmarks.context import Context
from sb.benchmarks.failures import BenchmarkError

_TIMEOUT = timedelta(seconds=300)


@contextmanager
def process_group(ctx: Context) -> Iterator[None]:
    """NCCL or RCCL on GPUs, else gloo. Each use has a store of its own, so that none races with the last."""
    import torch.distributed as dist

    place, device = ctx.place, ctx.device
    store = None
    if place.rank == 0:
        store = dist.TCPStore(place.address, 0, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)
    endpoints = ctx.gather([place.address, store.port if store is not None else 0])
    if None in endpoints:
        raise BenchmarkError(f"rank {endpoints.index(None)} ended before the process group was formed")
    if store is None:
        store = dist.TCPStore(*endpoints[0], timeout=_TIMEOUT)
    backend = "gloo" if device.type == "cpu" else "nccl"  # torch's name for RCCL too
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_TIMEOUT)
    yield
    # Not after a failure: tearing down would wait for peers that are stuck, and hide the cause.
    ctx.gather()
    dist.destroy_process_group()
